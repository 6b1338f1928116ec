"""The requests by which brokers register with a name server, and clients list what it knows."""

from typing import NamedTuple

from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.registry import ClientId, Registration
from mqcluster.protocol.requests.base import Done, Request, Rows
from mqcluster.protocol.requests.brokers import BrokerAdminRequest
from mqcluster.protocol.schema import Struct


class Registered(Struct):
    """A name server's answer to a registration."""

    has_rows: bool  # it still has the topics and the clients that this broker sent


class RegisterBroker(Request[Registered], tag=110):
    """Say that a broker is alive."""

    right = Right.PEERS

    registration: Registration


class QueueCounts(NamedTuple):
    """How many of a topic's queues in one broker group are written, and how many are read."""

    write_queues: int
    read_queues: int


class TopicQueues(NamedTuple):
    """A topic, and its queues in the broker group that registers it."""

    topic: str
    queues: QueueCounts


class RegisterTopics(Request[Done], tag=111):
    """Update the list of its group's topics that a leader keeps at each name server."""

    right = Right.PEERS

    replace: bool  # empty the list first
    changed: tuple[TopicQueues, ...]
    removed: tuple[str, ...]


class RegisterClients(Request[Done], tag=113):
    """Update the list of its clients that a leader keeps at each name server."""

    right = Right.PEERS

    replace: bool  # empty the list first
    added: tuple[ClientId, ...]
    removed: tuple[ClientId, ...]


class RouteRow(NamedTuple):
    """A topic in one broker group."""

    topic: str
    broker_group: str
    leader: str | None
    queues: QueueCounts

    @property
    def key(self) -> tuple[str, str]:
        return self.topic, self.broker_group


class ListRoutes(Request[Rows[RouteRow]], tag=112):
    """Ask a name server for a page of its topics, in order of key. An empty page is the last."""

    right = Right.ANY

    after: RouteRow | None  # the last row of the previous page


class ClientRow(NamedTuple):
    """A client that is connected to one broker group."""

    client: ClientId
    broker_group: str
    leader: str | None

    @property
    def key(self) -> tuple[ClientId, str]:
        return self.client, self.broker_group


class ListClients(BrokerAdminRequest[Rows[ClientRow]], tag=19):
    """Ask a name server or a leader for a page of its clients, in order of key. An empty page is the last."""

    after: ClientRow | None  # the last row of the previous page
