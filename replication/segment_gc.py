"""Gives a replica's disk space back once a new log start is in its checkpoint, and no reader is left before it."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager

import trio

from mqcluster.protocol.limits import MIB
from mqcluster.storage.log import CommitLog
from mqcluster.storage.recycling import SPENT_FILE, WIPE_STEP_BYTES, free_before, wipe_spent
from mqcluster.storage.state import Store

logger = logging.getLogger("mqcluster.replication")

_PERIOD_S = 0.25
_WIPE_BYTES_PER_S = 64 * MIB


class SegmentCollector:
    """Frees the segment files before the log's start, and wipes one of them to be used again."""

    def __init__(self, log: CommitLog, store: Store, files_lock: trio.Lock) -> None:
        self._log = log
        self._store = store
        self._files_lock = files_lock
        self._pins: Counter[int] = Counter()
        self._wiping = False

    @contextmanager
    def keeping(self, address: int) -> Iterator[None]:
        """Keep the log from `address` on for the length of the block."""
        self._pins[address] += 1
        try:
            yield
        finally:
            self._pins[address] -= 1
            if not self._pins[address]:
                del self._pins[address]

    async def run(self) -> None:
        log = self._log
        freed_files = -1
        async with trio.open_nursery() as nursery:
            while True:
                log.log_start = max(log.log_start, min([self._store.checkpointed_log_start, *self._pins]))
                files = log.log_start // log.segments.segment_bytes
                if files > freed_files:
                    freed_files = files
                    async with self._files_lock:
                        wiping = self._wiping
                        spent = await trio.to_thread.run_sync(self._free, log.log_start, wiping)
                    if spent and not wiping:
                        self._wiping = True
                        nursery.start_soon(self._wipe)
                await trio.sleep(_PERIOD_S)

    def _free(self, log_start: int, wiping: bool) -> bool:
        return free_before(self._log.segments, log_start, keep_one=not wiping)

    async def _wipe(self) -> None:
        segments = self._log.segments
        try:
            with closing(wipe_spent(segments)) as steps:
                while await trio.to_thread.run_sync(next, steps, 0):  # noqa: ASYNC110 - it limits the rate
                    await trio.sleep(WIPE_STEP_BYTES / _WIPE_BYTES_PER_S)
        except OSError as error:  # the file holds nothing, so the log is none the worse
            logger.warning("cannot wipe a freed segment: %s", error.strerror)
            await trio.to_thread.run_sync(segments.disk.remove, SPENT_FILE)
        self._wiping = False
