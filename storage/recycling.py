"""Frees the segments before the log's start, and keeps one of them to be used again.

Recovery takes zeros for the log's end, so a file is wiped before it becomes the spare. Writing into blocks that
exist also makes each later sync cheaper. The wiping is paced, and a log that outruns it allocates new files.
"""

from collections.abc import Generator

from mqcluster.protocol.limits import MIB
from mqcluster.storage.holes import THINNED_FILE
from mqcluster.storage.segments import SPARE_FILE, Segments, segment_name

SPENT_FILE = "spent"  # a freed segment that has yet to be wiped
WIPE_STEP_BYTES = MIB


def free_before(segments: Segments, log_start: int, *, keep_one: bool = True) -> bool:
    """Take away the files that end at or before `log_start`. Return whether a spent one waits to be wiped."""
    disk = segments.disk
    kept = {SPENT_FILE, SPARE_FILE}.intersection(disk.names())
    freed = [start for start in segments.starts() if start + segments.segment_bytes <= log_start]
    for start in freed:
        if keep_one and not kept and segments.is_whole(start) and not _has_holes(segments, start):
            disk.rename(segment_name(start), SPENT_FILE)
            kept.add(SPENT_FILE)
        else:
            disk.remove(segment_name(start))
    if freed:
        disk.sync()
    return SPENT_FILE in kept


def _has_holes(segments: Segments, start: int) -> bool:
    """Wiping such a file would take back the space that it has given up."""
    return segments.allocated_bytes(start) < segments.segment_bytes and THINNED_FILE in segments.disk.names()


def wipe_spent(segments: Segments) -> Generator[int, None, None]:
    """Turn the spent file into the spare. It yields the bytes wiped so far after each step, which blocks."""
    disk = segments.disk
    size_bytes = segments.segment_bytes
    with disk.open(SPENT_FILE, writable=True) as file:
        for offset in range(0, size_bytes, WIPE_STEP_BYTES):
            file.write(offset, bytes(min(WIPE_STEP_BYTES, size_bytes - offset)))
            file.sync()
            yield offset + WIPE_STEP_BYTES
    disk.rename(SPENT_FILE, SPARE_FILE)
