"""Making the disk hold what a data directory reads as, before anything rests on it.

When Linux cannot write a page, it reports that once, marks the page clean and may keep it in the cache. So after a
restart the bytes read back and a sync succeeds, but they are gone at the next power cut or eviction. Dropping the cache
is only advice, which passes over a page that is mapped or otherwise in use. So whatever an earlier process may have
failed to sync is written again.

| File                       | What is written again                      | Why no more                                |
|----------------------------|--------------------------------------------|--------------------------------------------|
| Identity, watermark        | All                                        |                                            |
| The log                    | The records after the watermark            | The watermark moves only after a sync      |
| A segment with a copy note | All                                        | Only a copy writes before the watermark    |
| The state store            | Both files, unless its WAL is empty        | The WAL is emptied only after a sync       |
| The spent segment          | Nothing                                    | It is wiped again from its start           |
| The look-up index          | Nothing                                    | A file that fails its checksums is remade  |
"""

import sys
from contextlib import suppress

from mqcluster.storage.disk import Disk
from mqcluster.storage.identity import IDENTITY_FILE
from mqcluster.storage.leaves import STATE_FILE, WAL_FILE
from mqcluster.storage.records import LogDamaged
from mqcluster.storage.segments import Segments, segment_name
from mqcluster.storage.watermark import WATERMARK_FILE, read_watermark

# An empty file beside a segment that is being copied into. It need last only as long as the cache, so it is not synced.
COPY_NOTE_SUFFIX = ".copying"


def rewrite_unsynced(segments: Segments) -> None:
    """Nothing else may have the directory's files open. What they read as does not change."""
    disk = segments.disk
    _rewrite(disk, IDENTITY_FILE)
    _rewrite(disk, WATERMARK_FILE)
    _rewrite_tail(segments)
    _rewrite_copies(disk)
    _rewrite_state(disk)


def _rewrite_tail(segments: Segments) -> None:
    disk = segments.disk
    starts = segments.starts()
    synced_end = read_watermark(disk)
    if synced_end is None:
        if starts:  # each file is synced before the next one is begun
            _rewrite(disk, segment_name(starts[-1]))
        return
    end = synced_end
    with suppress(LogDamaged):
        for entry in segments.scan(synced_end, sys.maxsize):
            end = entry.end
    for start, offset, length in segments.spans(synced_end, end - synced_end):
        _rewrite(disk, segment_name(start), offset, offset + length)


def _rewrite_copies(disk: Disk) -> None:
    for name in disk.names():
        if name.endswith(COPY_NOTE_SUFFIX):
            _rewrite(disk, name.removesuffix(COPY_NOTE_SUFFIX))
            disk.remove(name)


def _rewrite_state(disk: Disk) -> None:
    if WAL_FILE in disk.names():
        with disk.open(WAL_FILE) as wal:
            unfinished = wal.size() > 0
        if unfinished:
            _rewrite(disk, WAL_FILE)
            _rewrite(disk, STATE_FILE)


def _rewrite(disk: Disk, name: str, offset: int = 0, end: int = sys.maxsize) -> None:
    if name in disk.names():
        with disk.open(name, writable=True) as file:
            file.rewrite(offset, end)
            file.sync()
