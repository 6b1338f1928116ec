"""Being in a consumer group: a member for each topic at each broker group, read as one."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

import trio

from mqcluster.client.consumer.ack_queue import AckQueue
from mqcluster.client.consumer.intake import Demand, Intake
from mqcluster.client.consumer.lease_watchdog import watching_leases
from mqcluster.client.consumer.member import Member
from mqcluster.client.message import Message
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.cluster import Cluster
from mqcluster.client.routing.scope import ReadScope
from mqcluster.protocol.errors import Error
from mqcluster.protocol.groups import STAYING, JoinInfo
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import Alarm, Signal, sheltered

# A consumer that is cancelled still gets this long to commit and to give its messages back.
_CANCELLED_EXIT_S = 0.7
# However short a reader's wait, the leaders get this long to say whether they have anything.
_ANSWER_S = 0.5


class MemberOptions(NamedTuple):
    """The program's choices that the leader need not know."""

    topics: Sequence[str]  # the earlier is preferred
    prefetch: int
    idle_s: float
    ack_queue: AckQueue | None  # if its messages are handled on other threads


class GroupMembership:
    """One consumer's members. It takes messages from the earliest topic that has any, and its members in rotation."""

    current: Member  # the one that gave the last message, or is asked first for the next

    def __init__(self, cluster: Cluster, join_info: JoinInfo, options: MemberOptions) -> None:
        self.join_info = join_info
        self.members: dict[tuple[str, str], Member] = {}  # by topic and broker group
        self.reader_count = 1  # how many tasks read from it; it is idle only while all of them wait
        self.messages_each = 1  # how many a reader takes at once
        self.demand: Callable[[], Demand] = self.demand_of_readers  # a pool of threads has its own
        self.stopping = False
        self._clock = current_clock()
        self._cluster = cluster
        self._options = options
        self._scopes = {topic: ReadScope(cluster, topic) for topic in options.topics}
        self._by_topic: dict[str, list[Member]] = {topic: [] for topic in options.topics}  # the next to ask is first
        self._intake = Intake(options.topics, options.prefetch, lambda: self.demand())
        self._readers = trio.lowlevel.ParkingLot()
        self._waiting_count = 0  # of the readers that are parked, or have been woken and have yet to run
        self._short_waits: dict[trio.CancelScope, float] = {}  # with their deadlines, until the leaders have answered
        self._heartbeat_ended = Signal()
        self._alarm = Alarm()
        self._awake = False

    @property
    def topic_exists(self) -> bool:
        """Whether each of its topics does."""
        return all(
            any(
                member.topic_exists if member.has_joined else scope.holds(member.group)
                for member in self._by_topic[topic]
            )
            for topic, scope in self._scopes.items()
        )

    def member_of(self, message: Message) -> Member:
        return self.members[message.batch.topic, message.batch.group_name]

    def demand_of_readers(self) -> Demand:
        return Demand(max(self.reader_count, 1), self._waiting_count, self.messages_each, bool(self._short_waits))

    # Reading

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
            self.wake()
            if self._waiting_count >= self.reader_count - 1 and self._is_idle():
                for member in self.members.values():
                    member.fetcher.restart_idle()
                return None
            self._waiting_count += 1
            try:
                await self._readers.park()
            except trio.Cancelled:
                self.wake()  # its poll is no longer wanted
                raise
            finally:
                self._waiting_count -= 1

    @contextmanager
    def giving_up_after(self, wait_s: float) -> Iterator[None]:
        """Bound a `wait`. One that ended before a poll could come back would never get a message."""
        with trio.move_on_after(max(wait_s, _ANSWER_S)) as scope:
            if wait_s < _ANSWER_S:
                self._short_waits[scope] = trio.current_time() + wait_s
            try:
                yield
            finally:
                self._short_waits.pop(scope, None)

    def _let_short_waits_end(self) -> None:
        fetchers = [member.fetcher for member in self.members.values() if member.topic_exists]
        if all(fetcher.found_nothing or not fetcher.is_polling for fetcher in fetchers):
            while self._short_waits:
                scope, deadline = self._short_waits.popitem()
                scope.deadline = deadline

    def _begin_next_slice(self) -> Message | None:
        """Give a time slice to the next member that has a message, and return that message."""
        now = self._clock.monotonic()
        for members in self._by_topic.values():
            for _ in range(len(members)):
                member = members.pop(0)
                members.append(member)
                if (message := member.begin_slice(now)) is not None:
                    self.current = member
                    if self._readers and self._has_ready(now):
                        self._readers.unpark()
                    return message
        return None

    def _has_ready(self, now: float) -> bool:
        return any(member.prefetched.ready_count and member.has_lease(now) for member in self.members.values())

    def _is_idle(self) -> bool:
        if self._options.idle_s == math.inf:
            return False
        # A broker group without the topic does not count, since it may be down without harm.
        members = self.members.values()
        needed = [member for member in members if member.topic_exists or self._is_expected(member)]
        return all(member.is_idle() for member in needed or members)

    def _is_expected(self, member: Member) -> bool:
        return self._scopes[member.join_info.topic].expects(member.group)

    def stop(self) -> None:
        """Hand out nothing more, and give back all that the program has not taken."""
        self.stopping = True
        for member in self.members.values():
            member.stop()

    def apply_queued_acks(self) -> None:
        """Take in what other threads have settled."""
        if self._options.ack_queue is not None:
            self._options.ack_queue.apply()

    async def commit(self, timeout_s: float) -> None:
        self.apply_queued_acks()
        await self._on_each(lambda member: member.committer.commit(timeout_s))

    # Its own task

    def wake(self) -> None:
        if not self._awake:
            self._awake = True
            self._alarm.ring_by(0)

    async def run(self) -> None:
        """Commit, fetch and release retries, whenever something has changed or is due."""
        while True:
            self._awake = False
            now = self._clock.monotonic()
            trio_now = trio.current_time()
            wake_at = min([member.advance(trio_now) for member in self.members.values()], default=math.inf)
            look_at = self._top_up()
            if self._readers and (self._has_ready(now) or self._may_end_as_idle()):
                self._readers.unpark()
            elif self._readers and self._short_waits:
                self._let_short_waits_end()
            await self._alarm.sleep_until(min(wake_at, trio_now + look_at - now))

    def _on_messages(self, member: Member) -> None:
        """Do at once what cannot wait for `run`."""
        if member.is_fast:  # the leader reads the next messages while the program handles these
            self._top_up()
        self._readers.unpark()

    def _top_up(self) -> float:
        """Poll for what is wanted, and return when to look again."""
        now = self._clock.monotonic()
        return min(self._intake.observe(now), self._intake.fetch(now))

    def _may_end_as_idle(self) -> bool:
        return self._waiting_count >= self.reader_count and self._is_idle()

    def _on_news(self) -> None:
        self._heartbeat_ended.fire()
        self.wake()
        if self.stopping or any(member.error for member in self.members.values()):
            self._readers.unpark_all()

    # Joining and leaving

    async def join(self, timeout_s: float, outage_s: float) -> None:
        """Return once each broker group that has a leader has answered. The others are joined when they can be."""
        deadline = trio.current_time() + timeout_s
        for scope in self._scopes.values():
            await scope.survey(deadline)
        self.add_members(outage_s)
        waiting = list(self._cluster.groups.values())
        with trio.move_on_at(deadline):
            while waiting := self._awaited_groups():
                self.add_members(outage_s)
                for member in self.members.values():
                    if member.error is not None:
                        raise member.error
                with trio.move_on_after(0.1):
                    await self._heartbeat_ended.wait()
        if waiting and not any(member.has_joined for member in self.members.values()):
            raise waiting[0].unavailable()
        if self.join_info.start_ms is None:  # for a broker group that answers later, the end is where it is now
            self.join_info = self.join_info._replace(start_ms=self._clock.wall_ms())
            for member in self.members.values():
                if member.join_info.start_ms is None:
                    member.join_info = member.join_info._replace(start_ms=self.join_info.start_ms)
                if not member.has_joined:
                    member.heartbeat(STAYING)

    def _awaited_groups(self) -> list[BrokerGroup]:
        return [
            group
            for topic, scope in self._scopes.items()
            for group in scope.awaited([member.group for member in self._by_topic[topic] if member.has_joined])
        ]

    def add_members(self, outage_s: float) -> None:
        """Start a member for each topic at each broker group that has none yet."""
        for topic in self._by_topic:
            for group in self._cluster.groups.values():
                if (topic, group.name) not in self.members and not self.stopping:
                    self._add_member(topic, group, outage_s)

    def _add_member(self, topic: str, group: BrokerGroup, outage_s: float) -> None:
        def has_room_for(count: int) -> bool:
            return count <= max(self._intake.room_at(group.name), 0)

        options = self._options
        join_info = self.join_info._replace(topic=topic)
        member = Member(
            group,
            join_info,
            options.idle_s,
            options.ack_queue,
            has_room_for,
            self.wake,
            self._on_news,
            self._on_messages,
        )
        if not self.members:
            self.current = member
        self.members[topic, group.name] = member
        self._by_topic[topic].append(member)
        self._intake.add(member)
        group.clock_watchers.add(self.wake)
        member.outage_s = outage_s if self._is_expected(member) else math.inf
        member.heartbeat(STAYING)

    async def leave(self, *, crashed: bool) -> None:
        self.stopping = True
        self.apply_queued_acks()
        await self._on_each(lambda member: member.leave(crashed=crashed))

    def close(self) -> None:
        for member in self.members.values():
            member.group.clock_watchers.discard(self.wake)
            member.close()

    async def _on_each(self, action: Callable[[Member], Awaitable[None]]) -> None:
        """Run an action for all members at once. When all have ended, raise the first error."""
        errors = []

        async def run(member: Member) -> None:
            try:
                await action(member)
            except Error as error:
                errors.append(error)

        async with trio.open_nursery() as nursery:
            for member in self.members.values():
                nursery.start_soon(run, member)
        if errors:
            raise errors[0]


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
            membership.add_members(outage_s)

        nursery.start_soon(membership.run)
        try:
            with watching_leases(cluster, membership.members):
                try:
                    await membership.join(timeout_s, outage_s)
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
            membership.close()
