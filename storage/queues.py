"""Queue indexes: for each queue, where its batches lie in the log.

A queue's batches entered it in the order of their addresses. On a nearly full disk some may be relocated, so all that
rests on that order goes by where each batch first lay.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, starmap
from typing import NamedTuple

from msgspec.structs import replace

from mqcluster.protocol.codec import checksum
from mqcluster.protocol.limits import KIB
from mqcluster.protocol.schema import Struct
from mqcluster.storage.effects import Effect, Effects
from mqcluster.storage.records import LogDamaged
from mqcluster.storage.rows import build_row
from mqcluster.storage.segments import Segments
from mqcluster.storage.state import MANY_CACHED_ROWS, Store

QUEUED_BATCHES = b"q"

_TOPIC = struct.Struct(">I")
_QUEUE = struct.Struct(">IH")  # topic id, queue
_BATCH = struct.Struct(">IHQ")  # topic id, queue, the offset after the batch
_HEAD = struct.Struct(">QIH")  # the fields of a `Head`
# Deleting up to this many rows one by one is cheaper than clearing their range.
_FEW_ROWS = 16
# Reading across a gap this small is cheaper than another system call.
_GAP_BYTES = 16 * KIB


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


class Head(NamedTuple):
    """Where a queue's oldest batch first lay."""

    record_address: int
    topic_id: int
    queue: int


class QueueSpan(NamedTuple):
    """The offsets that a queue has."""

    start: int  # of its oldest message that is kept
    end: int  # which its next message will get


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


class QueuesChanged(Effect):
    """A topic's queues got new messages, or were resized or deleted."""

    topic_id: int


_EMPTY = QueueSpan(0, 0)


class Queues:
    """The index of every queue. A subscription's retries are queues too, under its id in place of a topic's."""

    def __init__(self, store: Store, effects: Effects) -> None:
        self._effects = effects
        self._live = store.table(b"z", bool)
        self._spans = store.table(b"e", QueueSpan, MANY_CACHED_ROWS)
        self._heads = store.table(b"b", bool)  # those of a deleted topic stay until they are trimmed
        self._batches = store.table(QUEUED_BATCHES, _BatchRow)

    def create(self, topic_id: int) -> None:
        self._live.put(_TOPIC.pack(topic_id), True)

    def exists(self, topic_id: int) -> bool:
        return self._live.get(_TOPIC.pack(topic_id)) is not None

    def drop(self, topic_id: int) -> None:
        self._live.delete(_TOPIC.pack(topic_id))
        for table in (self._spans, self._batches):
            table.clear(_TOPIC.pack(topic_id), _TOPIC.pack(topic_id + 1))
        self._effects.append(QueuesChanged(topic_id))

    def start_at(self, topic_id: int, queue: int, offset: int) -> None:
        """Give a new queue its first offset."""
        self._spans.put(_QUEUE.pack(topic_id, queue), QueueSpan(offset, offset))

    def span(self, topic_id: int, queue: int) -> QueueSpan:
        return self._spans.get(_QUEUE.pack(topic_id, queue)) or _EMPTY

    def has_from(self, topic_id: int, queue: int, offset: int) -> bool:
        start, end = self.span(topic_id, queue)
        return offset < end and start < end

    def end(self, topic_id: int, queue: int) -> int:
        """Return the offset that the queue's next message will get."""
        return self.span(topic_id, queue).end

    def ends(self, topic_id: int, queues: int) -> tuple[int, ...]:
        found = dict(self._spans.scan(_QUEUE.pack(topic_id, 0), _QUEUE.pack(topic_id, queues)))
        return tuple(found.get(_QUEUE.pack(topic_id, queue), _EMPTY).end for queue in range(queues))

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
        start, offset = self._spans.get(key) or _EMPTY
        if start == offset:
            self._heads.put(_HEAD.pack(extent.record_address, topic_id, queue), True)
        self._spans.put(key, build_row(QueueSpan, (start, offset + count)))
        row = _BatchRow(*extent, count, columns_bytes, first_id, stored_ms, due_ms)
        self._batches.put(_BATCH.pack(topic_id, queue, offset + count), row)
        self._effects.append(QueuesChanged(topic_id))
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

    def trim(self, head: Head, address: int, owed: int | None) -> bool:
        """Drop the first queue's batches before a record, if they end by the offset `owed`. Say whether they do."""
        place = head.topic_id, head.queue
        start, end = self.span(*place)
        batches = list(islice(self.batches(*place, start), _FEW_ROWS + 1))
        ends = [batch.offset + batch.messages for batch in batches if batch.first_extent.address < address]
        offset = ends[-1] if ends else start
        if len(ends) > _FEW_ROWS:
            offset = self._search(*place, offset, end, lambda batch: batch.first_extent.address < address)
        if owed is not None and owed < offset:
            return False
        if len(ends) > _FEW_ROWS:
            self._batches.clear(_BATCH.pack(*place, 0), _BATCH.pack(*place, offset + 1))
        else:
            for batch_end in ends:
                self._batches.delete(_BATCH.pack(*place, batch_end))
        if ends:
            self._spans.put(_QUEUE.pack(*place), QueueSpan(offset, end))
        # Unlike deleted rows, a cleared range costs later scans nothing.
        self._heads.clear(b"", _HEAD.pack(*head) + b"\0")
        if offset < end:
            self._heads.put(_HEAD.pack(next(self.batches(*place, offset)).first_extent.record_address, *place), True)
        return True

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
        raise AssertionError("a queue can lose only its oldest batches, which `trim` drops")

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
    pieces = []
    start = 0
    while start < len(extents):
        low = extents[start].address
        high = low + extents[start].size_bytes
        stop = start + 1
        while stop < len(extents) and 0 <= extents[stop].address - high <= _GAP_BYTES:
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
