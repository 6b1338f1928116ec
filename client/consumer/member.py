"""A consumer group's member for one topic at one broker group: its heartbeat, its lease and its messages."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import trio

from mqcluster.client.consumer.ack_queue import AckQueue
from mqcluster.client.consumer.committer import Committer
from mqcluster.client.consumer.fetcher import Ask, Fetcher
from mqcluster.client.consumer.in_flight import batch_of
from mqcluster.client.consumer.prefetch import PrefetchBuffer
from mqcluster.client.message import Message
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.calls import Call
from mqcluster.protocol.errors import Error
from mqcluster.protocol.groups import (
    CRASHED,
    IDLE_HOLD_S,
    ISOLATION_S,
    LEAVING,
    MEMBER_LEASE_S,
    STAYING,
    SYNC_PERIOD_S,
    TEMPORARY_PREFIX,
    JoinInfo,
    is_retries,
)
from mqcluster.protocol.requests.members import Claim, Heartbeat, HeartbeatReply, PollReply
from mqcluster.protocol.util import ranges
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import Signal

# A reader that always finds a message still lets other tasks, and this member's own, run this often.
_TIME_SLICE_S = 0.002
# After this long without a message, a member lets its lease run out and sends far fewer heartbeats.
_IDLE_HEARTBEAT_AFTER_S = 10.0


class Member:
    """This consumer as one leader knows it. It hands out messages only while it has a lease, from a recent heartbeat.

    It calls `wake` to have `advance` called soon, and `on_news` when a heartbeat has ended or the member has failed.
    It calls `on_messages` with itself as soon as some have come.
    """

    def __init__(
        self,
        group: BrokerGroup,
        join_info: JoinInfo,
        idle_s: float,
        ack_queue: AckQueue | None,
        has_room_for: Callable[[int], bool],
        wake: Callable[[], None],
        on_news: Callable[[], None],
        on_messages: Callable[["Member"], None],
    ) -> None:
        self.group = group
        self.join_info = join_info
        self.prefetched = PrefetchBuffer(join_info.order, ack_queue, wake)
        self.committer = Committer(group, self.prefetched, join_info, wake, self._fail)
        self.fetcher = Fetcher(group, self.prefetched, join_info, idle_s, has_room_for, self._on_poll_reply)
        self.has_joined = False
        self.stopping = False
        self.error: Error | None = None
        self.outage_s = math.inf  # how long an outage may last before it is an error
        self.lease_renewed_at = 0.0  # when the last heartbeat that was answered was sent
        self.slice_ends_at = 0.0
        self.has_suspects = False  # false is certain; true means that each message must be checked
        self.is_fast = False  # its messages are handled in much less time than a poll takes to come back
        self._clock = current_clock()
        self.fetched_at = self._clock.monotonic()
        self._wake = wake
        self._on_news = on_news
        self._on_messages = on_messages
        self._session = 0
        self._sync_id = 0  # not 0 from when the leader asks what it holds, until the two agree
        self._heartbeat_call: Call[HeartbeatReply] | None = None
        self._heartbeat_is_idle = False
        self._heartbeat_ended = Signal()
        self._lease_ends_at = 0.0
        self._lease_leadership = -1  # the `group.leadership` under which the lease was given
        self._isolation_ends_at: float | None = None  # None until the first suspect is met

    @property
    def topic_exists(self) -> bool:
        return self.prefetched.subscription_id != 0

    def is_idle(self) -> bool:
        self.prefetched.collect()
        return self.fetcher.is_idle and not self.prefetched.ready_count and not self._is_freeing_messages

    @property
    def _is_freeing_messages(self) -> bool:
        """Whether a poll may find more, once the leader has heard what this member has done."""
        return self.committer.is_releasing or (self.prefetched.is_ordered and self.committer.has_uncommitted)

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
        """Without it another member may have its messages, so none must be handed out."""
        return now < self._lease_ends_at and self._lease_leadership == self.group.leadership

    async def until_leased(self) -> None:
        """Wait for a lease, with a message in hand. Then ask `may_handle`."""
        while not (self.has_lease(self._clock.monotonic()) or self.stopping):
            if self.error is None:
                await self._heartbeat_ended.wait()
            else:
                self.stop()

    def may_handle(self, message: Message) -> bool:
        return batch_of(message).is_held and not self.stopping

    def is_suspect(self, message: Message) -> bool:
        """Tell whether a message must be handled in isolation, since it may have killed a member."""
        if batch_of(message).has_killed(message.position):
            return True
        if not self.was_abandoned(message):
            return False
        if self._isolation_ends_at is None:
            self._isolation_ends_at = self._clock.monotonic() + ISOLATION_S
        return self._clock.monotonic() < self._isolation_ends_at

    async def end_isolation(self) -> None:
        """Wait until the leader knows. Or else the next message could kill this process, and the last be blamed."""
        self.committer.end_isolation()
        if self.committer.may_be_blamed and self.has_lease(now := self._clock.monotonic()):
            with trio.move_on_after(self._lease_ends_at - now):
                await self.committer.flush()

    def was_abandoned(self, message: Message) -> bool:
        """Tell whether a member had the message when it died."""
        return ranges.contains(batch_of(message).suspects, message.position)

    # What its membership's task calls

    def advance(self, now: float) -> float:
        """Release retries and commit. Return when to look again."""
        prefetched = self.prefetched
        if self.stopping:
            prefetched.give_back_retries()
        elif prefetched.next_retry_at is not None:
            prefetched.release_due_retries(self.group.now())
        prefetched.collect()
        if self.has_suspects and not self.committer.may_be_blamed:
            self.has_suspects = any(
                batch.suspects or batch.in_place or is_retries(batch.stream) for batch in prefetched.batches
            )
        if prefetched.is_ordered and prefetched.releases:  # its reply could have later messages of their keys
            self.fetcher.cancel()
        if self._is_freeing_messages:
            self.fetcher.restart_idle()
        wake_at = math.inf if self._sync_id else self.committer.advance(self._session, now, lingers=self.is_fast)
        if (retry_at := prefetched.next_retry_at) is not None:
            wake_at = min(wake_at, now + retry_at - self.group.now())
        return wake_at

    def fetch(self, ask: Ask | None) -> None:
        must_wait = self._sync_id or (self.prefetched.is_ordered and self.committer.is_releasing)
        if ask is None or must_wait or not self.has_joined or self.stopping or self.error is not None:
            self.fetcher.rest()
        else:
            self.fetcher.poll(self._session, ask)
            if self._is_freeing_messages:  # the poll may pass that news, so its finding nothing would prove nothing
                self.fetcher.restart_idle()

    def _on_poll_reply(self, reply: PollReply | Error) -> None:
        if isinstance(reply, Error):
            self._fail(reply)
        elif reply.batches:
            self._note_messages(reply)
            self._on_messages(self)
        self._wake()

    def _note_messages(self, reply: PollReply) -> None:
        self.fetched_at = self._clock.monotonic()
        if reply.suspects:
            self._isolation_ends_at = None
        if reply.suspects or reply.in_place or any(is_retries(header.stream) for header in reply.batches):
            self.has_suspects = True
        if self.join_info.broadcast.startswith(TEMPORARY_PREFIX) and self.prefetched.batches:
            # If its connection breaks, it gets a new subscription. That is to start where this one has got to.
            oldest_ms = min([batch.stored_ms for batch in self.prefetched.batches])
            self.join_info = self.join_info._replace(start_ms=oldest_ms)
        if self._heartbeat_is_idle and self._heartbeat_call is not None:  # it needs a lease again
            self.heartbeat(STAYING)

    def _fail(self, error: Error) -> None:
        self.error = self.error or error
        self.slice_ends_at = 0.0
        self._on_news()

    # Heartbeats

    def heartbeat(self, state: int) -> None:
        """Send a heartbeat, in place of any that is out. While it is staying, each answer sends the next."""
        if self._heartbeat_call is not None:
            self.group.withdraw(self._heartbeat_call)
        sent_at = self._clock.monotonic()
        is_quiet = not self.prefetched.batches and sent_at > self.fetched_at + _IDLE_HEARTBEAT_AFTER_S
        self._heartbeat_is_idle = state == STAYING and self.has_joined and is_quiet
        wait_s = 0.0
        if self._heartbeat_is_idle:
            wait_s = IDLE_HOLD_S
        elif sent_at + SYNC_PERIOD_S < self._lease_ends_at:  # the lease must outlast the wait for the answer
            wait_s = SYNC_PERIOD_S
        claim = self._claim() if self._sync_id and state == STAYING else None
        request = Heartbeat(self.join_info._replace(state=state), self._session, claim, wait_s)
        deadline = trio.current_time() + wait_s + self.outage_s
        on_reply = partial(self._on_heartbeat_reply, state, sent_at)
        self._heartbeat_call = Call(request, b"", deadline, on_reply, outage_s=self.outage_s)
        self.group.submit(self._heartbeat_call)

    def _claim(self) -> Claim:
        claimed = self.prefetched.claims()
        claimed.update(self.committer.unanswered_acks)
        return Claim(self._sync_id, claimed.listed())

    def _on_heartbeat_reply(self, state: int, sent_at: float, reply: HeartbeatReply | Error, blob: memoryview) -> None:
        self._heartbeat_call = None
        if isinstance(reply, Error):
            self._fail(reply)
            if self._sync_id:
                self.committer.give_up(reply)
        elif state == STAYING:
            self._adopt(reply, sent_at)
            self.heartbeat(STAYING)
        self._heartbeat_ended.fire()
        self._on_news()

    def _adopt(self, reply: HeartbeatReply, sent_at: float) -> None:
        self._sync_id = reply.sync_id
        if reply.sync_id:
            self.fetcher.cancel()
            self._lease_ends_at = self.slice_ends_at = 0.0
            return
        if reply.held is not None and (reply.subscription_id or self.topic_exists):
            self.fetcher.cancel()
            self.fetcher.restart_idle()
            self.prefetched.keep_only(reply.subscription_id, reply.held, self.committer.unanswered_failures)
        self._session = reply.session
        self.has_joined = True
        self.lease_renewed_at = sent_at
        self._lease_ends_at = sent_at + MEMBER_LEASE_S
        self._lease_leadership = self.group.leadership
        if not self.topic_exists:  # everything in a topic that is created from now on is new
            self.join_info = self.join_info._replace(start_ms=0)

    # Ending

    def stop(self) -> None:
        """Hand out nothing more, and give back all that the program has not taken."""
        if not self.stopping:
            self.stopping = True
            self.slice_ends_at = 0.0
            self.fetcher.cancel()
            self.prefetched.give_back_unstarted()
            self._heartbeat_ended.fire()
            self._on_news()

    async def leave(self, *, crashed: bool) -> None:
        """Commit, and give back the rest. After a crash, the leader takes those for suspects."""
        if not self.has_joined and (self.error is not None or self.group.leader is None):
            return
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
        self.fetcher.cancel()
        self.committer.close()
        if self._heartbeat_call is not None:
            self.group.withdraw(self._heartbeat_call)
