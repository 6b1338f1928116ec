"""A name server. It stores nothing and talks to no other: brokers tell it all that it knows."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, NoReturn

import trio

from mqcluster.cluster.auth.acl import check_request, first_visible_page
from mqcluster.cluster.auth.authentication import Access
from mqcluster.cluster.auth.users import User
from mqcluster.cluster.nameserver.registry import Registry
from mqcluster.cluster.server.connection_context import ConnectionContext
from mqcluster.cluster.server.dispatch import Exchange, Handler, find_handlers, handles, handles_as_stream
from mqcluster.cluster.server.listener import AuthenticatedConnection, Listener, open_listener
from mqcluster.cluster.server.session import Session
from mqcluster.protocol import feature_levels
from mqcluster.protocol.auth.credentials import CredentialsPath
from mqcluster.protocol.auth.quotas import Creation
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.limits import check_name
from mqcluster.protocol.net.address import parse_addresses
from mqcluster.protocol.net.handshake import Introduction
from mqcluster.protocol.registry import REGISTER_PERIOD_S
from mqcluster.protocol.requests.base import Done, Request, Rows
from mqcluster.protocol.requests.name_server import (
    ClientRow,
    ListClients,
    ListRoutes,
    RegisterBroker,
    RegisterClients,
    Registered,
    RegisterTopics,
    RouteRow,
)
from mqcluster.protocol.requests.sessions import Watch
from mqcluster.protocol.util.supervisor import Part, Supervisor
from mqcluster.protocol.util.tasks import background
from mqcluster.protocol.views import View

logger = logging.getLogger("mqcluster.cluster")


class NameServer:
    """Takes the brokers' registrations, and answers clients from them."""

    def __init__(self, listener: Listener, access: Access, supervisor: Supervisor) -> None:
        self.address = listener.address
        self.access = access
        self.supervisor = supervisor
        self.usage = listener.usage
        self.registry = Registry()
        self.handlers = find_handlers([self])
        self._listener = listener

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._listener.serve, self._introduce, self._serve)
            while True:
                await trio.sleep(REGISTER_PERIOD_S)
                with self.supervisor.containing(Part.DUTY, "the expiry of registrations"):
                    self.registry.expire(trio.current_time())

    def _introduce(self) -> Introduction:
        return Introduction(
            self.address, member_id="", group_name="", group_id="", peers=(), initial_members=(), applied_index=0
        )

    async def _serve(self, authenticated: AuthenticatedConnection) -> None:
        await Session(self, authenticated).serve()

    # What a session asks of its server

    def check_rights(self, request: Request[Any], user: User) -> None:
        check_request(user, request, self._refuse_as_not_a_broker)

    def handler_for(self, request: Request[Any]) -> Handler:
        request.check_supported(self.address, feature_levels.FEATURE_LEVEL)
        return self.handlers.get(type(request)) or self._refuse_as_not_a_broker()

    def is_heartbeat_late(self) -> bool:
        return False

    async def claim(self, user: User, creation: Creation) -> None:
        self._refuse_as_not_a_broker()

    async def yield_to_heartbeats(self) -> None:
        """It takes no part in Raft."""

    def has_room_in_log(self, connection: ConnectionContext) -> bool:
        return True

    async def wait_for_room_in_log(self, connection: ConnectionContext) -> None:
        """It has no log."""

    def _refuse_as_not_a_broker(self) -> NoReturn:
        raise InvalidRequest(f"{self.address} is a name server, and this request is for a broker.")

    # Its handlers

    @handles_as_stream(Watch)
    async def watch(self, request: Watch, exchange: Exchange) -> None:
        transport = exchange.connection.transport
        while True:
            directory = self.registry.directory
            view = View("", "", term=0, leading=False, members=(), unreachable=(), directory=directory)
            transport.send((0, None, view))
            await transport.wait_for_room()
            while self.registry.directory is directory:
                await self.registry.changed.wait()

    @handles(RegisterBroker)
    async def register_broker(self, request: RegisterBroker, exchange: Exchange) -> Registered:
        check_name("broker group", request.registration.group_name)
        registration = request.registration._replace(members=parse_addresses(request.registration.members))
        connection = exchange.connection
        connection.on_close[self] = partial(self.registry.disconnected, connection)
        return Registered(self.registry.register(connection, registration, trio.current_time()))

    @handles(RegisterTopics)
    async def register_topics(self, request: RegisterTopics, exchange: Exchange) -> Done:
        self.registry.update_topics(exchange.connection, request)
        return Done()

    @handles(RegisterClients)
    async def register_clients(self, request: RegisterClients, exchange: Exchange) -> Done:
        self.registry.update_clients(exchange.connection, request)
        return Done()

    @handles(ListRoutes)
    async def list_routes(self, request: ListRoutes, exchange: Exchange) -> Rows[RouteRow]:
        async def page_after(row: RouteRow | None) -> list[RouteRow]:
            return self.registry.routes_after(row)

        page = await page_after(request.after)
        return Rows(await first_visible_page(page, page_after, lambda row: exchange.user.may(Right.ANY, row.topic)))

    @handles(ListClients)
    async def list_clients(self, request: ListClients, exchange: Exchange) -> Rows[ClientRow]:
        return Rows(tuple(self.registry.clients_after(request.after)))


@asynccontextmanager
async def open_name_server(
    listen: str, advertise: str | None = None, credentials: CredentialsPath = None
) -> AsyncIterator[NameServer]:
    """Run a name server for the length of the block."""
    access = Access(credentials)
    supervisor = Supervisor()
    with open_listener(access, supervisor, listen, advertise) as listener:
        server = NameServer(listener, access, supervisor)
        logger.info("name server listening on %s", listener.bound_address)
        async with background() as nursery:
            nursery.start_soon(server.run)
            yield server
