"""The gateway's side towards the brokers: one of mqcluster's own clients for each user."""

import secrets
from collections.abc import Callable
from functools import cached_property
from itertools import count

import trio

from mqcluster.client.admin.admin import Admin
from mqcluster.client.client import Client
from mqcluster.client.producer.batches import SendRequest
from mqcluster.client.producer.request_reply import ReplyMailbox
from mqcluster.client.producer.sender import Sender
from mqcluster.client.producer.transactions import Deciders
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.cluster import Cluster
from mqcluster.client.routing.routes import Routes
from mqcluster.cluster.auth.users import User
from mqcluster.cluster.server.session import MAX_OPEN_REQUESTS
from mqcluster.gateway.rocketmq.channel import ClientChannel
from mqcluster.gateway.rocketmq.commits import OffsetCommitter
from mqcluster.gateway.rocketmq.directory import GatewayDirectory
from mqcluster.protocol.auth.credentials import Credentials
from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import Error, Unavailable
from mqcluster.protocol.ids import format_id
from mqcluster.protocol.requests.base import ReplyT, Request

# Longer than a failover, and than clients wait by default.
TIMEOUT_S = 10.0
# A user's clients share one connection to the leader. The rest of its open requests are for members and commits.
MAX_OPEN_PULLS = MAX_OPEN_REQUESTS * 3 // 4


class ReceiptSender(Sender):
    """A sender that, when the leader answers a request, writes each channel all of its receipts at once."""

    def __init__(self, cluster: Cluster, routes: Routes, nursery: trio.Nursery) -> None:
        super().__init__(cluster, routes, nursery)
        self.owed: list[ClientChannel] = []  # those that have receipts waiting

    def finished(self, request: SendRequest, failure: Error | None) -> None:
        super().finished(request, failure)
        for channel in self.owed:
            channel.connection.write(b"".join(channel.receipts))
            channel.receipts.clear()
        self.owed.clear()


class NativeClient:
    """Carries out one user's requests. Brokers grant it only that user's rights, and it follows their leader."""

    def __init__(
        self, user: User, credentials: Credentials, server: str, group_name: Callable[[], str], nursery: trio.Nursery
    ) -> None:
        """`server` is the broker or name server that the gateway is part of."""
        self.user = user
        self.server = server
        self.nursery = nursery
        cluster = Cluster([server], credentials, nursery)
        self.cluster = cluster
        self.routes = Routes(cluster)
        self.sender = ReceiptSender(cluster, self.routes, nursery)
        self.deciders = Deciders(cluster, self.sender)
        self.admin = Admin(cluster, self.deciders, TIMEOUT_S)
        self.directory = GatewayDirectory(cluster)
        self.commits = OffsetCommitter(self.call, nursery)
        self.pull_slots = trio.Semaphore(MAX_OPEN_PULLS)
        self._token_prefix = secrets.token_hex(8)
        self._token_numbers = count()
        self.mailbox: ReplyMailbox | None = None
        self._group_name = group_name
        self._group: BrokerGroup | None = None

    @cached_property
    def client(self) -> Client:
        """The library's own calls, on the same connections."""
        return Client(self.cluster, TIMEOUT_S)

    @property
    def group(self) -> BrokerGroup:
        """The group of the gateway's broker, which is the one that a client means by this address."""
        if self._group is None:
            if not (name := self._group_name()):
                raise Unavailable("this broker has not joined its group yet. Try again shortly.")
            self._group = self.cluster.group(name)
        return self._group

    def close(self) -> None:
        self.sender.close("user's client")
        self.cluster.close()
        for link in self.cluster.links.values():
            link.scope.cancel()

    async def message_id(self, position: int) -> str:
        await self.cluster.find_groups(deadline())  # a new client has yet to hear the group's id
        return format_id(self.group.id, position)

    def new_token(self) -> str:
        """Return a token by which the leader knows a repeat. They rise, which keeps them together in its store."""
        return f"{self._token_prefix}{next(self._token_numbers):08x}"

    async def call(self, request: Request[ReplyT], blob: Buffer = b"") -> ReplyT:
        """Make a request of the group's leader, within the usual timeout."""
        return await self.group.call(request, deadline=deadline(), blob=blob)


def deadline() -> float:
    return trio.current_time() + TIMEOUT_S
