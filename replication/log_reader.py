"""Reading stored messages from the log, and having any damage that a read meets repaired."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar, TypeVarTuple

import trio

from mqcluster.protocol.errors import Unavailable
from mqcluster.protocol.limits import KIB, MIB
from mqcluster.protocol.unpacking import Unpacked
from mqcluster.replication.page_cache import PageCachePolicy
from mqcluster.replication.repair import Repairer
from mqcluster.replication.segment_gc import SegmentCollector
from mqcluster.storage.large_batches import LargeBatches
from mqcluster.storage.log import CommitLog
from mqcluster.storage.queues import Extent, read_extents
from mqcluster.storage.records import LogDamaged
from mqcluster.storage.segments import Segments
from mqcluster.storage.state import Store

# Small reads of what was just written come from the page cache, and cost less than a hop to a thread. What a
# broker wrote past that cache, or before it started, may be only on the disk.
_INLINE_BYTES = 256 * KIB
_RECENT_BYTES = 64 * MIB

T = TypeVar("T")
Args = TypeVarTuple("Args")


class LogReader:
    """Reads applied parts of the log. A read that meets damage waits for the repair, and then tries again."""

    def __init__(self, log: CommitLog, store: Store, segment_gc: SegmentCollector, repairer: Repairer) -> None:
        self.large_batches = LargeBatches()
        self.page_cache = PageCachePolicy()
        self._log = log
        self._store = store
        self._segment_gc = segment_gc
        self._repairer = repairer

    async def read(
        self,
        address: int,
        size_bytes: int,
        read: Callable[[Segments, *Args], T],
        *args: *Args,
        wants_cache: bool = True,
    ) -> T:
        """Call `read(segments, *args)`, which reads about `size_bytes` from `address` on.

        Do not await anything between looking the address up in the state and this call. Retention could truncate the
        log in between. Without `wants_cache`, the read is no reason to keep new records in the page cache.
        """
        while True:
            try:
                return await self.read_once(address, size_bytes, read, *args, wants_cache=wants_cache)
            except LogDamaged as damage:
                if damage.address in self._log.gaps:
                    raise Unavailable("retention cut the log while a read waited for a repair. Try again.") from None
                await self.mend(damage)

    async def read_once(
        self,
        address: int,
        size_bytes: int,
        read: Callable[[Segments, *Args], T],
        *args: *Args,
        wants_cache: bool = True,
    ) -> T:
        """Like `read`, for a caller that cannot wait. It gets `LogDamaged`, and should pass that to `mend`."""
        log = self._log
        if wants_cache:
            self.page_cache.note_read()
        if size_bytes <= _INLINE_BYTES and address >= max(log.cached_from, log.applied.end - _RECENT_BYTES):
            return read(log.segments, *args)
        with self.keeping_log():
            return await trio.to_thread.run_sync(read, log.segments, *args)

    def keeping_log(self) -> AbstractContextManager[None]:
        """Keep all that the state points to now readable for the length of the block."""
        return self._segment_gc.keeping(self._store.gaps)

    async def mend(self, damage: LogDamaged) -> None:
        """Have a record repaired, and wait for that. The repair goes on if the wait is cancelled."""
        await self._repairer.mend(damage)

    async def unpack(self, extent: Extent, columns_bytes: int, first_id: int) -> Unpacked:
        """Read one batch of messages."""

        def read(segments: Segments) -> Unpacked:
            (payload,) = read_extents(segments, [extent])
            return self.large_batches.unpack(extent, payload, columns_bytes, first_id)

        return self.large_batches.find(extent) or await self.read(extent.address, extent.size_bytes, read)
