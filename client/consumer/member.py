"""A consumer group's member at one broker group: its heartbeat, its lease and its queues."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import trio

from mqcluster.client.consumer.ack_queue import AckQueue
from mqcluster.client.consumer.committer import Committer
from mqcluster.client.consumer.fetcher import Fetcher
from mqcluster.client.consumer.in_flight import OwnedQueue, batch_of
from mqcluster.client.consumer.prefetch import PrefetchBuffer
from mqcluster.client.message import Message
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.calls import Call
from mqcluster.protocol.errors import Error
from mqcluster.protocol.groups import (
    CRASHED,
    IDLE_HOLD_S,
    LEAVING,
    MEMBER_LEASE_S,
    STAYING,
    SYNC_PERIOD_S,
    Assignment,
    JoinInfo,
    is_retries,
)
from mqcluster.protocol.requests.members import Heartbeat, HeartbeatReply
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import Alarm, Signal

# A reader that always finds a message still lets other tasks, and this member's own, run this often.
_TIME_SLICE_S = 0.002
# After a member has died, its successor isolates each message that it may have been handling, to find out whether
# one of them killed it. It does so for this long: each death then clears some more.
_ISOLATION_S = 2.0
# After this long without a message, a member lets its lease run out and sends far fewer heartbeats.
_IDLE_HEARTBEAT_AFTER_S = 10.0


class MemberOptions(NamedTuple):
    """The program's choices that every member of one subscription follows."""

    prefetch: int
    ordered: bool
    idle_s: float
    ack_queue: AckQueue | None  # if its messages are handled on other threads


class Member:
    """This consumer as one broker group knows it. It hands out messages only while it has a lease on its queues.

    `readers` is where the program's tasks wait for a message from any member.
    """

    def __init__(
        self,
        group: BrokerGroup,
        join_info: JoinInfo,
        options: MemberOptions,
        readers: trio.lowlevel.ParkingLot,
        on_heartbeat: Callable[[], None],
    ) -> None:
        self.group = group
        self.join_info = join_info
        self.prefetched = PrefetchBuffer(
            options.prefetch, ordered=options.ordered, ack_queue=options.ack_queue, on_change=self.wake
        )
        self.committer = Committer(
            group, self.prefetched, join_info.member_id, self.wake, self._fail, ordered=options.ordered
        )
        self.fetcher = Fetcher(group, self.prefetched, join_info, options.idle_s, self._on_fetched, self._fail)
        self.stopping = False
        self.error: Error | None = None
        self.outage_s = math.inf  # how long an outage may last before it is an error
        self.lease_renewed_at = 0.0  # when the last heartbeat that was answered was sent
        self.slice_ends_at = 0.0
        self.has_suspects = False  # false is certain; true means that each message must be checked
        self._clock = current_clock()
        self._readers = readers
        self._on_heartbeat = on_heartbeat
        self._crashed = False
        self._last_reply: HeartbeatReply | None = None
        self._epochs: dict[int, int] = {}  # the latest of each queue, also of those that were handed back
        self._heartbeat_call: Call[HeartbeatReply] | None = None
        self._heartbeat_is_idle = False
        self._heartbeat_ended = Signal()
        self._lease_ends_at = 0.0
        self._lease_leadership = -1  # the `group.leadership` under which the lease was given
        self._fetched_at = self._clock.monotonic()
        self._isolation_ends_at: float | None = None  # None until the first suspect is met
        self._alarm = Alarm()
        self._awake = False

    @property
    def window(self) -> PrefetchBuffer:
        """The command line's name for `prefetched`."""
        return self.prefetched

    @property
    def has_joined(self) -> bool:
        return self._last_reply is not None

    @property
    def queue_count(self) -> int:
        """How many queues it has, and is to keep."""
        if self._last_reply is None:
            return 0
        return sum(not assignment.revoked for assignment in self._last_reply.assignments)

    @property
    def topic_exists(self) -> bool:
        return self._subscription_id != 0

    @property
    def _subscription_id(self) -> int:
        return 0 if self._last_reply is None else self._last_reply.subscription_id

    # Reading

    def take(self) -> Message | None:
        """Return the next message, if there is one and the time slice has not ended."""
        return self.prefetched.take() if self._clock.monotonic() < self.slice_ends_at else None

    def begin_slice(self, now: float) -> Message | None:
        """Start a time slice, if it has a lease, and return the first message."""
        if not self.has_lease(now):
            return None
        self.slice_ends_at = self.slice_end(now)
        with suppress(IndexError):  # another thread took the last
            if self.prefetched.handed_off:
                return self.prefetched.handed_off.popleft()
        return self.prefetched.take()

    def slice_end(self, now: float) -> float:
        """Return when a time slice that starts now ends. It never outlasts the lease, so a reader checks only this."""
        return min(now + _TIME_SLICE_S, self._lease_ends_at)

    def has_lease(self, now: float) -> bool:
        """Without it another member may own its queues, so what is fetched must not be handed out."""
        return now < self._lease_ends_at and self._lease_leadership == self.group.leadership

    async def until_leased(self) -> None:
        """Wait for a lease, with a message in hand. The message may then be handled if its queue is still active."""
        while not (self.has_lease(self._clock.monotonic()) or self.stopping):
            if self.error is None:
                await self._heartbeat_ended.wait()
            else:
                self.stop()

    def is_suspect(self, message: Message) -> bool:
        """Tell whether a message must be handled in isolation, since it may have killed a member."""
        if batch_of(message).has_killed(message.position):
            return True
        if not self.was_abandoned(message):
            return False
        if self._isolation_ends_at is None:
            self._isolation_ends_at = self._clock.monotonic() + _ISOLATION_S
        return self._clock.monotonic() < self._isolation_ends_at

    def was_abandoned(self, message: Message) -> bool:
        """Tell whether an earlier owner of its queue may have had the message when it died."""
        batch = batch_of(message)
        return message.position < batch.owned_queue.suspect_ends[is_retries(batch.stream)]

    # The member's own task

    def wake(self) -> None:
        if not self._awake:
            self._awake = True
            self._alarm.ring_by(0)

    async def run(self) -> None:
        """Commit, fetch and release retries, whenever something has changed or is due."""
        prefetched = self.prefetched
        self.group.clock_watchers.add(self.wake)
        while True:
            self._awake = False
            now = trio.current_time()
            prefetched.collect()
            if prefetched.next_retry_at is not None:
                prefetched.release_due_retries(self.group.now())
            if self.has_suspects:
                self.has_suspects = self._may_have_suspects()
            wake_at = self.committer.advance(self._subscription_id, now)
            if self._last_reply is not None and not self.stopping and self.error is None:
                self.fetcher.advance(self._subscription_id, balanced=self._last_reply.balanced)
            if prefetched.has_more:
                self._readers.unpark()
            if (retry_at := prefetched.next_retry_at) is not None:
                wake_at = min(wake_at, now + retry_at - self.group.now())
            await self._alarm.sleep_until(wake_at)

    def _on_fetched(self, has_retries: bool) -> None:
        self.has_suspects |= has_retries
        if self.prefetched.has_more:
            self._fetched_at = self._clock.monotonic()
            if self._heartbeat_is_idle and self._heartbeat_call is not None:  # it needs a lease again
                self.heartbeat(self.join_info.state)
        self._readers.unpark()
        self.wake()

    def _fail(self, error: Error) -> None:
        self.error = self.error or error
        self.slice_ends_at = 0.0
        self._readers.unpark_all()
        self._on_heartbeat()

    def _may_have_suspects(self) -> bool:
        queues = self.prefetched.queues.values()
        time_is_up = self._isolation_ends_at is not None and self._clock.monotonic() >= self._isolation_ends_at
        if (not time_is_up or self.committer.is_isolating) and any(any(queue.suspect_ends) for queue in queues):
            return True
        return any(batch.in_place or is_retries(batch.stream) for queue in queues for batch in queue.batches)

    # Heartbeats

    def heartbeat(self, state: int) -> None:
        """Send a heartbeat, in place of any that is out. Each answer sends the next, for as long as it has to."""
        if self._heartbeat_call is not None:
            self.group.withdraw(self._heartbeat_call)
        self.join_info = self.join_info._replace(state=state)
        sent_at = self._clock.monotonic()
        self._heartbeat_is_idle = state == STAYING and self.has_joined and self._has_had_no_messages(sent_at)
        wait_s = IDLE_HOLD_S if self._heartbeat_is_idle else SYNC_PERIOD_S
        deadline = trio.current_time() + self.outage_s
        known = None
        if self._last_reply is not None:
            deadline += wait_s
            # Told what the member knows, the leader holds its answer until that changes. The lease must last as long.
            if self._heartbeat_is_idle or sent_at + SYNC_PERIOD_S < self._lease_ends_at:
                known = self._last_reply.summary()
        request = Heartbeat(self.join_info, known, wait_s)
        on_reply = partial(self._on_heartbeat_reply, state, sent_at)
        self._heartbeat_call = Call(request, b"", deadline, on_reply, outage_s=self.outage_s)
        self.group.submit(self._heartbeat_call)

    def _has_had_no_messages(self, now: float) -> bool:
        if now <= self._fetched_at + _IDLE_HEARTBEAT_AFTER_S:
            return False
        return not any(queue.batches for queue in self.prefetched.queues.values())

    def _on_heartbeat_reply(self, state: int, sent_at: float, reply: HeartbeatReply | Error, blob: memoryview) -> None:
        self._heartbeat_call = None
        if isinstance(reply, Error):
            self._fail(reply)
        else:
            self.lease_renewed_at = sent_at
            self._lease_ends_at = sent_at + MEMBER_LEASE_S
            self._lease_leadership = self.group.leadership
            self._adopt(reply)
            if state == STAYING or (state == LEAVING and reply.assignments):
                self.heartbeat(state)
        self._heartbeat_ended.fire()
        self._on_heartbeat()

    def report_held_before(self, count: int) -> None:
        """Tell the leader how many queues this consumer has in earlier broker groups, so that it can share evenly."""
        if count != self.join_info.held_before:
            self.join_info = self.join_info._replace(held_before=count)
            if self._heartbeat_call is not None and not self.stopping:
                self.heartbeat(STAYING)

    def _adopt(self, reply: HeartbeatReply) -> None:
        """Make the owned queues match the leader's assignments."""
        is_news = self._last_reply is None or reply.summary() != self._last_reply.summary()
        if reply.subscription_id != self._subscription_id:
            self._epochs = {}
        self._last_reply = reply
        if is_news:
            self.fetcher.cancel()
            self.fetcher.restart_idle()
        if not self.topic_exists:  # everything in a topic that is created from now on is new
            self.join_info = self.join_info._replace(start_ms=0)
        assigned_epochs = {assignment.queue: assignment.epoch for assignment in reply.assignments}
        for number, queue in list(self.prefetched.queues.items()):
            if number not in assigned_epochs or self._epochs.get(number) != assigned_epochs[number]:
                self.committer.lose(queue)
        for assignment in reply.assignments:
            self._adopt_assignment(assignment)
        self._readers.unpark()  # one may be waiting only for the lease
        self.wake()

    def _adopt_assignment(self, assignment: Assignment) -> None:
        if assignment.epoch > self._epochs.get(assignment.queue, 0):
            self._epochs[assignment.queue] = assignment.epoch
            self.prefetched.queues[assignment.queue] = OwnedQueue(assignment)
            if any(end > start for start, end in zip(assignment.starts, assignment.suspect_ends, strict=True)):
                self.has_suspects = True
                self._isolation_ends_at = None
        queue = self.prefetched.queues.get(assignment.queue)
        if queue is not None and queue.active and (assignment.revoked or self.stopping):
            self.prefetched.stop(queue)

    # Ending

    def stop(self) -> None:
        """Hand out nothing more, and give each queue back as soon as its messages are settled."""
        if self.stopping:
            return
        self.stopping = True
        self.slice_ends_at = 0.0
        for queue in self.prefetched.queues.values():
            if queue.active:
                self.prefetched.stop(queue)
        self.fetcher.cancel()
        if (self._heartbeat_call is not None or self.has_joined) and not self._crashed:
            self.heartbeat(LEAVING)
        self._readers.unpark_all()
        self.wake()

    async def leave(self, *, crashed: bool) -> None:
        """Commit, and hand every queue back. After a crash they are left for the leader to take."""
        if not self.has_joined and (self.error is not None or self.group.leader is None):
            return
        self.committer.finish(hand_back=not crashed)
        self._crashed = crashed
        self.stop()
        self.prefetched.collect()
        if self.group.reachable or self.committer.has_uncommitted:
            await self.committer.flush()
        self.heartbeat(CRASHED if crashed else LEAVING)
        # A broker group that is down has nobody to tell, and its next leader lets the lease run out.
        while self._heartbeat_call is not None and self.group.reachable:
            await self._heartbeat_ended.wait()

    def close(self) -> None:
        """Withdraw every request that is out."""
        self.stopping = True
        self.group.clock_watchers.discard(self.wake)
        self.fetcher.cancel()
        self.committer.close()
        if self._heartbeat_call is not None:
            self.group.withdraw(self._heartbeat_call)
