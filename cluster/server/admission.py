"""Where a user's quota is applied to requests.

The gateways make their requests through a session too, as the user whom they act for. So this covers every port. A
user without a quota passes with one comparison.

A request over a rate waits, and its client is told so that it does not time out. The connection is still read, so
acknowledgements and heartbeats pass the sends that wait.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

import trio

from mqcluster.cluster.auth.usage import Usage, UserUsage
from mqcluster.cluster.auth.users import User
from mqcluster.cluster.server.connection_context import ConnectionContext
from mqcluster.cluster.server.dispatch import Exchange
from mqcluster.protocol.auth.quotas import Creation, Traffic
from mqcluster.protocol.errors import LimitExceeded, Slowed
from mqcluster.protocol.limits import KIB, MIB
from mqcluster.protocol.requests.base import Request
from mqcluster.protocol.util.clock import current_clock

# While a user has this much waiting, none of its connections with a waiting send is read.
_HELD_BYTES = 64 * MIB
_HELD_COST_BYTES = KIB  # of a request, besides its blob
_ROOM_CHECK_S = 0.05
_REMIND_EVERY_S = 1.0


class _HeldSend(NamedTuple):
    """A send that waits for its turn."""

    request: Request[Any]
    exchange: Exchange
    size_bytes: int


class Admission:
    """Lets one connection's requests in, at the pace and up to the counts of its user's quota."""

    def __init__(
        self,
        connection: ConnectionContext,
        usage: Usage,
        start: Callable[[Request[Any], Exchange, trio.Nursery], Awaitable[None]],
        claim: Callable[[User, Creation], Awaitable[None]],
    ) -> None:
        """`start` hands a send that has waited to its handler. `claim` counts a new topic or group, or refuses it."""
        self.held: deque[_HeldSend] = deque()  # in the order of their arrival
        self._connection = connection
        self._usage: UserUsage = usage.by_user[connection.user.name]
        self._start = start
        self._claim = claim
        self._reminded_at = -math.inf

    def holds(self, request: Request[Any], exchange: Exchange, nursery: trio.Nursery) -> bool:
        """Count a send that may go now, or else keep it until its turn. Tell whether it was kept."""
        if not self.held and self._is_free(Traffic.SEND):
            self.count(Traffic.SEND, len(exchange.blob))
            return False
        if not self.held:
            nursery.start_soon(self._release_in_turn, nursery)
        self.held.append(_HeldSend(request, exchange, len(exchange.blob) + _HELD_COST_BYTES))
        self._usage.held_bytes += self.held[-1].size_bytes
        return True

    @property
    def is_full(self) -> bool:
        """Whether the connection must not be read for now."""
        return bool(self.held) and self._usage.held_bytes > _HELD_BYTES

    async def wait_for_room(self) -> None:
        while self.is_full and not self._connection.transport.closed:  # noqa: ASYNC110 - any connection may make room
            await trio.sleep(_ROOM_CHECK_S)

    async def admit(self, request: Request[Any], exchange: Exchange) -> None:
        """Have a read wait for its turn, and count the topic or group that a request would create."""
        if request.traffic is Traffic.READ and not self._is_free(Traffic.READ):
            await self._wait_turn(Traffic.READ, exchange)
        if (creation := request.creation()) is not None:
            try:
                await self._claim(self._connection.user, creation)
            except LimitExceeded:
                self._usage.refusals[creation.kind.plural] += 1
                raise

    def count(self, traffic: Traffic, size_bytes: int) -> None:
        if (bytes_per_s := self._rate(traffic)) is not None:
            self._usage.meters[traffic].count(size_bytes, bytes_per_s)

    def close(self) -> None:
        """The sends that still wait are dropped, like any that were not read."""
        while self.held:
            self._forget_first()

    async def _release_in_turn(self, nursery: trio.Nursery) -> None:
        while self.held:
            request, exchange, _ = self.held[0]  # it stays there meanwhile, so that no later one passes it
            await self._wait_turn(Traffic.SEND, exchange)
            self.count(Traffic.SEND, len(exchange.blob))
            await self._start(request, exchange, nursery)
            self._forget_first()

    def _forget_first(self) -> None:
        self._usage.held_bytes -= self.held.popleft().size_bytes

    def _rate(self, traffic: Traffic) -> int | None:
        quota = self._connection.user.quota
        return None if quota is None else quota.rate(traffic)

    def _is_free(self, traffic: Traffic) -> bool:
        return (bytes_per_s := self._rate(traffic)) is None or self._usage.meters[traffic].is_free(bytes_per_s)

    async def _wait_turn(self, traffic: Traffic, exchange: Exchange) -> None:
        await self._usage.meters[traffic].wait_turn(partial(self._rate, traffic), partial(self._remind, exchange))

    def _remind(self, exchange: Exchange) -> None:
        now = current_clock().monotonic()
        if now >= self._reminded_at + _REMIND_EVERY_S:
            self._reminded_at = now
            exchange.fail(Slowed("the request waits, since its user is over a quota"))
