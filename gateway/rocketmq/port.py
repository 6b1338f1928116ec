"""What the ports of both of RocketMQ's protocols do alike: admit users, act for them, and log refusals."""

import logging
from contextlib import ExitStack

import trio

from mqcluster.cluster.auth.users import ANONYMOUS, User
from mqcluster.cluster.broker import Broker
from mqcluster.cluster.nameserver.server import NameServer
from mqcluster.gateway.rocketmq.acl import Signer
from mqcluster.gateway.rocketmq.native_client import NativeClient
from mqcluster.protocol.errors import AccessDenied, Error
from mqcluster.protocol.net.address import is_loopback
from mqcluster.protocol.net.connection import Connection
from mqcluster.protocol.net.tls import TlsConnection

logger = logging.getLogger("mqcluster.rocketmq")

# Clients send a heartbeat, or ask for routes, at least every 30 s.
SILENCE_S = 120.0
FIRST_REQUEST_S = 30.0
_WARNINGS_PER_REVIEW = 20

Keys = set[tuple[str, bytes]]  # each user and secret that a connection has signed with


class Port:
    """A gateway's way to its server. It reaches the brokers only through the `NativeClient` of each user."""

    def __init__(self, server: Broker | NameServer, address: str, anonymous: bool, nursery: trio.Nursery) -> None:
        self.anonymous = anonymous
        self._server = server
        self._access = server.access
        self._nursery = nursery
        self._needs_tls = not is_loopback(address)
        self._native_clients: dict[str, NativeClient] = {}
        self._warnings = 0

    def check_encrypted(self, connection: Connection) -> None:
        if self._needs_tls and not isinstance(connection, TlsConnection):
            raise AccessDenied("this address takes only TLS. Turn it on in the client.")

    def add_key(self, keys: Keys, signer: Signer, until_closed: ExitStack) -> None:
        """A connection counts for each user who signs on it. One over a quota has each request refused."""
        user, secret = signer
        if secret and (user.name, secret) not in keys:
            if all(name != user.name for name, _ in keys):
                until_closed.enter_context(self._server.usage.connected(user))
            keys.add((user.name, secret))

    def are_valid(self, keys: Keys) -> bool:
        return all((user := self._access.user(name)) is not None and secret in user.secrets for name, secret in keys)

    def native_client(self, user: User) -> NativeClient:
        if (native := self._native_clients.get(user.name)) is None:
            credentials = self._access.acting_as(user)
            native = NativeClient(user, credentials, self._server.address, self._group_name, self._nursery)
            self._native_clients[user.name] = native
        native.user = user
        return native

    def _group_name(self) -> str:
        view = self._server.view() if isinstance(self._server, Broker) else None
        return view.group_name if view and view.group_id else ""

    def review(self) -> None:
        """Close the clients of users who have been removed. The gateway calls this at intervals."""
        self._warnings = 0
        removed = {name for name in self._native_clients if name != ANONYMOUS.name and self._access.user(name) is None}
        # A client that knew a broker group before it was restored refuses it now. The next request opens another.
        outdated = {name for name, native in self._native_clients.items() if native.cluster.outdated}
        for name in removed | outdated:
            self._native_clients.pop(name).close()

    def close(self) -> None:
        """End the calls that are open, so that nothing waits for a leader while the server stops."""
        while self._native_clients:
            self._native_clients.popitem()[1].close()

    def warn(self, origin: str, why: Error) -> None:
        """Log a refusal. There is a limit, or anybody could fill the disk with them."""
        self._warnings += 1
        if self._warnings <= _WARNINGS_PER_REVIEW:
            logger.warning("refused the RocketMQ client at %s: %s", origin, why)
