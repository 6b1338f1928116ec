"""The admin requests."""

import time
from collections.abc import Callable
from typing import Any

import trio

from mqcluster.cluster.leader.feature_level import GroupFeatureLevel
from mqcluster.cluster.leader.retention import Retention
from mqcluster.cluster.state.commands import once
from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.delays import check_delay_list
from mqcluster.protocol.errors import Conflict, Deposed, NotLeader
from mqcluster.protocol.limits import check_name
from mqcluster.protocol.net.address import parse_address
from mqcluster.protocol.reports import GroupStatus, MemberStatus
from mqcluster.replication.node import Node
from mqcluster.replication.raft.membership import Member
from mqcluster.replication.raft.membership_changes import member_at
from mqcluster.scheduler.leader.upcoming import describe_lanes
from mqcluster.scheduler.state.commands import SetLevels

_CONFIGURATION_WAIT_S = 5.0
_ANSWER_WAIT_S = 1.0


class BrokerHandlers:
    def __init__(self, node: Node, machine: Machine, retention: Retention, feature_level: GroupFeatureLevel) -> None:
        self._retention = retention
        self._feature_level = feature_level
        self._node, self._replica, self._machine = node, node.replica, machine

    def status(self) -> GroupStatus:
        """Any broker answers, but only the leader knows how far behind the others are."""
        replica = self._replica
        configuration = replica.membership.current
        members = tuple(self._member_status(member) for member in configuration.members)
        leader = next((member.address for member in members if member.role == "leader"), None)
        size_bytes, hold = self._retention.size_bytes, self._retention.hold
        return GroupStatus(
            configuration.group_name, configuration.group_id, replica.engine.term, leader, size_bytes, members, hold
        )

    def _member_status(self, member: Member) -> MemberStatus:
        replica, health = self._replica, self._node.health
        role, lag = "follower" if member.voter else "learner", None
        if member.id == replica.id:
            role, lag = ("leader", 0) if self._node.leading else (role, None)
        elif replica.leader is not None:
            progress = replica.leader.progress[member.id]
            role = role if progress.is_live(time.monotonic()) else "unreachable"
            lag = replica.log.last.index - progress.matched if progress.matched else None
        elif member.id not in replica.linked:
            role = "unreachable"
        return MemberStatus(member.address, role, lag, health.clock.skew_ms(member.id), health.is_full(member.id))

    async def schedule_status(self) -> Any:
        return await describe_lanes(self._node, self._machine.schedule)

    async def set_levels(self, levels_ms: Any, token: str) -> None:
        check_delay_list("levels", levels_ms, shortest_ms=1)
        await self._node.execute(once(token, SetLevels(levels_ms, self._node.latest_ms())))

    async def transfer(self, address: str) -> None:
        """Hand over. The client then repeats the request at the new leader, where it has nothing left to do."""
        replica = self._replica
        await self._hear_from_followers()
        await self._until(lambda: replica.successor is None)
        member = member_at(replica.membership.current, address)
        if member.id != replica.id:
            if not replica.hand_over(member.id):
                state = "cannot be reached" if member.voter else "is still a learner"
                raise Conflict(f"{address} {state}, so it cannot lead. Choose another broker, or try again later.")
            await self._await_handover(f"{address} did not take the lead in time. It may be far behind; try again.")

    async def leave(self, address: str) -> None:
        await self._hear_from_followers()
        await self._change_configuration(lambda: self._replica.remove(address))
        if self._replica.successor is not None and self._replica.membership.current.by_address(address):
            await self._await_handover(f"{address} leads, and no other broker took over in time. Try again.")

    async def admit(self, member_id: str, address: str, level: int) -> None:
        check_name("member", member_id)
        address = parse_address(address)

        def add() -> None:
            self._feature_level.check_newcomer(level)
            self._replica.admit(member_id, address)

        await self._change_configuration(add)

    async def _hear_from_followers(self) -> None:
        """A leader that is new, or a link that is, has not had every follower's answer yet."""
        leader = self._replica.leader
        assert leader is not None
        with trio.move_on_after(_ANSWER_WAIT_S):
            await self._until(lambda: all(p.is_live(time.monotonic()) for p in leader.progress.values()))

    async def _change_configuration(self, change: Callable[[], None]) -> None:
        with trio.move_on_after(_CONFIGURATION_WAIT_S):
            await self._until(lambda: self._replica.can_change_configuration)
        if not self._node.leading:
            raise NotLeader("this broker does not lead")
        change()
        index = self._replica.membership.current.log_index
        self._node.advance()
        await self._until(lambda: self._replica.membership.applied.log_index >= index)

    async def _await_handover(self, failure: str) -> None:
        self._node.advance()
        await self._until(lambda: self._replica.successor is None)
        raise Conflict(failure)

    async def _until(self, condition: Callable[[], bool]) -> None:
        leader = self._replica.leader
        while self._node.leading and self._replica.leader is leader:
            if condition():
                return
            await self._node.progressed.wait()
        raise Deposed("the broker lost the lead")
