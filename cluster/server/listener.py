"""The one port of a broker or a name server: it lets in those who prove who they are, while that holds."""

import logging
import resource
import socket
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial

import trio

from mqcluster.cluster.auth.authentication import Access, check_addresses
from mqcluster.cluster.auth.usage import Usage
from mqcluster.cluster.auth.users import User
from mqcluster.cluster.server.accept import (
    CLOSED_AT_ONCE,
    UnauthenticatedConnections,
    accept_forever,
    bound_address,
    listen,
)
from mqcluster.protocol.auth.credentials import Claim
from mqcluster.protocol.errors import ConnectionLost, LimitExceeded, ProtocolError, Redirect, Refused, pack_error
from mqcluster.protocol.net import heartbeats
from mqcluster.protocol.net.connection import HEARTBEAT, Connection, open_connection
from mqcluster.protocol.net.handshake import Caller, Introduction, Proven, admit_caller
from mqcluster.protocol.net.tls import TlsConnection
from mqcluster.protocol.util.supervisor import Part, Supervisor

logger = logging.getLogger("mqcluster.cluster")

MAX_CLIENTS = 10_000
REVIEW_INTERVAL_S = 1.0
# Clients may not take the file descriptors that the log, the state store and the peers need.
_SPARE_DESCRIPTORS = 128
# Half of those are for peers, and for callers that have not yet said who they are.
_SPARE_CONNECTIONS = _SPARE_DESCRIPTORS // 2
_WARNINGS_PER_REVIEW = 20
_HEARTBEATS_AT_ONCE = 128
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
    supervisor: Supervisor
    usage: Usage = field(default_factory=Usage)  # the whole server's


class LatestConnections:
    """The latest connection of each client that has given its name.

    A client that dials again has given up its earlier connection, though word of that may never arrive. Left open,
    that would count against the limit of clients, and keep the back-checks that it has leased.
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
    def register(self, authenticated: AuthenticatedConnection, client_name: str) -> Iterator[None]:
        connection = authenticated.connection
        # A client may know one server under two addresses, and has a connection to each.
        key = (authenticated.user.name, client_name, connection.dialled_address)
        earlier = self._latest.get(key)
        if earlier is not None and earlier is not connection:
            self._given_up[earlier] = trio.current_time() + _TAKE_OVER_S
        self._latest[key] = connection
        try:
            yield
        finally:
            if self._latest.get(key) is connection:
                del self._latest[key]


ServeConnection = Callable[[AuthenticatedConnection], Awaitable[None]]


def max_clients() -> int:
    return min(MAX_CLIENTS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS)


class Listener:
    """Accepts connections, shakes hands, and keeps each in line with the users file."""

    def __init__(self, sock: socket.socket, advertise: str | None, access: Access, supervisor: Supervisor) -> None:
        self.bound_address = bound_address(sock)
        self.address = advertise or self.bound_address
        self.clients = 0
        self.usage = Usage()
        self._sock = sock
        self._access = access
        self._supervisor = supervisor
        self._max_clients = max_clients()
        self._unauthenticated = UnauthenticatedConnections()
        self._latest = LatestConnections()
        self._closing_turns = trio.Semaphore(CLOSED_AT_ONCE)
        self._connections: dict[Proven, set[AuthenticatedConnection]] = {}
        self._crowded: set[Proven] = set()  # since the last review, these were refused for their quota
        self._warnings = 0

    async def serve(self, introduce: Callable[[], Introduction], handle: ServeConnection) -> None:
        """Run `handle` for each caller, until cancelled. A refusal that it raises is sent, and ends the connection."""
        serve_one = partial(self._serve_one, introduce, handle)
        max_connections = self._max_clients + _SPARE_CONNECTIONS
        async with trio.open_nursery() as nursery:
            nursery.start_soon(accept_forever, self._sock, serve_one, max_connections, self._unauthenticated)
            keep_running = partial(self._supervisor.keep_running, Part.CONNECTION)
            nursery.start_soon(keep_running, "sending heartbeats to clients", self._send_heartbeats)
            while True:
                await trio.sleep(REVIEW_INTERVAL_S)
                with self._supervisor.containing(Part.CONNECTION, "the review of connections"):
                    self._review()

    async def _send_heartbeats(self) -> None:
        while True:
            await trio.sleep(heartbeats.CHECK_PERIOD_S)
            everyone = [authenticated for alike in self._connections.values() for authenticated in alike]
            for number, authenticated in enumerate(everyone, 1):
                heartbeats.send_heartbeat_if_due(authenticated.connection)
                if number % _HEARTBEATS_AT_ONCE == 0:
                    await trio.lowlevel.checkpoint()
            del everyone  # or it would keep those that close meanwhile

    async def _serve_one(
        self, introduce: Callable[[], Introduction], handle: ServeConnection, sock: socket.socket, origin: str
    ) -> None:
        context = self._access.tls_context()
        admitted = None
        async with open_connection(TlsConnection(sock, context) if context else Connection(sock)) as connection:
            try:
                with self._unauthenticated.waiting(origin):
                    own_addresses = (self.address, self.bound_address)
                    admitted = await admit_caller(connection, self._secrets_of, own_addresses, introduce)
                if admitted is None:
                    self._warn("closed the connection from %s: %s", origin, "it had not logged in, and others wait")
                    return
                caller, proven = admitted
                if (user := self._user_of(proven)) is not None:
                    authenticated = AuthenticatedConnection(
                        connection, origin, caller, user, self._latest, self._supervisor, self.usage
                    )
                    with self._within_quota(user, proven), self._counted(authenticated, proven):
                        await handle(authenticated)
            except ConnectionLost as error:
                if connection.abnormal:
                    self._warn("connection from %s: %s", origin, error)
            except (ProtocolError, Refused) as error:
                if not isinstance(error, Redirect):
                    self._warn("closed the connection from %s: %s", origin, error)
                connection.send((0, pack_error(error), None))
            except BaseException as raised:  # noqa: BLE001 - `absorb` passes on what it must
                self._supervisor.absorb(Part.CONNECTION, "a connection", raised)

    @contextmanager
    def _within_quota(self, user: User, proven: Proven) -> Iterator[None]:
        """A gateway's connection on behalf of a user is not that user's own."""
        with ExitStack() as counting:
            try:
                if not proven.claim.by_peer:
                    counting.enter_context(self.usage.connected(user))
            except LimitExceeded:
                self._crowded.add(proven)
                raise
            yield

    @contextmanager
    def _counted(self, authenticated: AuthenticatedConnection, proven: Proven) -> Iterator[None]:
        # Without TLS every client holds the peers' secret, so only Raft links can be told from clients.
        is_client = not (authenticated.caller.member_id or (authenticated.user.peer and self._access.has_tls))
        if is_client and self.clients >= self._max_clients:
            raise LimitExceeded(f"the server has {self.clients:,} clients, which is its limit. Share clients.")
        self.clients += is_client
        if is_client:
            authenticated.connection.closing_turns = self._closing_turns
        alike = self._connections.setdefault(proven, set())
        alike.add(authenticated)
        try:
            yield
        finally:
            self.clients -= is_client
            alike.remove(authenticated)
            if not alike:
                del self._connections[proven]

    def _secrets_of(self, claim: Claim) -> tuple[bytes, ...]:
        if (known := self._access.look_up(claim)) is None:
            return ()
        _, secrets = known
        return secrets

    def _user_of(self, proven: Proven) -> User | None:
        """Return None if the user, or the secret that it proved, has been removed."""
        if (known := self._access.look_up(proven.claim)) is None:
            return None
        user, secrets = known
        return user if proven.secret in secrets else None

    def _review(self) -> None:
        """Bring open connections in line with the files, and close those that their clients have given up."""
        if self._warnings > _WARNINGS_PER_REVIEW:
            logger.warning("%d more connections were closed", self._warnings - _WARNINGS_PER_REVIEW)
        self._warnings = 0
        self._latest.close_given_up()
        self._probe_crowded()
        self._access.refresh()
        for proven, alike in self._connections.items():
            user = self._user_of(proven)
            for authenticated in alike:
                if user is None:
                    authenticated.connection.abnormal = True
                    authenticated.connection.decoder.frames.clear()
                    authenticated.connection.close(
                        f"user {authenticated.user.name!r}, or the secret that it used, was removed"
                    )
                else:
                    authenticated.user = user

    def _probe_crowded(self) -> None:
        """A connection whose client has gone unheard must not keep its place. Writing to it makes TCP find out."""
        while self._crowded:
            for authenticated in self._connections.get(self._crowded.pop(), ()):
                authenticated.connection.send(HEARTBEAT)

    def _warn(self, text: str, origin: str, why: object) -> None:
        """Callers who have not logged in must not be able to fill the disk with these."""
        self._warnings += 1
        if self._warnings <= _WARNINGS_PER_REVIEW:
            logger.warning(text, origin, why)


@contextmanager
def open_listener(
    access: Access, supervisor: Supervisor, address: str, advertise: str | None = None, others: Iterable[str] = ()
) -> Iterator[Listener]:
    """Take the port, unless it or one of the `others` that the server will dial is unsafe."""
    check_addresses(address, advertise, others, has_tls=access.has_tls)
    with closing(listen(address)) as sock:
        yield Listener(sock, advertise, access, supervisor)
