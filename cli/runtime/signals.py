"""Ending a command on SIGINT or SIGTERM, at once or when the work in hand is done."""

import signal
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import trio

from mqcluster.protocol.util.tasks import background

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Drain:
    """Lets the work in hand finish after a SIGTERM."""

    def __init__(self, limit_s: float) -> None:
        self._limit_s = limit_s
        self.begun = False
        self.finished = False  # it began, and the work ended in time
        self._scope: trio.CancelScope | None = None  # of the block that `allowed` is running
        self._stop_taking: Callable[[], None] = lambda: None

    @contextmanager
    def allowed(self, stop_taking: Callable[[], None] = lambda: None) -> Iterator[None]:
        """In this block, the first SIGTERM calls `stop_taking`, and cancels the block only some time later."""
        with trio.CancelScope() as scope:
            self._scope = scope
            self._stop_taking = stop_taking
            try:
                yield
                self.finished = self.begun
            finally:
                self._scope = None

    def begin(self) -> bool:
        """Return False if there is nothing to wait for, or if it has been asked before."""
        if self.begun or self._scope is None:
            return False
        self.begun = True
        self._scope.deadline = trio.current_time() + self._limit_s
        self._stop_taking()
        return True


@asynccontextmanager
async def until_signalled(drain: Drain | None = None) -> AsyncIterator[trio.CancelScope]:
    """Cancel the block on SIGINT or SIGTERM. The scope's `cancelled_caught` tells whether that happened."""
    scope = trio.CancelScope()

    async def watch(signals: AsyncIterator[int]) -> None:
        async for number in signals:
            is_draining = number == signal.SIGTERM and drain is not None and drain.begin()
            if not is_draining:
                scope.cancel()

    with trio.open_signal_receiver(*STOP_SIGNALS) as signals:
        async with background() as nursery:
            nursery.start_soon(watch, signals)
            with scope:
                yield scope
