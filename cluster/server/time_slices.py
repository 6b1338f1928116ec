"""Long work in short turns, between which the broker does everything else."""

from collections.abc import AsyncIterator, Callable, Iterable
from itertools import islice
from time import monotonic
from typing import TypeVar

import trio

from mqcluster.replication.node import Node

T = TypeVar("T")
K = TypeVar("K")

TURN_S = 0.0003
PAGE_ROWS = 50
_LONGEST_REST_S = 0.02


class TimeSlices:
    def __init__(self, node: Node) -> None:
        self.turn_s = TURN_S
        self.rest_factor = 0  # a rest is this many times as long as the turn before it
        self.worked_s = 0.0
        self._node, self._began_at = node, monotonic()

    @property
    def is_over(self) -> bool:
        return monotonic() - self._began_at > self.turn_s

    async def rest(self) -> None:
        self.worked_s += (worked_s := monotonic() - self._began_at)
        await trio.sleep(min(worked_s * self.rest_factor, _LONGEST_REST_S))
        await self._node.yield_to_heartbeats()
        self._began_at = monotonic()

    async def yield_if_over(self) -> None:
        if self.is_over:
            await self.rest()

    async def paged(self, scan: Callable[[K], Iterable[T]], start: K, after: Callable[[T], K]) -> AsyncIterator[T]:
        """A scan of the state cannot be held open between turns."""
        while page := list(islice(scan(start), PAGE_ROWS)):
            for row in page:
                if self.is_over:
                    await self.rest()
                yield row
            start = after(page[-1])
