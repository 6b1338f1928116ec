"""Making an admin request of every broker group."""

import secrets
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

import trio

from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.cluster import Cluster, on_each
from mqcluster.protocol.errors import Error, NotFound, UnknownOutcome

T = TypeVar("T")


class AdminBase:
    def __init__(self, cluster: Cluster, timeout_s: float) -> None:
        self._cluster, self._timeout_s = cluster, timeout_s

    def _deadline(self) -> float:
        return trio.current_time() + self._timeout_s

    async def _groups(self) -> list[BrokerGroup]:
        return await self._cluster.find_groups(self._deadline())

    async def _call(self, group: BrokerGroup, op: int, *arguments: Any, writes: bool = False) -> Any:
        return await group.call(op, *arguments, deadline=self._deadline(), writes=writes)

    async def _change(self, group: BrokerGroup, op: int, *arguments: Any) -> Any:
        """Make a request that takes effect once, though a failover may make the client repeat it."""
        return await self._call(group, op, *arguments, secrets.token_hex(16), writes=True)

    async def _call_in_full(self, group: BrokerGroup, op: int, *arguments: Any) -> tuple[Any, memoryview]:
        return await group.call_in_full(op, *arguments, deadline=self._deadline())

    async def _pages(self, group: BrokerGroup, op: int, key: Callable[[Any], str]) -> list[Any]:
        rows: list[Any] = []
        while page := await self._call(group, op, key(rows[-1]) if rows else ""):
            rows += page
        return rows

    async def _everywhere(self, op: int, *arguments: Any) -> list[Any]:
        return await on_all(await self._groups(), lambda group: self._call(group, op, *arguments))

    async def _change_everywhere(self, op: int, *arguments: Any) -> list[Any]:
        return await on_all(await self._groups(), lambda group: self._change(group, op, *arguments), writes=True)


async def on_all(
    groups: Iterable[BrokerGroup], act: Callable[[BrokerGroup], Awaitable[T]], *, writes: bool = False
) -> list[T]:
    """Return the results. `NotFound` is an error only if every group says so."""
    results = await on_each(groups, act)
    done = {name: result for name, result in results.items() if not isinstance(result, Error)}
    errors = {name: result for name, result in results.items() if isinstance(result, Error)}
    failed = {name: error for name, error in errors.items() if not isinstance(error, NotFound)}
    if failed and done and writes:
        reasons = " ".join(f"In {name}: {error}" for name, error in failed.items())
        raise UnknownOutcome(
            f"it was done in broker group {', '.join(done)}, but not in {', '.join(failed)}. "
            f"It is safe to repeat, which finishes it. {reasons}"
        )
    if failed or (errors and not done):
        raise next(iter((failed or errors).values()))
    return list(done.values())
