"""Keeps a broker registered with one name server, and learns from it which other groups there are."""

import logging
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, Protocol

import trio

from mqcluster.cluster.state.topics import Topics
from mqcluster.protocol.auth.credentials import Credentials
from mqcluster.protocol.errors import ConnectionLost, Error, ProtocolError, Redirect, Refused
from mqcluster.protocol.net.connection import Connection
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.registry import EXPIRY_S, REGISTER_PERIOD_S, ROWS_PER_PAGE, ClientId, Listing, Registration
from mqcluster.protocol.replies import read_reply_head
from mqcluster.protocol.requests.base import ReplyT, Request
from mqcluster.protocol.requests.name_server import (
    QueueCounts,
    RegisterBroker,
    RegisterClients,
    RegisterTopics,
    TopicQueues,
)
from mqcluster.protocol.requests.sessions import Watch
from mqcluster.protocol.schema import from_plain
from mqcluster.protocol.util.tasks import Alarm, Signal, background
from mqcluster.protocol.views import View

logger = logging.getLogger("mqcluster.cluster")

_RETRY_S = 0.25
_WATCH_ID = 1
_REQUEST_ID = 2


class RegisteredBroker(Protocol):
    """What a registrar tells its name server of."""

    topic_watchers: list[Callable[[str], None]]

    def view(self) -> View: ...
    def connected_clients(self) -> list[ClientId]: ...


class _Link:
    """A connection to a name server, which takes one request at a time and pushes its view in between."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._send_reply, self._replies = trio.open_memory_channel[Any](1)

    async def read(self, on_view: Callable[[View], None]) -> None:
        self._connection.send_request(_WATCH_ID, Watch("broker"))
        while True:
            head, _ = await self._connection.receive()
            request_id, result = read_reply_head(head)
            if isinstance(result, Error):
                raise result
            if request_id:
                await self._send_reply.send(result)
            else:
                on_view(from_plain(result, View))

    async def ask(self, request: Request[ReplyT]) -> ReplyT:
        self._connection.send_request(_REQUEST_ID, request)
        with trio.move_on_after(EXPIRY_S):
            return request.read_reply(await self._replies.receive())
        raise ConnectionLost(f"no answer within {EXPIRY_S:g} s")


class Registrar:
    """Every broker says that it is alive. The leader also keeps the name server's topics and clients up to date."""

    def __init__(
        self,
        name_server: str,
        broker: RegisteredBroker,
        topics: Topics,
        address: str,
        cluster: str,
        on_directory: Callable[[], None],
    ) -> None:
        self.directory: tuple[Listing, ...] = ()  # it is kept while the name server is down
        self._name_server = name_server
        self._broker = broker
        self._topics = topics
        self._address = address
        self._cluster = cluster
        self._on_directory = on_directory
        self._changed_topics: set[str] | None = None  # None unless the name server has had them all
        self._sent_clients: list[ClientId] = []
        self._alarm = Alarm()
        self._problem: str | None = None  # the last that was logged
        broker.topic_watchers.append(self._topic_changed)

    async def run(self, credentials: Credentials, view_changed: Signal) -> None:
        address = self._name_server
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._wake_on, view_changed)
            while True:
                try:
                    async with connect_to(address, credentials) as (connection, introduction):
                        if introduction.member_id:
                            raise ConnectionLost("it is a broker, not a name server. Correct --namesrv")
                        await self._stay_registered(_Link(connection))
                except Redirect as redirect:
                    address = str(redirect)
                except (ConnectionLost, ProtocolError, Refused) as error:
                    address = self._name_server
                    if self._problem != str(error):
                        self._problem = str(error)
                        logger.warning("cannot register with the name server %s: %s", address, error)
                finally:
                    self._changed_topics = None
                await trio.sleep(_RETRY_S)

    def _topic_changed(self, name: str) -> None:
        if self._changed_topics is not None:
            self._changed_topics.add(name)
            self._alarm.ring_by(0)

    async def _wake_on(self, signal: Signal) -> None:
        while True:
            await signal.wait()
            self._alarm.ring_by(0)

    def _take_view(self, view: View) -> None:
        self.directory = view.directory
        self._on_directory()

    async def _stay_registered(self, link: _Link) -> None:
        async with background() as nursery:
            nursery.start_soon(link.read, self._take_view)
            while True:
                view = self._broker.view()
                registration = Registration(
                    self._address, self._cluster, view.group_name, view.group_id, view.term, view.leading, view.members
                )
                registered = await link.ask(RegisterBroker(registration))
                if self._problem is not None:
                    self._problem = None
                    logger.info("registered with the name server %s", self._name_server)
                if not (registered.has_rows and view.leading):
                    self._changed_topics = None
                if view.leading:
                    await self._send_topics(link)
                    await self._send_clients(link)
                await self._alarm.sleep_until(trio.current_time() + REGISTER_PERIOD_S)

    async def _send_topics(self, link: _Link) -> None:
        if self._changed_topics is None:
            self._changed_topics = set()
            await self._start_afresh(link)
        changed = self._changed_topics
        while changed:
            names = [changed.pop() for _ in range(min(len(changed), ROWS_PER_PAGE))]
            await link.ask(self._topic_update(names, replace=False))

    async def _start_afresh(self, link: _Link) -> None:
        self._sent_clients = []
        await link.ask(RegisterClients(replace=True, added=(), removed=()))
        # The old topics are replaced by the first page, not before it, so a small table is never seen empty.
        names = self._topics_after("")
        await link.ask(self._topic_update(names, replace=True))
        while names and (names := self._topics_after(names[-1])):
            await link.ask(self._topic_update(names, replace=False))

    def _topics_after(self, after: str) -> list[str]:
        return [name for name, _ in islice(self._topics.after(after), ROWS_PER_PAGE)]

    def _topic_update(self, names: Sequence[str], *, replace: bool) -> RegisterTopics:
        changed = []
        removed = []
        for name in names:
            if (topic := self._topics.find(name)) is None:
                removed.append(name)
            else:
                changed.append(TopicQueues(name, QueueCounts(self._topics.write_queues(name), topic.queues)))
        return RegisterTopics(replace, tuple(changed), tuple(removed))

    async def _send_clients(self, link: _Link) -> None:
        clients = self._broker.connected_clients()
        if clients is self._sent_clients:
            return
        added = tuple(set(clients) - set(self._sent_clients))
        removed = tuple(set(self._sent_clients) - set(clients))
        self._sent_clients = clients
        for start in range(0, max(len(added), len(removed)), ROWS_PER_PAGE):
            page = slice(start, start + ROWS_PER_PAGE)
            await link.ask(RegisterClients(replace=False, added=added[page], removed=removed[page]))
