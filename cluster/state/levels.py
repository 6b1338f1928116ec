"""Delay levels: how each broker's own setting meets the group's one list.

The group remembers the setting that each member last reported. Only a report that differs from that
changes the list, so restarts and failovers change nothing, whatever the brokers' settings are.
"""

import logging
from typing import Any, NamedTuple

import trio

from mqcluster.cluster.settings import check_levels
from mqcluster.cluster.state.stamps import Stamps, next_stamp
from mqcluster.protocol.auth.credentials import Credentials
from mqcluster.protocol.errors import Error, NotFound
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.requests import Op
from mqcluster.protocol.util.tasks import Signal
from mqcluster.protocol.util.times import format_duration_ms
from mqcluster.replication.commands import Command, Context
from mqcluster.replication.node import Node
from mqcluster.scheduler.state.delays import Schedule
from mqcluster.storage.state import Store

logger = logging.getLogger("mqcluster.cluster")

LevelsMs = tuple[int, ...]

_ASK_TIMEOUT_S = 5.0
_RETRY_S = 0.5


class CurrentLevels(NamedTuple):
    changes: int  # how often the list has been set
    levels_ms: LevelsMs


class Levels:
    """The replicated part."""

    def __init__(self, store: Store, schedule: Schedule, stamps: Stamps) -> None:
        self.changed = Signal()
        self._table, self._schedule = store.table(b"s"), schedule
        self._stamps = stamps

    @property
    def current(self) -> CurrentLevels:
        return CurrentLevels(self._table.get(b"level changes") or 0, self._schedule.levels_ms)

    @property
    def reports(self) -> dict[str, LevelsMs]:
        return dict(self._table.get(b"level reports") or ())

    def set(self, context: Context, levels_ms: LevelsMs, stamp: int = 0) -> None:
        """An operator's change has a stamp, so it prevails in the other broker groups too."""
        if stamp:
            self._stamps.set_levels(next_stamp(self._stamps.of_levels, stamp))
        self._schedule.set_levels(context, levels_ms)
        self._table.put(b"level changes", self.current.changes + 1)
        self.changed.fire()

    def report(
        self, context: Context, address: str, levels_ms: LevelsMs | None, is_new: bool, members: tuple[str, ...]
    ) -> CurrentLevels:
        """A new broker's setting is no change of anything, so it counts only if nobody has set the list."""
        reports = {member: reported for member, reported in self.reports.items() if member in members}
        before = reports.pop(address, None)
        if levels_ms is not None:
            reports[address] = levels_ms
            if levels_ms != before and not (is_new and before is None and self.current.changes):
                self.set(context, levels_ms)
        self._table.put(b"level reports", tuple(sorted(reports.items())))
        self.changed.fire()
        return self.current


async def take_report(node: Node, group_id: str, address: str, levels_ms: Any, is_new: bool) -> Any:
    """The leader's handling of a member's report."""
    configuration = node.replica.membership.current
    members = tuple(member.address for member in configuration.members)
    if group_id != configuration.group_id or address not in members:
        raise NotFound(f"{address:.300} is not a member of this group.")
    if levels_ms is not None:
        check_levels(levels_ms)
    return await node.execute((Command.REPORT_LEVELS, address, levels_ms, is_new, members))


class LevelSetting:
    """One broker's setting, for as long as the broker runs."""

    def __init__(self, levels_ms: LevelsMs | None, address: str, credentials: Credentials, *, is_new: bool) -> None:
        self._levels_ms, self._address, self._credentials, self._is_new = levels_ms, address, credentials, is_new
        self._has_warned = False

    async def run(self, node: Node, levels: Levels) -> None:
        """Report the setting, and warn once if the group's list is another, now or later."""
        while self._levels_ms is None and self._address not in levels.reports:
            await levels.changed.wait()
        current = await self._report(node)
        while self._levels_ms is not None and not self._has_warned:
            # Until it has caught up, this broker's own copy is older than the leader's answer.
            current = max(current, levels.current)
            if current.levels_ms == self._levels_ms:
                await levels.changed.wait()
            else:
                self._has_warned = True
                logger.warning(
                    "this broker's delay levels are %r, but the group's are %r, and those count. Make the "
                    "setting agree, or change the group's with `mqcluster schedule set-levels`",
                    *(" ".join(map(format_duration_ms, each)) for each in (self._levels_ms, current.levels_ms)),
                )

    async def _report(self, node: Node) -> CurrentLevels:
        while True:
            arguments = (node.log.identity.group_id, self._address, self._levels_ms, self._is_new)
            leader = node.replica.follower and node.replica.membership.current.by_id(node.replica.follower.leader)
            try:
                with trio.move_on_after(_ASK_TIMEOUT_S):
                    if node.leading:
                        return CurrentLevels(*await take_report(node, *arguments))
                    if leader:
                        async with connect_to(leader.address, self._credentials) as (connection, _):
                            return CurrentLevels(*(await connection.call(Op.REPORT_LEVELS, *arguments))[0])
            except Error as error:
                logger.debug("the delay levels were not reported: %s", error)
            # A broker that takes the lead reports at once, ahead of any send.
            with trio.move_on_after(_RETRY_S):
                await node.changed.wait()
