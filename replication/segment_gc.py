"""Gives a replica's disk space back once the log's new gaps are in its checkpoint, and no reader needs them."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from operator import attrgetter

import trio

from mqcluster.protocol.limits import MIB
from mqcluster.protocol.util.supervisor import Part, Supervisor
from mqcluster.storage.gaps import Gaps
from mqcluster.storage.holes import HolePuncher
from mqcluster.storage.log import CommitLog
from mqcluster.storage.recycling import SPENT_FILE, WIPE_STEP_BYTES, free_before, wipe_spent
from mqcluster.storage.state import Store

logger = logging.getLogger("mqcluster.replication")

_PERIOD_S = 0.25
_WIPE_BYTES_PER_S = 64 * MIB


class SegmentCollector:
    """Frees the gaps, and the segment files before the log's start. It wipes one of those to be used again."""

    def __init__(self, log: CommitLog, store: Store, files_lock: trio.Lock, supervisor: Supervisor) -> None:
        self._log = log
        self._store = store
        self._files_lock = files_lock
        self._supervisor = supervisor
        self._holes = HolePuncher(log.segments)
        self._pins: Counter[Gaps] = Counter()
        self._wiping = False

    @property
    def can_punch(self) -> bool:
        """Whether a part of a segment can be freed, as far as is known."""
        return self._holes.can_punch

    @contextmanager
    def keeping(self, gaps: Gaps) -> Iterator[None]:
        """Keep all of the log but these gaps for the length of the block."""
        self._pins[gaps] += 1
        try:
            yield
        finally:
            self._pins[gaps] -= 1
            if not self._pins[gaps]:
                del self._pins[gaps]

    async def run(self) -> None:
        """What could not be freed holds nothing that is needed, so a failure is only logged, and tried again."""
        async with trio.open_nursery() as nursery:
            await self._supervisor.keep_running(Part.FREEING, "freeing disk space", partial(self._keep_up, nursery))

    async def _keep_up(self, nursery: trio.Nursery) -> None:
        log = self._log
        segment_bytes = log.segments.segment_bytes
        freed = None
        while True:
            log.gaps = gaps = min([self._store.checkpointed_gaps, *self._pins], key=attrgetter("size_bytes"))
            end = self._store.checkpointed.end
            # There is more to free when the log's start or its end enters another file, or when the gaps grow.
            freeable = (gaps.log_start // segment_bytes, end // segment_bytes, gaps.size_bytes - gaps.log_start)
            if freeable != freed:
                async with self._files_lock:
                    wiping = self._wiping
                    spent = await trio.to_thread.run_sync(self._free, gaps, end, wiping)
                freed = freeable
                if spent and not wiping:
                    self._wiping = True
                    nursery.start_soon(self._wipe)
            await trio.sleep(_PERIOD_S)

    def _free(self, gaps: Gaps, end: int, wiping: bool) -> bool:
        spent = free_before(self._log.segments, gaps.log_start, keep_one=not wiping)
        self._holes.free_all(gaps, end)
        return spent

    async def _wipe(self) -> None:
        segments = self._log.segments
        try:
            with closing(wipe_spent(segments)) as steps:
                while await trio.to_thread.run_sync(next, steps, 0):  # noqa: ASYNC110 - it limits the rate
                    await trio.sleep(WIPE_STEP_BYTES / _WIPE_BYTES_PER_S)
        except OSError as error:  # the file holds nothing, so the log is none the worse
            self._supervisor.absorb(Part.FREEING, "wiping a freed segment", error)
            remove = partial(trio.to_thread.run_sync, segments.disk.remove, SPENT_FILE)
            await self._supervisor.keep_running(Part.FREEING, "freeing disk space", remove)
        self._wiping = False
