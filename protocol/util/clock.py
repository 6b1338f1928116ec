"""The one place where mqcluster reads the time.

A broker or a client is given its clock by being started inside `use_clock`, and has the system's otherwise. Every
task that it starts inherits that clock. A thread does not, so an object that other threads use keeps the clock that
was current when it was made.

Trio's sleeps and deadlines follow the clock too, if `Clock.run` started the event loop.
"""

import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import trio


class Clock:
    """Monotonic and wall time, both in seconds. Any thread may read it."""

    def __init__(
        self,
        *,
        monotonic: Callable[[], float] = time.monotonic,  # noqa: TID251
        wall: Callable[[], float] = time.time,  # noqa: TID251
        for_trio: "trio.abc.Clock | None" = None,
    ) -> None:
        # These are attributes and not methods, so that reading the system's clock costs no call in Python.
        self.monotonic = monotonic
        self.wall = wall  # since 1970
        self._for_trio = for_trio

    def wall_ms(self) -> int:
        return int(self.wall() * 1000)

    def now(self) -> datetime:
        return datetime.fromtimestamp(self.wall(), UTC)

    def run(self, main: Callable[[], Awaitable[object]]) -> None:
        """Run an event loop on this clock. It is for a new thread, which would otherwise have the system's."""
        import trio  # late, since `mqcluster --help` reads a clock but needs no event loop

        with use_clock(self):
            trio.run(main, clock=self._for_trio)


SYSTEM_CLOCK = Clock()

_current = ContextVar("clock", default=SYSTEM_CLOCK)


def current_clock() -> Clock:
    return _current.get()


@contextmanager
def use_clock(clock: Clock) -> Iterator[None]:
    """Give a clock to every broker and client that is started in the block."""
    token = _current.set(clock)
    try:
        yield
    finally:
        _current.reset(token)
