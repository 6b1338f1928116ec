"""The leader's view of who is in each group, and its duty to keep their queues shared out.

Heartbeats stay out of the log, and owners go in. A live owner is asked to hand a queue back, and the queue
moves once it has; a dead one's queues are taken.
"""

import logging
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import trio

from mqcluster.cluster.filters.compiler import compile_filter
from mqcluster.cluster.handlers.acks import AckHandlers
from mqcluster.cluster.leader.assignment import assign
from mqcluster.cluster.leader.long_poll import ANY_NEW_TOPIC, LongPolls
from mqcluster.cluster.leader.rocketmq_registry import RocketMQRegistry
from mqcluster.cluster.leader.settings_sync import Scope, SettingsSync
from mqcluster.cluster.server.connection_context import ConnectionContext
from mqcluster.cluster.state.commands_groups import AssignQueues, JoinGroup, NoteAbsence, QueueMove
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.offsets import Ownership
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.protocol.errors import Deposed, NotFound, ProtocolError
from mqcluster.protocol.groups import (
    BLOCKED,
    CRASHED,
    DOZE_S,
    JOIN_INFO,
    LEASE_S,
    STAYING,
    SYNC_PERIOD_S,
    Assignment,
    Failure,
    JoinInfo,
    queue_of,
    stream_of,
)
from mqcluster.protocol.limits import check_name
from mqcluster.protocol.requests import check_fields
from mqcluster.protocol.util.ranges import first_missing
from mqcluster.protocol.util.tasks import Alarm, Signal
from mqcluster.replication.node import Node

logger = logging.getLogger("mqcluster.cluster")

_LEASE_CHECK_S = 0.5
_RECONNECT_S = 0.5
_WORKER_DIED = "the worker died while it handled this message"


@dataclass
class GroupMember:
    expires_at: float
    line: ConnectionContext | None = None  # None for an owner that this leader has not heard from yet
    staying: bool = True
    noted_absent: bool = False
    held_before: int = 0
    keeper: ConnectionContext | None = None  # of the thread that speaks for it while a handler blocks its own
    asking: bool = False  # a heartbeat of its own is open

    def unhook(self, key: tuple[int, str]) -> None:
        for line in filter(None, (self.line, self.keeper)):
            line.on_close.pop(key, None)

    def is_silent(self, now: float) -> bool:
        pulsing = self.asking and self.line is not None and now < self.line.pulsed_at + LEASE_S
        return self.expires_at < now and not pulsing


@dataclass
class GroupMembers:
    """The members of one subscription."""

    members: dict[str, GroupMember] = field(default_factory=dict)
    targets: list[str | None] = field(default_factory=list)  # who should own each queue
    changed: Signal = field(default_factory=Signal)


class Coordinator:
    def __init__(
        self, node: Node, machine: Machine, settling: AckHandlers, growth: LongPolls, settings_sync: SettingsSync
    ) -> None:
        self._settings_sync = settings_sync
        self._node, self._settling, self._growth, self._topics = node, settling, growth, machine.topics
        self._subscriptions, self._offsets = machine.consumer_groups.subscriptions, machine.consumer_groups.offsets
        self._teams: dict[int, GroupMembers] = {}
        self._unbalanced: set[int] = set()
        self._missed: set[int] = set()  # subscriptions with owners whose absence is to be logged
        self._moving = 0  # the subscription whose queues are being given out
        self._term = -1
        self._grace_ends_at = 0.0
        self._alarm = Alarm()
        self.roll = RocketMQRegistry(node)
        self.reviews = 0  # grows whenever the members may have changed

    def members(self, subscription: Subscription) -> list[str]:
        pulling = {
            puller.name for puller in self.roll.pullers(subscription.group) if subscription.topic in puller.filters
        }
        return sorted(pulling) if pulling and not subscription.broadcast else self._own_members(subscription)

    def has_own(self, group: str) -> bool:
        """Tell whether a group has members that it is for this leader to give queues to."""
        return any(map(self._own_members, self._subscriptions.of_group(group)))

    def _own_members(self, subscription: Subscription) -> list[str]:
        """Return the members that this leader has heard from, and that take or hold queues."""
        self._notice_term()
        owners = {
            own.owner
            for queue in range(subscription.queues)
            if (own := self._offsets.ownership(subscription, queue)).held
        }
        members = self._teams.get(subscription.id, GroupMembers()).members
        return sorted(
            m
            for m, presence in members.items()
            if (presence.line or presence.keeper) and (presence.staying or m in owners)
        )

    def holder(self, subscription: Subscription, stream: int, offset: int) -> str | None:
        """Return the member that has been sent a message, if it still owns the queue."""
        owner, epoch, held, *_ = self._offsets.ownership(subscription, queue_of(stream))
        presence = self._teams.get(subscription.id, GroupMembers()).members.get(owner)
        fetched = presence.line.fetched.get((subscription.id, stream)) if presence and presence.line else None
        return owner if held and fetched is not None and fetched[0] == epoch and offset < fetched[1] else None

    def consumers(self) -> Iterator[tuple[str, Subscription]]:
        for subscription_id, team in list(self._teams.items()):
            if (subscription := self._subscriptions.get(subscription_id)) is not None:
                yield from (
                    (m, subscription)
                    for m, presence in list(team.members.items())
                    if presence.line and presence.staying
                )

    async def sync(self, line: ConnectionContext, fields: Any, known: Any, wait_s: float) -> Any:
        """A heartbeat. Return (subscription, is the sharing settled, grants) once that is not `known`, or in time."""
        # Requests that arrive together start in any order. One that was withdrawn must not undo its successor.
        await trio.lowlevel.checkpoint_if_cancelled()
        application = JoinInfo(*check_fields(fields, JOIN_INFO))
        for kind, name in zip(("group", "topic", "broadcast member", "member"), application, strict=False):
            check_name(kind, name or ("-" if kind == "broadcast member" else name))
        wanted = compile_filter(application.filter_kind, application.filter_text).spelling
        if application.state == BLOCKED:
            return await self._keep(line, application)
        deadline = trio.current_time() + max(0.0, min(DOZE_S, wait_s))
        with trio.move_on_at(deadline):
            while self._topics.find(application.topic) is None and known == (0, True, ()):
                await self._growth.wait(ANY_NEW_TOPIC)
        self.roll.refuse_others(application.group)
        subscription = await self._subscription_for(application, wanted)
        self.roll.refuse_others(application.group)
        if subscription is None:
            return 0, True, ()
        team, presence, news = self._note_presence(subscription, application, line)
        try:
            return await self._await_news(subscription, team, application, wanted, () if news else known, deadline)
        finally:
            presence.asking, presence.expires_at = False, max(presence.expires_at, line.pulsed_at + LEASE_S)

    async def _await_news(
        self,
        subscription: Subscription,
        team: GroupMembers,
        application: JoinInfo,
        wanted: tuple[str, str],
        known: Any,
        deadline: float,
    ) -> Any:
        while True:
            while (subscription.id in self._unbalanced or self._moving == subscription.id) and self._teams.get(
                subscription.id
            ) is team:
                await team.changed.wait()
            if not self._node.leading or self._teams.get(subscription.id, team) is not team:
                raise Deposed("the broker lost the lead")
            if (current := self._subscriptions.get(subscription.id)) is None:
                return 0, True, ()
            if self._is_noted_absent(subscription, application.member_id):
                await self._node.execute(NoteAbsence(subscription.id, (application.member_id,), False))
                continue
            if application.state == STAYING:
                current.check_filter(wanted)
            settled, grants = self._grants(subscription, team, application.member_id)
            summary = (subscription.id, settled, tuple(grant[:3] for grant in grants))
            gone = application.state == CRASHED or (application.state != STAYING and not grants)
            if gone or application.member_id not in team.members or summary != known or trio.current_time() >= deadline:
                return subscription.id, settled, grants
            with trio.move_on_at(deadline):
                await team.changed.wait()

    async def _keep(self, line: ConnectionContext, application: JoinInfo) -> None:
        """Renew a lease that has not run out. It stands even if the member's own connection, unread, is cut off."""
        self._notice_term()
        subscription, member_id = self._subscriptions.find(*application[:3]), application.member_id
        if subscription is not None and (presence := self._team(subscription).members.get(member_id)) is not None:
            presence.expires_at, presence.keeper, presence.noted_absent = time.monotonic() + LEASE_S, line, False
            line.on_close[subscription.id, member_id] = lambda: self._hang_up(subscription.id, member_id, line)
            if self._is_noted_absent(subscription, member_id):
                await self._node.execute(NoteAbsence(subscription.id, (member_id,), False))

    async def _subscription_for(self, application: JoinInfo, wanted: tuple[str, str]) -> Subscription | None:
        key = (application.group, application.topic, application.broadcast)
        subscription = self._subscriptions.find(*key)
        if application.state != STAYING or self._topics.find(application.topic) is None:
            return subscription
        heard_all = True
        if subscription is None or not subscription.started:  # it may have started in another broker group
            heard_all = await self._settings_sync.catch_up(
                Scope(application.topic, application.group, application.broadcast)
            )
            subscription = self._subscriptions.find(*key)
        if subscription is None or not subscription.started or subscription.filter != wanted:
            if subscription is not None and not application.broadcast:
                subscription.check_filter(wanted)
            with suppress(NotFound):
                await self._node.execute(
                    JoinGroup(*key, wanted, application.start_ms, self._node.latest_ms(), not heard_all)
                )
        return self._subscriptions.find(*key)

    def _note_presence(
        self, subscription: Subscription, application: JoinInfo, line: ConnectionContext
    ) -> tuple[GroupMembers, GroupMember, bool]:
        if not self._node.leading:
            raise Deposed("the broker lost the lead")
        self._notice_term()
        team, member_id = self._team(subscription), application.member_id
        before = team.members.get(member_id)
        staying, held_before = application.state == STAYING, application.held_before
        presence = GroupMember(time.monotonic() + LEASE_S, line, staying, held_before=held_before, asking=True)
        news = before is None or (before.line, before.staying, before.held_before) != (line, staying, held_before)
        team.members[member_id] = presence
        line.on_close[subscription.id, member_id] = lambda: self._hang_up(subscription.id, member_id, line)
        if application.state == CRASHED:
            self._drop(subscription.id, member_id)
        elif news:
            self.review(subscription.id)
        return team, presence, news

    def _team(self, subscription: Subscription) -> GroupMembers:
        """A new leader expects the stored owners to show up, so a failover moves nothing."""
        if subscription.id not in self._teams:
            owners = [self._offsets.ownership(subscription, queue) for queue in range(subscription.queues)]
            targets = [ownership.owner if ownership.held else None for ownership in owners]
            expected = {own.owner: self._expect(own) for own in owners if own.held}
            self._teams[subscription.id] = GroupMembers(
                expected if time.monotonic() < self._grace_ends_at else {}, targets
            )
        return self._teams[subscription.id]

    def _expect(self, ownership: Ownership) -> GroupMember:
        if ownership.absent_since_ms is None:
            return GroupMember(self._grace_ends_at)
        left_s = max(_RECONNECT_S, self._node.seconds_until(ownership.absent_since_ms) + LEASE_S)
        return GroupMember(min(self._grace_ends_at, time.monotonic() + left_s), noted_absent=True)

    def _is_noted_absent(self, subscription: Subscription, member_id: str) -> bool:
        owners = (self._offsets.ownership(subscription, queue) for queue in range(subscription.queues))
        return any(own.absent_since_ms is not None and own.held and own.owner == member_id for own in owners)

    def _grants(self, subscription: Subscription, team: GroupMembers, member_id: str) -> tuple[bool, list[Assignment]]:
        grants, settled = [], True
        for queue, target in enumerate(team.targets):
            owner, epoch, held, _, suspect_ends, _ = self._offsets.ownership(subscription, queue)
            settled &= held and owner == target and owner in team.members and team.members[owner].line is not None
            if held and owner == member_id:
                queue_start, retry_start = (
                    first_missing(self._offsets.get(subscription, stream_of(queue, retries=retries)).acked)
                    for retries in (False, True)
                )
                grants.append(Assignment(queue, epoch, target != member_id, (queue_start, retry_start), suspect_ends))
        return settled, grants

    def _hang_up(self, subscription_id: int, member_id: str, line: ConnectionContext) -> None:
        presence = self._teams.get(subscription_id, GroupMembers()).members.get(member_id)
        if presence is not None and line in (presence.line, presence.keeper):
            presence.line, presence.keeper = (None if ln is line else ln for ln in (presence.line, presence.keeper))
            if presence.line is presence.keeper is None:
                self._drop(subscription_id, member_id)

    def _drop(self, subscription_id: int, member_id: str) -> None:
        self._teams[subscription_id].members.pop(member_id).unhook((subscription_id, member_id))
        self.review(subscription_id)

    def review(self, subscription_id: int) -> None:
        if subscription_id in self._teams:
            self.reviews += 1
            self._unbalanced.add(subscription_id)
            self._alarm.ring_by(0)

    def _notice_term(self) -> None:
        if self._term != self._node.replica.engine.term:
            self._forget_teams()
            self._term, self._grace_ends_at = self._node.replica.engine.term, time.monotonic() + LEASE_S

    def _forget_teams(self) -> None:
        teams, self._teams, self._unbalanced = self._teams, {}, set()
        for subscription_id, team in teams.items():
            for member_id, presence in team.members.items():
                presence.unhook((subscription_id, member_id))
            team.changed.fire()

    async def keep_queues_shared(self) -> None:
        """The leader's duty."""
        self._notice_term()
        next_check = 0.0
        try:
            while True:
                if (now := time.monotonic()) >= next_check:
                    # After a pause of its own, the leader first reads the heartbeats that have waited for it.
                    if now < next_check + SYNC_PERIOD_S:
                        self._end_leases(now)
                    next_check = now + _LEASE_CHECK_S
                while self._unbalanced:
                    self._moving = self._unbalanced.pop()
                    team = self._teams[self._moving]
                    await self._note_absences(self._moving, team)
                    await self._share(self._moving, team)
                    self._moving = 0
                    team.changed.fire()
                await self._alarm.sleep_until(trio.current_time() + _LEASE_CHECK_S)
        finally:
            self._moving = 0
            if not self._node.leading:
                self._forget_teams()

    def _end_leases(self, now: float) -> None:
        for subscription_id, team in list(self._teams.items()):
            for member_id, presence in list(team.members.items()):
                if presence.is_silent(now):
                    self._drop(subscription_id, member_id)
                elif presence.line is presence.keeper is None and not presence.noted_absent:
                    presence.noted_absent = True
                    self._missed.add(subscription_id)
                    self.review(subscription_id)
            if not team.members and now > self._grace_ends_at and subscription_id not in self._unbalanced:
                del self._teams[subscription_id]

    async def _note_absences(self, subscription_id: int, team: GroupMembers) -> None:
        """Heartbeats wait meanwhile, so an owner that turns up is not answered before the note is taken back."""
        if subscription_id in self._missed:
            self._missed.remove(subscription_id)
            if absent := [member_id for member_id, presence in team.members.items() if presence.noted_absent]:
                await self._node.execute(NoteAbsence(subscription_id, absent, True))

    async def _share(self, subscription_id: int, team: GroupMembers) -> None:
        subscription = self._subscriptions.get(subscription_id)
        takers = {member_id: presence.held_before for member_id, presence in team.members.items() if presence.staying}
        if subscription is not None:
            team.targets = [*team.targets, *[None] * subscription.queues][: subscription.queues]
        if subscription is None or not takers:
            team.targets = [None if target in team.members else target for target in team.targets]
            return
        targets = assign(team.targets, takers)
        team.targets, moves = list(targets), []
        for queue, target in enumerate(targets):
            owner, epoch, held, trial, *_ = self._offsets.ownership(subscription, queue)
            if held and owner in team.members:
                continue
            if trial is not None:
                stream, position, attempt, in_place = trial
                failure = Failure(stream, epoch, position, attempt, in_place, _WORKER_DIED)
                with suppress(ProtocolError):
                    await self._settling.fail(subscription_id, owner, [failure], killed=True)
            moves.append(QueueMove(queue, epoch, target))
        if moves:
            logger.debug("group %r: queues of %r move: %s", subscription.group, subscription.topic, moves)
            await self._node.execute(AssignQueues(subscription_id, moves))
