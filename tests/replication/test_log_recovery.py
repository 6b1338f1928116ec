"""Recovery returns a prefix of the log with all that was synced, or says that it may not have."""

import errno
from contextlib import suppress
from itertools import count
from random import Random
from unittest.mock import Mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from simulation.disk import Crash, MemoryDisk

from mqcluster.storage.disk import Disk
from mqcluster.storage.identity import Identity
from mqcluster.storage.log import CommitLog
from mqcluster.storage.records import COMMANDS, HEADER, ORIGIN
from mqcluster.storage.recovery import Verdict, read_tail, truncate_tail
from mqcluster.storage.segments import Segments
from mqcluster.storage.watermark import WATERMARK_FILE

SEGMENT_BYTES = 128
FILLS_A_SEGMENT = bytes(SEGMENT_BYTES - HEADER.size)

payloads = st.lists(st.binary(max_size=150) | st.integers(0, 300).map(bytes), min_size=1, max_size=4)
quick = settings(max_examples=25)


def new_log(disk):
    segments = Segments(disk, SEGMENT_BYTES)
    truncate_tail(segments, 0, 0)
    return CommitLog(segments, Identity("me"), ORIGIN, [])


def append(log, payloads, term=1):
    return [log.append_new(term, COMMANDS, [payload]) for payload in payloads]


def commit(log):
    if (work := log.next_round()) is not None:
        log.perform(work)
        log.finish(work)


def written(early, late):
    """Return a disk on which all is synced, but the watermark knows only of the early entries."""
    log = new_log(disk := MemoryDisk())
    entries = append(log, early)
    commit(log)
    log.watermark.sync()
    known_end = log.last.end
    entries += append(log, late)
    commit(log)
    log.watermark.set(known_end)
    return disk, entries, known_end


def recover(disk):
    segments = Segments(disk, SEGMENT_BYTES)
    tail = read_tail(segments, ORIGIN)
    return [segments.read(entry.address, entry.end - entry.address) for entry in tail.entries], tail


def records(entries):
    return [entry.record for entry in entries]


def check_damage_at(address, disk, entries, known_end):
    found, tail = recover(disk)
    assert found == records(entry for entry in entries if entry.end <= address)
    assert tail.verdict is (Verdict.LOST if tail.end < known_end else Verdict.TORN)


@quick
@given(payloads, payloads, st.integers(0, 7))
@example([FILLS_A_SEGMENT], [FILLS_A_SEGMENT, b""], 0)
def test_a_flipped_bit_at_any_place_is_noticed(early, late, first_bit):
    disk, entries, known_end = written(early, late)
    for address in range(entries[-1].end):
        bit = (first_bit + address) % 8
        disk.flip_bit(address, SEGMENT_BYTES, bit)
        check_damage_at(address, disk, entries, known_end)
        disk.flip_bit(address, SEGMENT_BYTES, bit)
    assert recover(disk)[1].verdict is Verdict.CLEAN


@quick
@given(payloads, payloads, st.booleans())
@example([FILLS_A_SEGMENT], [FILLS_A_SEGMENT, b""], True)
@example([FILLS_A_SEGMENT], [FILLS_A_SEGMENT, b""], False)
def test_a_cut_at_any_place_is_noticed(early, late, later_files_stay):
    disk, entries, known_end = written(early, late)
    for address in reversed(range(entries[-1].end)):
        name, _ = disk.segment_at(address, SEGMENT_BYTES)
        if not later_files_stay:
            disk.files = {n: file for n, file in disk.files.items() if n <= name or n == WATERMARK_FILE}
        whole = bytearray(disk.files[name].data)
        disk.cut_file(address, SEGMENT_BYTES)
        check_damage_at(address, disk, entries, known_end)
        disk.files[name].data = whole


@quick
@given(payloads, payloads, st.integers(0, 4), st.integers())
def test_a_power_cut_at_any_step_of_a_round_keeps_what_was_synced(old, new, dropped, seed):
    """The round may also replace the last entries. A second power cut comes in the middle of recovery."""
    rng = Random(seed)
    for step in count():
        log = new_log(disk := MemoryDisk())
        before = append(log, old)
        commit(log)
        kept = before[: max(0, len(before) - dropped)]
        log.truncate_after(len(kept))
        after = kept + append(log, new, term=2)
        disk.steps_left = step
        with suppress(Crash):
            commit(log)
        finished = disk.steps_left is not None
        disk.steps_left = None
        disk.lose_power(rng)
        found, tail = recover(disk)
        assert tail.verdict is not Verdict.LOST
        assert found in (records(before)[: len(found)], records(after)[: len(found)])
        assert len(found) >= len(kept)
        assert not finished or (found, tail.verdict) == (records(after), Verdict.CLEAN)

        disk.steps_left = rng.randrange(12)
        with suppress(Crash):
            truncate_tail(Segments(disk, SEGMENT_BYTES), 0, tail.end)
        disk.steps_left = None
        disk.lose_power(rng)
        assert recover(disk)[0] == found
        truncate_tail(Segments(disk, SEGMENT_BYTES), 0, tail.end)
        disk.lose_power(rng)
        assert recover(disk) == (found, tail._replace(verdict=Verdict.CLEAN))
        if finished:
            break


def test_a_missing_file_before_another_is_noticed():
    disk, entries, known_end = written([FILLS_A_SEGMENT], [FILLS_A_SEGMENT, b""])
    disk.remove(disk.segment_at(known_end, SEGMENT_BYTES)[0])
    check_damage_at(known_end, disk, entries, known_end)


def test_an_unreadable_end_is_not_taken_for_a_clean_one():
    disk, entries, known_end = written([FILLS_A_SEGMENT], [b"acknowledged"])
    disk.files[disk.segment_at(known_end, SEGMENT_BYTES)[0]].read = Mock(side_effect=OSError(errno.EIO, "I/O error"))
    check_damage_at(known_end, disk, entries, known_end)


@pytest.mark.parametrize("spoil", [lambda path: path.unlink(), lambda path: path.write_bytes(b"\1" * 32)])
def test_on_real_files_an_unreadable_watermark_raises_doubt_and_loses_nothing(tmp_path, spoil):
    log = new_log(disk := Disk(tmp_path))
    entries = append(log, [b"one", bytes(300), b"three"])
    commit(log)
    log.close()
    assert recover(disk)[1].verdict is Verdict.CLEAN
    spoil(tmp_path / WATERMARK_FILE)
    found, tail = recover(disk)
    assert (found, tail.verdict) == (records(entries), Verdict.TORN)
