"""One caller's connection to a broker or a name server: reading requests, holding back a fast sender, and replying."""

from contextlib import closing
from functools import partial
from typing import Any, Protocol

import trio

from mqcluster.cluster.auth.users import User
from mqcluster.cluster.server.admission import Admission
from mqcluster.cluster.server.connection_context import ConnectionContext
from mqcluster.cluster.server.dispatch import HANDLED_AT_ONCE, Exchange, Handler, find_handlers, handles_at_once
from mqcluster.cluster.server.listener import AuthenticatedConnection
from mqcluster.protocol.auth.quotas import Creation, Traffic
from mqcluster.protocol.errors import ConnectionLost, Deposed, LimitExceeded, ProtocolError, Refused
from mqcluster.protocol.limits import KIB
from mqcluster.protocol.net.heartbeats import send_heartbeat_if_due
from mqcluster.protocol.requests.base import Request
from mqcluster.protocol.requests.catalog import read_request, read_request_id
from mqcluster.protocol.requests.produce import Send
from mqcluster.protocol.requests.replication import ConfirmPiece
from mqcluster.protocol.requests.sessions import Abandon, Ping
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import background

MAX_OPEN_REQUESTS = 4096
# One read from a socket can bring a thousand requests. Other connections get a turn after this many.
REQUESTS_AT_ONCE = 16
# A sender with no more than this unanswered is not held back, or a heavy one would take all the room that comes free.
_LIGHT_SENDER_BYTES = 8 * KIB


class Server(Protocol):
    """What a session needs of a broker or a name server."""

    def check_rights(self, request: Request[Any], user: User) -> None:
        """Raise `AccessDenied` unless the user may make the request."""

    def handler_for(self, request: Request[Any]) -> Handler:
        """Return the request's handler, or raise the reason why this server does not take it now."""

    async def claim(self, user: User, creation: Creation) -> None:
        """Count a topic or a group against the user's quota unless it exists, or raise `LimitExceeded`."""

    def is_heartbeat_late(self) -> bool:
        """Tell whether Raft's heartbeats are overdue."""

    async def yield_to_heartbeats(self) -> None:
        """Return at once, unless they are."""

    def has_room_in_log(self, connection: ConnectionContext) -> bool:
        """Tell whether few enough sends wait to be replicated."""

    async def wait_for_room_in_log(self, connection: ConnectionContext) -> None:
        """Return at once, unless there is none."""


class Session:
    """Serves one connection. Every request of every server goes through here."""

    def __init__(self, server: Server, authenticated: AuthenticatedConnection) -> None:
        self._server = server
        self._transport = authenticated.connection
        self._connection = ConnectionContext(authenticated)
        self._admission = Admission(self._connection, authenticated.usage, self._start_held, server.claim)
        self._open: dict[int, trio.CancelScope] = {}  # by request id
        self.handlers = find_handlers([self])

    async def serve(self) -> None:
        with closing(self._connection), closing(self._admission):
            async with background() as nursery:
                while True:
                    await self._transport.handle_frames(partial(self._take_requests, nursery))
                    await self._wait_for_turn()

    def _take_requests(self, nursery: trio.Nursery) -> bool:
        """Dispatch the requests that have come. Return False as soon as the next must `_wait_for_turn`."""
        transport = self._transport
        connection = self._connection
        frames = transport.decoder.frames
        other_requests = 0
        while frames:
            if other_requests == REQUESTS_AT_ONCE or self._server.is_heartbeat_late():
                return False
            # Only senders are held back. The rest add little to the log, and their number is bounded.
            if not self._dispatch(*frames.popleft(), nursery):
                other_requests += 1
            elif connection.unfinished_send is not None or self._must_hold_sender_back():
                return False
            if transport.congested:
                return False
        return True

    def _must_hold_sender_back(self) -> bool:
        connection = self._connection
        return connection.unanswered_send_bytes > _LIGHT_SENDER_BYTES and not self._server.has_room_in_log(connection)

    async def _wait_for_turn(self) -> None:
        await self._connection.finish_send()
        await trio.lowlevel.checkpoint()
        await self._transport.wait_for_room()
        if self._must_hold_sender_back():
            await self._server.wait_for_room_in_log(self._connection)
        await self._server.yield_to_heartbeats()

    def _dispatch(self, head: tuple[Any, ...], blob: memoryview, nursery: trio.Nursery) -> bool:
        """Handle a request or start its task, and tell whether it is a send.

        An error that cannot be told apart by its request's id is raised, and ends the connection.
        """
        request_id = read_request_id(head)
        if request_id in self._open:
            raise _id_in_use(request_id)
        exchange = Exchange(self._connection, request_id, blob)
        request = None
        try:
            request = read_request(head)
            if (exchange.user.quota is not None or self._admission.held) and request.traffic is Traffic.SEND:
                if self._admission.takes_repeat(request, exchange):
                    return False
                self._handler_for(request)  # what is refused anyway neither waits nor counts
                if self._admission.holds(request, exchange, nursery):
                    return False
            self._start(request, exchange, nursery)
            return type(request) is Send
        except Exception as raised:  # noqa: BLE001 - `absorb` passes on what it must
            _fail(exchange, request, raised)
        return False

    def _start(self, request: Request[Any], exchange: Exchange, nursery: trio.Nursery) -> None:
        if type(request) in HANDLED_AT_ONCE:
            self._handler_for(request).run(request, exchange)
            return
        if len(self._open) >= MAX_OPEN_REQUESTS:
            raise LimitExceeded(
                f"this connection has {MAX_OPEN_REQUESTS:,} requests open, which is the limit. "
                "Spread the work over more clients."
            )
        self._open[exchange.request_id] = trio.CancelScope()
        nursery.start_soon(self._handle, request, exchange)

    async def _start_held(self, request: Request[Any], exchange: Exchange, nursery: trio.Nursery) -> None:
        """Start a send that has waited for its quota, and return when the next may follow."""
        try:
            if exchange.request_id in self._open:
                raise _id_in_use(exchange.request_id)
            self._start(request, exchange, nursery)
        except Exception as raised:  # noqa: BLE001 - `absorb` passes on what it must
            _fail(exchange, request, raised)
        await self._connection.finish_send()
        if self._must_hold_sender_back():
            await self._server.wait_for_room_in_log(self._connection)

    def _handler_for(self, request: Request[Any]) -> Handler:
        self._server.check_rights(request, self._connection.user)
        return self.handlers.get(type(request)) or self._server.handler_for(request)

    async def _handle(self, request: Request[Any], exchange: Exchange) -> None:
        try:
            with self._open[exchange.request_id]:
                await self._server.yield_to_heartbeats()
                await self._transport.wait_for_room()
                handler = self._handler_for(request)
                if exchange.user.quota is not None:
                    await self._admission.admit(request, exchange)
                    handler = self._handler_for(request)  # the lead or the right may have gone meanwhile
                reply = await handler.run(request, exchange)
                if exchange.reply_blob is not None:
                    # During a long poll the right may have been taken away, or an id may have come to mean a topic.
                    self._server.check_rights(request, exchange.user)
                    self._admission.count(Traffic.READ, len(exchange.reply_blob))
                if handler.returns_reply:
                    exchange.reply(reply, exchange.reply_blob or b"")
        except (Refused, Deposed, ProtocolError) as error:
            exchange.fail(error)
        except BaseException as raised:
            if isinstance(raised, ConnectionLost) and self._transport.closed:
                raise
            exchange.fail_unexpectedly(type(request), raised)
        finally:
            del self._open[exchange.request_id]

    @handles_at_once(Ping)
    def _ping(self, request: Ping, exchange: Exchange) -> None:
        self._connection.pinged_at = current_clock().monotonic()
        send_heartbeat_if_due(self._transport)

    @handles_at_once(ConfirmPiece)
    def _confirm_piece(self, request: ConfirmPiece, exchange: Exchange) -> None:
        self._transport.on_confirmation()

    @handles_at_once(Abandon)
    def _abandon(self, request: Abandon, exchange: Exchange) -> None:
        if (scope := self._open.get(request.request_id)) is not None:
            scope.cancel()
        self._admission.abandon(request.request_id)


def _id_in_use(request_id: int) -> ProtocolError:
    return ProtocolError(f"request id {request_id} is already in use")


def _fail(exchange: Exchange, request: Request[Any] | None, raised: Exception) -> None:
    if isinstance(raised, Refused | ProtocolError):
        exchange.fail(raised)
    else:
        exchange.fail_unexpectedly(Request if request is None else type(request), raised)
