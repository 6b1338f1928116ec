"""How much of its disk the log may take, and waiting out a full one."""

import logging
from collections.abc import Callable
from typing import Any, TypeVar

import trio

from mqcluster.protocol.limits import MIB
from mqcluster.storage.disk import Disk, NoSpace
from mqcluster.storage.leaves import StateFull
from mqcluster.storage.segments import Segments

logger = logging.getLogger("mqcluster.storage")

SPACE_POLL_S = 0.2
# The log leaves this much of the disk for the state store.
STATE_RESERVE_BYTES = 64 * MIB

T = TypeVar("T")


def can_start_segment(segments: Segments) -> bool:
    segment_bytes = segments.segment_bytes
    return segments.disk.free_bytes() >= segment_bytes + STATE_RESERVE_BYTES or segments.ready_bytes() == segment_bytes


def log_limit(segments: Segments, end: int, free_bytes: int) -> int:
    """Return an address up to which a log that ends at `end` can be written.

    Free space comes in whole segments, so up to one of it is of no use. That one is always left out, or a small growth
    of another file could take a whole segment off the limit.
    """
    segment_bytes = segments.segment_bytes
    allocated_end = end + -end % segment_bytes + segments.spare_bytes()
    return allocated_end + max(0, free_bytes - STATE_RESERVE_BYTES - segment_bytes)


def report_full(disk: Disk) -> None:
    logger.error("the disk of %s is full; the log waits for space", disk.path)


async def run_with_space(disk: Disk, work: Callable[..., T], *args: Any) -> T:
    """Run `work` on a thread, again and again for as long as it cannot allocate a file or grow the state store."""
    reported = False
    while True:
        try:
            return await trio.to_thread.run_sync(work, *args)
        except (NoSpace, StateFull):
            if not reported:
                report_full(disk)
                reported = True
        await trio.sleep(SPACE_POLL_S)
