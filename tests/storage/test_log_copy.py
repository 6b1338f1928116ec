"""Copying a log that has gaps, from one peer and then from another."""

from contextlib import closing

import pytest

from mqcluster.storage.disk import Disk
from mqcluster.storage.gaps import Gaps
from mqcluster.storage.records import COMMANDS, HEADER, make_entry
from mqcluster.storage.segments import Segments
from mqcluster.storage.snapshot_writer import LogCopy

RECORD_BYTES = 10_000
SEGMENT_BYTES = 32 * 1024
RECORDS = [
    make_entry(number * RECORD_BYTES, number + 1, 1, COMMANDS, [b"x" * (RECORD_BYTES - HEADER.size)])
    for number in range(20)
]
EARLIER = Gaps.of([number * RECORD_BYTES for number in (0, 1, 3, 4)])
LATER = EARLIER.plus([number * RECORD_BYTES for number in (5, 11, 15, 17)])


def copy_until(copy, gaps, end):
    """Return how many records that took."""
    copy.begin(gaps)
    count = 0
    while copy.address < end:
        copy.store(RECORDS[copy.address // RECORD_BYTES].record)
        count += 1
    return count


@pytest.mark.parametrize(("first", "second", "records"), [(EARLIER, LATER, 5), (LATER, EARLIER, 18)])
def test_a_copy_goes_on_only_if_it_lacks_nothing_that_the_next_peer_keeps(tmp_path, first, second, records):
    with closing(Segments(Disk(tmp_path), SEGMENT_BYTES)) as segments:
        copy = LogCopy(segments)
        copy_until(copy, first, RECORDS[13].address)
        copied = copy_until(copy, second, RECORDS[-1].end)
        copy.finish(RECORDS[-1].end)
        kept = [entry.index for run in second.kept(0, RECORDS[-1].end) for entry in segments.scan(run.start, run.stop)]
    assert kept == [entry.index for entry in RECORDS if entry.address not in second]
    assert copied == records
