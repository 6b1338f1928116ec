"""Being in a consumer group: a member at each broker group, read as one."""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import trio

from mqcluster.client.consumer.lease_watchdog import watching_leases
from mqcluster.client.consumer.member import Member, MemberOptions
from mqcluster.client.message import Message
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.cluster import Cluster, on_each
from mqcluster.client.routing.scope import ReadScope
from mqcluster.protocol.errors import Error
from mqcluster.protocol.groups import STAYING, JoinInfo
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import Signal, sheltered

# A consumer that is cancelled still gets this long to commit and to hand its queues back.
_CANCELLED_EXIT_S = 0.7


class GroupMembership:
    """One consumer's members, one at each broker group. It takes messages from them in rotation."""

    current: Member  # the one that gave the last message, or is asked first for the next

    def __init__(self, cluster: Cluster, join_info: JoinInfo, options: MemberOptions) -> None:
        self.join_info = join_info
        self.members: dict[str, Member] = {}  # by broker group
        self.reader_count = 1  # how many tasks read from it; it is idle only while all of them wait
        self.is_handling: Callable[[], bool] = lambda: True  # whether the program may be at work on a message
        self.stopping = False
        self._clock = current_clock()
        self._cluster = cluster
        self._options = options
        self._scope = ReadScope(cluster, join_info.topic)
        self._readers = trio.lowlevel.ParkingLot()
        self._rotation = 0  # the index of the member that was asked last
        self._heartbeat_ended = Signal()

    @property
    def topic_exists(self) -> bool:
        return any(
            member.topic_exists if member.has_joined else self._scope.holds(member.group)
            for member in self.members.values()
        )

    def member_of(self, message: Message) -> Member:
        return self.members[message.batch.group_name]

    def put_back(self, message: Message) -> None:
        """Leave a message, which was taken but not handled, to its queue's next owner."""
        self.member_of(message).prefetched.put_back(message)

    async def wait(self) -> Message | None:
        """Wait for the next message. None means that it is stopping, or has been idle long enough."""
        if self._clock.monotonic() >= self.current.slice_ends_at:
            await trio.lowlevel.checkpoint()
        while True:
            for member in self.members.values():
                if member.error is not None:
                    raise type(member.error)(*member.error.args)
            if self.stopping:
                return None
            if (message := self._begin_next_slice()) is not None:
                return message
            if len(self._readers) >= self.reader_count - 1 and self._is_idle():
                for member in self.members.values():
                    member.fetcher.restart_idle()
                    member.wake()
                return None
            await self._readers.park()

    def _begin_next_slice(self) -> Message | None:
        """Give a time slice to the next member that has a message, and return that message."""
        members = list(self.members.values())
        now = self._clock.monotonic()
        for _ in members:
            self._rotation = (self._rotation + 1) % len(members)
            if (message := members[self._rotation].begin_slice(now)) is not None:
                self.current = members[self._rotation]
                if self._readers and any(member.prefetched.has_more for member in members):
                    self._readers.unpark()
                return message
        return None

    def _is_idle(self) -> bool:
        if self._options.idle_s == math.inf:
            return False
        # A broker group without the topic does not count, since it may be down without harm.
        members = self.members.values()
        needed = [member for member in members if member.topic_exists or self._scope.expects(member.group)]
        return all(member.fetcher.is_idle and not member.prefetched.has_more for member in needed or members)

    def stop(self) -> None:
        """Hand out nothing more, and give each queue back as soon as its messages are settled."""
        self.stopping = True
        for member in self.members.values():
            member.stop()

    def apply_queued_acks(self) -> None:
        """Take in what other threads have settled."""
        if self._options.ack_queue is not None:
            self._options.ack_queue.apply()

    async def commit(self, timeout_s: float) -> None:
        self.apply_queued_acks()
        groups = [member.group for member in self.members.values()]
        results = await on_each(groups, lambda group: self.members[group.name].committer.commit(timeout_s))
        for error in filter(None, results.values()):
            raise error

    async def join(self, nursery: trio.Nursery, timeout_s: float, outage_s: float) -> None:
        """Return once each broker group that has a leader has answered. The others are joined when they can be."""
        deadline = trio.current_time() + timeout_s
        await self._scope.survey(deadline)
        self.add_members(nursery, outage_s)
        waiting = list(self._cluster.groups.values())
        with trio.move_on_at(deadline):
            while waiting := self._scope.awaited(self._joined_groups()):
                self.add_members(nursery, outage_s)
                for member in self.members.values():
                    if member.error is not None:
                        raise member.error
                with trio.move_on_after(0.1):
                    await self._heartbeat_ended.wait()
        if waiting and not self._joined_groups():
            raise waiting[0].unavailable()
        if self.join_info.start_ms is None:  # for a broker group that answers later, the end is where it is now
            self.join_info = self.join_info._replace(start_ms=self._clock.wall_ms())
            for member in self.members.values():
                if not member.has_joined:
                    member.join_info = member.join_info._replace(start_ms=self.join_info.start_ms)
                    member.heartbeat(STAYING)

    def _joined_groups(self) -> list[BrokerGroup]:
        return [member.group for member in self.members.values() if member.has_joined]

    def add_members(self, nursery: trio.Nursery, outage_s: float) -> None:
        """Start a member at each broker group that has none yet."""
        for name, group in self._cluster.groups.items():
            if name in self.members or self.stopping:
                continue
            member = Member(group, self.join_info, self._options, self._readers, self._on_heartbeat)
            if not self.members:
                self.current = member
            self.members[name] = member
            member.committer.is_handling = lambda: self.is_handling()  # late, since a subscription replaces it
            member.outage_s = outage_s if self._scope.expects(group) else math.inf
            member.heartbeat(STAYING)
            nursery.start_soon(member.run)

    def _on_heartbeat(self) -> None:
        self._heartbeat_ended.fire()
        queue_count = 0
        for name in sorted(self.members):
            self.members[name].report_held_before(queue_count)
            queue_count += self.members[name].queue_count

    async def leave(self, *, crashed: bool) -> None:
        self.stopping = True
        self.apply_queued_acks()

        async def leave_one(group: BrokerGroup) -> None:
            await self.members[group.name].leave(crashed=crashed)

        await on_each([member.group for member in self.members.values()], leave_one)


def _is_crash(error: BaseException) -> bool:
    """Tell whether a message may be to blame for the error that is ending the consumer."""
    if isinstance(error, SystemExit):
        return bool(error.code)
    return isinstance(error, Exception) and not isinstance(error, Error)


@asynccontextmanager
async def open_membership(
    cluster: Cluster, membership: GroupMembership, timeout_s: float, outage_s: float
) -> AsyncIterator[GroupMembership]:
    """Join, and at the end leave: with everything committed, if the groups can be reached in time."""
    async with sheltered() as nursery:

        def add_members() -> None:
            membership.add_members(nursery, outage_s)

        try:
            with watching_leases(cluster, membership.members):
                try:
                    await membership.join(nursery, timeout_s, outage_s)
                    add_members()
                    with cluster.watching(add_members):
                        yield membership
                except BaseException as error:
                    crashed = _is_crash(error)
                    with trio.move_on_after(timeout_s if crashed else _CANCELLED_EXIT_S, shield=True):
                        await membership.leave(crashed=crashed)
                    raise
            try:
                with trio.move_on_after(timeout_s):
                    await membership.leave(crashed=False)
            except trio.Cancelled:
                with trio.move_on_after(_CANCELLED_EXIT_S, shield=True):
                    await membership.leave(crashed=False)
                raise
            for member in membership.members.values():
                member.committer.check_committed()
        finally:
            for member in membership.members.values():
                member.close()
