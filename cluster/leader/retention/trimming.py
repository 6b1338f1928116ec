"""Dropping queues' oldest batches, but never a message that a consumer group is owed."""

import heapq
import math
from collections.abc import Iterator
from itertools import chain, islice, takewhile
from typing import NamedTuple

from mqcluster.cluster.filters.compiler import compile_accepted
from mqcluster.cluster.leader.delivery import Deliverer, Source
from mqcluster.cluster.leader.owed import OwedMessages
from mqcluster.cluster.server.time_slices import PAGE_ROWS, TimeSlices
from mqcluster.cluster.state.commands import QueueTrim, SkipFiltered, TrimChosenQueues
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.protocol.groups import EVERYTHING, is_retries, queue_of
from mqcluster.protocol.reports import Hold
from mqcluster.replication.leadership import Proposals
from mqcluster.scheduler.state.format_constants import TRIM_WORK
from mqcluster.storage.queues import Head, IndexedBatch, QueueId


class Unowed(NamedTuple):
    """How far a queue may be trimmed."""

    offset: int
    hold: Hold | None  # what keeps it from being trimmed as far as was asked


class Shedding(NamedTuple):
    """What came of making a topic smaller."""

    messages: int
    is_enough: bool
    hold: Hold | None  # a group that is owed the rest


class Trimmer:
    """Finds out what the groups are owed, and proposes trims."""

    def __init__(self, proposals: Proposals, deliverer: Deliverer, machine: Machine) -> None:
        self._proposals = proposals
        self._deliverer = deliverer
        self._log_start = machine.log_start
        self._queues = machine.queues
        self._subscriptions = machine.consumer_groups.subscriptions
        self._offsets = machine.consumer_groups.offsets

    async def trim(self, trims: list[QueueTrim]) -> int:
        """Return how many messages were dropped."""
        messages = 0
        done = 0
        while done < len(trims):
            dropped = await self._proposals.execute(TrimChosenQueues(trims[done : done + TRIM_WORK]))
            messages += sum(dropped)
            done += len(dropped)
        return messages

    async def shed(
        self, queue_ids: list[QueueId], size_bytes: int, layout_version: int, slices: TimeSlices
    ) -> Shedding:
        """Drop this many bytes from some queues of a topic: the oldest batches that nobody is owed."""
        messages = 0
        hold = None
        while size_bytes > 0:
            oldest: dict[QueueId, IndexedBatch] = {}
            for queue_id in queue_ids:
                if (batch := next(self._queues.batches(*queue_id, 0), None)) is not None:
                    unowed = await self.unowed(queue_id, batch.offset + batch.messages, slices)
                    hold = hold or unowed.hold
                    if unowed.hold is None:
                        oldest[queue_id] = batch
            queue_ids = list(oldest)
            offsets, _ = await self._oldest_bytes(oldest, size_bytes, {}, slices)
            unowed_ends = {each: (await self.unowed(each, offset, slices)).offset for each, offset in offsets.items()}
            # What a group is owed of those batches stays. The next round takes as much from the other queues.
            wanted = {queue_id: oldest[queue_id] for queue_id in offsets}
            offsets, planned_bytes = await self._oldest_bytes(wanted, size_bytes, unowed_ends, slices)
            trims = [
                QueueTrim(Head(oldest[queue_id].first_extent.record_address, *queue_id), offset, layout_version)
                for queue_id, offset in offsets.items()
            ]
            if not (dropped := await self.trim(trims)):
                break
            messages += dropped
            size_bytes -= planned_bytes
        return Shedding(messages, size_bytes <= 0, hold)

    async def _oldest_bytes(
        self, oldest: dict[QueueId, IndexedBatch], size_bytes: int, ends: dict[QueueId, int], slices: TimeSlices
    ) -> tuple[dict[QueueId, int], int]:
        """Choose some queues' oldest batches, up to this size and these offsets. Return their ends, and their size."""
        offsets = {}
        chosen_bytes = 0
        queues = [self._batches_from(each, first, ends.get(each, math.inf)) for each, first in oldest.items()]
        for batch, queue_id in heapq.merge(*queues):
            offsets[queue_id] = batch.offset + batch.messages
            chosen_bytes += batch.size_in_log
            if chosen_bytes >= size_bytes:
                break
            await slices.yield_if_over()
        return offsets, chosen_bytes

    def _batches_from(
        self, queue_id: QueueId, first: IndexedBatch, end: float
    ) -> Iterator[tuple[IndexedBatch, QueueId]]:
        """They are read in pages, so the state may change between any two."""
        page = [first]
        while page and page[0].offset < end:
            yield from ((batch, queue_id) for batch in page if batch.offset < end)
            page = list(islice(self._queues.batches(*queue_id, page[-1].offset + page[-1].messages), PAGE_ROWS))

    async def unowed(self, queue_id: QueueId, offset: int, slices: TimeSlices) -> Unowed:
        """Return how far, up to the end of some batch, no group is owed a queue's batches."""
        hold = None
        for subscription, stream in self._readers(queue_id):
            if (owed := await self._first_owed_batch(subscription, stream, offset)) is not None:
                offset = owed
                hold = Hold(subscription.group, subscription.topic, subscription.broadcast or None)
            await slices.yield_if_over()
        return Unowed(offset, hold)

    def _readers(self, queue_id: QueueId) -> Iterator[tuple[Subscription, int]]:
        """Yield a queue's readers. They are read in pages, so the state may change between any two."""
        after_id = 0
        while page := self._log_start.readers(*queue_id, after_id, PAGE_ROWS):
            yield from page
            last, _ = page[-1]
            after_id = last.id

    async def _first_owed_batch(self, subscription: Subscription, stream: int, end: int) -> int | None:
        """Return the offset of the first batch before `end` that a subscription is owed. Skip what it filters out."""
        offsets = self._offsets
        queue = queue_of(stream)
        spelling = subscription.filter or EVERYTHING
        filter_ = compile_accepted(*EVERYTHING if is_retries(stream) else spelling)
        while True:
            offset = self._log_start.first_owed(subscription, stream)
            batches = self._queues.batches(*subscription.place(stream), offset)
            first = next(batches, None)
            if first is None or first.offset >= end:
                return None
            if filter_.passes is None or self._subscriptions.get(subscription.id) != subscription:
                return first.offset
            old = takewhile(lambda batch: batch.offset < end, chain([first], batches))
            epoch = offsets.ownership(subscription, queue).epoch
            sources = (Source(batch, stream, offset, filter=filter_) for batch in old)
            wanted = await self._deliverer.first_wanted(OwedMessages(offsets, subscription).among(sources))
            if wanted == offset:
                return first.offset
            await self._proposals.execute(SkipFiltered(subscription.id, queue, epoch, spelling, wanted))
