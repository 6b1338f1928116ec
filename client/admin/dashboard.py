"""The admin calls behind the dashboard's logins."""

from contextlib import suppress

import trio

from mqcluster.client.admin.base import AdminBase
from mqcluster.protocol.auth.dashboard_links import bind_to_login, new_login_id
from mqcluster.protocol.errors import ConnectionLost, ProtocolError
from mqcluster.protocol.limits import check_link_lifetime
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.requests.brokers import MakeDashboardLink
from mqcluster.protocol.util.times import Duration, to_seconds

DEFAULT_LINK_LIFETIME_S = 12 * 3600.0
_LINK_WAIT_S = 2.0


class DashboardAdmin(AdminBase):
    """The part of `Admin` that makes the dashboard's links."""

    async def dashboard_links(self, valid_for: Duration = DEFAULT_LINK_LIFETIME_S) -> dict[str, str]:
        """Return, by broker, a link that logs in to its dashboard as this user. Silent brokers are left out.

        The links are one login, so logging out with one ends them all.
        """
        lifetime_s = to_seconds("valid_for", valid_for)
        check_link_lifetime(lifetime_s)
        return await self._links_of_login(lifetime_s, new_login_id())

    async def _links_of_login(self, lifetime_s: float, login_id: str) -> dict[str, str]:
        links: dict[str, str] = {}

        async def ask(address: str) -> None:
            with suppress(ConnectionLost, ProtocolError):
                if link := await self._dashboard_link(address, lifetime_s, login_id):
                    links[address] = link

        addresses = await self._broker_addresses()
        async with trio.open_nursery() as nursery:
            for address in addresses:
                nursery.start_soon(ask, address)
        return {address: links[address] for address in addresses if address in links}

    async def _broker_addresses(self) -> list[str]:
        groups = await self._groups()
        return [address for address, link in self._cluster.links.items() if link.group in groups]

    async def _dashboard_link(self, address: str, lifetime_s: float, login_id: str) -> str | None:
        """Return one broker's link, or None if it serves no dashboard."""
        with trio.move_on_after(_LINK_WAIT_S):
            async with connect_to(address, self._cluster.credentials) as (connection, _):
                link = (await connection.ask(MakeDashboardLink(float(lifetime_s)))).url
                return bind_to_login(link, login_id) if link else None
        raise ConnectionLost(f"{address} did not answer within {_LINK_WAIT_S:g} s")

    def _links_version(self) -> str:
        """Return a text that changes when a broker goes or comes, which may have made a link useless."""
        return ",".join(str(link.connections if link.view else 0) for link in self._cluster.links.values())
