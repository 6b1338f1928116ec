"""The admin calls behind the dashboard."""

from contextlib import suppress

import trio

from mqcluster.client.admin_base import AdminBase
from mqcluster.client.cluster import on_each
from mqcluster.protocol.errors import ConnectionLost, Error, ProtocolError
from mqcluster.protocol.handshake import connect_to
from mqcluster.protocol.limits import check_link_lifetime
from mqcluster.protocol.requests import Op
from mqcluster.protocol.summary import FeedRow, Summary, TopicRow, Totals
from mqcluster.protocol.times import Duration, to_seconds

DEFAULT_LINK_LIFETIME_S = 12 * 3600.0
_LINK_WAIT_S = 2.0


class DashboardAdmin(AdminBase):
    async def dashboard_links(self, valid_for: Duration = DEFAULT_LINK_LIFETIME_S) -> dict[str, str]:
        """Return, by broker, a link that logs in to its dashboard as this user. It has those that answer."""
        check_link_lifetime(lifetime_s := to_seconds("valid_for", valid_for))
        links: dict[str, str] = {}

        async def ask(address: str) -> None:
            # A broker from before the dashboard ends the connection with a `ProtocolError`.
            with suppress(ConnectionLost, ProtocolError), trio.move_on_after(_LINK_WAIT_S):
                async with connect_to(address, self._cluster.credentials) as (connection, _):
                    if link := (await connection.call(Op.DASHBOARD_LINK, float(lifetime_s)))[0]:
                        links[address] = link

        groups = await self._groups()
        addresses = [address for address, link in self._cluster.links.items() if link.group in groups]
        async with trio.open_nursery() as nursery:
            for address in addresses:
                nursery.start_soon(ask, address)
        return {address: links[address] for address in addresses if address in links}

    async def _summaries(self, text: str) -> dict[str, Summary | Error]:
        """Return each broker group's, or why it gave none."""
        deadline = self._deadline()
        replies = await on_each(await self._groups(), lambda group: group.call(Op.SUMMARY, text, deadline=deadline))
        return {
            name: reply if isinstance(reply, Error) else _summary(Summary(*reply)) for name, reply in replies.items()
        }


def _summary(plain: Summary) -> Summary:
    feeds, dead = (tuple(map(FeedRow._make, rows)) for rows in (plain.feeds, plain.dead))
    return Summary(Totals(*plain.totals), plain.age_ms, tuple(map(TopicRow._make, plain.topics)), feeds, dead)
