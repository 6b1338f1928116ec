"""Long work in short time slices, between which the broker does everything else."""

from collections.abc import AsyncGenerator, Callable, Iterable
from itertools import islice
from typing import TypeVar

import trio

from mqcluster.protocol.util.clock import current_clock
from mqcluster.replication.heartbeat_priority import HeartbeatPriority

Row = TypeVar("Row")
Key = TypeVar("Key")

SLICE_S = 0.0003
PAGE_ROWS = 50
UNHURRIED_REST_FACTOR = 2
_LONGEST_REST_S = 0.02
_UNHURRIED_S = 1.0


class TimeSlices:
    """Times one piece of long work, and yields to other tasks whenever its slice is over."""

    def __init__(self, heartbeats: HeartbeatPriority) -> None:
        self.slice_s = SLICE_S
        self.rest_factor = 0  # a rest is this many times as long as the slice before it
        self.worked_s = 0.0
        self._clock = current_clock()
        self._heartbeats = heartbeats
        self._began_at = self._clock.monotonic()

    @property
    def is_over(self) -> bool:
        return self._clock.monotonic() - self._began_at > self.slice_s

    async def rest(self) -> None:
        worked_s = self._clock.monotonic() - self._began_at
        self.worked_s += worked_s
        await trio.sleep(min(worked_s * self.rest_factor, _LONGEST_REST_S))
        await self._heartbeats.yield_to_heartbeats()
        self._began_at = self._clock.monotonic()

    async def yield_if_over(self) -> None:
        if self.is_over:
            await self.rest()

    async def paged(
        self, scan: Callable[[Key], Iterable[Row]], start: Key, key_after: Callable[[Row], Key]
    ) -> AsyncGenerator[Row, None]:
        """Yield a scan's rows. It is read in pages, since a scan of the state cannot be held open between slices."""
        while page := list(islice(scan(start), PAGE_ROWS)):
            for row in page:
                if self.is_over:
                    await self.rest()
                yield row
            start = key_after(page[-1])


class UnhurriedSlices(TimeSlices):
    """Times one round of routine work. It sleeps between the slices, or each step of a send would wait behind one.

    A round that lasts long stops sleeping, so that the work keeps up with any steady load.
    """

    def __init__(self, heartbeats: HeartbeatPriority) -> None:
        super().__init__(heartbeats)
        self._hurry_at = self._clock.monotonic() + _UNHURRIED_S

    async def rest(self) -> None:
        self.rest_factor = UNHURRIED_REST_FACTOR if self._clock.monotonic() < self._hurry_at else 0
        await super().rest()
