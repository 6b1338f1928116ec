"""Finding out which brokers run a gateway, and giving each one of RocketMQ's broker ids."""

import math
from contextlib import suppress
from typing import NamedTuple

import trio

from mqcluster.client.routing.broker_group import BrokerGroup, Link
from mqcluster.client.routing.cluster import Cluster
from mqcluster.protocol.errors import Error
from mqcluster.protocol.net.connection import Connection
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.requests.rocketmq import ShowGateway
from mqcluster.protocol.rocketmq_groups import GatewayInfo

_ANSWER_WAIT_S = 1.0
_ASK_AGAIN_S = 5.0


class GatewayAddress(NamedTuple):
    """A live broker's gateway, and the broker id under which routes list it."""

    id: int  # 0 for the leader. A follower's is its place in the configuration, so a client's old route still fits
    broker: str
    info: GatewayInfo


class _CachedInfo(NamedTuple):
    """What a broker last said of its gateway."""

    connection: Connection | None  # it holds for as long as this connection, and so the broker's process, lasts
    info: GatewayInfo | None
    expires_at: float


class GatewayDirectory:
    """Asks each broker where its gateway is, and remembers the answers."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._cache: dict[str, _CachedInfo] = {}
        self._asking = trio.Lock()

    def known(self, group: BrokerGroup) -> list[GatewayAddress]:
        """List the live gateways: first the leader's, or else another in its place, and second the standby."""
        view = group.leader.view if group.leader else None
        if group.leader is None:
            view = next((link.view for link in group.links.values() if link.view), None)
        if view is None:
            return []
        gateways = []
        for number, broker in enumerate(view.members, 1):
            link = group.links.get(broker)
            cached = self._cache.get(broker)
            if link and link.view and broker not in view.unreachable and cached and cached.info:
                gateways.append(GatewayAddress(0 if link is group.leader else number, broker, cached.info))
        gateways.sort()
        if gateways:
            gateways[0] = gateways[0]._replace(id=0)
        return gateways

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
        cached = self._cache.get(link.address)
        if cached is None:
            return link.view is not None or not link.tried
        return link.view is not None and (
            cached.connection is not link.connection or cached.expires_at < trio.current_time()
        )

    async def _ask(self, link: Link) -> None:
        links_connection = link.connection
        info = None
        with suppress(Error), trio.move_on_after(_ANSWER_WAIT_S):
            async with connect_to(link.address, self._cluster.credentials) as (connection, _):
                info = (await connection.ask(ShowGateway())).gateway
        expires_at = math.inf if info else trio.current_time() + _ASK_AGAIN_S
        self._cache[link.address] = _CachedInfo(links_connection, info, expires_at)
