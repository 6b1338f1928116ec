from contextlib import closing

import pytest
from support import until

from mqcluster.protocol.limits import MIB
from mqcluster.protocol.util.tasks import background
from mqcluster.storage.disk import Disk, File
from mqcluster.storage.preallocation import Preallocator
from mqcluster.storage.segments import FRESH_FILE, Segments, segment_name
from mqcluster.storage.space import can_start_segment, log_limit

SEGMENT_BYTES = 6 * MIB


@pytest.fixture
def segments(tmp_path):
    with closing(Segments(Disk(tmp_path), SEGMENT_BYTES)) as segments:
        segments.write(0, b"first")
        yield segments


async def test_the_next_segment_needs_no_allocation_and_its_space_is_not_lost_to_the_log(segments, monkeypatch):
    free_bytes = 1000 * MIB
    limit = log_limit(segments, MIB, free_bytes)
    preallocator = Preallocator(segments)
    async with background() as nursery:
        nursery.start_soon(preallocator.run)
        preallocator.note_end(MIB)
        await until(lambda: segments.ready_bytes() == SEGMENT_BYTES)
    assert log_limit(segments, MIB, free_bytes - SEGMENT_BYTES) == limit
    monkeypatch.setattr(Disk, "free_bytes", lambda disk: 0)
    monkeypatch.delattr(File, "allocate")
    assert can_start_segment(segments)
    segments.write(SEGMENT_BYTES, b"second")
    assert segments.read(SEGMENT_BYTES, 8) == b"second\0\0"
    assert segments.disk.names() == [segment_name(0), segment_name(SEGMENT_BYTES)]


def test_a_fresh_file_that_is_still_growing_is_not_taken(segments, tmp_path):
    (tmp_path / FRESH_FILE).write_bytes(bytes(MIB))
    segments.write(SEGMENT_BYTES, b"second")
    assert FRESH_FILE in segments.disk.names()
