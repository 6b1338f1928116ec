"""A name server. It stores nothing and talks to no other: brokers tell it all that it knows."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import NoneType
from typing import Any

import trio

from mqcluster.cluster.auth.acl import answer_request, check_request
from mqcluster.cluster.auth.authentication import Access
from mqcluster.cluster.nameserver.registry import Registry
from mqcluster.cluster.server.listener import AuthenticatedConnection, Listener, open_listener
from mqcluster.protocol.auth.credentials import CredentialsPath
from mqcluster.protocol.errors import InvalidRequest, Refused, pack_error
from mqcluster.protocol.limits import check_name
from mqcluster.protocol.net.address import parse_addresses
from mqcluster.protocol.net.handshake import Introduction
from mqcluster.protocol.net.heartbeats import send_heartbeat_if_due
from mqcluster.protocol.registry import CLIENTS, REGISTER_PERIOD_S, REGISTRATION, TOPICS, Registration
from mqcluster.protocol.requests import Op, View, check_fields, read_request
from mqcluster.protocol.util.tasks import background

logger = logging.getLogger("mqcluster.cluster")

_ROW = (str, (tuple, bool, NoneType))


class NameServer:
    def __init__(self, listener: Listener, access: Access) -> None:
        self.address, self.access, self.registry = listener.address, access, Registry()
        self._listener = listener

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(
                self._listener.serve, lambda: Introduction(self.address, "", "", "", (), (), 0), self._serve
            )
            while True:
                await trio.sleep(REGISTER_PERIOD_S)
                self.registry.expire(trio.current_time())

    async def _serve(self, visitor: AuthenticatedConnection) -> None:
        connection, watching = visitor.connection, False
        try:
            async with background() as nursery:
                while True:
                    request_id, op, arguments = read_request((await connection.receive())[0])
                    try:
                        if op == Op.WATCH:
                            if not watching:
                                nursery.start_soon(self._tell_changes, visitor)
                            watching = True
                        elif op == Op.PULSE:
                            send_heartbeat_if_due(connection)
                        elif op != Op.ABANDON:
                            connection.send((request_id, None, await self._answer(visitor, op, arguments)))
                    except Refused as refusal:
                        connection.send((request_id, pack_error(refusal), None))
                    await connection.wait_for_room()
        finally:
            self.registry.disconnected(visitor)

    async def _answer(self, visitor: AuthenticatedConnection, op: int, arguments: tuple[Any, ...]) -> Any:
        if op not in (Op.REGISTER, Op.REGISTER_ROWS, Op.LIST_ROUTES, Op.LIST_CLIENTS):
            raise InvalidRequest(f"{self.address} is a name server, and this request is for a broker.")
        check_request(visitor.user, op, arguments)
        if op == Op.REGISTER:
            news = Registration(*check_fields(arguments[0], REGISTRATION))
            check_name("broker group", news.group_name)
            return self.registry.register(
                visitor, news._replace(members=parse_addresses(news.members)), trio.current_time()
            )
        if op == Op.REGISTER_ROWS:
            table, replace, rows = arguments
            return self.registry.store(visitor, table, replace, [check_fields(row, _ROW) for row in rows])

        async def ask(arguments: tuple[Any, ...]) -> Any:
            return self.registry.page(TOPICS if op == Op.LIST_ROUTES else CLIENTS, *arguments)

        return await answer_request(visitor.user, op, arguments, ask)

    async def _tell_changes(self, visitor: AuthenticatedConnection) -> None:
        while True:
            told = self.registry.directory
            visitor.connection.send((0, None, View("", "", 0, False, (), (), directory=told)))
            await visitor.connection.wait_for_room()
            while self.registry.directory is told:
                await self.registry.changed.wait()


@asynccontextmanager
async def open_name_server(
    listen: str, advertise: str | None = None, credentials: CredentialsPath = None
) -> AsyncIterator[NameServer]:
    """Run a name server for the length of the block."""
    access = Access(credentials)
    with open_listener(access, listen, advertise) as listener:
        server = NameServer(listener, access)
        logger.info("name server listening on %s", listener.bound_address)
        async with background() as nursery:
            nursery.start_soon(server.run)
            yield server
