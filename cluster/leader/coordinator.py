"""The leader's view of who is in each consumer group: joining, staying in sync, and leaving.

No step for one member looks at the others, so a group can have thousands. `sharing/` has the leases.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

import trio

from mqcluster.cluster.filters.compiler import compile_filter
from mqcluster.cluster.handlers.acks import AckHandlers, check_ranges
from mqcluster.cluster.leader.long_poll import ANY_NEW_TOPIC
from mqcluster.cluster.leader.rocketmq_registry import RocketMQRegistry
from mqcluster.cluster.leader.settings_sync import SettingsSync
from mqcluster.cluster.leader.sharing.liveness import Liveness
from mqcluster.cluster.leader.sharing.member import GroupMember
from mqcluster.cluster.leader.sharing.roster_writer import RosterWriter
from mqcluster.cluster.leader.sharing.share import Share, Shares
from mqcluster.cluster.leader.starts import find_starts
from mqcluster.cluster.server.connection_context import ConnectionContext, DisconnectHooks
from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.state.commands_groups import JoinGroup
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.roster import RosterEntry
from mqcluster.cluster.state.subscriptions import FilterSpelling, Subscription
from mqcluster.protocol.errors import InvalidRequest, NotFound
from mqcluster.protocol.groups import CRASHED, IDLE_HOLD_S, STAYING, TEMPORARY_PREFIX, JoinInfo
from mqcluster.protocol.limits import check_name
from mqcluster.protocol.requests.base import Done
from mqcluster.protocol.requests.members import Heartbeat, HeartbeatReply, RenewLease
from mqcluster.protocol.requests.shared_settings import SettingsScope
from mqcluster.protocol.util import ranges
from mqcluster.protocol.util.supervisor import Supervisor
from mqcluster.protocol.util.tasks import Signal
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.heartbeat_priority import HeartbeatPriority
from mqcluster.replication.leadership import Proposals
from mqcluster.storage.queues import QueuesChanged

Key = TypeVar("Key")

_NOT_A_MEMBER = HeartbeatReply(subscription_id=0, session=0, held=())


class Coordinator:
    """Takes the members' heartbeats, and keeps a `Share` for each subscription that has members."""

    def __init__(
        self,
        proposals: Proposals,
        time: GroupTime,
        heartbeats: HeartbeatPriority,
        machine: Machine,
        shares: Shares,
        acks: AckHandlers,
        settings_sync: SettingsSync,
        hooks: DisconnectHooks,
        find_client: Callable[[str], ConnectionContext | None],
        supervisor: Supervisor,
        quorum_timeout_s: float,
    ) -> None:
        self.rocketmq = RocketMQRegistry(hooks)
        self.roster_writer = RosterWriter(proposals, time, acks, supervisor, self._remove)
        self.liveness = Liveness(time, heartbeats, shares, self.roster_writer, hooks, find_client, quorum_timeout_s)
        self.shares = shares
        self._proposals = proposals
        self._time = time
        self._heartbeats = heartbeats
        self._topics = machine.topics
        self._queues = machine.queues
        self._subscriptions = machine.consumer_groups.subscriptions
        self._roster = machine.consumer_groups.roster
        self._settings_sync = settings_sync
        self._by_group: dict[str, dict[Share, None]] = {}
        self._by_topic: dict[int, dict[Share, None]] = {}
        self._stale: deque[Share] = deque()
        self._became_stale = Signal()

    # Who the members are

    def members(self, subscription: Subscription) -> dict[str, int]:
        """Return the members in order of name, and how many messages each holds."""
        rocketmq_members = self.rocketmq.members(subscription.group)
        names = {member.name for member in rocketmq_members if subscription.topic in member.filters}
        if names and not subscription.broadcast:
            return dict.fromkeys(sorted(names), 0)
        if (share := self.shares.by_id.get(subscription.id)) is None:
            return {}
        listed = sorted(member.id for member in share.members.values() if member.is_listed)
        return {member_id: sum(map(ranges.size, share.table.held_by(member_id).values())) for member_id in listed}

    def has_native_members(self, group: str) -> bool:
        """Tell whether a group has members that take their messages by lease."""
        return any(member.is_listed for share in self._by_group.get(group, ()) for member in share.members.values())

    def shares_of(self, group: str) -> list[Share]:
        return list(self._by_group.get(group, ()))

    def holder(self, subscription: Subscription, stream: int, offset: int) -> str | None:
        share = self.shares.by_id.get(subscription.id)
        return None if share is None else share.table.holder(stream, offset)

    def consumers(self) -> Iterator[tuple[str, Subscription]]:
        for share in self.shares.by_id.values():
            for member in share.members.values():
                if member.is_listed:
                    yield member.id, share.subscription

    # Heartbeats

    @handles(Heartbeat)
    async def heartbeat(self, request: Heartbeat, exchange: Exchange) -> HeartbeatReply:
        # Requests that arrive together start in any order. One that was withdrawn must not undo its successor.
        await trio.lowlevel.checkpoint_if_cancelled()
        join = request.member
        _check_names(join)
        if request.claim is not None:
            check_ranges(request.claim.held)
        if join.state != STAYING:
            await self._leave(join)
            return _NOT_A_MEMBER
        deadline = trio.current_time() + max(0.0, min(IDLE_HOLD_S, request.wait_s))
        while (subscription := await self._subscription_for(request, deadline)) is not None:
            share = self._share_of(subscription)
            member = share.members.get(join.member_id) or self._enrol(share, join, exchange.connection)
            if member.is_leaving:
                await _until_gone(member)
            elif (reply := await self._stay(share, member, request, exchange.connection, deadline)) is not None:
                return reply
        return _NOT_A_MEMBER

    @handles(RenewLease)
    async def renew_lease(self, request: RenewLease, exchange: Exchange) -> Done:
        """It stands even if the member's own connection, unread, is cut off."""
        await trio.lowlevel.checkpoint_if_cancelled()
        _check_names(request)
        if (found := self._find(request)) is not None and not found[1].is_leaving:
            self.liveness.note_watchdog(*found, exchange.connection)
        return Done()

    async def _subscription_for(self, request: Heartbeat, deadline: float) -> Subscription | None:
        """Return the member's subscription, which is started if this is its first."""
        join = request.member
        wanted = compile_filter(join.filter_kind, join.filter_text).spelling
        is_joining = not request.session  # one that is running goes on, whatever has become of its group's filter
        if is_joining:
            with trio.move_on_at(deadline):
                while self._topics.find(join.topic) is None:
                    await self.shares.long_polls.wait(ANY_NEW_TOPIC)
        self.rocketmq.check_has_no_members(join.group)
        if self._topics.find(join.topic) is None:
            return None
        key = (join.group, join.topic, join.broadcast)
        subscription = self._subscriptions.find(*key)
        heard_all = True
        if (subscription is None or not subscription.started) and not join.broadcast.startswith(TEMPORARY_PREFIX):
            heard_all = await self._settings_sync.catch_up(SettingsScope(join.topic, join.group, join.broadcast))
            subscription = self._subscriptions.find(*key)  # it may have started in another broker group
        if subscription is not None and is_joining and not join.broadcast:
            subscription.check_member(wanted)
        if _must_start(subscription, join, wanted, is_joining=is_joining):
            starts = await find_starts(self._queues, self._topics.find(join.topic), join.start_ms)
            with suppress(NotFound):
                command = JoinGroup(*key, wanted, join.start_ms, self._time.latest_ms(), not heard_all, starts)
                await self._proposals.execute(command)
        self.rocketmq.check_has_no_members(join.group)
        return self._subscriptions.find(*key)

    def _enrol(self, share: Share, join: JoinInfo, connection: ConnectionContext) -> GroupMember:
        if not share.members:  # RocketMQ's consumers may have moved the group meanwhile
            self.review(share.subscription.id)
        member = GroupMember(join.member_id, self._new_entry(join, connection), 0.0, self.shares.new_id())
        share.add(member)
        self.roster_writer.note(share, member)
        return member

    def _new_entry(self, join: JoinInfo, connection: ConnectionContext) -> RosterEntry:
        return RosterEntry(self.shares.new_id(), connection.client_name, join.lease_ms)

    async def _stay(
        self, share: Share, member: GroupMember, request: Heartbeat, connection: ConnectionContext, deadline: float
    ) -> HeartbeatReply | None:
        """Answer once the member has something to learn, or at the deadline. None means that it was dropped."""
        if not member.entry.session:  # the entry came with its temporary subscription
            member.entry = self._new_entry(request.member, connection)
            member.is_enrolled = False
            self.roster_writer.note(share, member)
        self.liveness.note_heartbeat(share, member, connection)
        share.set_order(member, request.member.order)
        member.has_open_heartbeat = True
        try:
            while not (member.is_enrolled or member.is_leaving):
                await member.changed.wait()
            if request.claim is None and request.session == member.entry.session:
                with trio.move_on_at(deadline):
                    while member.is_in_sync:
                        await member.changed.wait()
            if member.is_leaving:
                return _NOT_A_MEMBER if self._subscriptions.get(share.subscription.id) is None else None
            return _sync(share, member, request)
        finally:
            member.has_open_heartbeat = False
            self.liveness.note_heartbeat_ended(member, connection)

    async def _leave(self, join: JoinInfo) -> None:
        if (found := self._find(join)) is not None:
            share, member = found
            self.liveness.drop(share, member, has_died=join.state == CRASHED)
            await _until_gone(member)

    def _find(self, named: JoinInfo | RenewLease) -> tuple[Share, GroupMember] | None:
        subscription = self._subscriptions.find(named.group, named.topic, named.broadcast)
        if subscription is None:
            return None
        if self._roster.find(subscription.id, named.member_id) is not None:
            self._share_of(subscription)
        return self.shares.find(subscription.id, named.member_id)

    # Shares

    def _share_of(self, subscription: Subscription) -> Share:
        """A new share expects the members on the roster, so a failover takes no message from them."""
        if (share := self.shares.by_id.get(subscription.id)) is None:
            expected = [self.liveness.expected_member(*row) for row in self._roster.of_subscription(subscription.id)]
            share = self.shares.by_id[subscription.id] = Share(self.shares, subscription, expected)
            self._by_group.setdefault(subscription.group, {})[share] = None
            self._by_topic.setdefault(subscription.topic_id, {})[share] = None
        return share

    async def expect_members(self) -> None:
        """The duty to make a share for each subscription on the roster, so that those who never come are dropped."""
        subscription_id: int | None = 0
        while subscription_id is not None:
            if (subscription := self._subscriptions.get(subscription_id)) is not None:
                self._share_of(subscription)
            subscription_id = self._roster.subscription_after(subscription_id)
            await trio.lowlevel.checkpoint()

    def _remove(self, share: Share, member: GroupMember) -> None:
        """An empty share is kept for its suspects, or a message could kill a group's only worker for ever."""
        share.remove(member)
        if not share.members and not share.table.has_suspects:
            self._forget(share)

    def _forget(self, share: Share) -> None:
        del self.shares.by_id[share.subscription.id]
        _unlist(self._by_group, share.subscription.group, share)
        _unlist(self._by_topic, share.subscription.topic_id, share)

    def review(self, subscription_id: int) -> None:
        """Take in a change to a subscription."""
        subscription = self._subscriptions.get(subscription_id)
        share = self.shares.by_id.get(subscription_id)
        if share is None:
            if subscription is not None and subscription.temporary_member is not None:
                self._share_of(subscription)  # so that it ends, even if its member is never heard again
        elif subscription is not None:
            share.follow(subscription)
        else:
            for member in list(share.members.values()):
                share.begin_to_remove(member)
                self.liveness.stop_watching(member)
                share.remove(member)
            self._forget(share)

    def review_topic(self, change: QueuesChanged) -> None:
        """Note that a topic was resized or deleted. It may have thousands of shares, so a duty reviews them."""
        if change.queue is None:
            for share in self._by_topic.get(change.topic_id, ()):
                if not share.is_stale:
                    share.is_stale = True
                    self._stale.append(share)
            self._became_stale.fire()

    async def review_stale_shares(self) -> None:
        while True:
            while not self._stale:
                await self._became_stale.wait()
            slices = TimeSlices(self._heartbeats)
            while self._stale:
                self.review(self._stale[0].subscription.id)
                self._stale.popleft()
                await slices.yield_if_over()


def _unlist(index: dict[Key, dict[Share, None]], key: Key, share: Share) -> None:
    del index[key][share]
    if not index[key]:
        del index[key]


def _sync(share: Share, member: GroupMember, request: Heartbeat) -> HeartbeatReply:
    """Agree with a member on what it holds, or ask it to say."""
    reply = HeartbeatReply(share.subscription.id, member.entry.session)
    if request.session != member.entry.session:
        share.keep_only(member, ())
    elif request.claim is not None and request.claim.sync_id == member.sync_id:
        share.keep_only(member, request.claim.held)
    elif member.is_in_sync:
        return reply
    else:
        return HeartbeatReply(reply.subscription_id, reply.session, sync_id=member.sync_id)
    member.is_in_sync = True
    return HeartbeatReply(reply.subscription_id, reply.session, held=share.held_by(member))


def _must_start(subscription: Subscription | None, join: JoinInfo, wanted: FilterSpelling, *, is_joining: bool) -> bool:
    if subscription is None or not subscription.started or subscription.filter is None:
        return True
    return is_joining and bool(join.broadcast) and subscription.filter != wanted


async def _until_gone(member: GroupMember) -> None:
    while not member.is_gone:
        await member.changed.wait()


def _check_names(member: JoinInfo | RenewLease) -> None:
    check_name("group", member.group)
    check_name("topic", member.topic)
    check_name("member", member.member_id)
    if member.broadcast:
        check_name("broadcast member", member.broadcast)
    if member.broadcast.startswith(TEMPORARY_PREFIX) and member.broadcast != TEMPORARY_PREFIX + member.member_id:
        raise InvalidRequest(f"a broadcast member's name cannot start with {TEMPORARY_PREFIX}. Choose another.")
