"""Being in a consumer group: a member at each broker group, and one line of readers for them all."""

import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from time import monotonic

import trio

from mqcluster.client.consumer.lease_watchdog import watching_leases
from mqcluster.client.consumer.member import Member, MemberOptions
from mqcluster.client.message import Message
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.cluster import Cluster, on_each
from mqcluster.client.routing.scope import ReadScope
from mqcluster.protocol.errors import Error
from mqcluster.protocol.groups import STAYING, JoinInfo
from mqcluster.protocol.util.tasks import Signal, sheltered

_CANCELLED_EXIT_S = 0.7


class GroupMembership:
    current: Member  # the one that gave the last message, or is asked first for the next

    def __init__(self, cluster: Cluster, join_info: JoinInfo, options: MemberOptions) -> None:
        self.join_info = join_info
        self.members: dict[str, Member] = {}  # by broker group
        self.reader_count = 1  # it is idle only while all of them wait
        self.is_handling: Callable[[], bool] = lambda: True
        self.stopping = False
        self._cluster, self._options = cluster, options
        self._scope = ReadScope(cluster, join_info.topic)
        self._readers = trio.lowlevel.ParkingLot()
        self._turn = 0
        self._synced = Signal()

    @property
    def topic_exists(self) -> bool:
        return any(m.topic_exists if m.answered else self._scope.holds(m.group) for m in self.members.values())

    def member_of(self, message: Message) -> Member:
        return self.members[message.batch.group_name]

    def needed(self) -> list[Member]:
        """Return the members that matter. A broker group without the topic can be down, and nobody minds."""
        return [m for m in self.members.values() if m.topic_exists or self._scope.expects(m.group)]

    async def wait(self) -> Message | None:
        """Wait for the next message. None means that it is stopping, or has been idle long enough."""
        must_yield = monotonic() >= self.current.slice_ends_at
        while True:
            if must_yield:
                await trio.lowlevel.checkpoint()
            members, now = list(self.members.values()), monotonic()
            for member in members:
                if member.error is not None:
                    raise type(member.error)(*member.error.args)
            if self.stopping:
                return None
            for _ in members:
                self._turn = (self._turn + 1) % len(members)
                if (message := members[self._turn].begin_slice(now)) is not None:
                    self.current = members[self._turn]
                    if self._readers and any(member.prefetched.has_more for member in members):
                        self._readers.unpark()
                    return message
            if len(self._readers) >= self.reader_count - 1 and self._is_idle():
                for member in members:
                    member.fetcher.restart_idle()
                    member.wake()
                return None
            await self._readers.park()
            must_yield = False

    def _is_idle(self) -> bool:
        if self._options.idle_s == math.inf:
            return False
        return all(m.fetcher.is_idle and not m.prefetched.has_more for m in self.needed() or self.members.values())

    def stop(self) -> None:
        """Hand out nothing more, and give each queue back as soon as its messages are settled."""
        self.stopping = True
        for member in self.members.values():
            member.stop()

    def apply_queued_acks(self) -> None:
        if self._options.desk is not None:
            self._options.desk.settle()

    async def commit(self, timeout_s: float) -> None:
        self.apply_queued_acks()
        groups = [member.group for member in self.members.values()]
        results = await on_each(groups, lambda group: self.members[group.name].committer.commit(timeout_s))
        for error in filter(None, results.values()):
            raise error

    async def join(self, nursery: trio.Nursery, timeout_s: float, outage_s: float) -> None:
        """Return once each group that has a leader has answered. The others are joined when they can be."""
        deadline = trio.current_time() + timeout_s
        await self._scope.survey(deadline)
        self.add_members(nursery, outage_s)
        waiting = list(self._cluster.groups.values())
        with trio.move_on_at(deadline):
            while waiting := self._scope.awaited([m.group for m in self.members.values() if m.answered]):
                self.add_members(nursery, outage_s)
                for member in self.members.values():
                    if member.error is not None:
                        raise member.error
                with trio.move_on_after(0.1):
                    await self._synced.wait()
        if waiting and not any(member.answered for member in self.members.values()):
            raise waiting[0].unavailable()
        if self.join_info.start_ms is None:  # for a group that answers later, the end is where it was now
            self.join_info = self.join_info._replace(start_ms=int(time.time() * 1000))
            for member in self.members.values():
                if not member.answered:
                    member.join_info = member.join_info._replace(start_ms=self.join_info.start_ms)
                    member.heartbeat(STAYING)

    def add_members(self, nursery: trio.Nursery, outage_s: float) -> None:
        for name, group in self._cluster.groups.items():
            if name not in self.members and not self.stopping:
                member = self.members[name] = Member(
                    group, self.join_info, self._options, self._readers, self._on_synced
                )
                if len(self.members) == 1:
                    self.current = member
                member.committer.is_handling = lambda: self.is_handling()
                member.unanswered_s = outage_s if self._scope.expects(group) else math.inf
                member.heartbeat(STAYING)
                nursery.start_soon(member.run)

    def _on_synced(self) -> None:
        self._synced.fire()
        held = 0
        for _, member in sorted(self.members.items()):
            member.report_held_before(held)
            held += member.queue_count

    async def leave(self, *, crashed: bool) -> None:
        self.stopping = True
        self.apply_queued_acks()

        async def leave_one(group: BrokerGroup) -> None:
            await self.members[group.name].leave(crashed=crashed)

        await on_each([member.group for member in self.members.values()], leave_one)


def _is_crash(error: BaseException) -> bool:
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
