"""Keeps a broker registered with one name server, and learns from it which other groups there are."""

import logging
from collections.abc import Callable
from itertools import islice
from typing import Any

import trio

from mqcluster.cluster.wiring import Service
from mqcluster.protocol.auth.credentials import Credentials
from mqcluster.protocol.errors import ConnectionLost, ProtocolError, Redirect, Refused, unpack_error
from mqcluster.protocol.net.connection import Connection
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.registry import (
    CLIENTS,
    EXPIRY_S,
    REGISTER_PERIOD_S,
    ROWS_PER_PAGE,
    TOPICS,
    Listing,
    Registration,
)
from mqcluster.protocol.requests import Op, View
from mqcluster.protocol.util.tasks import Alarm, background

logger = logging.getLogger("mqcluster.cluster")

_RETRY_S = 0.25


class Registrar:
    def __init__(
        self, name_server: str, service: Service, address: str, cluster: str, on_directory: Callable[[], None]
    ) -> None:
        self.directory: tuple[Listing, ...] = ()  # it is kept while the name server is down
        self._name_server, self._service, self._on_directory = name_server, service, on_directory
        self._me = (address, cluster)
        self._changed_topics: set[str] | None = None  # None unless the name server has had them all
        self._clients: list[str] = []
        self._alarm = Alarm()
        self._problem: str | None = None
        service.topic_watchers.append(self._topic_changed)

    async def run(self, credentials: Credentials) -> None:
        address = self._name_server
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._follow_the_lead)
            while True:
                try:
                    async with connect_to(address, credentials) as (connection, introduction):
                        if introduction.member_id:
                            raise ConnectionLost("it is a broker, not a name server. Correct --namesrv")
                        await self._use(connection)
                except Redirect as redirect:
                    address = str(redirect)
                except (ConnectionLost, ProtocolError, Refused) as error:
                    address = self._name_server
                    if self._problem != (problem := str(error)):
                        self._problem = problem
                        logger.warning("cannot register with the name server %s: %s", address, error)
                self._changed_topics = None
                await trio.sleep(_RETRY_S)

    def _topic_changed(self, name: str) -> None:
        if self._changed_topics is not None:
            self._changed_topics.add(name)
            self._alarm.ring_by(0)

    async def _follow_the_lead(self) -> None:
        while True:
            await self._service.node.changed.wait()
            self._alarm.ring_by(0)

    async def _use(self, connection: Connection) -> None:
        send_reply, replies = trio.open_memory_channel[Any](1)

        async def read() -> None:
            while True:
                (request_id, error, result), _ = await connection.receive()
                if error is not None:
                    raise unpack_error(error)
                if request_id:
                    await send_reply.send(result)
                else:
                    self.directory = tuple(map(Listing._make, View(*result).directory))
                    self._on_directory()

        async def call(*request: Any) -> Any:
            connection.send((2, *request))
            with trio.move_on_after(EXPIRY_S):
                return await replies.receive()
            raise ConnectionLost(f"no answer within {EXPIRY_S:g} s")

        async with background() as nursery:
            nursery.start_soon(read)
            connection.send((1, Op.WATCH, "broker"))
            while True:
                view = self._service.view()
                news = Registration(*self._me, view.group_name, view.group_id, view.term, view.leading, view.members)
                filled = await call(Op.REGISTER, tuple(news))
                if self._problem is not None:
                    self._problem = None
                    logger.info("registered with the name server %s", self._name_server)
                if not (filled and view.leading):
                    self._changed_topics = None
                if view.leading:
                    await self._send_rows(call)
                await self._alarm.sleep_until(trio.current_time() + REGISTER_PERIOD_S)

    async def _send_rows(self, call: Callable[..., Any]) -> None:
        topics = self._service.machine.topics

        def row_of(name: str) -> tuple[str, Any]:
            topic = topics.find(name)
            return name, topic and (topics.write_queues(name), topic.queues)

        if self._changed_topics is None:
            self._changed_topics, self._clients, after = set(), [], ""
            await call(Op.REGISTER_ROWS, CLIENTS, True, ())
            # The old rows are replaced by the first page, not before it, so a small table is never seen empty.
            while (page := [name for name, _ in islice(topics.after(after), ROWS_PER_PAGE)]) or not after:
                await call(Op.REGISTER_ROWS, TOPICS, not after, list(map(row_of, page)))
                after = page[-1] if page else "~"
        while page := [self._changed_topics.pop() for _ in range(min(len(self._changed_topics), ROWS_PER_PAGE))]:
            await call(Op.REGISTER_ROWS, TOPICS, False, list(map(row_of, page)))
        if (clients := self._service.attendance.keys()) is not self._clients:
            before, now, self._clients = set(self._clients), set(clients), clients
            rows = [(key, key in now or None) for key in before ^ now]
            for start in range(0, len(rows), ROWS_PER_PAGE):
                await call(Op.REGISTER_ROWS, CLIENTS, False, rows[start : start + ROWS_PER_PAGE])
