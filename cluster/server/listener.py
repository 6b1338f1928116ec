"""The one port of a broker or a name server: it lets in those who prove who they are, while that holds."""

import logging
import resource
import socket
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial

import trio

from mqcluster.cluster.auth.authentication import Access, check_addresses
from mqcluster.cluster.auth.users import User
from mqcluster.cluster.server.accept import UnauthenticatedConnections, accept_forever, bound_address, listen
from mqcluster.protocol.auth.credentials import Claim
from mqcluster.protocol.errors import ConnectionLost, LimitExceeded, ProtocolError, Redirect, Refused, pack_error
from mqcluster.protocol.net import heartbeats
from mqcluster.protocol.net.connection import Connection, open_connection
from mqcluster.protocol.net.handshake import Caller, Introduction, Proven, admit_caller
from mqcluster.protocol.net.tls import TlsConnection

logger = logging.getLogger("mqcluster.cluster")

MAX_CLIENTS = 10_000
REVIEW_INTERVAL_S = 1.0
# Clients may not take the file descriptors that the log, the state store and the peers need.
_SPARE_DESCRIPTORS = 128
# Half of those are for peers, and for callers that have not yet said who they are.
_SPARE_CONNECTIONS = _SPARE_DESCRIPTORS // 2
_WARNINGS_PER_REVIEW = 20
# A client's new connection has this long to take over the queues and the replies that wait at its earlier one.
_TAKE_OVER_S = 1.0


@dataclass(eq=False)
class AuthenticatedConnection:
    """A caller that has proved who it is."""

    connection: Connection
    origin: str
    caller: Caller  # only a peer's can name a member
    user: User  # replaced when the user's rights change, so read it for each request
    latest: "LatestConnections"


class LatestConnections:
    """The latest connection of each client that has given its name.

    A client that dials again has given up its earlier connection, though word of that may never arrive. Left open,
    that would count against the limit of clients, and keep the back-checks that it was lent.
    """

    def __init__(self) -> None:
        self._latest: dict[tuple[str, str, str], Connection] = {}
        self._given_up: dict[Connection, float] = {}  # and when to close each

    def close_given_up(self) -> None:
        for connection, close_at in list(self._given_up.items()):
            if close_at <= trio.current_time():
                del self._given_up[connection]
                connection.close("the client has dialled again")

    @contextmanager
    def present(self, visitor: AuthenticatedConnection, client_name: str) -> Iterator[None]:
        connection = visitor.connection
        # A client may know one server under two addresses, and has a connection to each.
        key = (visitor.user.name, client_name, connection.dialled_address)
        earlier = self._latest.get(key)
        if earlier is not None and earlier is not connection:
            self._given_up[earlier] = trio.current_time() + _TAKE_OVER_S
        self._latest[key] = connection
        try:
            yield
        finally:
            if self._latest.get(key) is connection:
                del self._latest[key]


Handler = Callable[[AuthenticatedConnection], Awaitable[None]]


def max_clients() -> int:
    return min(MAX_CLIENTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS)


class Listener:
    def __init__(self, sock: socket.socket, advertise: str | None, access: Access) -> None:
        self.bound_address = bound_address(sock)
        self.address = advertise or self.bound_address
        self.clients = 0
        self._sock, self._access = sock, access
        self._max_clients = max_clients()
        self._lobby = UnauthenticatedConnections()
        self._latest = LatestConnections()
        self._visitors: dict[Proven, set[AuthenticatedConnection]] = {}
        self._warnings = 0

    async def serve(self, introduce: Callable[[], Introduction], handle: Handler) -> None:
        """Run `handle` for each caller, until cancelled. A refusal that it raises is sent, and ends the connection."""
        serve_one = partial(self._serve_one, introduce, handle)
        max_connections = self._max_clients + _SPARE_CONNECTIONS
        async with trio.open_nursery() as nursery:
            nursery.start_soon(accept_forever, self._sock, serve_one, max_connections, self._lobby)
            nursery.start_soon(self._send_heartbeats)
            while True:
                await trio.sleep(REVIEW_INTERVAL_S)
                self._review()

    async def _send_heartbeats(self) -> None:
        while True:
            await trio.sleep(heartbeats.CHECK_PERIOD_S)
            for visitors in self._visitors.values():
                for visitor in visitors:
                    heartbeats.send_heartbeat_if_due(visitor.connection)

    async def _serve_one(
        self, introduce: Callable[[], Introduction], handle: Handler, sock: socket.socket, origin: str
    ) -> None:
        context, admitted = self._access.tls_context(), None
        async with open_connection(TlsConnection(sock, context) if context else Connection(sock)) as connection:
            try:
                with self._lobby.waiting(origin):
                    own_addresses = (self.address, self.bound_address)
                    admitted = await admit_caller(connection, self._secrets_of, own_addresses, introduce)
                if admitted is None:
                    self._warn("closed the connection from %s: %s", origin, "it had not logged in, and others wait")
                elif (user := self._user_of(admitted[1])) is not None:
                    visitor = AuthenticatedConnection(connection, origin, admitted[0], user, self._latest)
                    with self._visiting(visitor, admitted[1]):
                        await handle(visitor)
            except ConnectionLost as error:
                if connection.abnormal:
                    self._warn("connection from %s: %s", origin, error)
            except (ProtocolError, Refused) as error:
                if not isinstance(error, Redirect):
                    self._warn("closed the connection from %s: %s", origin, error)
                connection.send((0, pack_error(error), None))

    @contextmanager
    def _visiting(self, visitor: AuthenticatedConnection, proven: Proven) -> Iterator[None]:
        # Without TLS every client holds the peers' secret, so only Raft links can be told from clients.
        is_client = not (visitor.caller.member_id or (visitor.user.peer and self._access.has_tls))
        if is_client and self.clients >= self._max_clients:
            raise LimitExceeded(f"the server has {self.clients:,} clients, which is its limit. Share clients.")
        self.clients += is_client
        alike = self._visitors.setdefault(proven, set())
        alike.add(visitor)
        try:
            yield
        finally:
            self.clients -= is_client
            alike.remove(visitor)
            if not alike:
                del self._visitors[proven]

    def _secrets_of(self, claim: Claim) -> tuple[bytes, ...]:
        found = self._access.look_up(claim)
        return found[1] if found else ()

    def _user_of(self, proven: Proven) -> User | None:
        found = self._access.look_up(proven.claim)
        return found[0] if found and proven.secret in found[1] else None

    def _review(self) -> None:
        """Bring open connections in line with the files, and close those that their clients have given up."""
        if self._warnings > _WARNINGS_PER_REVIEW:
            logger.warning("%d more connections were closed", self._warnings - _WARNINGS_PER_REVIEW)
        self._warnings = 0
        self._latest.close_given_up()
        self._access.refresh()
        for proven, visitors in self._visitors.items():
            user = self._user_of(proven)
            for visitor in visitors:
                if user is None:
                    visitor.connection.abnormal = True
                    visitor.connection.decoder.frames.clear()
                    visitor.connection.close(f"user {visitor.user.name!r}, or the secret that it used, was removed")
                else:
                    visitor.user = user

    def _warn(self, text: str, origin: str, why: object) -> None:
        """Strangers must not be able to fill the disk with these."""
        self._warnings += 1
        if self._warnings <= _WARNINGS_PER_REVIEW:
            logger.warning(text, origin, why)


@contextmanager
def open_listener(
    access: Access, address: str, advertise: str | None = None, others: Iterable[str] = ()
) -> Iterator[Listener]:
    """Take the port, unless it or one of the `others` that the server will dial is unsafe."""
    check_addresses(address, advertise, others, has_tls=access.has_tls)
    with closing(listen(address)) as sock:
        yield Listener(sock, advertise, access)
