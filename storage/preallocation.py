"""Allocates the log's next segment before it is needed.

On some file systems that takes a few hundred milliseconds, for which every send would wait.
"""

import logging

import trio

from mqcluster.protocol.limits import MIB
from mqcluster.storage.segments import FRESH_FILE, Segments
from mqcluster.storage.space import STATE_RESERVE_BYTES

logger = logging.getLogger("mqcluster.storage")

_STEP_BYTES = 4 * MIB
# A log that is less far into its segment than this share takes no space for the next.
_BEGIN_AT = 1 / 8


class Preallocator:
    """Makes the fresh file. Without one the writer allocates a segment itself, so a failure here loses nothing."""

    def __init__(self, segments: Segments) -> None:
        self._segments = segments
        self._next_at = segments.segment_bytes * _BEGIN_AT  # an address
        self._wanted = trio.Event()

    def note_end(self, end: int) -> None:
        """Call it as the log grows."""
        if end >= self._next_at:
            segment_bytes = self._segments.segment_bytes
            start = end - end % segment_bytes
            self._next_at = start + segment_bytes * _BEGIN_AT
            if end >= self._next_at:
                self._next_at += segment_bytes
                self._wanted.set()

    async def run(self) -> None:
        disk = self._segments.disk
        await trio.to_thread.run_sync(disk.remove, FRESH_FILE)  # a stop may have left a part of one
        while True:
            await self._wanted.wait()
            self._wanted = trio.Event()
            try:
                await trio.to_thread.run_sync(self._allocate)
            except OSError as error:
                logger.debug("cannot allocate a segment ahead: %s", error.strerror)
                await trio.to_thread.run_sync(disk.remove, FRESH_FILE)

    def _allocate(self) -> None:
        """The writer takes the file as soon as it has its full size. It grows in steps, so its space can be counted."""
        segments = self._segments
        size_bytes = segments.segment_bytes
        if segments.ready_bytes() or segments.disk.free_bytes() < size_bytes + STATE_RESERVE_BYTES:
            return
        with segments.disk.open(FRESH_FILE, writable=True) as file:
            for end in range(_STEP_BYTES, size_bytes + _STEP_BYTES, _STEP_BYTES):
                file.allocate(min(end, size_bytes))
            file.sync()
