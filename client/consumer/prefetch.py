"""A group member's prefetch buffer: what it holds, which message is next, and what has been settled."""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import count, islice
from typing import NamedTuple

from mqcluster.client.consumer.ack_queue import AckQueue
from mqcluster.client.consumer.in_flight import BatchAcks, InFlightBatch, MessageSet, batch_of
from mqcluster.client.consumer.key_order import ShardKeyOrder
from mqcluster.client.message import Message, Nack, Unread, split_reply
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.protocol.groups import FENCED, ORDERED, SETTLED, UNORDERED, Failure, StreamRanges
from mqcluster.protocol.limits import MAX_ERROR_CHARS
from mqcluster.protocol.requests.members import InPlaceRetry, PollReply
from mqcluster.protocol.util import ranges


class FailedMessage(NamedTuple):
    """A message that is to be retried, and what the leader is told of it."""

    message: Message
    failure: Failure


class SharedBatch(NamedTuple):
    """A batch that other threads may read from, and its messages that nobody has taken yet."""

    batch: InFlightBatch
    unread: Unread


class _Backoff(NamedTuple):
    """A message that waits for its retry in place."""

    due_at: float
    sequence: int  # breaks ties, since messages cannot be compared
    message: Message


class PrefetchBuffer:
    """One member's messages, from when they are leased until they are settled. It does no I/O.

    It calls `on_change` when the member may have something to send, to fetch or to hand out.
    """

    def __init__(self, order: int, ack_queue: AckQueue | None, on_change: Callable[[], None]) -> None:
        self.is_ordered = order != UNORDERED
        self.subscription_id = 0
        self.batches: set[InFlightBatch] = set()  # those that it holds, and that have open messages
        self.open_count = 0
        self.open_bytes = 0
        # What is still to be sent.
        self.acks = MessageSet()
        self.late_acks = MessageSet()
        self.releases = MessageSet()
        self.failures: deque[FailedMessage] = deque()
        self.successes: deque[int] = deque()  # the ids of handled messages that may be dead letters
        # The next messages, for other threads to take from the left. It is the one attribute that they touch.
        self.handed_off: deque[Message] = deque()
        self._order = order
        self._ack_queue = ack_queue
        self._on_change = on_change
        self._key_order = ShardKeyOrder(order) if self.is_ordered else None
        self._kept_count = 0  # of the messages that have come, and were not given back unstarted
        self._current: InFlightBatch | None = None  # the batch that messages are being taken from
        self._unread: Unread = iter(())  # the rest of it
        self._shared: deque[InFlightBatch] = deque()  # the next batches, if other threads may have begun them
        self._upcoming: deque[InFlightBatch] = deque()  # and those after them
        self._upcoming_count = 0
        self._changed: set[InFlightBatch] = set()  # since the last `collect`
        self._batch_acks: list[BatchAcks] = []  # where `acks` and `late_acks` came from
        self._failing: set[Message] = set()  # from `retry` until they are done with, or are retried in place
        self._backoffs: list[_Backoff] = []  # a heap
        self._backoff_sequence = count()
        self._void_count = 0

    # Filling

    def add(self, group: BrokerGroup, topic: str, reply: PollReply, blob: memoryview) -> None:
        in_place: defaultdict[int, dict[int, InPlaceRetry]] = defaultdict(dict)  # by stream and offset
        for retry in reply.in_place:
            in_place[retry.stream][retry.offset] = retry
        leased = {each.stream: each for each in reply.leased}
        suspects = {each.stream: each.bounds for each in reply.suspects}
        spans: defaultdict[int, list[int]] = defaultdict(list)  # by stream: what the batches cover
        for header, payload in split_reply(reply.batches, blob):
            batch = InFlightBatch(group, topic, header, payload, leased[header.stream], self._on_ack, self._on_nack)
            batch.subscription_id = self.subscription_id
            batch.is_ordered = self.is_ordered
            batch.in_place = in_place[batch.stream]
            batch.suspects = suspects.get(batch.stream, ())
            if self._ack_queue is not None:
                batch.ack_queue = self._ack_queue
                batch.marks = bytearray(len(batch.flags))
            ranges.add_range(spans[batch.stream], *batch.span)
            self.batches.add(batch)
            self._upcoming.append(batch)
            self._upcoming_count += batch.count
            self._kept_count += batch.count
            self.open_bytes += batch.size_bytes
            self.open_count += batch.count
        for stream, epoch, bounds in reply.leased:  # the rest is filtered out, or was acknowledged before
            self.acks.add(stream, epoch, ranges.difference(bounds, spans[stream]))

    # Counting

    @property
    def ready_count(self) -> int:
        """How many messages could be handed out now, as far as is known."""
        begun = [self._current, *self._shared] if self._current is not None else self._shared
        ready = sum([batch.unread_count for batch in begun]) + self._upcoming_count + len(self.handed_off)
        return ready if self._key_order is None else ready + len(self._key_order.ready)

    @property
    def blocked_count(self) -> int:
        """How many messages wait for an earlier one with their key."""
        return 0 if self._key_order is None else self._key_order.waiting_count

    def taken_count(self, unstarted_count: int) -> int:
        """Return how many messages the program has ever taken, given how many are ready or blocked now."""
        return self._kept_count - unstarted_count

    # Handing out. The loops fill each blank message in where they stand, since a call would double their time.

    def take(self) -> Message | None:
        message: Message
        key_order = self._key_order
        if key_order is not None and key_order.ready:
            return key_order.ready.popleft()
        while True:
            for message, message.slot, message.body in self._unread:
                message.batch = self._current  # type: ignore[assignment]
                if key_order is None or key_order.admit(message):
                    return message
            if not (self._shared or self._upcoming):
                return None
            self._current = self._shared.popleft() if self._shared else self._next_upcoming()
            self._unread = self._current.start_reading()

    def _next_upcoming(self) -> InFlightBatch:
        batch = self._upcoming.popleft()
        self._upcoming_count -= batch.count
        if not self._upcoming:
            self._on_change()  # it is time to ask for more
        return batch

    def take_many(self, limit: int) -> list[Message]:
        taken: list[Message] = []
        message: Message
        while len(taken) < limit and (first := self.take()) is not None:
            taken.append(first)
            batch, unread = self.rest_of_batch()
            for message, message.slot, message.body in islice(unread, limit - len(taken)):
                message.batch = batch
                taken.append(message)
        return taken

    def rest_of_batch(self) -> tuple[InFlightBatch, Unread]:
        """Return the batch that is being taken, and those of its messages that can be read without `take`."""
        unread = self._unread if self._key_order is None else iter(())
        return self._current, unread  # type: ignore[return-value]  # with no batch there are no messages either

    def share(self, limit: int) -> list[SharedBatch]:
        """Return the next batches, for other threads to read as far as they get. They stay here too."""
        if self._key_order is not None:
            return []
        while self._upcoming and len(self._shared) < limit:
            self._shared.append(self._next_upcoming())
        batches = [self._current, *self._shared] if self._current is not None else self._shared
        return [SharedBatch(batch, batch.start_reading()) for batch in batches]

    def recall(self) -> list[Message]:
        """Take back, in order, what was handed off and no other thread has taken."""
        recalled = []
        with suppress(IndexError):  # another thread took the last
            while self.handed_off:
                recalled.append(self.handed_off.pop())
        return recalled[::-1]

    # Acknowledgements

    def _on_ack(self, batch: InFlightBatch, message: Message) -> None:
        self._mark_changed(batch)
        if self._key_order is None:
            batch.watched = False  # one call is enough until the next `collect`
        elif batch.is_held:
            self._key_order.release(message)
            if self._key_order.ready:
                self._on_change()

    def _mark_changed(self, batch: InFlightBatch) -> None:
        if batch not in self._changed:
            self._changed.add(batch)
            self._on_change()

    def collect(self) -> None:
        """Bring the acknowledgements, and the counts of what is open, up to date."""
        changed, self._changed = self._changed, set()
        for batch in changed:
            batch.watched = True
            collected = batch.collect()
            closed_count = batch.recount()
            if batch in self.batches:
                self._add_acks(self.acks, collected)
                self.open_count -= closed_count
                if not batch.open_count:
                    self._forget(batch)
            elif batch.subscription_id == self.subscription_id:
                self._add_acks(self.late_acks, collected)
            else:
                self._void_count += closed_count

    def _add_acks(self, acks: MessageSet, collected: BatchAcks) -> None:
        if collected.bounds:
            acks.add(collected.batch.stream, collected.batch.epoch, collected.bounds)
            self._batch_acks.append(collected)

    def take_batch_acks(self) -> list[BatchAcks]:
        """Call it whenever `acks` and `late_acks` are taken to be sent."""
        taken, self._batch_acks = self._batch_acks, []
        return taken

    def note_successes(self, answered: Iterable[BatchAcks]) -> None:
        """Have the leader told which of these were handled, so that none of those stays a dead letter."""
        for each in answered:
            if each.batch.subscription_id == self.subscription_id:
                self.successes.extend(each.handled_ids())

    def take_successes(self, limit: int) -> tuple[int, ...]:
        return tuple([self.successes.popleft() for _ in range(min(len(self.successes), limit))])

    def take_void_count(self) -> int:
        """Return how many messages were settled in vain, as it no longer held them, since the last call."""
        void, self._void_count = self._void_count, 0
        return void

    def _forget(self, batch: InFlightBatch) -> None:
        self.batches.remove(batch)
        self.open_bytes -= batch.size_bytes

    # Retries

    @property
    def is_retrying(self) -> bool:
        return bool(self._failing)

    @property
    def next_retry_at(self) -> float | None:
        """When the next retry in place is due, by `BrokerGroup.now`."""
        return self._backoffs[0].due_at if self._backoffs else None

    def _on_nack(self, batch: InFlightBatch, message: Message, nack: Nack) -> None:
        if not batch.is_open(message):
            return
        if nack.released:
            self.put_back(message)
            return
        if not batch.is_held:
            batch.mark_done(message.position)
            self._void_count += 1
            return
        batch.mark_failing(message.position)
        text = nack.reason[:MAX_ERROR_CHARS].encode(errors="replace").decode()
        in_place = self._order == ORDERED or (self.is_ordered and message.shard_key is not None)
        failure = Failure(
            batch.stream, batch.epoch, message.position, message.attempt, in_place, text, nack.delay_ms, nack.rejected
        )
        self._failing.add(message)
        self.failures.append(FailedMessage(message, failure))
        self._on_change()

    def take_failures(self, limit: int) -> list[FailedMessage]:
        return [self.failures.popleft() for _ in range(min(len(self.failures), limit))]

    def on_failure_answered(self, message: Message, result: int, now: float) -> None:
        """Act on the leader's answer: `SETTLED`, `FENCED`, or the delay in ms before a retry in place."""
        batch = batch_of(message)
        if result not in (SETTLED, FENCED) and batch.is_held:
            heapq.heappush(self._backoffs, _Backoff(now + result / 1000, next(self._backoff_sequence), message))
            return
        self._failing.discard(message)
        if result == FENCED:  # those behind it must not overtake it
            self.put_back(message)
            return
        batch.mark_done(message.position)
        self._mark_changed(batch)
        if self._key_order is not None and batch.is_held:
            self._key_order.release(message)

    def release_due_retries(self, now: float) -> None:
        while self._backoffs and self._backoffs[0].due_at <= now:
            failed = heapq.heappop(self._backoffs).message
            assert self._key_order is not None  # only an ordered consumer retries in place
            self._failing.discard(failed)
            self._key_order.ready.append(batch_of(failed).reopen(failed))

    # Giving messages up

    def put_back(self, message: Message) -> None:
        """Give back a message that was taken but not handled. In order, all that might follow it go with it."""
        if self._key_order is not None and batch_of(message).is_held:
            self.give_back_unstarted()
            self._key_order.release(message)
        self._give_back([message])

    def give_back_unstarted(self) -> None:
        """Keep only what the program has taken."""
        for batch in filter(None, (self._current, *self._shared, *self._upcoming)):
            if closed := batch.close_unread():
                self.releases.add(batch.stream, batch.epoch, closed)
                self._kept_count -= ranges.size(closed)
                self._mark_changed(batch)
        self._shared.clear()
        self._upcoming.clear()
        self._upcoming_count = 0
        unstarted = self.recall()
        if self._key_order is not None:
            unstarted += self._key_order.remove_unstarted(unstarted)
        self._kept_count -= len(unstarted)
        self._give_back(unstarted)

    def give_back_retries(self) -> None:
        """Leave the retries in place that are waiting to another member."""
        backoffs, self._backoffs = self._backoffs, []
        for backoff in backoffs:
            self._failing.discard(backoff.message)
            self.put_back(backoff.message)

    def _give_back(self, messages: Iterable[Message]) -> None:
        for message in messages:
            batch = batch_of(message)
            batch.mark_done(message.position)
            if batch.is_held:
                self.releases.add(batch.stream, batch.epoch, (message.position, message.position + 1))
                self._mark_changed(batch)

    # Agreeing with the leader

    def claims(self) -> MessageSet:
        """Give up what is not begun, and return the rest. The leader frees all that is not claimed."""
        self.give_back_unstarted()
        self._changed |= self.batches  # what is filtered out of a batch is acknowledged from the start
        self.collect()
        self.releases.take()
        claimed = MessageSet(self.acks.listed())
        for batch in self.batches:
            claimed.add(batch.stream, batch.epoch, batch.open_bounds())
        return claimed

    def keep_only(self, subscription_id: int, still_held: Iterable[StreamRanges], reported: MessageSet) -> None:
        """Take in the leader's word on what this member holds. It may have settled the `reported` failures already."""
        self.give_back_unstarted()
        self.collect()
        held = MessageSet(still_held)
        for stream, epoch, bounds in self.releases.take():  # some were still in hand when it made its claim
            self.releases.add(stream, epoch, ranges.intersection(bounds, held.of(stream, epoch)))
        for batch in list(self.batches):
            open_bounds = batch.open_bounds()
            missing = ranges.difference(open_bounds, held.of(batch.stream, batch.epoch))
            unexplained = ranges.difference(missing, reported.of(batch.stream, batch.epoch))
            if unexplained or (missing and missing == open_bounds):
                self._lose(batch, held)
        for stream, epoch, bounds in self.acks.take():
            self.acks.add(stream, epoch, ranges.intersection(bounds, held.of(stream, epoch)))
            self.late_acks.add(stream, epoch, ranges.difference(bounds, held.of(stream, epoch)))
        lost = [failed.message for failed in self.failures if not batch_of(failed.message).is_held]
        self.failures = deque(failed for failed in self.failures if batch_of(failed.message).is_held)
        self._void_count += len(lost)
        lost += [backoff.message for backoff in self._backoffs if not batch_of(backoff.message).is_held]
        self._backoffs = sorted(backoff for backoff in self._backoffs if batch_of(backoff.message).is_held)
        self._failing.difference_update(lost)
        if subscription_id != self.subscription_id:  # the same offsets are other messages in a new topic
            self.subscription_id = subscription_id
            self._void_count += bool(self.late_acks.take())
            self.successes.clear()

    def _lose(self, batch: InFlightBatch, held: MessageSet) -> None:
        if self._key_order is not None:
            for message in batch.open_messages():
                self._key_order.release(message)
        still_held = ranges.intersection(batch.open_bounds(), held.of(batch.stream, batch.epoch))
        self.releases.add(batch.stream, batch.epoch, still_held)
        batch.is_held = False
        self.open_count -= batch.open_count
        self._forget(batch)
