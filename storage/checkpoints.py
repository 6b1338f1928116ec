"""Checkpoints the state store in the background, often enough to keep memory and restarts small."""

import logging
import math

import trio

from mqcluster.protocol.errors import BrokerFailed
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.util.tasks import Alarm, Signal
from mqcluster.storage.leaves import StateFull
from mqcluster.storage.log import CommitLog
from mqcluster.storage.space import SPACE_POLL_S
from mqcluster.storage.state import Changes, Store

logger = logging.getLogger("mqcluster.storage")

_PERIOD_S = 1.0
_LOG_BYTES = 128 * MIB
_ROWS = 10_000
# Rows that lie apart cost a leaf each, so such a checkpoint takes about as long for many as for few. After a long one,
# the next waits this many times as long, but not beyond so many rows or seconds.
_REST_FACTOR = 4
_ROWS_IN_A_REST = 40_000
_LONGEST_REST_S = 5.0
# Applying pauses here, until the checkpoint under way is done.
_MAX_ROWS = 50_000


class Checkpointer:
    """Writes a checkpoint every second, or sooner when many rows have changed or much of the log has been applied."""

    def __init__(self, log: CommitLog, store: Store) -> None:
        self._log = log
        self._store = store
        self._alarm = Alarm()
        self._saved = Signal()
        self._rest_until = -math.inf

    def has_room(self) -> bool:
        """Tell whether another entry may be applied, and bring the next checkpoint forward if need be."""
        rows = self._store.unsaved_rows
        if rows > _ROWS_IN_A_REST or self._log.applied.end - self._store.checkpointed.end > _LOG_BYTES:
            self._alarm.ring_by(0)
        elif rows > _ROWS:
            self._alarm.ring_by(self._rest_until)
        return rows < _MAX_ROWS

    async def catch_up(self) -> None:
        """Wait until a checkpoint holds all that is applied now."""
        index = self._log.applied.index
        while self._store.checkpointed.index < index:
            self._alarm.ring_by(0)
            await self._saved.wait()

    async def run(self) -> None:
        while True:
            await self._alarm.sleep_until(max(trio.current_time() + _PERIOD_S, self._rest_until))
            started_at = trio.current_time()
            has_many_rows = self._store.unsaved_rows > _ROWS // 2
            await self.checkpoint()
            if has_many_rows:  # or else it was the disk that took the time
                now = trio.current_time()
                self._rest_until = now + min((now - started_at) * _REST_FACTOR, _LONGEST_REST_S)

    async def checkpoint(self) -> None:
        """Write one, and wait for space if the disk is full."""
        if self._log.applied.index > self._store.checkpointed.index:
            await trio.lowlevel.checkpoint_if_cancelled()
            frozen = self._store.begin_checkpoint(self._log.applied.mark)
            if not await self._try_to_write(frozen):
                logger.error("the disk of %s is full; a checkpoint waits for space", self._log.segments.disk.path)
                while not await self._try_to_write(frozen):  # noqa: ASYNC110 - no event says that space is free
                    await trio.sleep(SPACE_POLL_S)
            self._store.end_checkpoint()
            self._alarm = Alarm()
            self._saved.fire()

    async def _try_to_write(self, frozen: Changes) -> bool:
        try:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(self._write, frozen)
        except StateFull:
            return False
        return True

    def _write(self, frozen: Changes) -> None:
        self._store.write_checkpoint(frozen)
        try:
            self._log.watermark.sync()
        except OSError as error:
            raise BrokerFailed(
                f"cannot sync {self._log.segments.disk.path}: {error.strerror}. "
                "Check the disk, and start the broker again."
            ) from None
