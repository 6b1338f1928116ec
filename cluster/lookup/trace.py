"""Tracing what became of a message, from the candidates in the log and from the state.

The state decides wherever it still knows. It forgets cancels, rollbacks and purges, so for those the log's word counts.
"""

from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from mqcluster.cluster.filters.compiler import compile_accepted
from mqcluster.cluster.filters.properties import with_unique_keys
from mqcluster.cluster.leader.coordinator import Coordinator
from mqcluster.cluster.lookup.extract import Copy, Event
from mqcluster.cluster.lookup.search import Candidate, Case, QueuePosition, Search
from mqcluster.cluster.server.time_slices import PAGE_ROWS
from mqcluster.cluster.state.commands import DeleteTopic, Send
from mqcluster.cluster.state.commands_groups import FailMessages, PurgeDeadLetters
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.protocol import traces as states
from mqcluster.protocol.groups import EVERYTHING, Failure, is_retries, stream_of
from mqcluster.protocol.rocketmq_groups import retry_topic
from mqcluster.protocol.traces import GroupTrace, Trace
from mqcluster.protocol.transactions import COMMITTED, ROLLED_BACK, STATE_NAMES
from mqcluster.scheduler.state.applying import Command
from mqcluster.scheduler.state.commands import Cancel, Decide, Release


class _PastFailure(NamedTuple):
    """A failure in the log. Of two, the greater is the later."""

    address: int
    time_ms: int
    failure: Failure


class Tracer:
    """Works out one message's state, and each consumer group's progress with it."""

    def __init__(
        self, machine: Machine, coordinator: Coordinator, search: Search, case: Case, topic: str | None
    ) -> None:
        """With a `topic`, it traces only the message in that one."""
        self._topic = topic
        self._machine = machine
        self._coordinator = coordinator
        self._search = search
        self._case = case
        self._topics = machine.topics
        self._consumer_groups = machine.consumer_groups
        is_void = machine.tombstones.is_void
        self._candidates = [
            candidate for _, candidate in sorted(case.candidates.items()) if not is_void(candidate.origin)
        ]
        self._send = next((seen.copy for seen in self._candidates if seen.copy.kind is Send), None)

    async def trace(self) -> Trace | None:
        """Return None for a message that was never stored, or that is gone."""
        self._case.message = next(
            (seen.message for seen in self._candidates if seen.origin is None), self._case.message
        )
        trace = self._queued(again=False) or self._waiting(again=False) or self._half() or self._cancelled()
        trace = trace or self._outlived() or self._queued(again=True) or self._waiting(again=True)
        if trace is None or not self._candidates or self._topic not in (None, trace.topic):
            return None
        groups = []
        if trace.state == states.STORED:
            topic_id = self._topics.get(trace.topic).id
            page = partial(self._consumer_groups.subscriptions.subscriptions_after, topic_id=topic_id, limit=PAGE_ROWS)
            async for subscription in self._search.slices.paged(page, b"", attrgetter("topic_key")):
                if (current := self._consumer_groups.subscriptions.get(subscription.id)) is not None:
                    groups.append(self._progress(current, trace))
        first = self._candidates[0].copy
        return trace._replace(sent_ms=first.time_ms, producer_group=first.producer_group, groups=tuple(sorted(groups)))

    # The message's own state

    def _queued(self, *, again: bool) -> Trace | None:
        """A RocketMQ group's retries and dead letters are queued `again`, in topics of its own."""
        for copy, position, _, due_ms, origin, message in reversed(self._candidates):
            if position is not None and (origin is not None) == again and self._is_kept(position):
                topic = self._topics.name_of(position.owner)
                if topic is not None and self._topic in (None, topic):
                    self._case.message = message
                    return Trace(
                        self._case.id, states.STORED, topic, position.queue, copy.time_ms, due_ms, position.offset
                    )
        return None

    def _outlived(self) -> Trace | None:
        """A retry or a dead letter may outlive the message's place in its queue."""
        subscriptions = self._consumer_groups.subscriptions
        for copy, _, _, _, origin, message in self._candidates:
            subscription = None
            if copy.sent_back:
                subscription = subscriptions.find(*copy.sent_back, "")
            elif isinstance(copy.owner, int):
                subscription = subscriptions.get(copy.owner)
            if origin is not None and subscription is not None and self._topic in (None, subscription.topic):
                live = (
                    self._due_if_waiting(seen) or (seen.position and self._is_kept(seen.position))
                    for seen in self._copies_of(subscription)
                )
                if self._consumer_groups.dead_letters.find(subscription.id, self._case.id) or any(live):
                    self._case.message = message
                    return Trace(
                        self._case.id, states.STORED, subscription.topic, copy.queue, copy.time_ms, None, origin[0]
                    )
        return None

    def _waiting(self, *, again: bool) -> Trace | None:
        """Trace a message that is in the schedule: as it was sent or, `again`, as a retry."""
        schedule = self._machine.schedule
        for candidate in self._candidates:
            is_retry = candidate.origin is not None
            if is_retry != again or not candidate.timer_id:
                continue
            delayed = schedule.batch_of(candidate.timer_id)
            if delayed is None or (topic := self._topics.name_of(delayed.topic_id)) is None:
                continue
            cancelled_ms = schedule.due_if_cancelled(candidate.timer_id)
            due_ms = self._due_if_waiting(candidate)
            if cancelled_ms or due_ms:
                self._case.message = candidate.message
                state = states.SCHEDULED if due_ms else states.CANCELLED
                time_ms = self._candidates[0].copy.time_ms
                return Trace(self._case.id, state, topic, delayed.queue, time_ms, cancelled_ms or due_ms)
        return None

    def _half(self) -> Trace | None:
        """Trace a transaction that is open, or was rolled back."""
        message_id = self._case.id
        send = self._send
        if (half_batch := self._machine.transactions.find(message_id)) is not None:
            state = half_batch.states[message_id - half_batch.first_id]
            if state == COMMITTED or not self._machine.queues.exists(half_batch.topic_id):
                return None
            return Trace(message_id, STATE_NAMES[state], half_batch.topic, half_batch.queue, half_batch.stored_ms)
        if send is not None and send.producer_group is not None:
            events = self._search.events(Decide, send.first_id + send.messages - 1)
            rollbacks = [event for event in events if message_id - send.first_id in event.value]
            if rollbacks and self._took_effect(rollbacks[0], send, unless_after=Decide):
                return self._as_sent(send, STATE_NAMES[ROLLED_BACK], None)
        return None

    def _cancelled(self) -> Trace | None:
        """Trace a cancelled message whose batch has left the schedule."""
        for candidate in self._candidates:
            if self._send is not None and candidate.timer_id and candidate.origin is None:
                cancels = self._search.events(Cancel, candidate.timer_id)
                due_ms = self._machine.schedule.due_if_cancelled(candidate.timer_id)
                if not due_ms and cancels and self._took_effect(cancels[0], self._send, unless_after=Release):
                    due_ms = cancels[0].value
                if due_ms:
                    return self._as_sent(self._send, states.CANCELLED, due_ms)
        return None

    def _took_effect(self, event: Event, send: Copy, *, unless_after: type[Command[Any]]) -> bool:
        """Tell whether a rollback or a cancel is known to have come before any commit or release."""
        rivals = (seen.copy for seen in self._candidates if seen.copy.kind is unless_after)
        return self._is_whole_between(send, event) and all(rival.address > event.address for rival in rivals)

    def _is_whole_between(self, copy: Copy, event: Event) -> bool:
        """A gap may have held a later copy, which made the event void."""
        return self._search.gaps.run_end(copy.address, event.address) == event.address

    def _as_sent(self, send: Copy, state: str, due_ms: int | None) -> Trace | None:
        """A send names its topic, so it may be of an earlier one. Only the first deletion of each id took effect."""
        assert isinstance(send.owner, str)
        deletions = {
            event.value: event.address
            for event in reversed(self._search.events(DeleteTopic, send.owner))
            if event.value
        }
        if self._topics.find(send.owner) is None or max(deletions.values(), default=0) > send.address:
            return None
        return Trace(self._case.id, state, send.owner, send.queue, send.time_ms, due_ms)

    def _is_kept(self, position: QueuePosition) -> bool:
        return position.offset in range(*self._machine.queues.span(position.owner, position.queue))

    def _due_if_waiting(self, candidate: Candidate) -> int | None:
        schedule = self._machine.schedule
        timer_id = candidate.timer_id
        if not timer_id or (delayed := schedule.batch_of(timer_id)) is None or schedule.due_if_cancelled(timer_id):
            return None
        due_ms = delayed.head_due_ms if delayed.cursor is None else candidate.due_ms or 0
        return due_ms if (due_ms, timer_id) >= (delayed.head_due_ms, delayed.head_id) else None

    # A group's progress

    def _copies_of(self, subscription: Subscription) -> list[Candidate]:
        """Return the candidates of a subscription's retries and dead letters."""
        retries = self._retry_subscription(subscription)
        owners = (subscription.id, retries.topic_id) if retries else (subscription.id,)
        return [
            seen
            for seen in self._candidates
            if seen.copy.owner in owners or seen.copy.sent_back == (subscription.group, subscription.topic)
        ]

    def _retry_subscription(self, subscription: Subscription) -> Subscription | None:
        """Return the subscription through which a RocketMQ group reads its retry topic."""
        if subscription.broadcast:
            return None
        retries = self._consumer_groups.subscriptions.find(subscription.group, retry_topic(subscription.group), "")
        return None if retries == subscription else retries

    def _progress(self, subscription: Subscription, trace: Trace) -> GroupTrace:
        own = self._copies_of(subscription)
        positions = [candidate.position for candidate in own if candidate.position is not None]
        places = [(stream_of(trace.queue, retries=False), trace.offset)]
        # The first place is the message's own. The rest are those of its retries.
        places += [
            (stream_of(position.queue, retries=True), position.offset)
            for position in positions
            if position.owner == subscription.id
        ]
        progress = GroupTrace(subscription.group, subscription.broadcast, states.ACKNOWLEDGED)
        last = max(self._failures(subscription, own, places), default=None)
        origins = [candidate.origin for candidate in own if candidate.origin is not None]
        retry_attempts = [attempt for _, attempt, *_ in origins if attempt > 1]
        if last is not None:
            progress = progress._replace(
                failures=last.failure.attempt, error=last.failure.error, failed_ms=last.time_ms
            )
        elif retry_attempts:  # it was sent back, or retention has dropped the failure
            progress = progress._replace(failures=retry_attempts[-1] - 1)
        if not self._passes(subscription):
            places = places[1:]
            if not own and last is None:
                progress = progress._replace(state=states.FILTERED_OUT)
        elif any(candidate.copy.sent_back for candidate in own):  # the group's offset passes it only later
            places = places[1:]
        for stream, offset in places:
            if (unsettled := self._unsettled(subscription, stream, offset, progress)) is not None:
                if unsettled.retry_ms and last is not None and last.failure.delay_ms is not None:
                    return unsettled._replace(retry_ms=last.time_ms + last.failure.delay_ms)
                return unsettled
        if (retries := self._retry_subscription(subscription)) is not None:
            is_acked = partial(self._consumer_groups.offsets.is_acked, retries, stream_of(0, retries=False))
            if any(position.owner == retries.topic_id and not is_acked(position.offset) for position in positions):
                return progress._replace(state=states.RETRYING)
        if retry_ms := next(filter(None, map(self._due_if_waiting, own)), None):
            return progress._replace(state=states.RETRYING, retry_ms=retry_ms)
        if (letter := self._consumer_groups.dead_letters.find(subscription.id, trace.id)) is not None:
            return progress._replace(
                state=states.DEAD, error=letter.error, failed_ms=letter.died_ms, rejected=letter.rejected
            )
        if self._was_purged(subscription, own):
            return progress._replace(state=states.PURGED)
        return progress

    def _failures(
        self, subscription: Subscription, own: list[Candidate], places: list[tuple[int, int]]
    ) -> Iterator[_PastFailure]:
        for candidate in own:
            if candidate.copy.failure is not None:
                yield _PastFailure(candidate.copy.address, candidate.copy.time_ms, candidate.copy.failure)
        for stream, offset in places:
            for event in self._search.events(FailMessages, subscription.id, stream, offset):
                yield _PastFailure(event.address, event.time_ms, event.value)

    def _passes(self, subscription: Subscription) -> bool:
        assert self._case.message is not None
        passes = compile_accepted(*subscription.filter or EVERYTHING).passes
        columns = with_unique_keys(self._case.message[1], 1, self._search.group_id, self._case.id)
        return passes is None or all(passes(columns, 1))

    def _unsettled(
        self, subscription: Subscription, stream: int, offset: int, progress: GroupTrace
    ) -> GroupTrace | None:
        offsets = self._consumer_groups.offsets
        if offsets.is_acked(subscription, stream, offset):
            return None
        if retries := offsets.window(subscription, stream, offset, offset + 1, most_entries=1).in_place:
            failures = retries[0].next_attempt - 1
            delay_ms = self._consumer_groups.subscriptions.settings(subscription.group).delay_ms(failures)
            retry_ms = progress.failed_ms and progress.failed_ms + delay_ms
            return progress._replace(state=states.RETRYING, failures=failures, retry_ms=retry_ms)
        if (member := self._coordinator.holder(subscription, stream, offset)) is not None:
            return progress._replace(state=states.IN_FLIGHT, member=member)
        return progress._replace(state=states.RETRYING if is_retries(stream) else states.UNREAD)

    def _was_purged(self, subscription: Subscription, own: list[Candidate]) -> bool:
        """Tell whether a message that is neither waiting nor dead was last a dead letter, which a purge then took."""
        # Any other failure was refused, or led to a retry whose release is a later copy.
        was_dead_letter = self._consumer_groups.dead_letters.was_stored_at
        copies = [seen.copy for seen in own if was_dead_letter(seen.copy.address) or not _is_failure(seen.copy)]
        if not copies or not was_dead_letter((last := copies[-1]).address):
            return False
        purges = [self._search.events(PurgeDeadLetters, subscription.group, which) for which in (None, self._case.id)]
        later = (event for events in purges for event in events if event.address > last.address)
        return any(self._is_whole_between(last, event) for event in later)


def _is_failure(copy: Copy) -> bool:
    return copy.failure is not None or copy.sent_back is not None
