"""`client.admin`: all that the admin commands do."""

import os
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import trio

from mqcluster.client.admin.backup import BackupInfo, save_backup
from mqcluster.client.admin.base import LEADER_WAIT_S, on_all
from mqcluster.client.admin.browsing import BrowsingAdmin
from mqcluster.client.admin.dashboard import DashboardAdmin
from mqcluster.client.admin.figures import FiguresAdmin
from mqcluster.client.admin.groups import GroupAdmin
from mqcluster.client.admin.schedules import ScheduleAdmin
from mqcluster.client.producer.transactions import Deciders, TransactionInfo, read_half_batches
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.cluster import Cluster
from mqcluster.protocol.errors import (
    AccessDenied,
    ConnectionLost,
    Error,
    NotFound,
    Unavailable,
)
from mqcluster.protocol.limits import text_size
from mqcluster.protocol.net.address import parse_address
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.reports import ClientInfo, GroupStatus, LaneStatus, MemberStatus, RouteInfo, ScrubReport
from mqcluster.protocol.requests.base import Request, Rows
from mqcluster.protocol.requests.brokers import (
    RemoveBroker,
    Scrub,
    SetDelayLevels,
    ShowSchedule,
    ShowStatus,
    TransferLeadership,
)
from mqcluster.protocol.requests.name_server import ClientRow, ListClients, ListRoutes, RouteRow
from mqcluster.protocol.requests.transactions import ListTransactions
from mqcluster.protocol.transactions import COMMITTED, RESUME, ROLLED_BACK
from mqcluster.protocol.util.times import Duration, to_delays_ms

_RETRY_S = 0.1

Row = TypeVar("Row", RouteRow, ClientRow)


class Admin(BrowsingAdmin, FiguresAdmin, GroupAdmin, ScheduleAdmin, DashboardAdmin):
    """An operator's calls: topics, consumer groups, messages, transactions and the brokers themselves."""

    def __init__(self, cluster: Cluster, deciders: Deciders, timeout_s: float) -> None:
        super().__init__(cluster, timeout_s)
        self._deciders = deciders

    async def status(self) -> list[GroupStatus]:
        """Describe each broker group. Without a leader, `leader` is None and any broker's view is given."""
        cluster = self._cluster
        deadline = self._deadline()
        while True:
            try:
                groups = await cluster.find_groups(min(deadline, trio.current_time() + LEADER_WAIT_S))
            except Unavailable:  # none is bootstrapped yet
                groups = [group for group in cluster.groups.values() if group.reachable]
            statuses = await on_all(groups, lambda group: self._status(group, deadline))
            if any(statuses) or (statuses and cluster.name_servers()):
                return [status or _unreachable(group) for group, status in zip(groups, statuses, strict=True)]
            if trio.current_time() >= deadline:
                raise cluster.unavailable()

    async def _status(self, group: BrokerGroup, deadline: float) -> GroupStatus | None:
        """Ask the leader, or else any broker that answers, starting with the one in the latest term."""
        wait_s = LEADER_WAIT_S if group.id else 0.0  # a group that is not bootstrapped has no leader to wait for
        with suppress(Unavailable):
            return await group.call(ShowStatus(), deadline=min(deadline, trio.current_time() + wait_s))
        for link in sorted(group.links.values(), key=lambda link: link.view.term if link.view else -1, reverse=True):
            with suppress(ConnectionLost), trio.move_on_after(LEADER_WAIT_S):
                if link.view is not None:
                    async with connect_to(link.address, self._cluster.credentials) as (connection, _):
                        return await connection.ask(ShowStatus())
        return None

    async def missing_groups(self) -> list[str]:
        """Name the broker groups that topics are written in, but that no server lists, and so neither does `status`."""
        return await self._missing_from(await self._groups())

    async def _status_and_missing(self) -> tuple[list[GroupStatus], list[str]]:
        """Only a leader can tell what is missing, so without one this waits no longer than `status`."""
        statuses = await self.status()
        if not any(status.leader for status in statuses):
            return statuses, []
        return statuses, await self.missing_groups()

    async def routes(self) -> list[RouteInfo]:
        """List where each topic is, as the name servers have it, or else as the leaders do."""
        if rows := await self._ask_name_servers(ListRoutes):
            return [RouteInfo(row.topic, row.broker_group, row.leader, *row.queues) for row in rows]
        topics = await self.topics()
        leaders = {name: group.leader.address for name, group in self._cluster.groups.items() if group.leader}
        return [
            RouteInfo(
                topic.name, share.broker_group, leaders.get(share.broker_group), share.write_queues, share.read_queues
            )
            for topic in topics
            for share in topic.shares
        ]

    async def clients(self) -> list[ClientInfo]:
        """List the live producers and the members of consumer groups, from the same sources as `routes`."""

        async def ask_leader(group: BrokerGroup) -> list[ClientRow]:
            return await self._pages(group, ListClients, None, lambda row: row)

        rows = await self._ask_name_servers(ListClients)
        if not rows:
            rows = [row for listing in await on_all(await self._groups(), ask_leader) for row in listing]
        broker_groups: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        for row in rows:
            broker_groups[row.client].append(row.broker_group)
        return [
            ClientInfo(kind, name, group or None, topic or None, tuple(names))
            for (kind, name, group, topic), names in sorted(broker_groups.items())
        ]

    async def _ask_name_servers(self, page_after: Callable[[Row | None], Request[Rows[Row]]]) -> list[Row]:
        """Merge their listings, since each may know only some groups."""
        await self._groups()
        rows: dict[tuple[Any, str], Row] = {}
        for address in self._cluster.name_servers():
            with suppress(ConnectionLost), trio.move_on_at(self._deadline()):
                async with connect_to(address, self._cluster.credentials) as (connection, _):
                    after = None
                    while page := (await connection.ask(page_after(after))).rows:
                        rows |= {row.key: row for row in page}
                        after = page[-1]
        return [rows[key] for key in sorted(rows)]

    async def transfer(self, address: str) -> None:
        """Make the broker at `address` the leader of its group."""
        address = parse_address(address)
        await self._call(await self._group_at(address), TransferLeadership(address))

    async def leave(self, address: str) -> None:
        """Remove a broker from its group. If it is running, it stops."""
        address = parse_address(address)
        group = await self._group_at(address)
        before = await self._status(group, self._deadline())
        try:
            await self._call(group, RemoveBroker(address))
        except NotFound:
            if before is None or all(member.address != address for member in before.members):
                raise  # or else an earlier attempt removed it

    async def _group_at(self, address: str) -> BrokerGroup:
        """Return the group with this broker. If there is none, return any: it will refuse the request by name."""
        groups = await self._groups()
        return next((group for group in groups if address in group.links), groups[0])

    async def backup(
        self,
        path: str | os.PathLike[str],
        *,
        broker_group: str | None = None,
        overwrite: bool = False,
        on_progress: Callable[[int], None] = lambda size_bytes: None,
    ) -> BackupInfo:
        """Save a broker group to a file, with all that it acknowledged before this call."""
        return await save_backup(
            self.status, self._cluster.credentials, Path(path), broker_group, overwrite, self._timeout_s, on_progress
        )

    async def scrub(self) -> list[ScrubReport]:
        """Have every broker check its data now, and return when all damage is repaired."""
        statuses = await self.status()
        reports: dict[str, ScrubReport | Error] = {}

        async def scrub_one(address: str) -> None:
            # A broker that repairs its state store drops its connections, so the request is made again.
            give_up_at: float | None = trio.current_time() + self._timeout_s
            while True:
                try:
                    async with connect_to(address, self._cluster.credentials) as (connection, _):
                        give_up_at = None
                        reports[address] = await connection.ask(Scrub())
                        return
                except Error as error:
                    reports[address] = error
                give_up_at = give_up_at or trio.current_time() + self._timeout_s
                if trio.current_time() >= give_up_at or isinstance(reports[address], AccessDenied):
                    return
                await trio.sleep(_RETRY_S)

        async with trio.open_nursery() as nursery:
            for member in (member for status in statuses for member in status.members):
                nursery.start_soon(scrub_one, member.address)
        if denied := next((report for report in reports.values() if isinstance(report, AccessDenied)), None):
            raise denied
        if missed := [f"{address} ({report})" for address, report in reports.items() if isinstance(report, Error)]:
            raise Unavailable(f"cannot scrub {', '.join(missed)}. Start it, or let it leave; the rest are sound.")
        return [report for _, report in sorted(reports.items()) if isinstance(report, ScrubReport)]

    async def schedule_status(self) -> list[LaneStatus]:
        """Describe the lane of exact times, and then each delay level, summed over the broker groups."""
        lanes: dict[tuple[int, int], LaneStatus] = {}
        for listing in await on_all(await self._groups_with_missing(), lambda group: self._call(group, ShowSchedule())):
            for lane in listing.rows:
                key = (lane.level or 0, lane.delay_ms or 0)
                lanes[key] = _sum_lanes(lanes[key], lane) if key in lanes else lane
        return [lanes[key] for key in sorted(lanes)]

    async def set_levels(self, levels: str | Sequence[Duration]) -> None:
        """Replace the list of delay levels, given as durations or as text such as '1s 5s 2d'."""
        await self._everywhere(SetDelayLevels(to_delays_ms("a level", levels)))

    async def transactions(self) -> list[TransactionInfo]:
        """List the undecided and the parked transactions. `transaction_pages` does so in bounded memory."""
        return [info async for page in self.transaction_pages() for info in page]

    async def transaction_pages(self) -> AsyncGenerator[list[TransactionInfo], None]:
        for group in await self._groups_with_missing():
            next_id = 0
            while True:
                reply, blob = await self._call_in_full(group, ListTransactions(next_id))
                page = reply.rows
                if not page:
                    break
                yield list(read_half_batches(group, page, blob))
                next_id = page[-1].first_id + len(page[-1].states)

    async def commit_transaction(self, transaction_id: str) -> None:
        await self._decide(transaction_id, COMMITTED)

    async def rollback_transaction(self, transaction_id: str) -> None:
        await self._decide(transaction_id, ROLLED_BACK)

    async def resume_transaction(self, transaction_id: str) -> None:
        """Have a parked transaction checked again, from a count of zero."""
        await self._decide(transaction_id, RESUME)

    async def _decide(self, transaction_id: str, action: int) -> None:
        text_size("a transaction id", transaction_id)
        group = await self._cluster.group_of(transaction_id, self._deadline())
        await self._deciders.of(group.name).decide(transaction_id, action, self._timeout_s)


def _sum_lanes(first: LaneStatus, second: LaneStatus) -> LaneStatus:
    return first._replace(
        released=first.released + second.released,
        waiting=first.waiting + second.waiting,
        next_due_ms=min(filter(None, (first.next_due_ms, second.next_due_ms)), default=None),
    )


def _unreachable(group: BrokerGroup) -> GroupStatus:
    members = tuple(MemberStatus(address, "unreachable") for address in group.links)
    return GroupStatus(group.name, group.id, 0, None, 0, members)
