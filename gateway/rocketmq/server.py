"""The gateway's port: it reads requests, finds out whose they are, and hands them to their handlers."""

import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from itertools import count
from typing import cast

import trio

from mqcluster.cluster.auth.authentication import LOCAL_USER
from mqcluster.cluster.auth.users import ANONYMOUS
from mqcluster.cluster.broker import Broker
from mqcluster.cluster.nameserver.server import NameServer
from mqcluster.cluster.server.accept import (
    CLOSED_AT_ONCE,
    UnauthenticatedConnections,
    accept_forever,
    bound_address,
    listen,
    named_address,
)
from mqcluster.cluster.server.listener import REVIEW_INTERVAL_S, max_clients
from mqcluster.cluster.server.session import REQUESTS_AT_ONCE
from mqcluster.cluster.settings import Settings
from mqcluster.gateway.rocketmq.acceptor import ChannelAcceptor
from mqcluster.gateway.rocketmq.acl import identify
from mqcluster.gateway.rocketmq.channel import ClientChannel
from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from mqcluster.gateway.rocketmq.frames import ONE_WAY, RESPONSE, Request
from mqcluster.gateway.rocketmq.handlers import IN_ORDER, NAME_SERVER, broker_handlers
from mqcluster.gateway.rocketmq.heartbeats import leave
from mqcluster.gateway.rocketmq.port import FIRST_REQUEST_S, SILENCE_S, Port
from mqcluster.gateway.rocketmq.pulls import Pulls
from mqcluster.protocol.errors import AccessDenied, ConnectionLost, Error, ProtocolError, Refused
from mqcluster.protocol.net.connection import Connection
from mqcluster.protocol.rocketmq_groups import GatewayInfo
from mqcluster.protocol.util.supervisor import Part
from mqcluster.protocol.util.tasks import background

logger = logging.getLogger("mqcluster.rocketmq")


class Gateway:
    """Serves RocketMQ's clients on one port, for a broker or for a name server."""

    def __init__(
        self, server: Broker | NameServer, address: str, cluster_name: str, anonymous: bool, nursery: trio.Nursery
    ) -> None:
        self._access = server.access
        self._supervisor = server.supervisor
        self._port = Port(server, address, anonymous, nursery)
        self._nursery = nursery
        self._broker = server if isinstance(server, Broker) else None
        self.pulls = Pulls(cluster_name)
        self._handlers = NAME_SERVER if self._broker is None else broker_handlers(self.pulls)
        self._acceptor = ChannelAcceptor(self._access)
        self._unauthenticated = UnauthenticatedConnections()
        self._channels: dict[ClientChannel, float] = {}  # when each was last heard
        self._closing_turns = trio.Semaphore(CLOSED_AT_ONCE)
        self._is_leader = False

    async def run(self, sock: socket.socket) -> None:
        self._nursery.start_soon(accept_forever, sock, self._serve_one, max_clients() // 2, self._unauthenticated)
        while True:
            await trio.sleep(REVIEW_INTERVAL_S)
            self._review()
            self._check_leadership()

    async def _serve_one(self, sock: socket.socket, origin: str) -> None:
        channel = first = None
        try:
            async with background() as nursery:
                with self._unauthenticated.waiting(origin), trio.move_on_after(FIRST_REQUEST_S):
                    reached_at = bound_address(sock)
                    channel = ClientChannel(
                        await self._acceptor.open(sock), origin, reached_at, nursery, self._supervisor
                    )
                    nursery.start_soon(channel.connection.drain_backlog)
                    first = await self._first_request(channel)
                self._acceptor.forget(sock)
                if channel is not None and first is not None:
                    self._channels[channel] = trio.current_time()
                    channel.connection.closing_turns = self._closing_turns
                    await self._serve(channel, first)
        except (ConnectionLost, ProtocolError, Refused) as error:
            if not isinstance(error, ConnectionLost) or (channel is not None and channel.connection.abnormal):
                self._port.warn(origin, error)
        except BaseException as raised:  # noqa: BLE001 - `absorb` passes on what it must
            self._supervisor.absorb(Part.ROCKETMQ, "a RocketMQ client's connection", raised)
        finally:
            self._acceptor.forget(sock)
            if channel is None:
                sock.close()
            else:
                self._close(channel)

    async def _first_request(self, channel: ClientChannel) -> Request:
        """Refuse requests until one shows that its sender may be here."""
        while True:
            request = await _receive(channel.connection)
            try:
                self._port.check_encrypted(channel.connection)
                identify(request, self._access, anonymous=self._port.anonymous)
            except AccessDenied as refusal:
                self._port.warn(channel.origin, refusal)
                if not request.flags & (RESPONSE | ONE_WAY):
                    channel.refuse(request, ResponseCode.NO_PERMISSION, str(refusal))
                await channel.connection.wait_for_room()
            else:
                return request

    async def _serve(self, channel: ClientChannel, request: Request) -> None:
        connection = channel.connection
        spawned = count(1)
        while True:
            # Before each request: one read can bring a thousand small bodies that each expand to the limit.
            if self._broker is not None:
                await self._broker.yield_to_heartbeats()
            if not request.flags & RESPONSE:
                try:
                    await self._dispatch(channel, request)
                except Error as error:
                    channel.fail(request, error)
                except BaseException as raised:  # noqa: BLE001 - `absorb` passes on what it must
                    channel.fail_unexpectedly(request, raised)
            if connection.decoder.frames:
                if request.code not in IN_ORDER and next(spawned) % REQUESTS_AT_ONCE == 0:
                    await trio.lowlevel.checkpoint()
                request = cast(Request, connection.decoder.frames.popleft())
                if connection.congested:
                    await connection.wait_for_room()
                continue
            del request  # or every idle connection would keep its last body
            channel.heard = True
            await connection.wait_for_room()
            request = await _receive(connection)

    async def _dispatch(self, channel: ClientChannel, request: Request) -> None:
        signer = identify(request, self._access, anonymous=self._port.anonymous)
        self._port.add_key(channel.keys, signer, channel.until_closed)
        user, code = signer.user, request.code
        if (handler := self._handlers.get(code)) is None:
            where = "" if self._broker else " on a name server"
            why = f"request type {code} is not supported{where}."
            channel.refuse(request, ResponseCode.REQUEST_CODE_NOT_SUPPORTED, why)
            return channel.warn(why)
        if code == RequestCode.UPDATE_AND_CREATE_TOPIC and user is ANONYMOUS and not self._access.has_tls:
            user = self._access.user(LOCAL_USER) or user  # without a servers' folder, no admin can be added
        native = self._port.native_client(user)
        if code in IN_ORDER:
            return await handler(channel, native, request)
        return channel.spawn(handler, native, request)

    def _close(self, channel: ClientChannel) -> None:
        channel.connection.close("the connection was closed")
        self._channels.pop(channel, None)
        self.pulls.forget(channel)
        for group in list(channel.consumers):
            leave(channel, group)
        for callback in list(channel.on_close.values()):
            callback()
        channel.until_closed.close()

    def _review(self) -> None:
        """Disconnect the clients that have gone silent, and those whose keys no longer hold."""
        self._port.review()
        now = trio.current_time()
        for channel, heard_at in self._channels.items():
            if channel.heard:
                channel.heard = False
                self._channels[channel] = now
            if not self._port.are_valid(channel.keys):
                channel.connection.close("its user, or the secret that it used, was removed")
            elif now > heard_at + SILENCE_S:
                channel.connection.close(f"it sent nothing for {SILENCE_S:g} s")

    def _check_leadership(self) -> None:
        """A broker that has become the leader sends its consumers to a follower's gateway."""
        was_leader = self._is_leader
        self._is_leader = self._broker is not None and self._broker.view().leading
        if self._is_leader and not was_leader:
            self.pulls.end_waits()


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
        cluster_name = settings.cluster_name if settings else ""
        gateway: Gateway | None = None

        async def serve() -> None:
            """A failure outside any one connection drops them all, and the clients connect to the next gateway."""
            nonlocal gateway
            async with background() as tasks:
                gateway = Gateway(server, address, cluster_name, anonymous, tasks)
                await gateway.run(sock)

        async with background() as nursery:
            nursery.start_soon(server.supervisor.keep_running, Part.ROCKETMQ, "the RocketMQ gateway", serve)
            yield named
            if gateway is not None:
                await gateway.pulls.hand_over()
