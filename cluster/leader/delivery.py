"""Turning stored batches into a fetch reply, less the messages that the reader must not get."""

from collections.abc import Iterable, Sequence
from itertools import chain, compress
from typing import NamedTuple

from mqcluster.cluster.filters.compiler import Filter
from mqcluster.cluster.filters.properties import with_unique_keys
from mqcluster.cluster.leader.throttle import THROTTLED_REPLY_BYTES, ReaderThrottle
from mqcluster.protocol.batch import Unpacked
from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.compression import expanded_size
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.requests.fetch import DeliveredBatch, StreamOffset
from mqcluster.protocol.rocketmq_groups import UNIQUE_KEY
from mqcluster.protocol.util.ranges import Bounds, missing
from mqcluster.replication.log_reader import LogReader
from mqcluster.storage.queues import IndexedBatch, read_extents
from mqcluster.storage.segments import Segments

_FETCH_BYTES = MIB
_FETCH_BATCHES = 1000
# Each this many characters of a filter cost about as much as reading the batch again.
_FILTER_CHARS_PER_READ = 64


class Source(NamedTuple):
    """A batch, and what its reader already has."""

    batch: IndexedBatch
    stream: int
    cursor: int
    acked: Bounds = ()
    filter: Filter | None = None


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

    async def deliver(self, sources: Iterable[Source], credit: int, throttle: ReaderThrottle | None = None) -> Delivery:
        """Read the first few of `sources`, and return at most `credit` messages from them."""
        chosen: list[Source] = []
        size_bytes = 0
        messages = 0
        more = False
        most_bytes = _FETCH_BYTES
        for source in sources:
            batch = source.batch
            if throttle is not None and not chosen and throttle.applies_at(batch.extent.address):
                most_bytes = THROTTLED_REPLY_BYTES
            full = size_bytes + batch.extent.size_bytes > most_bytes or len(chosen) == _FETCH_BATCHES
            if source.filter is None or source.filter.passes is None:
                messages += batch.offset + batch.messages - max(source.cursor, batch.offset)
            if chosen and (full or messages > credit):
                more = True
                break
            chosen.append(source)
            size_bytes += batch.extent.size_bytes
        if not chosen:
            return Delivery(False, (), (), b"")
        oldest = min([source.batch.extent.address for source in chosen])
        if throttle is not None and most_bytes == THROTTLED_REPLY_BYTES:
            throttle.spend(size_bytes)
        cost_bytes = size_bytes
        if (filter_ := chosen[-1].filter) is not None:
            _, filter_text = filter_.spelling
            cost_bytes *= 1 + len(filter_text) // _FILTER_CHARS_PER_READ
        return await self._reader.read(oldest, cost_bytes, _read, chosen, credit, more, self._group_id)

    async def first_wanted(self, sources: Iterable[Source]) -> int:
        """Return the first offset that one stream's reader would get, or else the end of the batches that were read."""
        delivery = await self.deliver(sources, 1)
        if not delivery.batches:
            return delivery.cursors[0].offset
        batch = delivery.batches[0]
        return batch.first_offset if batch.offsets is None else batch.offsets[0]


def _read(segments: Segments, sources: list[Source], credit: int, more: bool, group_id: str) -> Delivery:
    cursors: dict[int, int] = {}
    delivered = []
    payloads: list[Buffer] = []
    payload: Buffer
    room_bytes = _FETCH_BYTES  # for compressed batches it runs out before `sources` do
    stored = read_extents(segments, [source.batch.extent for source in sources])
    for source, payload in zip(sources, stored, strict=True):
        batch = source.batch
        offsets = _unacknowledged(source)
        unpacked = None
        if source.filter is not None and source.filter.passes is not None:
            unpacked = Unpacked(payload, batch.columns_bytes, batch.first_id)
            columns = unpacked.columns
            _, filter_text = source.filter.spelling
            if UNIQUE_KEY in filter_text:
                columns = with_unique_keys(columns, batch.messages, group_id, batch.first_id)
            offsets = _passing(batch, offsets, source.filter.passes(columns, batch.messages))
        end = batch.offset + batch.messages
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
                columns_bytes, payload = (unpacked or Unpacked(payload, columns_bytes, batch.first_id)).select(indexes)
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
    parts = list(missing(source.acked, max(source.cursor, batch.offset), batch.offset + batch.messages))
    return parts[0] if len(parts) == 1 else list(chain.from_iterable(parts))


def _passing(batch: IndexedBatch, offsets: Sequence[int], passes: Iterable[bool | None]) -> Sequence[int]:
    passing = compress(range(batch.offset, batch.offset + batch.messages), passes)
    return list(passing) if len(offsets) == batch.messages else sorted(set(passing).intersection(offsets))
