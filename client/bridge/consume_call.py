"""The state that the workers of one bridged `consume` share, and the ways in which it ends."""

from functools import partial

from mqcluster.client.bridge.trio_thread import INTERRUPTED_DRAIN_S, Bridge, Job, RemoteBlock
from mqcluster.client.consumer.hand_off import HandlerPool, open_handler_pool
from mqcluster.client.consumer.options import DrainLimits, Reading
from mqcluster.client.consumer.termination import end_now


class ConsumeCall:
    """One call of `consume`. Whatever ends a worker ends them all, once their handlers have finished."""

    def __init__(self, bridge: Bridge, reading: Reading, group: str, concurrency: int, limits: DrainLimits) -> None:
        self._bridge = bridge
        self._limits = limits
        self._drain_s = limits.otherwise_s
        self._error: BaseException | None = None
        open_pool = partial(open_handler_pool, reading, group, concurrency, self._current_drain_s)
        self.block: RemoteBlock[HandlerPool] = RemoteBlock(bridge, open_pool, runs_handlers=True)

    @property
    def pool(self) -> HandlerPool:
        """Where the workers get their messages, once the block is open."""
        return self.block.opened.value

    def _current_drain_s(self) -> float:
        return min(self._drain_s, INTERRUPTED_DRAIN_S) if self._bridge.interrupted else self._drain_s

    def refill(self) -> Job[bool]:
        """Ask for more messages. False means that the workers should end."""
        return self._bridge.call(self.pool.refill)

    def stop(self, error: BaseException | None = None) -> Job[None]:
        """Drain and leave the group. `raise_error` will raise the first error that is given."""
        if error is not None:
            self._drain_s = min(self._drain_s, self._limits.otherwise_s)
        if isinstance(error, KeyboardInterrupt):
            self._drain_s = min(self._drain_s, INTERRUPTED_DRAIN_S)
        if not self.block.closed.done:
            self._error = self._error or error
        return self.block.release(error)

    def terminate(self) -> None:
        """Drain after SIGTERM. If a handler still holds the main thread after that, the signal is sent again."""
        self._drain_s = self._limits.after_sigterm_s
        self.block.release().watch(self._terminate_if_busy)

    def _terminate_if_busy(self) -> None:
        opened = self.block.opened
        if opened.done and opened.error is None and self.pool.is_busy:
            end_now()

    def raise_error(self) -> None:
        if error := self.block.closed.error or self._error:
            raise error
