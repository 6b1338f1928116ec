"""The gateway's port: it reads requests, finds out whose they are, and hands them to their handlers."""

import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import cast

import trio

from mqcluster.cluster.auth.authentication import LOCAL_USER
from mqcluster.cluster.auth.users import ANONYMOUS, User
from mqcluster.cluster.broker import Broker
from mqcluster.cluster.nameserver.server import NameServer
from mqcluster.cluster.server.accept import (
    UnauthenticatedConnections,
    accept_forever,
    bound_address,
    listen,
    named_address,
)
from mqcluster.cluster.server.listener import REVIEW_INTERVAL_S, max_clients
from mqcluster.cluster.settings import Settings
from mqcluster.gateway.rocketmq.caller import Caller
from mqcluster.gateway.rocketmq.codes import Ask, Result
from mqcluster.gateway.rocketmq.door import Door
from mqcluster.gateway.rocketmq.frames import ONE_WAY, RESPONSE, Request
from mqcluster.gateway.rocketmq.handlers import IN_ORDER, NAME_SERVER, broker_handlers
from mqcluster.gateway.rocketmq.members import leave
from mqcluster.gateway.rocketmq.pulls import Pulls
from mqcluster.gateway.rocketmq.signatures import identify
from mqcluster.gateway.rocketmq.upstream import Upstream
from mqcluster.protocol.errors import AccessDenied, ConnectionLost, Error, ProtocolError, Refused
from mqcluster.protocol.net.address import is_loopback
from mqcluster.protocol.net.connection import Connection
from mqcluster.protocol.net.tls import TlsConnection
from mqcluster.protocol.rocketmq_groups import GatewayInfo
from mqcluster.protocol.util.tasks import background

logger = logging.getLogger("mqcluster.rocketmq")

# Clients send a heartbeat, or ask for routes, every 30 s.
SILENCE_S = 120.0
_FIRST_REQUEST_S = 30.0
_WARNINGS_PER_REVIEW = 20


class Gateway:
    def __init__(
        self, server: Broker | NameServer, address: str, cluster_name: str, anonymous: bool, nursery: trio.Nursery
    ) -> None:
        self._server, self._access, self._anonymous, self._nursery = server, server.access, anonymous, nursery
        self._broker = server if isinstance(server, Broker) else None
        self._needs_tls = not is_loopback(address)
        self.pulls = Pulls(cluster_name)
        self._handlers = NAME_SERVER if self._broker is None else broker_handlers(self.pulls)
        self._door, self._lobby = Door(self._access), UnauthenticatedConnections()
        self._upstreams: dict[str, Upstream] = {}
        self._callers: dict[Caller, float] = {}  # when each was last heard
        self._warnings, self._leads = 0, False

    async def run(self, sock: socket.socket) -> None:
        self._nursery.start_soon(accept_forever, sock, self._serve_one, max_clients() // 2, self._lobby)
        while True:
            await trio.sleep(REVIEW_INTERVAL_S)
            self._review()
            self._notice_the_lead()

    async def _serve_one(self, sock: socket.socket, origin: str) -> None:
        caller = first = None
        try:
            async with background() as nursery:
                with self._lobby.waiting(origin), trio.move_on_after(_FIRST_REQUEST_S):
                    reached_at = bound_address(sock)
                    caller = Caller(await self._door.open(sock), origin, reached_at, nursery)
                    nursery.start_soon(caller.connection.drain_backlog)
                    first = await self._first_request(caller)
                self._door.forget(sock)
                if caller is not None and first is not None:
                    self._callers[caller] = trio.current_time()
                    await self._serve(caller, first)
        except (ConnectionLost, ProtocolError, Refused) as error:
            if not isinstance(error, ConnectionLost) or (caller is not None and caller.connection.abnormal):
                self._warn(origin, error)
        finally:
            self._door.forget(sock)
            sock.close() if caller is None else self._close(caller)

    async def _first_request(self, caller: Caller) -> Request:
        """Refuse requests until one shows that its sender may be here."""
        while True:
            request = await _receive(caller.connection)
            try:
                if self._needs_tls and not isinstance(caller.connection, TlsConnection):
                    raise AccessDenied("this address takes only TLS. Turn it on in the client.")
                identify(request, self._access, anonymous=self._anonymous)
            except AccessDenied as refusal:
                self._warn(caller.origin, refusal)
                if not request.flags & (RESPONSE | ONE_WAY):
                    caller.fail(request, refusal)
                await caller.connection.wait_for_room()
            else:
                return request

    async def _serve(self, caller: Caller, request: Request) -> None:
        connection = caller.connection
        while True:
            # Before each request: one read can bring a thousand small bodies that each expand to the limit.
            if self._broker is not None and self._broker.service is not None:
                await self._broker.service.node.give_way()
            if not request.flags & RESPONSE:
                try:
                    await self._dispatch(caller, request)
                except Error as error:
                    caller.fail(request, error)
            if connection.decoder.frames:
                request = cast(Request, connection.decoder.frames.popleft())
                if connection.congested:
                    await connection.wait_for_room()
                continue
            del request  # or every idle connection would keep its last body
            caller.heard = True
            await connection.wait_for_room()
            request = await _receive(connection)

    async def _dispatch(self, caller: Caller, request: Request) -> None:
        (user, secret), code = identify(request, self._access, anonymous=self._anonymous), request.code
        if secret:
            caller.keys.add((user.name, secret))
        if (handler := self._handlers.get(code)) is None:
            where = "" if self._broker else " on a name server"
            return caller.refuse(request, Result.NOT_SUPPORTED, f"request type {code} is not supported{where}.")
        if code == Ask.UPDATE_TOPIC and user is ANONYMOUS and not self._access.has_tls:
            user = self._access.user(LOCAL_USER) or user  # without a servers' folder, no admin can be added
        upstream = self._upstreams.get(user.name) or self._connect(user)
        upstream.user = user
        if code in IN_ORDER:
            return await handler(caller, upstream, request)
        return caller.spawn(handler, upstream, request)

    def _connect(self, user: User) -> Upstream:
        credentials, address = self._access.acting_as(user), self._server.address
        upstream = self._upstreams[user.name] = Upstream(user, credentials, address, self._group_name, self._nursery)
        return upstream

    def _group_name(self) -> str:
        view = self._broker and self._broker.view()
        return view.group_name if view and view.group_id else ""

    def _close(self, caller: Caller) -> None:
        caller.connection.close("the connection was closed")
        self._callers.pop(caller, None)
        self.pulls.forget(caller)
        for group in list(caller.memberships):
            leave(caller, group)
        for callback in list(caller.on_close.values()):
            callback()

    def _review(self) -> None:
        """Cut off the clients that have gone silent, and those whose keys no longer hold."""
        self._warnings, now = 0, trio.current_time()
        removed = {name for name in self._upstreams if name != ANONYMOUS.name and self._access.user(name) is None}
        for caller, heard_at in self._callers.items():
            if caller.heard:
                caller.heard, self._callers[caller] = False, now
            if not all((user := self._access.user(name)) and secret in user.secrets for name, secret in caller.keys):
                caller.connection.close("its user, or the secret that it used, was removed")
            elif now > heard_at + SILENCE_S:
                caller.connection.close(f"it sent nothing for {SILENCE_S:g} s")
        # A client that knew a broker group before it was restored refuses it now. The next request opens another.
        outdated = {name for name, upstream in self._upstreams.items() if upstream.cluster.outdated}
        for name in removed | outdated:
            self._upstreams.pop(name).close()

    def _notice_the_lead(self) -> None:
        led, self._leads = self._leads, self._broker is not None and self._broker.view().leading
        if self._leads and not led:
            self.pulls.end_waits()

    def _warn(self, origin: str, why: Error) -> None:
        """Strangers must not be able to fill the disk with these."""
        self._warnings += 1
        if self._warnings <= _WARNINGS_PER_REVIEW:
            logger.warning("refused the RocketMQ client at %s: %s", origin, why)


async def _receive(connection: Connection) -> Request:
    return cast(Request, await connection.receive())


@asynccontextmanager
async def open_gateway(
    server: Broker | NameServer, address: str, *, anonymous: bool, settings: Settings | None = None
) -> AsyncIterator[str]:
    """Take RocketMQ's protocol for the length of the block, and give the address that routes name."""
    server.access.check_listen(address)
    with closing(listen(address, "--rocketmq")) as sock:
        named = named_address(sock, address, server.address)
        if isinstance(server, Broker) and settings is not None:
            server.gateway = GatewayInfo(named, settings.cluster_name, settings.auto_create_topics)
        logger.info("taking RocketMQ's protocol on %s", bound_address(sock))
        async with background() as nursery:
            gateway = Gateway(server, address, settings.cluster_name if settings else "", anonymous, nursery)
            nursery.start_soon(gateway.run, sock)
            yield named
            await gateway.pulls.hand_over()
