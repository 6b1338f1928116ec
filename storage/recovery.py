"""Reading the end of the log after a stop, and judging it.

| After the last good record          | Verdict | Why                                                   |
|-------------------------------------|---------|-------------------------------------------------------|
| The watermark is further on         | LOST    | Synced entries are gone, and may have been promised.  |
| Other bytes than zeros; a short,    | TORN    | Most likely a write that a crash interrupted, but it  |
| missing, unreadable or later file;  |         | could be damage to one that was synced.               |
| or an unreadable watermark          |         |                                                       |
| Zeros                               | CLEAN   |                                                       |
"""

import enum
import sys
from typing import NamedTuple

from mqcluster.protocol.limits import MIB
from mqcluster.storage.records import MEMBERS, Entry, LogDamaged, Mark
from mqcluster.storage.segments import Segments
from mqcluster.storage.watermark import read_watermark, reset_watermark


class Verdict(enum.Enum):
    """How the log ends. The table above says what each means."""

    CLEAN = enum.auto()
    TORN = enum.auto()
    LOST = enum.auto()


class Tail(NamedTuple):
    """What recovery finds after the checkpoint."""

    entries: list[Entry]  # the good ones; only membership entries keep their bytes
    end: int
    verdict: Verdict


def read_tail(segments: Segments, checkpoint: Mark) -> Tail:
    """Read the entries after the state store's checkpoint. It changes nothing."""
    entries: list[Entry] = []
    last = checkpoint
    try:
        for entry in segments.scan(checkpoint.end, sys.maxsize):
            if entry.index != last.index + 1 or entry.term < last.term:
                break
            record = bytes(entry.record or b"") if entry.kind == MEMBERS else None
            entries.append(entry._replace(record=record))
            last = entry.mark
    except LogDamaged:
        pass
    return Tail(entries, last.end, _judge(segments, last.end))


def _judge(segments: Segments, end: int) -> Verdict:
    durable_end = read_watermark(segments.disk)
    if durable_end is not None and durable_end > end:
        return Verdict.LOST
    return Verdict.CLEAN if durable_end is not None and _is_blank_from(segments, end) else Verdict.TORN


def _is_blank_from(segments: Segments, end: int) -> bool:
    """Tell whether `end` is in the last file or at its very end, with only zeros after it."""
    left_bytes = max((start + segments.segment_bytes for start in segments.starts()), default=0) - end
    if not 0 < left_bytes <= segments.segment_bytes:
        return left_bytes == 0
    size_bytes = min(left_bytes, MIB)
    return segments.is_whole(end) and segments.read(end, size_bytes) == bytes(size_bytes)


def truncate_tail(segments: Segments, checkpoint_end: int, end: int) -> None:
    """Make the log end durably at `end`. This erases any sign of a torn write, so save the standing first."""
    segments.sync_range(checkpoint_end, end)
    reset_watermark(segments.disk, end)
    segments.erase_from(end)
