"""Where a user's quota is applied to requests.

The gateways make their requests through a session too, as the user whom they act for. So this covers every port. A
user without a quota passes with one comparison.

A request over a rate waits, and its client is told so that it does not time out. The connection is still read, so
acknowledgements and heartbeats pass the sends that wait.

Memory is bounded by dropping the bytes of the sends that do not fit. Such a send keeps its place in the line, and when
its turn comes the client is asked for it with `SendAgain`.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import trio

from mqcluster.cluster.auth.usage import Usage, UserUsage
from mqcluster.cluster.auth.users import User
from mqcluster.cluster.server.connection_context import ConnectionContext
from mqcluster.cluster.server.dispatch import Exchange
from mqcluster.protocol.auth.quotas import Creation, Traffic
from mqcluster.protocol.errors import LimitExceeded, SendAgain, Slowed
from mqcluster.protocol.limits import KIB, MIB
from mqcluster.protocol.requests.base import Request
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import Signal

# The most that is kept of one user's waiting sends.
_HELD_BYTES = 64 * MIB
_HELD_COST_BYTES = KIB  # of a request, besides its blob
# A place in the line takes memory too, so a connection with this many gets no more for dropped sends.
_MAX_WAITING_SENDS = 16_384
_REMIND_EVERY_S = 1.0


class _Arrival(NamedTuple):
    """A send as it was read from the connection."""

    request: Request[Any]
    exchange: Exchange


@dataclass(slots=True)
class _WaitingSend:
    """A send's place in its connection's line."""

    request_id: int
    blob_bytes: int
    arrival: _Arrival | None = None  # None while its bytes are dropped
    held_bytes: int = 0  # its part of the user's
    is_abandoned: bool = False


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
        self.held: deque[_WaitingSend] = deque()  # in the order of their arrival
        self._dropped: dict[int, _WaitingSend] = {}  # by request id
        self._asked_for: _WaitingSend | None = None  # the dropped send whose turn has come
        self._client_answered = Signal()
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
        send = _WaitingSend(exchange.request_id, len(exchange.blob))
        if self._usage.held_bytes + send.blob_bytes + _HELD_COST_BYTES <= _HELD_BYTES:
            self._keep(send, _Arrival(request, exchange))
        elif len(self.held) < _MAX_WAITING_SENDS:
            self._dropped[send.request_id] = send
        else:
            raise LimitExceeded(
                f"this connection has {_MAX_WAITING_SENDS:,} requests that wait for the send rate of user "
                f"{exchange.user.name!r}, which is the limit. Wait for their answers before sending more."
            )
        if not self.held:
            nursery.start_soon(self._release_in_turn, nursery)
        self.held.append(send)
        return True

    def takes_repeat(self, request: Request[Any], exchange: Exchange) -> bool:
        """Put a send back in its place if it is the one that the client was asked for. Tell whether it was."""
        send = self._asked_for
        if send is None or send.request_id != exchange.request_id:
            return False
        self._asked_for = None
        self._dropped.pop(send.request_id, None)
        self.count(Traffic.SEND, max(len(exchange.blob) - send.blob_bytes, 0))  # a repeat must not grow for free
        self._keep(send, _Arrival(request, exchange))
        self._client_answered.fire()
        return True

    def abandon(self, request_id: int) -> None:
        """Stop expecting a dropped send, since its client has given it up."""
        if (send := self._dropped.pop(request_id, None)) is not None:
            send.is_abandoned = True
            if send is self._asked_for:
                self._asked_for = None
                self._client_answered.fire()

    async def admit(self, request: Request[Any], exchange: Exchange) -> None:
        """Have a read wait for its turn, and count the topic or group that a request would create."""
        if request.traffic is Traffic.READ and not self._is_free(Traffic.READ):
            await self._wait_turn(Traffic.READ, exchange.request_id)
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
            send = self.held[0]  # it stays there meanwhile, so that no later one passes it
            if not send.is_abandoned:
                await self._wait_turn(Traffic.SEND, send.request_id)
            if not send.is_abandoned:
                # It counts before it is asked for, or all of a user's connections would ask on the same turn.
                self.count(Traffic.SEND, send.blob_bytes)
                if send.arrival is None:
                    await self._ask_for(send)
            if send.arrival is not None:
                await self._start(send.arrival.request, send.arrival.exchange, nursery)
            self._forget_first()

    async def _ask_for(self, send: _WaitingSend) -> None:
        """Wait until the client repeats a dropped send or abandons it. Only this connection's sends wait for that."""
        self._asked_for = send
        self._tell(send.request_id, SendAgain("the request's turn has come"))
        while self._asked_for is send:
            await self._client_answered.wait()

    def _keep(self, send: _WaitingSend, arrival: _Arrival) -> None:
        send.arrival = arrival
        send.held_bytes = len(arrival.exchange.blob) + _HELD_COST_BYTES
        self._usage.held_bytes += send.held_bytes

    def _forget_first(self) -> None:
        self._usage.held_bytes -= self.held.popleft().held_bytes

    def _rate(self, traffic: Traffic) -> int | None:
        quota = self._connection.user.quota
        return None if quota is None else quota.rate(traffic)

    def _is_free(self, traffic: Traffic) -> bool:
        return (bytes_per_s := self._rate(traffic)) is None or self._usage.meters[traffic].is_free(bytes_per_s)

    async def _wait_turn(self, traffic: Traffic, request_id: int) -> None:
        await self._usage.meters[traffic].wait_turn(partial(self._rate, traffic), partial(self._remind, request_id))

    def _remind(self, request_id: int) -> None:
        now = current_clock().monotonic()
        if now >= self._reminded_at + _REMIND_EVERY_S:
            self._reminded_at = now
            self._tell(request_id, Slowed("the request waits, since its user is over a quota"))

    def _tell(self, request_id: int, notice: Slowed) -> None:
        Exchange(self._connection, request_id, memoryview(b"")).fail(notice)
