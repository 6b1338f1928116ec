"""Turning stored batches into a fetch reply, less the messages that the reader must not get."""

from collections.abc import Iterable, Sequence
from itertools import chain, compress
from typing import NamedTuple

from mqcluster.cluster.filters.compiler import Filter
from mqcluster.cluster.filters.properties import with_unique_keys
from mqcluster.cluster.leader.throttle import THROTTLED_REPLY_BYTES, ReaderThrottle
from mqcluster.protocol.batch import Columns
from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.compression import expanded_size
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.requests.fetch import DeliveredBatch, StreamOffset
from mqcluster.protocol.rocketmq_groups import UNIQUE_KEY
from mqcluster.protocol.unpacking import Unpacked
from mqcluster.protocol.util.ranges import Bounds, missing
from mqcluster.replication.log_reader import LogReader
from mqcluster.storage.large_batches import LargeBatches
from mqcluster.storage.queues import IndexedBatch, read_extents
from mqcluster.storage.segments import Segments

_FETCH_BYTES = MIB
# A member with this much credit is so fast that the cost of each reply counts. It gets larger ones, unless it filters.
_BULK_CREDIT = 32_768
_BULK_BYTES = 2 * MIB
_FETCH_BATCHES = 1000
# A reader decodes a batch's attributes in one step, and a gateway does so in the broker. One with more comes in parts.
_MOST_COLUMNS_BYTES = 2 * MIB
# Each this many characters of a filter cost about as much as reading the batch again.
_FILTER_CHARS_PER_READ = 64
# A batch counts as this large for each message, however well it is compressed.
_LEAST_MESSAGE_BYTES = 16
# A large batch is filtered in runs of messages, only as far as its reader has credit for.
_SHORTEST_RUN = 32
_LONGEST_RUN = 1024


class Source(NamedTuple):
    """A batch, and what its reader already has."""

    batch: IndexedBatch
    stream: int
    cursor: int
    acked: Bounds = ()
    filter: Filter | None = None
    cut_at: int | None = None  # `acked` says nothing from this offset on, so the reply must stop there

    @property
    def end(self) -> int:
        return self.batch.offset + self.batch.messages if self.cut_at is None else self.cut_at


class Delivery(NamedTuple):
    """The messages of one reply."""

    more: bool  # whether another fetch would find something at once
    cursors: tuple[StreamOffset, ...]
    batches: tuple[DeliveredBatch, ...]
    blob: Buffer


class Deliverer:
    """Reads batches from the log for a reply."""

    def __init__(self, reader: LogReader, group_id: str) -> None:
        self._reader = reader
        self._group_id = group_id

    async def deliver(
        self, sources: Iterable[Source], credit: int, throttle: ReaderThrottle | None = None, *, may_bulk: bool = False
    ) -> Delivery:
        """Read the first few of `sources`, and return at most `credit` messages from them."""
        chosen: list[Source] = []
        size_bytes = 0
        messages = 0
        more = False
        most_bytes = room_bytes = _BULK_BYTES if may_bulk and credit >= _BULK_CREDIT else _FETCH_BYTES
        for source in sources:
            batch = source.batch
            if throttle is not None and not chosen and throttle.applies_at(batch.extent.address):
                most_bytes = THROTTLED_REPLY_BYTES
            batch_bytes = batch.extent.size_bytes
            if source.filter is None or source.filter.passes is None:
                messages += batch.offset + batch.messages - max(source.cursor, batch.offset)
            else:  # the credit does not bound how many messages a filter passes over
                batch_bytes = max(batch_bytes, batch.messages * _LEAST_MESSAGE_BYTES)
            full = size_bytes + batch_bytes > most_bytes or len(chosen) == _FETCH_BATCHES
            if chosen and (full or messages > credit):
                more = True
                break
            chosen.append(source)
            size_bytes += batch_bytes
        if not chosen:
            return Delivery(False, (), (), b"")
        oldest = min([source.batch.extent.address for source in chosen])
        if throttle is not None and most_bytes == THROTTLED_REPLY_BYTES:
            throttle.spend(size_bytes)
        cost_bytes = max(size_bytes, chosen[0].batch.messages * _LEAST_MESSAGE_BYTES)
        if (filter_ := chosen[-1].filter) is not None:
            _, filter_text = filter_.spelling
            cost_bytes *= 1 + len(filter_text) // _FILTER_CHARS_PER_READ
        return await self._reader.read(
            oldest, cost_bytes, _read, chosen, credit, room_bytes, more, self._group_id, self._reader.large_batches
        )

    async def first_wanted(self, sources: Iterable[Source]) -> int:
        """Return the first offset that one stream's reader would get, or else the end of the batches that were read."""
        delivery = await self.deliver(sources, 1)
        if not delivery.batches:
            return delivery.cursors[0].offset
        batch = delivery.batches[0]
        return batch.first_offset if batch.offsets is None else batch.offsets[0]


def _read(
    segments: Segments,
    sources: list[Source],
    credit: int,
    room_bytes: int,  # for compressed batches it runs out before `sources` do
    more: bool,
    group_id: str,
    large_batches: LargeBatches,
) -> Delivery:
    cursors: dict[int, int] = {}
    delivered = []
    payloads: list[Buffer] = []
    payload: Buffer
    extents = [source.batch.extent for source in sources]
    kept = large_batches.find(extents[0]) if len(extents) == 1 else None
    stored: Sequence[Buffer] = read_extents(segments, extents) if kept is None else [kept.payload]
    for source, payload in zip(sources, stored, strict=True):
        batch = source.batch
        if batch.columns_bytes > _MOST_COLUMNS_BYTES:
            credit = min(credit, max(1, batch.messages * _MOST_COLUMNS_BYTES // batch.columns_bytes))
        offsets = _unacknowledged(source)
        unpacked = None
        if source.filter is not None and source.filter.passes is not None:
            unpacked = large_batches.unpack(batch.extent, payload, batch.columns_bytes, batch.first_id)
            offsets = _passing(batch, unpacked, offsets, source.filter, credit, group_id)
        end = source.end
        more |= source.cut_at is not None
        if len(offsets) > credit:
            end = offsets[credit]
            offsets = offsets[:credit]
            more = True
        cursors[source.stream] = end
        if offsets:
            columns_bytes = batch.columns_bytes
            is_whole = len(offsets) == batch.messages
            room_bytes -= expanded_size(payload, columns_bytes)
            if not is_whole:
                indexes = [offset - batch.offset for offset in offsets]
                unpacked = unpacked or large_batches.unpack(batch.extent, payload, columns_bytes, batch.first_id)
                columns_bytes, payload = unpacked.select(indexes)
            delivered.append(
                DeliveredBatch(
                    source.stream,
                    len(payload),
                    batch.queue,
                    batch.offset,
                    len(offsets),
                    columns_bytes,
                    batch.first_id,
                    batch.stored_ms,
                    batch.due_ms,
                    None if is_whole else tuple(offsets),
                )
            )
            payloads.append(payload)
        credit -= len(offsets)
        if not credit or room_bytes < 0:
            more |= source is not sources[-1]
            break
    blob = payloads[0] if len(payloads) == 1 else b"".join(payloads)
    return Delivery(more, tuple(map(StreamOffset._make, cursors.items())), tuple(delivered), blob)


def _unacknowledged(source: Source) -> Sequence[int]:
    batch = source.batch
    parts = list(missing(source.acked, max(source.cursor, batch.offset), source.end))
    return parts[0] if len(parts) == 1 else list(chain.from_iterable(parts))


def _passing(
    batch: IndexedBatch, unpacked: Unpacked, offsets: Sequence[int], filter_: Filter, credit: int, group_id: str
) -> list[int]:
    """Return those of the offsets that pass. It may stop once it has more than `credit`."""
    assert filter_.passes is not None
    _, filter_text = filter_.spelling
    passing: list[int] = []
    done = 0
    run_length = len(offsets) if unpacked.chunks is None else _SHORTEST_RUN
    while done < len(offsets) and len(passing) <= credit:
        run = offsets[done : done + run_length]
        span = range(run[0], run[-1] + 1)
        start = span.start - batch.offset
        columns = unpacked.columns
        if len(span) < batch.messages:
            columns = Columns._make(column and column[start : start + len(span)] for column in columns)
        if UNIQUE_KEY in filter_text:
            columns = with_unique_keys(columns, len(span), group_id, batch.first_id + start)
        passed = compress(span, filter_.passes(columns, len(span)))
        passing += passed if len(run) == len(span) else sorted(set(passed).intersection(run))
        done += len(run)
        run_length = min(2 * run_length, _LONGEST_RUN)
    return passing
