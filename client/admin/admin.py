"""`client.admin`: all that the admin commands do."""

import os
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

import trio

from mqcluster.client.admin.backup import BackupInfo, save_backup
from mqcluster.client.admin.base import on_all
from mqcluster.client.admin.dashboard import DashboardAdmin
from mqcluster.client.admin.groups import GroupAdmin
from mqcluster.client.admin.lookup import LookupAdmin
from mqcluster.client.producer.transactions import Deciders, TransactionInfo, read_halves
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
from mqcluster.protocol.reports import ClientInfo, GroupStatus, Hold, LaneStatus, MemberStatus, RouteInfo, ScrubReport
from mqcluster.protocol.requests import Op
from mqcluster.protocol.transactions import COMMITTED, RESUME, ROLLED_BACK
from mqcluster.protocol.util.times import Duration, to_delays_ms

# `status` must answer when a group is down, so it waits only this long for a leader or for any one broker.
_STATUS_WAIT_S = 1.5
_RETRY_S = 0.1


class Admin(LookupAdmin, GroupAdmin, DashboardAdmin):
    def __init__(self, cluster: Cluster, deciders: Deciders, timeout_s: float) -> None:
        super().__init__(cluster, timeout_s)
        self._deciders = deciders

    async def status(self) -> list[GroupStatus]:
        """Describe each broker group. Without a leader, `leader` is None and any broker's view is given."""
        cluster, deadline = self._cluster, self._deadline()
        while True:
            try:
                groups = await cluster.find_groups(min(deadline, trio.current_time() + _STATUS_WAIT_S))
            except Unavailable:  # none is founded yet
                groups = [group for group in cluster.groups.values() if group.reachable]
            statuses = await on_all(groups, lambda group: self._status(group, deadline))
            if any(statuses) or (statuses and cluster.name_servers()):
                return [status or _unreachable(group) for group, status in zip(groups, statuses, strict=True)]
            if trio.current_time() >= deadline:
                raise cluster.unavailable()

    async def _status(self, group: BrokerGroup, deadline: float) -> GroupStatus | None:
        with suppress(Unavailable):
            wait_until = min(deadline, trio.current_time() + _STATUS_WAIT_S * bool(group.id))
            return _group_status(await group.call(Op.STATUS, deadline=wait_until))
        for link in sorted(group.links.values(), key=lambda link: -link.view.term if link.view else 1):
            with suppress(ConnectionLost), trio.move_on_after(_STATUS_WAIT_S):
                if link.view is not None:
                    async with connect_to(link.address, self._cluster.credentials) as (connection, _):
                        return _group_status((await connection.call(Op.STATUS))[0])
        return None

    async def missing_groups(self) -> list[str]:
        """Name the broker groups that topics are written in, but that no server lists, and so neither does `status`."""
        written: set[str] = set()

        async def ask(group: BrokerGroup) -> None:
            with suppress(Unavailable):  # it has no leader
                written.update(await group.call(Op.WRITTEN_GROUPS, deadline=trio.current_time() + _STATUS_WAIT_S))

        groups = await self._groups()
        await on_all([group for group in groups if group.reachable], ask)
        return sorted(written - {group.name for group in groups})

    async def _status_and_missing(self) -> tuple[list[GroupStatus], list[str]]:
        """Only a leader can tell what is missing, so without one this waits no longer than `status`."""
        statuses = await self.status()
        return statuses, await self.missing_groups() if any(status.leader for status in statuses) else []

    async def routes(self) -> list[RouteInfo]:
        """List where each topic is, as the name servers have it, or else as the leaders do."""
        if rows := await self._ask_name_servers(Op.LIST_ROUTES):
            return [RouteInfo(key.split()[0], group, leader, *counts) for key, group, leader, counts in rows]
        topics, groups = await self.topics(), self._cluster.groups
        leaders = {name: group.leader.address for name, group in groups.items() if group.leader}
        return [
            RouteInfo(t.name, s.broker_group, leaders.get(s.broker_group), s.write_queues, s.read_queues)
            for t in topics
            for s in t.shares
        ]

    async def clients(self) -> list[ClientInfo]:
        """List the live producers and the members of consumer groups, from the same sources as `routes`."""

        async def ask_leader(group: BrokerGroup) -> list[Any]:
            return await self._pages(group, Op.LIST_CLIENTS, itemgetter(0))

        rows = await self._ask_name_servers(Op.LIST_CLIENTS)
        places: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
        for key, group, *_ in rows or [row for part in await on_all(await self._groups(), ask_leader) for row in part]:
            places[tuple(key.split(" ")[:4])].append(group)
        return [
            ClientInfo(kind, name, group or None, topic or None, tuple(where))
            for (kind, name, group, topic), where in sorted(places.items())
        ]

    async def _ask_name_servers(self, op: int) -> list[Any]:
        """Merge their listings, since each may know only some groups."""
        await self._groups()
        rows: dict[str, Any] = {}
        for address in self._cluster.name_servers():
            with suppress(ConnectionLost), trio.move_on_at(self._deadline()):
                async with connect_to(address, self._cluster.credentials) as (connection, _):
                    after = ""
                    while page := (await connection.call(op, after))[0]:
                        rows |= {row[0]: row for row in page}
                        after = page[-1][0]
        return [rows[key] for key in sorted(rows)]

    async def transfer(self, address: str) -> None:
        """Make the broker at `address` the leader of its group."""
        address = parse_address(address)
        await self._call(await self._group_at(address), Op.TRANSFER, address, writes=True)

    async def leave(self, address: str) -> None:
        """Remove a broker from its group. If it is running, it stops."""
        group = await self._group_at(address := parse_address(address))
        before = await self._status(group, self._deadline())
        try:
            await self._call(group, Op.LEAVE, address, writes=True)
        except NotFound:
            if before is None or all(member.address != address for member in before.members):
                raise  # or else an earlier attempt removed it

    async def _group_at(self, address: str) -> BrokerGroup:
        """If no group has such a broker, the first says so."""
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
        credentials, timeout_s = self._cluster.credentials, self._timeout_s
        return await save_backup(self.status, credentials, Path(path), broker_group, overwrite, timeout_s, on_progress)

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
                        reports[address] = ScrubReport(*(await connection.call(Op.SCRUB))[0])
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
        if missed := [f"{a} ({report})" for a, report in reports.items() if isinstance(report, Error)]:
            raise Unavailable(f"cannot scrub {', '.join(missed)}. Start it, or let it leave; the rest are sound.")
        return [report for _, report in sorted(reports.items()) if isinstance(report, ScrubReport)]

    async def schedule_status(self) -> list[LaneStatus]:
        """Describe the lane of exact times, and then each delay level, summed over the broker groups."""
        lanes: dict[tuple[int, int], LaneStatus] = {}
        for lane in (LaneStatus(*row) for rows in await self._everywhere(Op.SCHEDULE_STATUS) for row in rows):
            if (other := lanes.get(key := (lane.level or 0, lane.delay_ms or 0))) is not None:
                next_due_ms = min(filter(None, (lane.next_due_ms, other.next_due_ms)), default=None)
                lane = LaneStatus(*lane[:2], lane.released + other.released, lane.waiting + other.waiting, next_due_ms)
            lanes[key] = lane
        return [lanes[key] for key in sorted(lanes)]

    async def set_levels(self, levels: str | Sequence[Duration]) -> None:
        """Replace the list of delay levels, given as durations or as text such as '1s 5s 2d'."""
        await self._change_everywhere(Op.SET_LEVELS, to_delays_ms("a level", levels))

    async def transactions(self) -> list[TransactionInfo]:
        """List the undecided and the parked transactions. `transaction_pages` does so in bounded memory."""
        return [info async for page in self.transaction_pages() for info in page]

    async def transaction_pages(self) -> AsyncGenerator[list[TransactionInfo], None]:
        for group in await self._groups():
            next_id = 0
            while (reply := await self._call_in_full(group, Op.LIST_TRANSACTIONS, next_id))[0]:
                yield list(read_halves(group, *reply))
                next_id = reply[0][-1][3] + len(reply[0][-1][5])

    async def commit_transaction(self, transaction_id: str) -> None:
        await self._decide(transaction_id, COMMITTED)

    async def rollback_transaction(self, transaction_id: str) -> None:
        await self._decide(transaction_id, ROLLED_BACK)

    async def resume_transaction(self, transaction_id: str) -> None:
        """Have a parked transaction checked again, from a count of zero."""
        await self._decide(transaction_id, RESUME)

    async def _decide(self, transaction_id: str, what: int) -> None:
        text_size("a transaction id", transaction_id)
        group = await self._cluster.group_of(transaction_id, self._deadline())
        await self._deciders.of(group.name).decide(transaction_id, what, self._timeout_s)


def _group_status(fields: Any) -> GroupStatus:
    status = GroupStatus(*fields)
    held_by = None if status.held_by is None else Hold(*status.held_by)
    return status._replace(members=tuple(map(MemberStatus._make, status.members)), held_by=held_by)


def _unreachable(group: BrokerGroup) -> GroupStatus:
    members = tuple(MemberStatus(address, "unreachable") for address in group.links)
    return GroupStatus(group.name, group.id, 0, None, 0, members)
