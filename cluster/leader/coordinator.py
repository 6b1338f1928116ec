"""The leader's view of who is in each consumer group, and its duty to keep their queues shared out.

Heartbeats stay out of the log, and owners go in. A live owner is asked to hand a queue back, and the queue
moves once it has; a dead one's queues are taken.
"""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import trio

from mqcluster.cluster.filters.compiler import compile_filter
from mqcluster.cluster.handlers.acks import AckHandlers
from mqcluster.cluster.leader.assignment import assign
from mqcluster.cluster.leader.long_poll import ANY_NEW_TOPIC, LongPolls
from mqcluster.cluster.leader.rocketmq_registry import RocketMQRegistry
from mqcluster.cluster.leader.settings_sync import SettingsSync
from mqcluster.cluster.leader.starts import find_starts
from mqcluster.cluster.server.connection_context import ConnectionContext, DisconnectHooks
from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.cluster.state.commands_groups import AssignQueues, JoinGroup, NoteAbsence, QueueMove
from mqcluster.cluster.state.groups import ConsumerGroups
from mqcluster.cluster.state.offsets import Ownership
from mqcluster.cluster.state.subscriptions import FilterSpelling, Subscription
from mqcluster.cluster.state.topics import Topics
from mqcluster.protocol.errors import Deposed, NotFound, NotLeader, ProtocolError, Unavailable
from mqcluster.protocol.groups import (
    CRASHED,
    IDLE_HOLD_S,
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
from mqcluster.protocol.requests.base import Done
from mqcluster.protocol.requests.members import Heartbeat, HeartbeatReply, KnownAssignments, RenewLease
from mqcluster.protocol.requests.shared_settings import SettingsScope
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.supervisor import Part, Supervisor
from mqcluster.protocol.util.tasks import Alarm
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.leadership import Proposals
from mqcluster.replication.raft.timeouts import DEFAULT_TIMEOUTS
from mqcluster.storage.queues import Queues

logger = logging.getLogger("mqcluster.cluster")

_LEASE_CHECK_S = 0.5
_RECONNECT_S = 0.5
# A lease is stretched while a long frame moves, and then for as long as the sockets' buffers may take to empty.
_AFTER_BULK_S = 5.0
_LONGEST_BULK_S = 30.0
_WORKER_DIED = "the worker died while it handled this message"
_NO_SUBSCRIPTION = HeartbeatReply(subscription_id=0, balanced=True, assignments=())


@dataclass
class GroupMember:
    """One member, and its lease."""

    expires_at: float
    connection: ConnectionContext | None = None  # None for an owner that this leader has not heard from yet
    staying: bool = True
    noted_absent: bool = False
    held_before: int = 0
    watchdog: ConnectionContext | None = None  # of the thread that renews its lease while a handler blocks its own
    has_open_heartbeat: bool = False

    @property
    def is_connected(self) -> bool:
        return self.connection is not None or self.watchdog is not None

    def is_silent(self, now: float) -> bool:
        """Tell whether its lease has run out, and nothing else shows that it is alive."""
        if now <= self.expires_at:
            return False
        if self.connection is None:
            return True
        # While an idle member's heartbeat is held open, its connection's pings stand in for more.
        if self.has_open_heartbeat and now < self.connection.pinged_at + LEASE_S:
            return False
        # On a slow link, its heartbeat or the answer may be waiting behind a large batch.
        return now > min(self.connection.transport.bulk_moved_at + _AFTER_BULK_S, self.expires_at + _LONGEST_BULK_S)


class Owners(NamedTuple):
    """Who holds a subscription's queues. Every member asks after each change, so the rows are read once for all."""

    as_of: int  # a value of `Offsets.ownership_changes`
    by_queue: list[str | None]
    by_member: dict[str, dict[int, Ownership]]  # each member's queues


@dataclass
class GroupMembers:
    """The members of one subscription."""

    group_name: str
    topic_id: int
    members: dict[str, GroupMember] = field(default_factory=dict)
    targets: list[str | None] = field(default_factory=list)  # who should own each queue
    owners: Owners | None = None  # as they were last read

    @property
    def is_attended(self) -> bool:
        return any(member.is_connected for member in self.members.values())


class Coordinator:
    """Takes the members' heartbeats, ends their leases, and assigns the queues."""

    def __init__(
        self,
        proposals: Proposals,
        group_time: GroupTime,
        topics: Topics,
        queues: Queues,
        consumer_groups: ConsumerGroups,
        acks: AckHandlers,
        long_polls: LongPolls,
        settings_sync: SettingsSync,
        hooks: DisconnectHooks,
        supervisor: Supervisor,
        quorum_timeout_s: float,
    ) -> None:
        self.rocketmq = RocketMQRegistry(hooks)
        self.reviews = 0  # grows whenever the members may have changed
        self._proposals = proposals
        self._time = group_time
        self._topics = topics
        self._queues = queues
        self._subscriptions = consumer_groups.subscriptions
        self._offsets = consumer_groups.offsets
        self._acks = acks
        self._long_polls = long_polls
        self._settings_sync = settings_sync
        self._hooks = hooks
        self._supervisor = supervisor
        self._groups: dict[int, GroupMembers] = {}  # by subscription id, as are the next four
        self._unbalanced: set[int] = set()
        self._with_absent_owners: set[int] = set()  # whose absence is still to be logged
        self._failed: set[int] = set()  # whose assignment met a bug, and is tried again at the next check of leases
        self._being_assigned: int | None = None
        self._subscription_ids: dict[str, set[int]] = {}  # the keys of `_groups`, by the group's name
        # Until then, the owners of the last term keep their queues. Their leader may renew leases until it steps down.
        self._grace_ends_at = current_clock().monotonic() + LEASE_S + quorum_timeout_s - DEFAULT_TIMEOUTS.quorum_s
        self._alarm = Alarm()
        self._assigned = LongPolls()  # the heartbeats that wait for a subscription's next assignment

    # Who the members are

    def members(self, subscription: Subscription) -> list[str]:
        rocketmq_members = self.rocketmq.members(subscription.group)
        names = {member.name for member in rocketmq_members if subscription.topic in member.filters}
        return sorted(names) if names and not subscription.broadcast else self._native_members(subscription)

    def has_native_members(self, group: str) -> bool:
        """Tell whether a group has members that it is for this leader to give queues to."""
        attended_ids = (each for each in self._subscription_ids.get(group, ()) if self._groups[each].is_attended)
        return any(map(self._native_members, filter(None, map(self._subscriptions.get, attended_ids))))

    def _native_members(self, subscription: Subscription) -> list[str]:
        """Return the members that this leader has heard from, and that take or hold queues."""
        if (group := self._groups.get(subscription.id)) is None:
            return []
        owners = {ownership.owner for ownership in self._ownerships(subscription) if ownership.held}
        return sorted(
            member_id
            for member_id, member in group.members.items()
            if member.is_connected and (member.staying or member_id in owners)
        )

    def holder(self, subscription: Subscription, stream: int, offset: int) -> str | None:
        """Return the member that has been sent a message, if it still owns the queue."""
        ownership = self._offsets.ownership(subscription, queue_of(stream))
        member = self._find_member(subscription.id, ownership.owner)
        if not ownership.held or member is None or member.connection is None:
            return None
        delivered = member.connection.delivered.get((subscription.id, stream))
        was_sent = delivered is not None and delivered.epoch == ownership.epoch and offset < delivered.end_offset
        return ownership.owner if was_sent else None

    def consumers(self) -> Iterator[tuple[str, Subscription]]:
        for subscription_id, group in self._groups.items():
            if (subscription := self._subscriptions.get(subscription_id)) is not None:
                for member_id, member in group.members.items():
                    if member.connection is not None and member.staying:
                        yield member_id, subscription

    def _find_member(self, subscription_id: int, member_id: str) -> GroupMember | None:
        group = self._groups.get(subscription_id)
        return None if group is None else group.members.get(member_id)

    def _ownerships(self, subscription: Subscription) -> list[Ownership]:
        return [self._offsets.ownership(subscription, queue) for queue in range(subscription.queues)]

    # Heartbeats

    @handles(Heartbeat)
    async def heartbeat(self, request: Heartbeat, exchange: Exchange) -> HeartbeatReply:
        # Requests that arrive together start in any order. One that was withdrawn must not undo its successor.
        await trio.lowlevel.checkpoint_if_cancelled()
        join = request.member
        connection = exchange.connection
        _check_names(join)
        wanted = compile_filter(join.filter_kind, join.filter_text).spelling
        deadline = trio.current_time() + max(0.0, min(IDLE_HOLD_S, request.wait_s))
        if request.known == _NO_SUBSCRIPTION.summary():
            with trio.move_on_at(deadline):
                while self._topics.find(join.topic) is None:
                    await self._long_polls.wait(ANY_NEW_TOPIC)
        self.rocketmq.check_has_no_members(join.group)
        subscription = await self._subscription_for(join, wanted)
        self.rocketmq.check_has_no_members(join.group)
        if subscription is None:
            return _NO_SUBSCRIPTION
        group = self._group_of(subscription)
        member, has_changed = self._note_heartbeat(subscription, join, connection)
        known = None if has_changed else request.known
        try:
            return await self._await_change(subscription, group, join, wanted, known, deadline)
        finally:
            member.has_open_heartbeat = False
            member.expires_at = max(member.expires_at, connection.pinged_at + LEASE_S)

    async def _await_change(
        self,
        subscription: Subscription,
        group: GroupMembers,
        join: JoinInfo,
        wanted: FilterSpelling,
        known: KnownAssignments | None,
        deadline: float,
    ) -> HeartbeatReply:
        """Return the member's assignments once they differ from `known`, or at the deadline."""
        while True:
            while self._is_rebalancing(subscription.id) and self._groups.get(subscription.id) is group:
                await self._assigned.wait(subscription.id)
            if (current := self._subscriptions.get(subscription.id)) is None:
                return _NO_SUBSCRIPTION
            if self._is_noted_absent(subscription, group, join.member_id):
                await self._proposals.execute(NoteAbsence(subscription.id, (join.member_id,), False))
                continue
            if join.state == STAYING:
                current.check_filter(wanted)
            reply = self._assignments_of(subscription, group, join.member_id)
            has_left = join.state == CRASHED or (join.state != STAYING and not reply.assignments)
            was_dropped = join.member_id not in group.members
            if has_left or was_dropped or reply.summary() != known or trio.current_time() >= deadline:
                return reply
            with trio.move_on_at(deadline):
                await self._assigned.wait(subscription.id)

    def _is_rebalancing(self, subscription_id: int) -> bool:
        return subscription_id in self._unbalanced or subscription_id == self._being_assigned

    @handles(RenewLease)
    async def renew_lease(self, request: RenewLease, exchange: Exchange) -> Done:
        """Renew a lease that has not run out. It stands even if the member's own connection, unread, is cut off."""
        await trio.lowlevel.checkpoint_if_cancelled()
        _check_names(request)
        subscription = self._subscriptions.find(request.group, request.topic, request.broadcast)
        if subscription is not None and (member := self._group_of(subscription).members.get(request.member_id)):
            member.expires_at = current_clock().monotonic() + LEASE_S
            member.watchdog = exchange.connection
            member.noted_absent = False
            self._watch_connection(subscription.id, request.member_id, exchange.connection)
            if self._is_noted_absent(subscription, self._group_of(subscription), request.member_id):
                await self._proposals.execute(NoteAbsence(subscription.id, (request.member_id,), False))
        return Done()

    async def _subscription_for(self, join: JoinInfo, wanted: FilterSpelling) -> Subscription | None:
        """Return the member's subscription, which is started if this is its first."""
        key = (join.group, join.topic, join.broadcast)
        subscription = self._subscriptions.find(*key)
        if join.state != STAYING or self._topics.find(join.topic) is None:
            return subscription
        heard_all = True
        if subscription is None or not subscription.started:  # it may have started in another broker group
            heard_all = await self._settings_sync.catch_up(SettingsScope(join.topic, join.group, join.broadcast))
            subscription = self._subscriptions.find(*key)
        if subscription is None or not subscription.started or subscription.filter != wanted:
            if subscription is not None and not join.broadcast:
                subscription.check_filter(wanted)
            starts = await find_starts(self._queues, self._topics.find(join.topic), join.start_ms)
            with suppress(NotFound):
                command = JoinGroup(*key, wanted, join.start_ms, self._time.latest_ms(), not heard_all, starts)
                await self._proposals.execute(command)
        return self._subscriptions.find(*key)

    def _note_heartbeat(
        self, subscription: Subscription, join: JoinInfo, connection: ConnectionContext
    ) -> tuple[GroupMember, bool]:
        """Return the member, and whether it is new or has changed in a way that may move queues."""
        members = self._group_of(subscription).members
        before = members.get(join.member_id)
        member = GroupMember(
            expires_at=current_clock().monotonic() + LEASE_S,
            connection=connection,
            staying=join.state == STAYING,
            held_before=join.held_before,
            has_open_heartbeat=True,
        )
        has_changed = (
            before is None
            or before.connection is not connection
            or before.staying != member.staying
            or before.held_before != member.held_before
        )
        members[join.member_id] = member
        self._watch_connection(subscription.id, join.member_id, connection)
        if join.state == CRASHED:
            self._drop(subscription.id, join.member_id)
        elif has_changed:
            self.review(subscription.id)
        return member, has_changed

    def _group_of(self, subscription: Subscription) -> GroupMembers:
        """A new leader expects the stored owners to show up, so a failover moves nothing."""
        if subscription.id not in self._groups:
            ownerships = self._ownerships(subscription)
            group = GroupMembers(
                subscription.group,
                subscription.topic_id,
                targets=[each.owner if each.held else None for each in ownerships],
            )
            if current_clock().monotonic() < self._grace_ends_at:
                group.members = {each.owner: self._expected_member(each) for each in ownerships if each.held}
            self._groups[subscription.id] = group
            self._subscription_ids.setdefault(subscription.group, set()).add(subscription.id)
        return self._groups[subscription.id]

    def _expected_member(self, ownership: Ownership) -> GroupMember:
        """An owner that an earlier leader already missed gets only what is left of that lease."""
        if ownership.absent_since_ms is None:
            return GroupMember(self._grace_ends_at)
        left_s = max(_RECONNECT_S, self._time.seconds_until(ownership.absent_since_ms) + LEASE_S)
        return GroupMember(min(self._grace_ends_at, current_clock().monotonic() + left_s), noted_absent=True)

    def _owners(self, subscription: Subscription, group: GroupMembers) -> Owners:
        owners = group.owners
        as_of = self._offsets.ownership_changes
        if owners is None or owners.as_of != as_of or len(owners.by_queue) != len(group.targets):
            owners = group.owners = Owners(as_of, [], {})
            for queue in range(len(group.targets)):
                ownership = self._offsets.ownership(subscription, queue)
                owners.by_queue.append(ownership.owner if ownership.held else None)
                if ownership.held:
                    owners.by_member.setdefault(ownership.owner, {})[queue] = ownership
        return owners

    def _is_noted_absent(self, subscription: Subscription, group: GroupMembers, member_id: str) -> bool:
        held = self._owners(subscription, group).by_member.get(member_id, {})
        return any(ownership.absent_since_ms is not None for ownership in held.values())

    def _assignments_of(self, subscription: Subscription, group: GroupMembers, member_id: str) -> HeartbeatReply:
        owners = self._owners(subscription, group)
        assignments = []
        for queue, ownership in owners.by_member.get(member_id, {}).items():
            start = self._offsets.first_unacked(subscription, stream_of(queue, retries=False))
            retries_start = self._offsets.first_unacked(subscription, stream_of(queue, retries=True))
            revoked = group.targets[queue] != member_id
            assignments.append(
                Assignment(queue, ownership.epoch, revoked, (start, retries_start), ownership.suspect_ends)
            )
        balanced = (
            owners.by_queue == group.targets
            and None not in owners.by_queue
            and all(member and member.connection for member in map(group.members.get, owners.by_member))
        )
        return HeartbeatReply(subscription.id, balanced, tuple(assignments))

    def _watch_connection(self, subscription_id: int, member_id: str, connection: ConnectionContext) -> None:
        hook = partial(self._disconnected, subscription_id, member_id, connection)
        self._hooks.add(connection, (self, subscription_id, member_id), hook)

    def _disconnected(self, subscription_id: int, member_id: str, connection: ConnectionContext) -> None:
        member = self._find_member(subscription_id, member_id)
        if member is None or connection not in (member.connection, member.watchdog):
            return
        if member.connection is connection:
            member.connection = None
        if member.watchdog is connection:
            member.watchdog = None
        if not member.is_connected:
            self._drop(subscription_id, member_id)

    def _drop(self, subscription_id: int, member_id: str) -> None:
        member = self._groups[subscription_id].members.pop(member_id)
        for connection in (member.connection, member.watchdog):
            if connection is not None:
                self._hooks.remove(connection, (self, subscription_id, member_id))
        self.review(subscription_id)

    # Assigning queues

    def review(self, subscription_id: int) -> None:
        """Have the duty look at a subscription's assignment again."""
        if subscription_id in self._groups:
            self.reviews += 1
            self._unbalanced.add(subscription_id)
            self._alarm.ring_by(0)

    def review_topic(self, topic_id: int) -> None:
        for subscription_id, group in self._groups.items():
            if group.topic_id == topic_id:
                self.review(subscription_id)

    async def keep_queues_shared(self) -> None:
        """The leader's duty."""
        next_check = 0.0
        while True:
            if (now := current_clock().monotonic()) >= next_check:
                # After a pause of its own, the leader first reads the heartbeats that have waited for it.
                if now < next_check + SYNC_PERIOD_S:
                    self._end_leases(now)
                next_check = now + _LEASE_CHECK_S
                while self._failed:
                    self.review(self._failed.pop())
            if self._being_assigned is not None:  # the duty was interrupted, and has started again
                self._unbalanced.add(self._being_assigned)
            while self._unbalanced:
                subscription_id = self._being_assigned = self._unbalanced.pop()
                group = self._groups[subscription_id]
                try:
                    await self._note_absences(subscription_id, group)
                    await self._assign(subscription_id, group)
                except (Deposed, NotLeader, Unavailable):
                    raise
                except Exception as raised:  # noqa: BLE001 - one group must not hold up the others
                    self._supervisor.absorb(Part.DUTY, "assigning a consumer group's queues", raised)
                    self._failed.add(subscription_id)
                self._being_assigned = None
                self._assigned.notify(subscription_id)
                await trio.lowlevel.checkpoint()
            await self._alarm.sleep_until(trio.current_time() + _LEASE_CHECK_S)

    def _end_leases(self, now: float) -> None:
        for subscription_id, group in list(self._groups.items()):
            for member_id, member in list(group.members.items()):
                if member.is_silent(now):
                    self._drop(subscription_id, member_id)
                elif not member.is_connected and not member.noted_absent:
                    member.noted_absent = True
                    self._with_absent_owners.add(subscription_id)
                    self.review(subscription_id)
            if not group.members and now > self._grace_ends_at and not self._is_rebalancing(subscription_id):
                del self._groups[subscription_id]
                self._subscription_ids[group.group_name].remove(subscription_id)
                if not self._subscription_ids[group.group_name]:
                    del self._subscription_ids[group.group_name]

    async def _note_absences(self, subscription_id: int, group: GroupMembers) -> None:
        """Heartbeats wait meanwhile, so an owner that turns up is not answered before the note is taken back."""
        if subscription_id in self._with_absent_owners:
            self._with_absent_owners.remove(subscription_id)
            if absent := [member_id for member_id, member in group.members.items() if member.noted_absent]:
                await self._proposals.execute(NoteAbsence(subscription_id, absent, True))

    async def _assign(self, subscription_id: int, group: GroupMembers) -> None:
        subscription = self._subscriptions.get(subscription_id)
        takers = {member_id: member.held_before for member_id, member in group.members.items() if member.staying}
        if subscription is not None:  # the topic may have grown or shrunk
            kept = group.targets[: subscription.queues]
            group.targets = kept + [None] * (subscription.queues - len(kept))
        if subscription is None or not takers:
            # A member that is leaving is asked for its queues, though nobody is there to take them.
            group.targets = [None if target in group.members else target for target in group.targets]
            return
        targets = assign(group.targets, takers)
        group.targets = list(targets)
        moves = []
        for queue, target in enumerate(targets):
            ownership = self._offsets.ownership(subscription, queue)
            if ownership.held and ownership.owner in group.members:
                continue
            if ownership.trial is not None:
                stream, offset, attempt, in_place = ownership.trial
                failure = Failure(stream, ownership.epoch, offset, attempt, in_place, _WORKER_DIED)
                with suppress(ProtocolError):
                    await self._acks.fail(subscription_id, ownership.owner, [failure], killed=True)
            moves.append(QueueMove(queue, ownership.epoch, target))
        if moves:
            logger.debug("group %r: queues of %r move: %s", subscription.group, subscription.topic, moves)
            await self._proposals.execute(AssignQueues(subscription_id, moves))


def _check_names(member: JoinInfo | RenewLease) -> None:
    check_name("group", member.group)
    check_name("topic", member.topic)
    if member.broadcast:
        check_name("broadcast member", member.broadcast)
    check_name("member", member.member_id)
