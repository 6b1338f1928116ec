"""The requests by which brokers register with a name server, and clients list what it knows."""

from typing import Literal, NamedTuple

from mqcluster.protocol.registry import Registration
from mqcluster.protocol.requests.base import Request, Right
from mqcluster.protocol.requests.brokers import BrokerAdminRequest


class RegisterBroker(Request[bool], tag=110):
    """Say that a broker is alive. The reply is whether the name server still has the rows that this broker sent."""

    right = Right.PEERS

    registration: Registration


class QueueCounts(NamedTuple):
    """How many of a topic's queues in one broker group are written, and how many are read."""

    write_queues: int
    read_queues: int


class RowUpdate(NamedTuple):
    """A change to one row of a name server's table."""

    key: str
    value: QueueCounts | bool | None  # counts for a topic, True for a client, and None to delete the row


class RegisterRows(Request[None], tag=111):
    """Update one of the tables that a leader keeps at each name server."""

    right = Right.PEERS

    table: Literal[0, 1]  # `TOPICS` or `CLIENTS`, of `protocol/registry.py`
    replace: bool  # empty the table first
    rows: tuple[RowUpdate, ...]


class RouteRow(NamedTuple):
    """A topic in one broker group."""

    key: str  # the topic and the broker group, with a space between
    broker_group: str
    leader: str | None
    queues: QueueCounts

    @property
    def topic(self) -> str:
        return self.key.partition(" ")[0]


class ListRoutes(Request[tuple[RouteRow, ...]], tag=112):
    """Ask a name server for a page of its topics, in order of key. An empty page is the last."""

    right = Right.ANY

    after: str


class ClientRow(NamedTuple):
    """A client that is connected to one broker group."""

    key: str  # a `client_key` and the broker group, with a space between
    broker_group: str
    leader: str | None
    connected: bool  # always true


class ListClients(BrokerAdminRequest[tuple[ClientRow, ...]], tag=19):
    """Ask a name server or a leader for a page of its clients, in order of key. An empty page is the last."""

    after: str
