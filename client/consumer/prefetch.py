"""A group member's prefetch buffer: what is fetched, which message is next, and what has been settled."""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count, islice
from typing import NamedTuple

import trio

from mqcluster.client.consumer.ack_queue import AckQueue
from mqcluster.client.consumer.in_flight import InFlightBatch, OwnedQueue, batch_of
from mqcluster.client.consumer.key_order import ShardKeyOrder
from mqcluster.client.message import Message, Nack, Unread, split_reply
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.protocol.groups import FENCED, SETTLED, Failure, is_retries, queue_of
from mqcluster.protocol.limits import MAX_ERROR_CHARS, MIB
from mqcluster.protocol.requests.members import InPlaceRetry, PollReply

_BUFFER_BYTES = 32 * MIB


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
    """One member's messages, from when they are fetched until they are settled. It does no I/O.

    It calls `on_change` when the member may have something to send, to fetch or to hand out.
    """

    def __init__(
        self, prefetch: int, *, ordered: bool, ack_queue: AckQueue | None, on_change: Callable[[], None]
    ) -> None:
        self.queues: dict[int, OwnedQueue] = {}  # by number
        self.failures: deque[FailedMessage] = deque()  # not yet sent
        # The next messages, for other threads to take from the left. It is the one attribute that they touch.
        self.handed_off: deque[Message] = deque()
        self._prefetch = prefetch
        self._ack_queue = ack_queue
        self._on_change = on_change
        self._key_order = ShardKeyOrder() if ordered else None
        self._open_count = 0
        self._open_bytes = 0
        self._current: InFlightBatch | None = None  # the batch that messages are being taken from
        self._unread: Unread = iter(())  # the rest of it
        self._current_is_used_up = True
        self._upcoming: deque[InFlightBatch] = deque()
        self._changed: set[InFlightBatch] = set()  # since the last `collect`
        self._failing: set[Message] = set()  # from `retry` until they are done with, or are retried in place
        self._backoffs: list[_Backoff] = []  # a heap
        self._backoff_sequence = count()
        self._late_acks = 0

    # Filling

    @property
    def credit(self) -> int:
        """How many messages to fetch now. It waits until half the buffer is free, unless the reader has run out."""
        if self._open_bytes >= _BUFFER_BYTES:
            return 0
        room = self._prefetch - self._open_count
        if room * 2 < self._prefetch and self._upcoming:
            return 0
        return room

    def add(self, group: BrokerGroup, topic: str, reply: PollReply, blob: memoryview) -> None:
        in_place: defaultdict[int, dict[int, InPlaceRetry]] = defaultdict(dict)  # by stream and offset
        for retry in reply.in_place:
            in_place[retry.stream][retry.offset] = retry
        for header, payload in split_reply(reply.batches, blob):
            queue = self.queues[queue_of(header.stream)]
            batch = InFlightBatch(group, topic, header, payload, queue, self._on_ack, self._on_retry)
            batch.in_place = in_place[batch.stream]
            if self._ack_queue is not None:
                batch.ack_queue = self._ack_queue
                batch.marks = bytearray(len(batch.flags))
            queue.skip_to(batch.stream, batch.positions[0])
            queue.next_offsets[is_retries(batch.stream)] = batch.positions[-1] + 1
            queue.batches.add(batch)
            self._upcoming.append(batch)
            self._open_bytes += batch.size_bytes
            self._open_count += batch.count
        for cursor in reply.cursors:
            self.queues[queue_of(cursor.stream)].skip_to(cursor.stream, cursor.offset)

    # Handing out. The loops fill each blank message in where they stand, since a call would double their time.

    @property
    def has_more(self) -> bool:
        """Whether there may be a message to hand out."""
        if self._key_order is not None and self._key_order.ready:
            return True
        return bool(not self._current_is_used_up or self._upcoming or self.handed_off)

    def take(self) -> Message | None:
        message: Message
        key_order = self._key_order
        if key_order is not None and key_order.ready:
            return key_order.ready.popleft()
        while True:
            for message, message.slot, message.body in self._unread:
                message.batch = batch = self._current  # type: ignore[assignment]
                if key_order is None or key_order.admit(batch.owned_queue, message):  # type: ignore[union-attr]
                    return message
            self._current_is_used_up = not self._upcoming
            if self._current_is_used_up:
                return None
            self._current = self._upcoming.popleft()
            self._unread = self._current.start_reading()
            if not self._upcoming:
                self._on_change()  # there may be credit now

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
        batches = [] if self._current is None else [self._current]
        batches += islice(self._upcoming, limit)
        return [SharedBatch(batch, batch.start_reading()) for batch in batches]

    def recall(self) -> list[Message]:
        """Take back, in order, what was handed off and no other thread has taken."""
        recalled = []
        with suppress(IndexError):  # another thread took the last
            while self.handed_off:
                recalled.append(self.handed_off.pop())
        return recalled[::-1]

    def put_back(self, message: Message) -> None:
        """Leave a message, which was taken but not handled, to its queue's next owner."""
        batch = batch_of(message)
        batch.mark_done(message.position)
        self._mark_changed(batch)

    # Acknowledgements

    def _on_ack(self, batch: InFlightBatch, message: Message) -> None:
        queue = batch.owned_queue
        if batch not in queue.batches:
            self._late_acks += 1
            return
        self._mark_changed(batch)
        if self._key_order is None:
            batch.watched = False  # one call is enough until the next `collect`
        elif queue.active:
            self._key_order.release(queue, message)
            if self._key_order.ready:
                self._on_change()

    def _mark_changed(self, batch: InFlightBatch) -> None:
        if batch not in self._changed:
            self._changed.add(batch)
            self._on_change()

    def collect(self) -> None:
        """Bring the queues' acknowledgements, and the room in the buffer, up to date."""
        changed, self._changed = self._changed, set()
        for batch in changed:
            batch.watched = True
            if batch in batch.owned_queue.batches:
                self._open_count -= batch.collect()
                if not batch.open_count:
                    self._forget(batch)

    def take_late_acks(self) -> int:
        """Return how many messages were settled after their queues had gone, since the last call."""
        late, self._late_acks = self._late_acks, 0
        return late

    # Retries

    @property
    def is_retrying(self) -> bool:
        return bool(self._failing)

    @property
    def next_retry_at(self) -> float | None:
        """When the next retry in place is due, by `BrokerGroup.now`."""
        return self._backoffs[0].due_at if self._backoffs else None

    def _on_retry(self, batch: InFlightBatch, message: Message, nack: Nack) -> None:
        if not batch.is_open(message):
            return
        batch.mark_failing(message.position)
        queue = batch.owned_queue
        if batch not in queue.batches:
            self._late_acks += 1
            return
        text = nack.reason[:MAX_ERROR_CHARS].encode(errors="replace").decode()
        in_place = self._key_order is not None
        failure = Failure(
            batch.stream, queue.epoch, message.position, message.attempt, in_place, text, nack.delay_ms, nack.rejected
        )
        self._failing.add(message)
        self.failures.append(FailedMessage(message, failure))
        self._on_change()

    def take_failures(self, limit: int) -> list[FailedMessage]:
        return [self.failures.popleft() for _ in range(min(len(self.failures), limit))]

    def on_failure_answered(self, message: Message, result: int, now: float) -> None:
        """Act on the leader's answer: `SETTLED`, `FENCED`, or the delay in ms before a retry in place."""
        queue = batch_of(message).owned_queue
        if result not in (SETTLED, FENCED) and queue.active:
            heapq.heappush(self._backoffs, _Backoff(now + result / 1000, next(self._backoff_sequence), message))
            return
        self._failing.discard(message)
        self.put_back(message)
        if result == SETTLED and self._key_order is not None and queue.active:
            self._key_order.release(queue, message)

    def release_due_retries(self, now: float) -> None:
        while self._backoffs and self._backoffs[0].due_at <= now:
            failed = heapq.heappop(self._backoffs).message
            assert self._key_order is not None  # only an ordered consumer retries in place
            self._failing.discard(failed)
            self._key_order.ready.append(batch_of(failed).reopen(failed))

    # Giving queues up

    def stop(self, queue: OwnedQueue) -> None:
        """Hand out no more of a queue. Only what is being handled stays open."""
        queue.active = False
        queue.stopped_at = trio.current_time()
        for batch in queue.batches:
            batch.close_unread()
            self._mark_changed(batch)
        self._upcoming = deque(batch for batch in self._upcoming if batch.owned_queue is not queue)
        for message in self.recall():
            if _is_from(queue, message):
                self.put_back(message)
            else:
                self.handed_off.append(message)
        waiting = [backoff.message for backoff in self._backoffs if _is_from(queue, backoff.message)]
        self._backoffs = sorted(backoff for backoff in self._backoffs if not _is_from(queue, backoff.message))
        self._failing.difference_update(waiting)
        if self._key_order is not None:
            waiting += self._key_order.remove(queue)
        for message in waiting:
            self.put_back(message)

    def drop(self, queue: OwnedQueue) -> None:
        """Forget a queue that has been handed back or lost."""
        if queue.active:
            self.stop(queue)
        del self.queues[queue.number]
        # Sent later, its failures could name other messages, in a new topic of the same name.
        unsent = {failed.message for failed in self.failures if _is_from(queue, failed.message)}
        self.failures = deque(failed for failed in self.failures if failed.message not in unsent)
        self._failing -= unsent
        self._late_acks += len(unsent)
        for batch in list(queue.batches):
            batch.watched = True  # so that each later `ack` is counted as late
            self._open_count -= batch.open_count
            self._forget(batch)

    def _forget(self, batch: InFlightBatch) -> None:
        batch.owned_queue.batches.remove(batch)
        self._open_bytes -= batch.size_bytes


def _is_from(queue: OwnedQueue, message: Message) -> bool:
    return batch_of(message).owned_queue is queue
