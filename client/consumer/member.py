"""A consumer group's member at one broker group: its heartbeat, its lease and its queues."""

import logging
import math
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from typing import Any, NamedTuple

import trio

from mqcluster.client.consumer.ack_queue import AckQueue
from mqcluster.client.consumer.committer import Committer
from mqcluster.client.consumer.fetcher import Fetcher
from mqcluster.client.consumer.in_flight import OwnedQueue, batch_of
from mqcluster.client.consumer.prefetch import PrefetchBuffer
from mqcluster.client.message import Message
from mqcluster.client.routing.broker_group import BrokerGroup, Call
from mqcluster.protocol.errors import Error
from mqcluster.protocol.groups import (
    CRASHED,
    DOZE_S,
    LEAVING,
    MEMBER_LEASE_S,
    STAYING,
    SYNC_PERIOD_S,
    Assignment,
    JoinInfo,
    is_retries,
)
from mqcluster.protocol.requests import Op
from mqcluster.protocol.util.tasks import Alarm, Signal

logger = logging.getLogger("mqcluster.client")

# A reader that always finds a message still lets other tasks, and this member's own, run this often.
_TIME_SLICE_S = 0.002
# After a member has died, its successor handles what it may have been handling one message at a time, to
# find out whether one of them killed it. It does so for this long: each death then clears some more.
_ISOLATION_S = 2.0
_IDLE_HEARTBEAT_AFTER_S = 10.0


class MemberOptions(NamedTuple):
    prefetch: int
    ordered: bool
    idle_s: float
    desk: AckQueue | None  # if its messages are handled on other threads


class Member:
    def __init__(
        self,
        group: BrokerGroup,
        join_info: JoinInfo,
        options: MemberOptions,
        readers: trio.lowlevel.ParkingLot,
        on_synced: Callable[[], None],
    ) -> None:
        prefetch, ordered, idle_s, desk = options
        self.group, self.join_info = group, join_info
        self.prefetched = PrefetchBuffer(prefetch, ordered=ordered, desk=desk, on_change=self.wake)
        self.committer = Committer(group, self.prefetched, join_info.member_id, self.wake, self._fail, ordered=ordered)
        self.fetcher = Fetcher(group, self.prefetched, join_info, idle_s, self._fetched, self._fail)
        self.stopping = self._crashed = False
        self.unanswered_s = math.inf  # how long an outage may last before it is an error
        self.error: Error | None = None
        self.heartbeat_sent_at = 0.0
        self._subscription_id, self._settled = 0, True
        self._known: tuple[Any, ...] = ()
        self._epochs: dict[int, int] = {}
        self._heartbeat_call: Call | None = None
        self._lease_ends_at = self.slice_ends_at = 0.0
        self._fetched_at = monotonic()
        self._heartbeat_is_idle = False
        self._leadership = -1
        self._trials_end_at: float | None = None
        self.has_suspects = False
        self._alarm, self._awake = Alarm(), False
        self._readers, self._on_synced = readers, on_synced
        self._synced = Signal()

    @property
    def window(self) -> PrefetchBuffer:
        """The command line's name for `prefetched`."""
        return self.prefetched

    @property
    def answered(self) -> bool:
        return bool(self._known)

    @property
    def queue_count(self) -> int:
        """How many queues it has, and is to keep."""
        return sum(not revoked for _, _, revoked in self._known[2]) if self._known else 0

    @property
    def topic_exists(self) -> bool:
        return self._subscription_id != 0

    # Reading

    def take(self) -> Message | None:
        """Return the next message, if there is one and its turn has not ended."""
        return self.prefetched.take() if monotonic() < self.slice_ends_at else None

    def begin_slice(self, now: float) -> Message | None:
        if not self.has_lease(now):
            return None
        self.slice_ends_at = self.slice_end(now)
        with suppress(IndexError):
            if self.prefetched.handed_off:
                return self.prefetched.handed_off.popleft()
        return self.prefetched.take()

    def slice_end(self, now: float) -> float:
        return min(now + _TIME_SLICE_S, self._lease_ends_at)

    def has_lease(self, now: float) -> bool:
        """Without it another member may own its queues, so what is fetched must not be handed out."""
        return now < self._lease_ends_at and self._leadership == self.group.leadership

    async def until_leased(self) -> None:
        """For a reader that has waited with a message in hand. Afterwards its claim is active only if it is safe."""
        while not (self.has_lease(monotonic()) or self.stopping):
            if self.error is None:
                await self._synced.wait()
            else:
                self.stop()

    def is_suspect(self, message: Message) -> bool:
        """Tell whether a message must be handled on trial, since it may have killed a worker."""
        if batch_of(message).has_killed(message.position):
            return True
        if not self.was_abandoned(message):
            return False
        if self._trials_end_at is None:
            self._trials_end_at = monotonic() + _ISOLATION_S
        return monotonic() < self._trials_end_at

    def was_abandoned(self, message: Message) -> bool:
        chunk = batch_of(message)
        return message.position < chunk.owned_queue.suspect_ends[is_retries(chunk.stream)]

    def stop(self) -> None:
        """Hand out nothing more, and give each queue back as soon as its messages are settled."""
        if not self.stopping:
            self.stopping, self.slice_ends_at = True, 0.0
            for owned_queue in self.prefetched.queues.values():
                if owned_queue.active:
                    self.prefetched.stop(owned_queue)
            self.fetcher.cancel()
            if (self._heartbeat_call is not None or self._known) and not self._crashed:
                self.heartbeat(LEAVING)
            self._readers.unpark_all()
            self.wake()

    # The member's own task

    def wake(self) -> None:
        if not self._awake:
            self._awake = True
            self._alarm.ring_by(0)

    async def run(self) -> None:
        prefetched = self.prefetched
        self.group.clock_watchers.add(self.wake)
        while True:
            self._awake = False
            now = trio.current_time()
            prefetched.collect()
            if prefetched.resting:
                prefetched.wake_rested(self.group.now())
            self.has_suspects = self.has_suspects and self._may_have_suspects()
            next_commit_at = self.committer.advance(self._subscription_id, now)
            if self._known and not self.stopping and self.error is None:
                self.fetcher.advance(self._subscription_id, settled=self._settled)
            if prefetched.has_more:
                self._readers.unpark()
            rest_s = prefetched.resting[0][0] - self.group.now() if prefetched.resting else math.inf
            await self._alarm.sleep_until(min(next_commit_at, now + rest_s))

    def _fetched(self, has_retries: bool) -> None:
        self.has_suspects |= has_retries
        if self.prefetched.has_more:
            self._fetched_at = monotonic()
            if self._heartbeat_is_idle and self._heartbeat_call is not None:
                self.heartbeat(self.join_info.state)
        self._readers.unpark()
        self.wake()

    def _fail(self, error: Error) -> None:
        self.error, self.slice_ends_at = self.error or error, 0.0
        self._readers.unpark_all()
        self._on_synced()

    def _may_have_suspects(self) -> bool:
        queues = self.prefetched.queues.values()
        on_trial = self._trials_end_at is None or monotonic() < self._trials_end_at or self.committer.is_isolating
        if on_trial and any(owned_queue.suspect_ends != (0, 0) for owned_queue in queues):
            return True
        return any(
            chunk.in_place or is_retries(chunk.stream) for owned_queue in queues for chunk in owned_queue.batches
        )

    # Heartbeats

    def heartbeat(self, state: int) -> None:
        if self._heartbeat_call is not None:
            self.group.withdraw(self._heartbeat_call)
        self.join_info, sent_at = self.join_info._replace(state=state), monotonic()

        def answered(result: Any, blob: memoryview) -> None:
            self._heartbeat_call = None
            if isinstance(result, Error):
                self._fail(result)
            else:
                self._lease_ends_at, self._leadership = sent_at + MEMBER_LEASE_S, self.group.leadership
                self.heartbeat_sent_at = sent_at
                self._adopt(result[0], result[1], [Assignment(*assignment) for assignment in result[2]])
                if state == STAYING or (state == LEAVING and result[2]):
                    self.heartbeat(state)
            self._synced.fire()
            self._on_synced()

        quiet = sent_at > self._fetched_at + _IDLE_HEARTBEAT_AFTER_S and not any(
            c.batches for c in self.prefetched.queues.values()
        )
        self._heartbeat_is_idle = quiet and state == STAYING and self.answered
        # The leader holds its answer while it has nothing new to say, which a lease that is running out cannot afford.
        known = self._known if self._heartbeat_is_idle or sent_at + SYNC_PERIOD_S < self._lease_ends_at else ()
        wait_s = DOZE_S if self._heartbeat_is_idle else SYNC_PERIOD_S
        deadline = trio.current_time() + self.unanswered_s + (wait_s if self._known else 0)
        head = (Op.SYNC, tuple(self.join_info), known, wait_s)
        self._heartbeat_call = Call(head, b"", deadline, answered, writes=False, outage_s=self.unanswered_s)
        self.group.submit(self._heartbeat_call)

    def report_held_before(self, count: int) -> None:
        if count != self.join_info.held_before:
            self.join_info = self.join_info._replace(held_before=count)
            if self._heartbeat_call is not None and not self.stopping:
                self.heartbeat(STAYING)

    def _adopt(self, subscription_id: int, settled: bool, assignments: list[Assignment]) -> None:
        prefetched = self.prefetched
        known = (subscription_id, settled, tuple(assignment[:3] for assignment in assignments))
        if known != self._known:
            self._known, self._settled = known, settled
            self.fetcher.cancel()
            self.fetcher.restart_idle()
        if subscription_id != self._subscription_id:
            self._subscription_id, self._epochs = subscription_id, {}
        if not subscription_id:  # everything in a topic that is created from now on is new
            self.join_info = self.join_info._replace(start_ms=0)
        granted = {assignment.queue: assignment for assignment in assignments}
        for owned_queue in list(prefetched.queues.values()):
            if (
                owned_queue.queue not in granted
                or self._epochs.get(owned_queue.queue) != granted[owned_queue.queue].epoch
            ):
                self.committer.lose(owned_queue)
        for assignment in assignments:
            if assignment.epoch > self._epochs.get(assignment.queue, 0):
                self._epochs[assignment.queue] = assignment.epoch
                prefetched.queues[assignment.queue] = OwnedQueue(assignment)
                if any(end > start for start, end in zip(assignment.starts, assignment.suspect_ends, strict=True)):
                    self.has_suspects, self._trials_end_at = True, None
            held = prefetched.queues.get(assignment.queue)
            if held is not None and held.active and (assignment.revoked or self.stopping):
                prefetched.stop(held)
        self._readers.unpark()  # one may be waiting for the lease alone
        self.wake()

    async def leave(self, *, crashed: bool) -> None:
        """Commit, and hand every queue back. After a crash they are left for the leader to take."""
        if not self._known and (self.error is not None or self.group.leader is None):  # it never got in
            return
        self.committer.finish(hand_back=not crashed)
        self._crashed = crashed
        self.stop()
        self.prefetched.collect()
        if self.group.reachable or self.committer.has_uncommitted:
            await self.committer.flush()
        self.heartbeat(CRASHED if crashed else LEAVING)
        # A group that is down has nobody to tell, and its next leader lets the lease run out.
        while self._heartbeat_call is not None and self.group.reachable:
            await self._synced.wait()

    def close(self) -> None:
        self.stopping = True
        self.group.clock_watchers.discard(self.wake)
        self.fetcher.cancel()
        self.committer.close()
        if self._heartbeat_call is not None:
            self.group.withdraw(self._heartbeat_call)
