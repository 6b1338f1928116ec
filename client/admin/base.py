"""Making an admin request of every broker group."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import TypeVar

import trio

from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.cluster import Cluster, on_each
from mqcluster.protocol.errors import Error, NotFound, Unavailable, UnknownOutcome
from mqcluster.protocol.requests.base import Request, Rows
from mqcluster.protocol.requests.topics import ListWrittenGroups

T = TypeVar("T")
Key = TypeVar("Key")
# `status` must answer when a group is down, so it waits only this long for a leader or for any one broker.
LEADER_WAIT_S = 1.5
_REPEAT = "It is safe to repeat, which finishes it."


class AdminBase:
    """What each part of `Admin` needs: the cluster, the timeout, and ways to ask its broker groups."""

    def __init__(self, cluster: Cluster, timeout_s: float) -> None:
        self._cluster = cluster
        self._timeout_s = timeout_s

    def _deadline(self) -> float:
        return trio.current_time() + self._timeout_s

    async def _groups(self) -> list[BrokerGroup]:
        return await self._cluster.find_groups(self._deadline())

    async def _missing_from(self, groups: list[BrokerGroup]) -> list[str]:
        """Name the other broker groups in which topics are written, as far as these groups' leaders know."""
        written: set[str] = set()

        async def ask(group: BrokerGroup) -> None:
            with suppress(Unavailable):  # it has no leader
                reply = await group.call(ListWrittenGroups(), deadline=trio.current_time() + LEADER_WAIT_S)
                written.update(reply.rows)

        await on_all([group for group in groups if group.reachable], ask)
        return sorted(written - {group.name for group in groups})

    async def _groups_with_missing(self) -> list[BrokerGroup]:
        """Include those that are down and no longer listed, so that a call which needs them fails."""
        groups = await self._groups()
        return [*groups, *map(self._cluster.group, await self._missing_from(groups))]

    async def _call(self, group: BrokerGroup, request: Request[T]) -> T:
        return await group.call(request, deadline=self._deadline())

    async def _call_in_full(self, group: BrokerGroup, request: Request[T]) -> tuple[T, memoryview]:
        return await group.call_in_full(request, deadline=self._deadline())

    async def _on_available(
        self, groups: Iterable[BrokerGroup], act: Callable[[BrokerGroup], Awaitable[T]]
    ) -> tuple[dict[str, T], dict[str, str]]:
        """Return the results of the groups that answer, and why each of the others did not. It is for reads.

        `NotFound` is an error only if every group says so.
        """

        async def act_if_led(group: BrokerGroup) -> T:
            with trio.move_on_after(LEADER_WAIT_S):
                while group.leader is None and any(link.view or not link.tried for link in group.links.values()):
                    await self._cluster.changed.wait()
            if group.leader is None:
                raise group.unavailable()
            return await act(group)

        results = await on_each(groups, act_if_led)
        answers = {name: result for name, result in results.items() if not isinstance(result, Error)}
        errors = {name: result for name, result in results.items() if isinstance(result, Error)}
        silent = [name for name, error in errors.items() if isinstance(error, Unavailable)]
        for error in errors.values():
            if not isinstance(error, Unavailable) and not (isinstance(error, NotFound) and (answers or silent)):
                raise error
        return answers, {name: str(errors[name]) for name in silent}

    async def _pages(
        self, group: BrokerGroup, page_after: Callable[[Key], Request[Rows[T]]], start: Key, key: Callable[[T], Key]
    ) -> list[T]:
        """Return every row of a listing that comes in pages. Each page is asked for by the key of the row before it."""
        rows: list[T] = []
        after = start
        while page := (await self._call(group, page_after(after))).rows:
            rows += page
            after = key(page[-1])
        return rows

    async def _everywhere(self, request: Request[T]) -> list[T]:
        """Make a request of every broker group."""
        return await on_all(await self._groups(), lambda group: self._call(group, request), writes=request.is_write())


async def on_all(
    groups: Iterable[BrokerGroup],
    act: Callable[[BrokerGroup], Awaitable[T]],
    *,
    writes: bool = False,
    remedy: str = _REPEAT,
) -> list[T]:
    """Return the results. `NotFound` is an error only if every group says so."""
    results = await on_each(groups, act)
    done = {name: result for name, result in results.items() if not isinstance(result, Error)}
    errors = {name: result for name, result in results.items() if isinstance(result, Error)}
    failed = {name: error for name, error in errors.items() if not isinstance(error, NotFound)}
    if failed and done and writes:
        reasons = " ".join(f"In {name}: {error}" for name, error in failed.items())
        raise UnknownOutcome(
            f"it was done in broker group {', '.join(done)}, but not in {', '.join(failed)}. {remedy} {reasons}"
        )
    if failed or (errors and not done):
        raise next(iter((failed or errors).values()))
    return list(done.values())
