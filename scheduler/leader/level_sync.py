"""Reporting a broker's own delay levels to the leader, which keeps the group's one list (see `state.levels`)."""

import logging

import trio

from mqcluster.protocol.auth.credentials import Credentials
from mqcluster.protocol.delays import check_delay_list
from mqcluster.protocol.errors import Error, NotFound
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.requests.shared_settings import CurrentLevels, ReportDelayLevels
from mqcluster.protocol.util.durations import format_duration_ms
from mqcluster.protocol.util.tasks import Signal
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.leadership import Proposals
from mqcluster.replication.node import Node
from mqcluster.replication.raft.membership import Configuration
from mqcluster.scheduler.state.commands import LevelsMs, ReportLevels
from mqcluster.scheduler.state.levels import Levels

logger = logging.getLogger("mqcluster.cluster")

_ASK_TIMEOUT_S = 5.0
_RETRY_S = 0.5


async def take_report(
    proposals: Proposals, time: GroupTime, configuration: Configuration, report: ReportDelayLevels
) -> CurrentLevels:
    """The leader's handling of a member's report."""
    members = tuple(member.address for member in configuration.members)
    if report.group_id != configuration.group_id or report.address not in members:
        raise NotFound(f"{report.address:.300} is not a member of this group.")
    if report.levels_ms is not None:
        check_delay_list("delay levels", report.levels_ms, shortest_ms=1)
    # A new group's setting must not replace the list that the rest of its cluster has.
    stamp = 0 if report.is_new else time.latest_ms()
    return await proposals.execute(ReportLevels(report.address, report.levels_ms, report.is_new, members, stamp))


class LevelSetting:
    """One broker's setting, for as long as the broker runs."""

    def __init__(self, levels_ms: LevelsMs | None, address: str, credentials: Credentials, *, is_new: bool) -> None:
        self._levels_ms = levels_ms
        self._address = address
        self._credentials = credentials
        self._is_new = is_new
        self._has_warned = False

    async def run(self, node: Node, levels: Levels, changed: Signal) -> None:
        """Report the setting, and warn once if the group's list is another, now or later."""
        while self._levels_ms is None and self._address not in levels.reports:
            await changed.wait()
        current = await self._report(node)
        while self._levels_ms is not None and not self._has_warned:
            # Until it has caught up, this broker's own copy is older than the leader's answer.
            current = max(current, levels.current)
            if current.levels_ms == self._levels_ms:
                await changed.wait()
            else:
                self._has_warned = True
                logger.warning(
                    "this broker's delay levels are %r, but the group's are %r, and those count. Make the "
                    "setting agree, or change the group's with `mqcluster schedule set-levels`",
                    *(" ".join(map(format_duration_ms, each)) for each in (self._levels_ms, current.levels_ms)),
                )

    async def _report(self, node: Node) -> CurrentLevels:
        while True:
            report = ReportDelayLevels(node.log.identity.group_id, self._address, self._levels_ms, self._is_new)
            leader = node.replica.follower and node.replica.membership.current.by_id(node.replica.follower.leader)
            try:
                with trio.move_on_after(_ASK_TIMEOUT_S):
                    if node.leading:
                        return await take_report(node, node.time, node.replica.membership.current, report)
                    if leader:
                        async with connect_to(leader.address, self._credentials) as (connection, _):
                            return await connection.ask(report)
            except Error as error:
                logger.debug("the delay levels were not reported: %s", error)
            # A broker that takes the lead reports at once, ahead of any send.
            with trio.move_on_after(_RETRY_S):
                await node.changed.wait()
