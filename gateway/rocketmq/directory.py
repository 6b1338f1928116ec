"""The gateways of each broker group, under RocketMQ's broker ids."""

import math
from contextlib import suppress
from typing import NamedTuple

import trio

from mqcluster.client.routing.broker_group import BrokerGroup, Link
from mqcluster.client.routing.cluster import Cluster
from mqcluster.protocol.errors import Error
from mqcluster.protocol.net.connection import Connection
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.requests import Op
from mqcluster.protocol.rocketmq_groups import GatewayInfo

_ANSWER_WAIT_S = 1.0
_ASK_AGAIN_S = 5.0


class GatewayAddress(NamedTuple):
    id: int  # 0 for the leader. A follower's is its place in the configuration, so a client's old route still fits
    broker: str
    info: GatewayInfo


class _Answer(NamedTuple):
    over: Connection | None  # it holds for as long as this connection, and so the broker's process, lasts
    info: GatewayInfo | None
    until: float


class GatewayDirectory:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._answers: dict[str, _Answer] = {}
        self._asking = trio.Lock()

    def known(self, group: BrokerGroup) -> list[GatewayAddress]:
        """List the live gateways: first the leader's, or else another in its place, and second the standby."""
        links = group.links
        view = group.leader.view if group.leader else next((link.view for link in links.values() if link.view), None)
        if view is None:
            return []
        found = [
            GatewayAddress(0 if links[broker] is group.leader else place, broker, info)
            for place, broker in enumerate(view.members, 1)
            if broker in links and links[broker].view and broker not in view.unreachable
            if broker in self._answers and (info := self._answers[broker].info)
        ]
        found.sort()
        return [found[0]._replace(id=0), *found[1:]] if found else []

    async def gateways(self, group: BrokerGroup) -> list[GatewayAddress]:
        """Like `known`, after asking the brokers that have not said."""
        if not group.links or any(map(self._is_unknown, group.links.values())):
            with trio.move_on_after(_ANSWER_WAIT_S):
                while not (group.links and all(link.tried for link in group.links.values())):
                    await self._cluster.changed.wait()
            async with self._asking, trio.open_nursery() as nursery:
                for link in filter(self._is_unknown, group.links.values()):
                    nursery.start_soon(self._ask, link)
        return self.known(group)

    def _is_unknown(self, link: Link) -> bool:
        answer = self._answers.get(link.address)
        if answer is None:
            return link.view is not None or not link.tried
        return link.view is not None and (answer.over is not link.connection or answer.until < trio.current_time())

    async def _ask(self, link: Link) -> None:
        over, info = link.connection, None
        with suppress(Error), trio.move_on_after(_ANSWER_WAIT_S):
            async with connect_to(link.address, self._cluster.credentials) as (connection, _):
                fields, _ = await connection.call(Op.GATEWAY)
                info = fields and GatewayInfo(*fields)
        self._answers[link.address] = _Answer(over, info, math.inf if info else trio.current_time() + _ASK_AGAIN_S)
