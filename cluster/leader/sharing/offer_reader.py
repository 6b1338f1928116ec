"""Reading a subscription's messages from the log: those that are offered to a member, or only their keys."""

import heapq
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import trio

from mqcluster.cluster.filters.compiler import Filter, compile_accepted
from mqcluster.cluster.filters.deleted_sources import without_deleted_sources
from mqcluster.cluster.leader.delivery import Deliverer, Delivery, Source
from mqcluster.cluster.leader.owed import OwedMessages
from mqcluster.cluster.leader.sharing.share import Offer
from mqcluster.cluster.leader.throttle import ReaderThrottle
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.compression import expanded_size
from mqcluster.protocol.groups import EVERYTHING, is_retries, order_key
from mqcluster.protocol.requests.fetch import DeliveredBatch
from mqcluster.protocol.requests.members import InPlaceRetry
from mqcluster.protocol.unpacking import Unpacked, is_large
from mqcluster.protocol.util import ranges
from mqcluster.protocol.util.ranges import Bounds

_KEYS_PER_READ = 16_384


class OfferRead(NamedTuple):
    """The first part of an offer."""

    covered: Offer  # what the delivery has, and what it passed over as filtered out or acknowledged
    delivery: Delivery
    in_place: Sequence[InPlaceRetry]


class KeyRun(NamedTuple):
    """The keys of messages that lie next to each other. None stands for one that is not to be delivered."""

    stream: int
    start: int
    keys: Sequence[Hashable]


class OfferReader:
    """Reads offers through the same `Deliverer` as every other reader."""

    def __init__(self, machine: Machine, deliverer: Deliverer) -> None:
        self._deliverer = deliverer
        self._queues = machine.queues
        self._tombstones = machine.tombstones
        self._offsets = machine.consumer_groups.offsets

    async def read(
        self,
        subscription: Subscription,
        offer: Offer,
        credit: int,
        throttle: ReaderThrottle | None = None,
        *,
        retries_first: bool = False,
    ) -> OfferRead:
        """Read in the order of the log. With `retries_first`, no backlog delays a retry."""
        first: list[Iterator[Source]] = []
        rest: list[Iterator[Source]] = []
        for stream, bounds in offer.items():
            (first if retries_first and is_retries(stream) else rest).append(
                self._sources(subscription, stream, bounds)
            )
        owed = OwedMessages(self._offsets, subscription)
        sources = owed.among(chain(heapq.merge(*first), heapq.merge(*rest)))
        may_bulk = subscription.filter in (None, EVERYTHING)
        delivery = await self._deliverer.deliver(_only_offered(sources, offer), credit, throttle, may_bulk=may_bulk)
        if not delivery.cursors:  # retention has dropped all of it
            return OfferRead(offer, delivery, ())
        covered = {stream: ranges.intersection((0, end), offer[stream]) for stream, end in delivery.cursors}
        return OfferRead(covered, delivery, owed.in_place)

    async def read_keys(self, subscription: Subscription, unknown: Offer, order: int) -> list[KeyRun]:
        """Return the keys of the first of these messages, in the order of the log."""
        covered, delivery, _ = await self.read(subscription, unknown, _KEYS_PER_READ)
        reached = {stream: bounds[0] for stream, bounds in covered.items() if bounds}
        runs = []
        blob = memoryview(delivery.blob)
        for batch in delivery.batches:
            payload, blob = blob[: batch.size_bytes], blob[batch.size_bytes :]
            if is_large(expanded_size(payload, batch.columns_bytes), batch.columns_bytes):
                keys = await trio.to_thread.run_sync(_keys_of, batch, payload, order)
            else:
                keys = _keys_of(batch, payload, order)
            runs.append(_spread(batch, keys, reached[batch.stream]))
            reached[batch.stream] += len(runs[-1].keys)
        for stream, start in reached.items():
            if start < covered[stream][-1]:
                runs.append(KeyRun(stream, start, [None] * (covered[stream][-1] - start)))
        return runs

    def _sources(self, subscription: Subscription, stream: int, bounds: Bounds) -> Iterator[Source]:
        """Yield the batches that have some of these messages."""
        filter_ = self._filter(subscription, stream)
        wanted = iter(ranges.pairs(bounds))
        start, end = next(wanted)
        while True:
            for batch in self._queues.batches(*subscription.place(stream), start):
                batch_end = batch.offset + batch.messages
                if batch.offset < end:
                    yield Source(batch, stream, start, (), filter_)
                if end <= batch_end:
                    passed_to = batch_end if batch.offset < end else batch.offset
                    while end <= passed_to:
                        if (following := next(wanted, None)) is None:
                            return
                        start, end = following
                    start = max(start, passed_to)
                    break
            else:
                return

    def _filter(self, subscription: Subscription, stream: int) -> Filter | None:
        filter_ = None if is_retries(stream) else compile_accepted(*subscription.filter or EVERYTHING)
        return without_deleted_sources(self._tombstones, subscription.topic, subscription.topic_id, filter_)


def _only_offered(sources: Iterable[Source], offer: Offer) -> Iterator[Source]:
    """Have a delivery leave out what is not offered, as it does what is acknowledged."""
    for source in sources:
        span = (max(source.cursor, source.batch.offset), source.end)
        if others := ranges.difference(span, offer[source.stream]):
            source = source._replace(acked=ranges.union(source.acked, others))
        yield source


def _keys_of(batch: DeliveredBatch, payload: Buffer, order: int) -> Sequence[Hashable]:
    shard_keys = Unpacked(payload, batch.columns_bytes, batch.first_id).columns.shard_keys
    keys = [None] * batch.messages if shard_keys is None else shard_keys[: batch.messages]
    if None not in keys:
        return keys
    offsets = batch.offsets or range(batch.first_offset, batch.first_offset + batch.messages)
    return [order_key(order, key, batch.stream, offset) for key, offset in zip(keys, offsets, strict=True)]


def _spread(batch: DeliveredBatch, keys: Sequence[Hashable], start: int) -> KeyRun:
    """Put each key in its place among all the offsets from `start` to the batch's last message."""
    if batch.offsets is None and batch.first_offset == start:
        return KeyRun(batch.stream, start, keys)
    offsets = batch.offsets or range(batch.first_offset, batch.first_offset + batch.messages)
    spread: list[Hashable] = [None] * (offsets[-1] + 1 - start)
    for offset, key in zip(offsets, keys, strict=True):
        spread[offset - start] = key
    return KeyRun(batch.stream, start, spread)
