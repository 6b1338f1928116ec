"""A group member's prefetch window: what is fetched, which message is next, and what has been settled."""

import heapq
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from itertools import count, islice
from typing import Any

import trio

from mqcluster.client.consumer.ack_queue import AckQueue
from mqcluster.client.consumer.in_flight import InFlightBatch, OwnedQueue, ShardKeyOrder, batch_of
from mqcluster.client.message import Message, Unread, split_reply
from mqcluster.protocol.groups import FENCED, MAX_ERROR_CHARS, SETTLED, Failure, is_retries, queue_of
from mqcluster.protocol.limits import MIB

_BUFFER_BYTES = 32 * MIB


class PrefetchBuffer:
    def __init__(self, prefetch: int, *, ordered: bool, desk: AckQueue | None, on_change: Callable[[], None]) -> None:
        self.queues: dict[int, OwnedQueue] = {}
        self.failures: deque[tuple[Message, Failure]] = deque()  # not yet sent
        self.resting: list[tuple[float, int, Message]] = []  # a heap of those that wait for a retry in place
        # The next messages, for other threads to take from the left. It is the one thing here that they touch.
        self.handed_off: deque[Message] = deque()
        self._prefetch, self._desk, self._on_change = prefetch, desk, on_change
        self._key_order = ShardKeyOrder() if ordered else None
        self._open_count = self._open_bytes = 0
        self._fresh: deque[InFlightBatch] = deque()
        self._chunk: InFlightBatch | None = None
        self._unread: Unread = iter(())
        self._exhausted = True
        self._late_acks = 0
        self._touched: set[InFlightBatch] = set()
        self._failing: set[Message] = set()
        self._order = count()

    @property
    def credit(self) -> int:
        """How many messages to fetch now. It waits for half the window, unless the reader has run out."""
        room = self._prefetch - self._open_count if self._open_bytes < _BUFFER_BYTES else 0
        return room if room * 2 >= self._prefetch or not self._fresh else 0

    @property
    def has_more(self) -> bool:
        """Whether `take` may have a message."""
        return bool(
            not self._exhausted or self._fresh or self.handed_off or (self._key_order and self._key_order.ready)
        )

    @property
    def is_retrying(self) -> bool:
        return bool(self._failing)

    def add(self, group: tuple[str, str], topic: str, cursors: Any, headers: Any, in_place: Any, blob: Any) -> int:
        """Take a reply in, and return how many messages it has."""
        added = 0
        attempts: defaultdict[int, dict[int, tuple[int, bool]]] = defaultdict(dict)
        for stream, position, attempt, killed in in_place:
            attempts[stream][position] = (attempt, killed)
        for header, payload in split_reply(headers, blob):
            owned_queue = self.queues[queue_of(header[0])]
            chunk = InFlightBatch(group, topic, header, payload, owned_queue, self._acknowledged, self._failed)
            self._skip(owned_queue, chunk.stream, chunk.positions[0])
            owned_queue.cursors[is_retries(chunk.stream)] = chunk.positions[-1] + 1
            chunk.in_place = attempts[chunk.stream]
            if self._desk is not None:
                chunk.desk, chunk.marks = self._desk, bytearray(len(chunk.flags))
            owned_queue.batches.add(chunk)
            self._fresh.append(chunk)
            self._open_bytes += chunk.size_bytes
            added += chunk.count
        for stream, cursor in cursors:
            self._skip(self.queues[queue_of(stream)], stream, cursor)
        self._open_count += added
        return added

    def _skip(self, owned_queue: OwnedQueue, stream: int, end: int) -> None:
        """What the broker passed over is filtered out, or was acknowledged before."""
        owned_queue.acknowledge(stream, owned_queue.cursors[is_retries(stream)], end)
        owned_queue.cursors[is_retries(stream)] = end

    def take(self) -> Message | None:
        message: Message
        key_order = self._key_order
        if key_order is not None and key_order.ready:
            return key_order.ready.popleft()
        while True:
            for message, message.slot, message.body in self._unread:
                message.batch = chunk = self._chunk  # type: ignore[assignment]
                if key_order is None or key_order.enter(chunk.owned_queue, message):  # type: ignore[union-attr]
                    return message
            self._exhausted = not self._fresh
            if self._exhausted:
                return None
            chunk = self._chunk = self._fresh.popleft()
            if chunk.unread is None:
                chunk.unread = chunk.open()
            self._unread = chunk.unread
            if not self._fresh:
                self._on_change()

    def take_many(self, limit: int) -> list[Message]:
        taken: list[Message] = []
        message: Message
        while len(taken) < limit and (first := self.take()) is not None:
            taken.append(first)
            chunk, unread = self.rest_of_batch()
            for message, message.slot, message.body in islice(unread, limit - len(taken)):
                message.batch = chunk
                taken.append(message)
        return taken

    def share(self, limit: int) -> list[tuple[InFlightBatch, Unread]]:
        """Return the next batches, for other threads to read as far as they get. They stay here too."""
        if self._key_order is not None:
            return []
        for chunk in islice(self._fresh, limit):
            chunk.unread = chunk.unread or chunk.open()
        batches = [*filter(None, [self._chunk]), *islice(self._fresh, limit)]
        return [(chunk, chunk.unread or iter(())) for chunk in batches]

    def recall(self) -> list[Message]:
        """Take back, in order, what is lent and no other thread has taken."""
        recalled = []
        with suppress(IndexError):
            while self.handed_off:
                recalled.append(self.handed_off.pop())
        return recalled[::-1]

    def rest_of_batch(self) -> tuple[Any, Unread]:
        """Return the batch that is being taken, and those of its messages that need no lane."""
        return self._chunk, self._unread if self._key_order is None else iter(())

    def put_back(self, message: Message) -> None:
        """Leave a message, which was taken but not handled, to its queue's next owner."""
        chunk = batch_of(message)
        chunk.close(message.position)
        self._touch(chunk)

    def _touch(self, chunk: InFlightBatch) -> None:
        if chunk not in self._touched:
            self._touched.add(chunk)
            self._on_change()

    def _acknowledged(self, chunk: InFlightBatch, message: Message) -> None:
        if chunk not in chunk.owned_queue.batches:
            self._late_acks += 1
            return
        self._touch(chunk)
        if self._key_order is None:
            chunk.watched = False  # one call is enough until the next `collect`
        elif chunk.owned_queue.active:
            self._key_order.leave(chunk.owned_queue, message)
            if self._key_order.ready:
                self._on_change()

    def take_late_acks(self) -> int:
        """Return how many messages were settled after their queues had gone, since the last call."""
        late, self._late_acks = self._late_acks, 0
        return late

    def _failed(self, chunk: InFlightBatch, message: Message, error: str) -> None:
        if not chunk.is_open(message):
            return
        chunk.hold(message.position)
        if chunk not in chunk.owned_queue.batches:
            self._late_acks += 1
        else:
            text = error[:MAX_ERROR_CHARS].encode(errors="replace").decode()
            in_place = self._key_order is not None
            failure = Failure(chunk.stream, chunk.owned_queue.epoch, message.position, message.attempt, in_place, text)
            self._failing.add(message)
            self.failures.append((message, failure))
            self._on_change()

    def failure_settled(self, message: Message, result: int, now: float) -> None:
        chunk = batch_of(message)
        if result not in (SETTLED, FENCED) and chunk.owned_queue.active:
            heapq.heappush(self.resting, (now + result / 1000, next(self._order), message))
            return
        self._failing.discard(message)
        self.put_back(message)
        if result == SETTLED and self._key_order is not None and chunk.owned_queue.active:
            self._key_order.leave(chunk.owned_queue, message)

    def wake_rested(self, now: float) -> None:
        while self.resting and self.resting[0][0] <= now:
            failed = heapq.heappop(self.resting)[2]
            assert self._key_order is not None
            self._failing.discard(failed)
            self._key_order.ready.append(batch_of(failed).reopen(failed))

    def collect(self) -> None:
        """Bring the claims' acknowledgements, and the room in the window, up to date."""
        touched, self._touched = self._touched, set()
        for chunk in touched:
            chunk.watched = True
            if chunk in chunk.owned_queue.batches:
                self._open_count -= chunk.collect()
                if not chunk.open_count:
                    self._forget(chunk)

    def stop(self, owned_queue: OwnedQueue) -> None:
        """Hand out no more of a claim. Only what is being handled stays open."""
        owned_queue.active, owned_queue.stopped_at = False, trio.current_time()
        for chunk in owned_queue.batches:
            chunk.close_unread()
            self._touch(chunk)
        self._fresh = deque(chunk for chunk in self._fresh if chunk.owned_queue is not owned_queue)
        for message in self.recall():
            self.put_back(message) if batch_of(message).owned_queue is owned_queue else self.handed_off.append(message)
        rested = [row[2] for row in self.resting if batch_of(row[2]).owned_queue is owned_queue]
        self.resting = sorted(row for row in self.resting if batch_of(row[2]).owned_queue is not owned_queue)
        self._failing.difference_update(rested)
        for message in rested + (self._key_order.remove(owned_queue) if self._key_order else []):
            self.put_back(message)

    def drop(self, owned_queue: OwnedQueue) -> None:
        """Forget a claim that has been handed back or lost."""
        if owned_queue.active:
            self.stop(owned_queue)
        del self.queues[owned_queue.queue]
        # Sent later, its failures could name other messages, in a new topic of the same name.
        unsent = {message for message, _ in self.failures if batch_of(message).owned_queue is owned_queue}
        self.failures = deque(row for row in self.failures if row[0] not in unsent)
        self._failing -= unsent
        self._late_acks += len(unsent)
        for chunk in list(owned_queue.batches):
            chunk.watched = True
            self._open_count -= chunk.open_count
            self._forget(chunk)

    def _forget(self, chunk: InFlightBatch) -> None:
        chunk.owned_queue.batches.remove(chunk)
        self._open_bytes -= chunk.size_bytes
