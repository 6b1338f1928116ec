"""Queue indexes: for each queue, where its batches lie in the log.

A queue's batches entered it in the order of their addresses. Some may be relocated since, so all that
rests on that order goes by where each batch first lay.

Each queue has a running total of its bytes, from which its size follows at once. 0.1.0 kept none, so each broker's
totals start where it was upgraded. No command's result depends on them, and replicas do not compare them.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, starmap
from statistics import fmean
from typing import Any, NamedTuple

from msgspec.structs import replace

from mqcluster.protocol.codec import checksum
from mqcluster.protocol.limits import KIB
from mqcluster.protocol.schema import Struct
from mqcluster.storage.effects import Effect, Effects
from mqcluster.storage.records import LogDamaged
from mqcluster.storage.rows import RowCodec, build_row, codec_of
from mqcluster.storage.segments import Segments
from mqcluster.storage.state import MANY_CACHED_ROWS, Store

QUEUED_BATCHES = b"q"
# About what a batch takes in the log besides its own bytes, wherever it lies. Every size counts it.
BATCH_OVERHEAD_BYTES = 100

_TOPIC = struct.Struct(">I")
_QUEUE = struct.Struct(">IH")  # topic id, queue
_BATCH = struct.Struct(">IHQ")  # topic id, queue, the offset after the batch
_HEAD = struct.Struct(">QIH")  # the fields of a `Head`
# Deleting up to this many rows one by one is cheaper than clearing their range.
_FEW_ROWS = 16
# Reading across a gap this small is cheaper than another system call.
_GAP_BYTES = 16 * KIB
# The size of a queue that has no running total yet is judged from this many of its batches.
_SAMPLES = 8


class Extent(NamedTuple):
    """A checksummed piece of a log record."""

    address: int
    size_bytes: int
    crc: int
    record_address: int  # where a repair must start


class IndexedBatch(NamedTuple):
    """A batch in a queue. Batches sort in the order in which they entered their queues."""

    first_extent: Extent  # where it lay then
    extent: Extent
    queue: int
    offset: int
    messages: int
    columns_bytes: int
    first_id: int
    stored_ms: int
    due_ms: int | None

    @property
    def size_in_log(self) -> int:
        return self.extent.size_bytes + BATCH_OVERHEAD_BYTES


class Head(NamedTuple):
    """Where a queue's oldest batch first lay."""

    record_address: int
    topic_id: int
    queue: int


class QueueId(NamedTuple):
    """A queue of a topic, or of a subscription's retries."""

    topic_id: int
    queue: int

    @property
    def following(self) -> "QueueId":
        return QueueId(self.topic_id, self.queue + 1)


class QueueSpan(NamedTuple):
    """The offsets that a queue has."""

    start: int  # of its oldest message that is kept
    end: int  # which its next message will get


class QueueSize(NamedTuple):
    """What a queue takes of the log."""

    queue_id: QueueId
    size_bytes: int
    bytes_ever: int  # its running total


class _SpanRow(NamedTuple):
    """A queue's offsets, and its running total."""

    start: int
    end: int
    bytes_ever: int = 0
    dropped_bytes: int | None = None  # the total before its oldest batch. None while that batch is from 0.1.0


class _BatchRow(Struct):
    """An `IndexedBatch` as it is stored. Its key has the rest."""

    address: int
    size_bytes: int
    crc: int
    record_address: int
    messages: int
    columns_bytes: int
    first_id: int
    stored_ms: int
    due_ms: int | None
    moved_from: tuple[int, int] | None = None  # if it has been relocated, its first address and record address
    bytes_before: int | None = None  # the queue's running total. None in a row of 0.1.0


class QueuesChanged(Effect):
    """A topic's queues got new messages, or were resized or deleted."""

    topic_id: int
    queue: int | None = None  # the one that got messages


class BatchesDropped(Effect):
    """About this many bytes between two addresses of the log are no longer needed."""

    start: int
    end: int | None  # None if they may be anywhere
    size_bytes: int


_EMPTY = _SpanRow(0, 0, 0, 0)


def _without_totals(row_type: Any, shared_fields: int) -> RowCodec:
    codec = codec_of(row_type)
    return codec._replace(canonical=lambda plain: codec.canonical(plain[:shared_fields]))


class Queues:
    """The index of every queue. A subscription's retries are queues too, under its id in place of a topic's."""

    def __init__(self, store: Store, effects: Effects) -> None:
        self._effects = effects
        self._live = store.table(b"z", bool)
        self._spans = store.table(b"e", _SpanRow, MANY_CACHED_ROWS, _without_totals(_SpanRow, 2))
        self._heads = store.table(b"b", bool)  # those of a deleted topic stay until they are trimmed
        self._batches = store.table(QUEUED_BATCHES, _BatchRow, codec=_without_totals(_BatchRow, 10))

    def create(self, topic_id: int) -> None:
        self._live.put(_TOPIC.pack(topic_id), True)

    def exists(self, topic_id: int) -> bool:
        return self._live.get(_TOPIC.pack(topic_id)) is not None

    def drop(self, topic_id: int) -> None:
        self._effects.append(BatchesDropped(0, None, self.size_bytes(topic_id)))
        self._live.delete(_TOPIC.pack(topic_id))
        for table in (self._spans, self._batches):
            table.clear(_TOPIC.pack(topic_id), _TOPIC.pack(topic_id + 1))
        self._effects.append(QueuesChanged(topic_id))

    def start_at(self, topic_id: int, queue: int, offset: int) -> None:
        """Give a new queue its first offset."""
        self._spans.put(_QUEUE.pack(topic_id, queue), _SpanRow(offset, offset, 0, 0))

    def span(self, topic_id: int, queue: int) -> QueueSpan:
        return build_row(QueueSpan, (self._spans.get(_QUEUE.pack(topic_id, queue)) or _EMPTY)[:2])

    def size_bytes(self, topic_id: int) -> int:
        """Return the size of the batches in all of a topic's queues."""
        return sum(each.size_bytes for each in self.sizes_of(topic_id))

    def sizes_of(self, topic_id: int) -> Iterator[QueueSize]:
        return self.sizes_from(QueueId(topic_id, 0), topic_id + 1)

    def sizes_from(self, first: QueueId, end_id: int | None = None) -> Iterator[QueueSize]:
        """Yield each queue that has had a message, with its size: from one queue on, and up to a topic id."""
        for key, span in self._spans.scan(_QUEUE.pack(*first), None if end_id is None else _TOPIC.pack(end_id)):
            queue_id = QueueId(*_QUEUE.unpack(key))
            yield QueueSize(queue_id, self._size_of(*queue_id, span=span), span.bytes_ever)

    def _size_of(self, topic_id: int, queue: int, *, span: _SpanRow) -> int:
        if span.start == span.end:
            return 0
        if span.dropped_bytes is not None:
            return span.bytes_ever - span.dropped_bytes
        messages = span.end - span.start
        offsets = {span.start + messages * number // _SAMPLES for number in range(_SAMPLES)}
        samples = [next(self.batches(topic_id, queue, offset)) for offset in offsets]
        return round(messages * fmean(batch.size_in_log / batch.messages for batch in samples))

    def has_from(self, topic_id: int, queue: int, offset: int) -> bool:
        start, end = self.span(topic_id, queue)
        return offset < end and start < end

    def end(self, topic_id: int, queue: int) -> int:
        """Return the offset that the queue's next message will get."""
        return self.span(topic_id, queue).end

    def ends(self, topic_id: int, queues: int) -> tuple[int, ...]:
        found = dict(self._spans.scan(_QUEUE.pack(topic_id, 0), _QUEUE.pack(topic_id, queues)))
        return tuple(found.get(_QUEUE.pack(topic_id, queue), _EMPTY).end for queue in range(queues))

    def used_queues(self, topic_id: int) -> list[int]:
        """Return the queues that have had a message."""
        return [_QUEUE.unpack(key)[1] for key, _ in self._spans.scan(_TOPIC.pack(topic_id), _TOPIC.pack(topic_id + 1))]

    def messages_ever(self, topic_id: int, queues: range) -> int:
        """Return the sum of some queues' ends. It reads only those that have had a message."""
        if not queues:
            return 0
        rows = self._spans.scan(_QUEUE.pack(topic_id, queues.start), _QUEUE.pack(topic_id, queues.stop))
        return sum(span.end for _, span in rows)

    def append(
        self,
        topic_id: int,
        queue: int,
        extent: Extent,
        count: int,
        columns_bytes: int,
        first_id: int,
        stored_ms: int,
        due_ms: int | None = None,
    ) -> int:
        """Add a batch, and return the offset of its first message."""
        key = _QUEUE.pack(topic_id, queue)
        start, offset, bytes_ever, dropped_bytes = self._spans.get(key) or _EMPTY
        if start == offset:
            dropped_bytes = bytes_ever
            self._heads.put(_HEAD.pack(extent.record_address, topic_id, queue), True)
        new_bytes_ever = bytes_ever + extent.size_bytes + BATCH_OVERHEAD_BYTES
        self._spans.put(key, build_row(_SpanRow, (start, offset + count, new_bytes_ever, dropped_bytes)))
        row = _BatchRow(*extent, count, columns_bytes, first_id, stored_ms, due_ms, None, bytes_ever)
        self._batches.put(_BATCH.pack(topic_id, queue, offset + count), row)
        self._effects.append(QueuesChanged(topic_id, queue))
        return offset

    def batches(self, topic_id: int, queue: int, offset: int) -> Iterator[IndexedBatch]:
        """Yield the queue's batches, from the one that holds `offset`, or else the oldest that is kept."""
        rows = self._batches.scan(_BATCH.pack(topic_id, queue, offset + 1), _QUEUE.pack(topic_id, queue + 1))
        return starmap(_indexed, rows)

    def offset_at(self, topic_id: int, queue: int, time_ms: int | None) -> int:
        """Return the offset of the first message stored at or after a time, or else (also for None) the end."""
        low, high = self.span(topic_id, queue)
        if not time_ms:
            return high if time_ms is None else low
        return self._search(topic_id, queue, low, high, lambda batch: batch.stored_ms < time_ms)

    def offset_of(self, topic_id: int, queue: int, address: int) -> int | None:
        """Return the offset of the message at a batch's first address plus its place in it, if it is in this queue."""
        span = self.span(topic_id, queue)
        offset = self._search(topic_id, queue, *span, lambda b: b.first_extent.address + b.messages <= address)
        batch = next(self.batches(topic_id, queue, offset), None)
        if batch is None or address < batch.first_extent.address:
            return None
        return offset + address - batch.first_extent.address

    def offset_from(self, topic_id: int, queue: int, address: int | None) -> int:
        """Return the offset of the first message that entered the queue at or after an address, or else the end."""
        start, end = self.span(topic_id, queue)
        if address is None:
            return end
        offset = self._search(topic_id, queue, start, end, lambda b: b.first_extent.address + b.messages <= address)
        if offset == end:
            return end
        return offset + max(0, address - next(self.batches(topic_id, queue, offset)).first_extent.address)

    def heads(self, address: int, after: Head | None = None) -> Iterator[Head]:
        """Yield the queues that start before the record at `address`, oldest first."""
        rows = self._heads.scan(b"" if after is None else _HEAD.pack(*after) + b"\0", _HEAD.pack(address, 0, 0))
        return (Head(*_HEAD.unpack(key)) for key, _ in rows)

    def offset_before(self, topic_id: int, queue: int, is_old: Callable[[IndexedBatch], bool]) -> int:
        """Return the offset at which a queue's old batches end."""
        start, end = self.span(topic_id, queue)
        for batch in islice(self.batches(topic_id, queue, start), _FEW_ROWS):
            if not is_old(batch):
                return batch.offset
            start = batch.offset + batch.messages
        return self._search(topic_id, queue, start, end, is_old)

    def trim(self, topic_id: int, queue: int, offset: int) -> int:
        """Drop a queue's batches that end by an offset. Return how many messages that was."""
        place = topic_id, queue
        key = _QUEUE.pack(*place)
        span = self._spans.get(key) or _EMPTY
        rows = self._batches.scan(_BATCH.pack(*place, span.start + 1), _BATCH.pack(*place, offset + 1))
        dropped = list(starmap(_indexed, islice(rows, _FEW_ROWS + 1)))
        if not dropped:
            return 0
        kept = self._batches.first(_BATCH.pack(*place, offset + 1), _QUEUE.pack(topic_id, queue + 1))
        if kept is None:
            trimmed = span._replace(start=span.end, dropped_bytes=span.bytes_ever)
        else:
            oldest = _indexed(*kept)
            trimmed = span._replace(start=oldest.offset, dropped_bytes=kept[1].bytes_before)
        first = dropped[0]
        last = next(self.batches(*place, trimmed.start - 1))
        size_before = self._size_of(*place, span=span)
        if len(dropped) > _FEW_ROWS:
            self._batches.clear(_BATCH.pack(*place, 0), _BATCH.pack(*place, offset + 1))
        else:
            for batch in dropped:
                self._batches.delete(key_of_batch(topic_id, batch))
        self._spans.put(key, trimmed)
        self.forget_head(Head(first.first_extent.record_address, *place))
        if kept is not None:
            self._heads.put(_HEAD.pack(oldest.first_extent.record_address, *place), True)
        low, high = sorted([first.extent, last.extent])
        size_bytes = max(0, size_before - self._size_of(*place, span=trimmed))
        self._effects.append(BatchesDropped(low.address, high.address + high.size_bytes, size_bytes))
        return trimmed.start - span.start

    def forget_head(self, head: Head) -> None:
        key = _HEAD.pack(*head)
        first = self._heads.first()
        if first is not None and first[0] == key:
            self._heads.clear(b"", key + b"\0")  # unlike a deleted row, a cleared range costs later scans nothing
        else:
            self._heads.delete(key)

    # Relocation

    def first_stored_from(self, head: Head, address: int) -> int:
        """Return the offset of a queue's first batch that entered it at or after an address."""
        place = head.topic_id, head.queue
        start, end = self.span(*place)
        if head.record_address >= address:
            return start
        return self._search(*place, start, end, lambda batch: batch.first_extent.address < address)

    def owed(self, key: bytes) -> IndexedBatch | None:
        row = self._batches.get(key)
        return None if row is None else _indexed(key, row)

    def relocate(self, key: bytes, extent: Extent) -> None:
        row = self._batches[key]
        moved_from = row.moved_from or (row.address, row.record_address)
        self._batches.put(
            key, replace(row, address=extent.address, record_address=extent.record_address, moved_from=moved_from)
        )

    def give_up(self, key: bytes, now_ms: int) -> None:
        """A queue can lose only its oldest batches, so all before this one go with it."""
        self.trim(*_BATCH.unpack(key))

    def _search(self, topic_id: int, queue: int, low: int, high: int, before: Callable[[IndexedBatch], bool]) -> int:
        while low < high:
            batch = next(self.batches(topic_id, queue, (low + high) // 2))
            if before(batch):
                low = batch.offset + batch.messages
            else:
                high = batch.offset
        return low


def _indexed(key: bytes, row: _BatchRow) -> IndexedBatch:
    _, queue, end = _BATCH.unpack(key)
    extent = Extent(row.address, row.size_bytes, row.crc, row.record_address)
    first_extent = extent
    if row.moved_from is not None:
        address, record_address = row.moved_from
        first_extent = extent._replace(address=address, record_address=record_address)
    offset = end - row.messages
    return IndexedBatch(
        first_extent, extent, queue, offset, row.messages, row.columns_bytes, row.first_id, row.stored_ms, row.due_ms
    )


def key_of_batch(topic_id: int, batch: IndexedBatch) -> bytes:
    return _BATCH.pack(topic_id, batch.queue, batch.offset + batch.messages)


def topic_of_batch(key: bytes) -> int:
    return int(_BATCH.unpack(key)[0])


def read_extents(segments: Segments, extents: Sequence[Extent]) -> list[memoryview]:
    """Read and check extents. Neighbours in rising order share one read."""
    most_between = min(_GAP_BYTES, segments.segment_bytes - 1)  # a whole segment between two may be gone
    pieces = []
    start = 0
    while start < len(extents):
        low = extents[start].address
        high = low + extents[start].size_bytes
        stop = start + 1
        while stop < len(extents) and 0 <= extents[stop].address - high <= most_between:
            high = extents[stop].address + extents[stop].size_bytes
            stop += 1
        view = memoryview(segments.read(low, high - low))
        for address, size_bytes, crc, record_address in extents[start:stop]:
            piece = view[address - low : address - low + size_bytes]
            if len(piece) != size_bytes or checksum(piece) != crc:
                raise LogDamaged(record_address)
            pieces.append(piece)
        start = stop
    return pieces
