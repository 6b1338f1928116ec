"""The requests that a broker takes whether it leads or not, even while it waits for its data."""

import heapq
from collections.abc import Callable
from operator import attrgetter
from typing import Protocol
from weakref import WeakValueDictionary

from mqcluster.cluster.auth.acl import visible_status
from mqcluster.cluster.auth.authentication import Access
from mqcluster.cluster.auth.usage import Usage
from mqcluster.cluster.auth.users import User
from mqcluster.cluster.leader.term import LeaderTerm
from mqcluster.cluster.server.connection_context import ConnectionContext
from mqcluster.cluster.server.dispatch import Exchange, handles, handles_as_stream
from mqcluster.cluster.state.commands import Barrier
from mqcluster.cluster.wiring import Service
from mqcluster.protocol.auth.rights import EVERY_TOPIC, Right
from mqcluster.protocol.errors import AccessDenied, Unavailable
from mqcluster.protocol.limits import check_link_lifetime, check_name
from mqcluster.protocol.reports import GroupStatus, ScrubReport, UserQuota
from mqcluster.protocol.requests.base import Done, Rows
from mqcluster.protocol.requests.brokers import DashboardLink, ListQuotas, MakeDashboardLink, Scrub, ShowStatus
from mqcluster.protocol.requests.replication import AddBroker, Backup, ReadLog, ReadSnapshot
from mqcluster.protocol.requests.rocketmq import GatewayReply, ShowGateway
from mqcluster.protocol.requests.sessions import Watch
from mqcluster.protocol.rocketmq_groups import GatewayInfo
from mqcluster.protocol.summary import ROWS_PER_PAGE
from mqcluster.protocol.views import View
from mqcluster.replication.node import Node


class Host(Protocol):
    """The broker. It has no service while its group is being bootstrapped, or while it installs a snapshot."""

    address: str
    access: Access
    usage: Usage
    service: Service | None
    gateway: GatewayInfo | None
    make_dashboard_link: Callable[[User, float], str] | None

    @property
    def repairs(self) -> int: ...
    def view(self) -> View: ...
    def status(self) -> GroupStatus: ...
    def leader_term(self) -> LeaderTerm: ...
    async def wait_for_change(self) -> None: ...
    async def wait_until_voting(self) -> Service: ...
    async def yield_to_heartbeats(self) -> None: ...


class AnyBrokerHandlers:
    """Handlers that last as long as the broker. What they have begun goes on through a change of leader."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._clients: WeakValueDictionary[str, ConnectionContext] = WeakValueDictionary()  # by name

    def find_client(self, name: str) -> ConnectionContext | None:
        connection = self._clients.get(name)
        return None if connection is None or connection.transport.closed else connection

    @handles_as_stream(Watch)
    async def watch(self, request: Watch, exchange: Exchange) -> None:
        check_name("client", request.client_name)
        connection = exchange.connection
        connection.client_name = request.client_name
        self._clients[request.client_name] = connection
        last_sent = None
        with connection.as_latest_of_its_client():
            while True:
                view = self._host.view()
                if view != last_sent:
                    connection.transport.send((0, None, view))
                    last_sent = view
                await self._host.wait_for_change()
                await self._host.yield_to_heartbeats()

    @handles(ShowStatus)
    async def show_status(self, request: ShowStatus, exchange: Exchange) -> GroupStatus:
        return visible_status(exchange.user, self._host.status())

    @handles(ListQuotas)
    async def list_quotas(self, request: ListQuotas, exchange: Exchange) -> Rows[UserQuota]:
        """Only the leader's usage tells much, since sends and reads go there."""
        host = self._host
        owners = self._service().machine.owners
        users = host.access.users() if exchange.user.may(Right.ADMIN, EVERY_TOPIC) else [exchange.user]
        limited = (user for user in users if user.quota is not None and user.name > request.after)
        page = heapq.nsmallest(ROWS_PER_PAGE, limited, key=attrgetter("name"))
        broker_group = self._node().log.identity.group_name
        return Rows(
            tuple(UserQuota(user.name, broker_group, host.usage.allowances(user, owners.count)) for user in page)
        )

    @handles(MakeDashboardLink)
    async def make_dashboard_link(self, request: MakeDashboardLink, exchange: Exchange) -> DashboardLink:
        check_link_lifetime(request.lifetime_s)
        make_link = self._host.make_dashboard_link
        return DashboardLink(None if make_link is None else make_link(exchange.user, request.lifetime_s))

    @handles(ShowGateway)
    async def show_gateway(self, request: ShowGateway, exchange: Exchange) -> GatewayReply:
        return GatewayReply(self._host.gateway)

    @handles(Scrub)
    async def scrub(self, request: Scrub, exchange: Exchange) -> ScrubReport:
        service = await self._host.wait_until_voting()
        checked_bytes = await service.node.repairer.scrub()
        await service.index.scrub()
        return ScrubReport(self._host.address, checked_bytes, self._host.repairs)

    @handles(AddBroker)
    async def add_broker(self, request: AddBroker, exchange: Exchange) -> Done:
        """Only the leader adds it, but any broker can tell the caller that it has come to the wrong group."""
        self._node_of(request.group_id)
        feature_level = exchange.connection.transport.feature_level
        await self._host.leader_term().brokers.admit(request.member_id, request.address, feature_level)
        return Done()

    @handles_as_stream(ReadSnapshot)
    async def read_snapshot(self, request: ReadSnapshot, exchange: Exchange) -> None:
        node = self._node_of(request.group_id)
        if request.lacked_entry is not None:
            node.learn_committed(request.lacked_entry)
        sender = node.snapshot_sender
        await sender.send_all(exchange.connection.transport, exchange.reply, request.lacks_bytes, request.has_until)

    @handles_as_stream(ReadLog)
    async def read_log(self, request: ReadLog, exchange: Exchange) -> None:
        sender = self._node_of(request.group_id).snapshot_sender
        await sender.send_log(exchange.connection.transport, exchange.reply, request.start, request.end)

    @handles_as_stream(Backup)
    async def backup(self, request: Backup, exchange: Exchange) -> None:
        # An entry that commits proves that no other leader has acknowledged anything newer.
        await self._host.leader_term().proposals.execute(Barrier())
        node = self._node()
        await node.checkpointer.catch_up()
        await node.snapshot_sender.send_all(exchange.connection.transport, exchange.reply)

    def _service(self) -> Service:
        if self._host.service is None:
            raise Unavailable("this broker has no data yet")
        return self._host.service

    def _node(self) -> Node:
        return self._service().node

    def _node_of(self, group_id: str) -> Node:
        node = self._node()
        if node.log.identity.group_id != group_id:
            raise AccessDenied("this broker belongs to another group")
        return node
