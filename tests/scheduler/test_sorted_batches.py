"""Sorted batches, whose messages have due times of their own."""

import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mqcluster.protocol.batch import NO_COLUMNS
from mqcluster.protocol.codec import decode
from mqcluster.scheduler.sorted_batches import DUE, pack_sorted_batch, read_due, read_sorted_batch
from mqcluster.scheduler.state.delays import DelayedBatch
from mqcluster.storage.disk import Disk
from mqcluster.storage.records import LogDamaged
from mqcluster.storage.segments import Segments

FIRST_ID = 100


@contextmanager
def stored(bodies, dues_ms):
    packed, count = pack_sorted_batch(bodies, NO_COLUMNS, dues_ms), len(bodies)
    head = (packed.first_due_ms, FIRST_ID + packed.first_index, 0, count * DUE.size)
    with tempfile.TemporaryDirectory() as folder, closing(Segments(Disk(Path(folder)), 1024 * 1024)) as segments:
        segments.write(FIRST_ID, packed.data)
        yield (
            segments,
            DelayedBatch(1, 0, 0, FIRST_ID, count, count, 0, *head, FIRST_ID, len(packed.data), packed.dues_crc, 0),
        )


# The sizes put the ends of messages around the ends of the reads.
sizes = st.integers(0, 30) | st.integers(2000, 2050) | st.just(140_000)


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 5), sizes), min_size=1, max_size=6))
def test_a_run_reads_back_in_order_of_due_time_and_then_of_sending_from_any_cursor(messages):
    dues_ms = [due_ms for due_ms, _ in messages]
    bodies = [bytes([place]) * size_bytes for place, (_, size_bytes) in enumerate(messages)]
    expected = sorted(zip(dues_ms, range(FIRST_ID, FIRST_ID + len(bodies)), bodies, strict=True))
    with stored(bodies, dues_ms) as (segments, run):
        rows = list(read_sorted_batch(segments, run))
        assert [(row.due_ms, row.id, decode(row.encoded)) for row in rows] == expected
        assert (run.head_due_ms, run.head_id) == expected[0][:2]
        for position, row in enumerate(rows):
            assert list(read_sorted_batch(segments, run._replace(cursor=row.cursor))) == rows[position:]
            assert read_due(segments, run, row.id) == row.due_ms


def test_every_flipped_bit_of_a_run_is_noticed():
    with stored([b"a", b"", b"ccc"], [3, 1, 2]) as (segments, run):
        for address in range(run.address, run.address + run.size_bytes):
            (byte,) = segments.read(address, 1)
            for bit in range(8):
                segments.write(address, bytes([byte ^ 1 << bit]))
                with pytest.raises(LogDamaged):
                    read_due(segments, run, FIRST_ID)
                    list(read_sorted_batch(segments, run))
            segments.write(address, bytes([byte]))
