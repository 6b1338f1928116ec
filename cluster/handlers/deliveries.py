"""Turning stored batches into a fetch reply, less the messages that the reader must not get."""

from collections.abc import Iterable, Sequence
from itertools import chain, compress
from typing import Any, NamedTuple

from mqcluster.cluster.filters.compiler import Filter
from mqcluster.cluster.filters.properties import with_unique_keys
from mqcluster.cluster.leader.throttle import PACED_REPLY_BYTES, ReaderThrottle
from mqcluster.protocol.batch import Unpacked
from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.compression import expanded_size
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.rocketmq_groups import UNIQUE_KEY
from mqcluster.protocol.util.ranges import Bounds, missing
from mqcluster.replication.node import Node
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
    more: bool  # whether another fetch would find something at once
    cursors: list[tuple[int, int]]  # (stream, where to go on)
    # (stream, size, queue, offset, count, columns' size, first id, stored, due, the offsets sent or None for all)
    headers: list[tuple[Any, ...]]
    blob: Buffer


async def deliver(node: Node, sources: Iterable[Source], credit: int, pace: ReaderThrottle | None = None) -> Delivery:
    """Read the first few of `sources`, and return at most `credit` messages from them."""
    chosen: list[Source] = []
    size_bytes, count, more, most_bytes = 0, 0, False, _FETCH_BYTES
    for source in sources:
        batch = source.batch
        if pace is not None and not chosen and pace.applies_at(batch.extent.address):
            most_bytes = PACED_REPLY_BYTES
        full = size_bytes + batch.extent.size_bytes > most_bytes or len(chosen) == _FETCH_BATCHES
        if source.filter is None or source.filter.passes is None:
            count += batch.offset + batch.messages - max(source.cursor, batch.offset)
        if chosen and (full or count > credit):
            more = True
            break
        chosen.append(source)
        size_bytes += batch.extent.size_bytes
    if not chosen:
        return Delivery(False, [], [], b"")
    oldest = min([source.batch.extent.address for source in chosen])
    if pace is not None and most_bytes == PACED_REPLY_BYTES:
        pace.spend(size_bytes)
    filter_ = chosen[-1].filter
    reads = 1 if filter_ is None else 1 + len(filter_.spelling[1]) // _FILTER_CHARS_PER_READ
    group_id = node.log.identity.group_id
    return await node.read(oldest, size_bytes * reads, _read, chosen, credit, more, group_id)


async def first_wanted(node: Node, sources: Iterable[Source]) -> int:
    """Return the first offset that one stream's reader would get, or else the end of the batches that were read."""
    delivery = await deliver(node, sources, 1)
    if not delivery.headers:
        return delivery.cursors[0][1]
    header = delivery.headers[0]
    return int(header[3] if header[-1] is None else header[-1][0])


def _read(segments: Segments, sources: list[Source], credit: int, more: bool, group_id: str) -> Delivery:
    cursors: dict[int, int] = {}
    headers = []
    payloads: list[Buffer] = []
    payload: Buffer
    room_bytes = _FETCH_BYTES  # for compressed batches it runs out before `sources` do
    for source, payload in zip(sources, read_extents(segments, [s.batch.extent for s in sources]), strict=True):
        batch = source.batch
        offsets, unpacked = _unacknowledged(source), None
        if source.filter is not None and source.filter.passes is not None:
            unpacked = Unpacked(payload, batch.columns_bytes, batch.first_id)
            columns = unpacked.columns
            if UNIQUE_KEY in source.filter.spelling[1]:
                columns = with_unique_keys(columns, batch.messages, group_id, batch.first_id)
            offsets = _passing(batch, offsets, source.filter.passes(columns, batch.messages))
        end = batch.offset + batch.messages
        if len(offsets) > credit:
            offsets, end, more = offsets[:credit], offsets[credit], True
        cursors[source.stream] = end
        if offsets:
            columns_bytes, whole = batch.columns_bytes, len(offsets) == batch.messages
            room_bytes -= expanded_size(payload, columns_bytes)
            if not whole:
                indexes = [offset - batch.offset for offset in offsets]
                columns_bytes, payload = (unpacked or Unpacked(payload, columns_bytes, batch.first_id)).select(indexes)
            fields = (batch.queue, batch.offset, len(offsets), columns_bytes, batch.first_id, *batch[-2:])
            headers.append((source.stream, len(payload), *fields, None if whole else list(offsets)))
            payloads.append(payload)
        credit -= len(offsets)
        if not credit or room_bytes < 0:
            more |= source is not sources[-1]
            break
    return Delivery(more, list(cursors.items()), headers, payloads[0] if len(payloads) == 1 else b"".join(payloads))


def _unacknowledged(source: Source) -> Sequence[int]:
    batch = source.batch
    parts = list(missing(source.acked, max(source.cursor, batch.offset), batch.offset + batch.messages))
    return parts[0] if len(parts) == 1 else list(chain.from_iterable(parts))


def _passing(batch: IndexedBatch, offsets: Sequence[int], verdicts: Iterable[bool | None]) -> Sequence[int]:
    passing = compress(range(batch.offset, batch.offset + batch.messages), verdicts)
    return list(passing) if len(offsets) == batch.messages else sorted(set(passing).intersection(offsets))
