"""Reading a topic backwards, for a person who looks at its newest messages."""

import heapq
from collections.abc import Iterator
from typing import NamedTuple

from mqcluster.cluster.filters.deleted_sources import without_deleted_sources
from mqcluster.cluster.leader.delivery import Deliverer, Source
from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.limits import MAX_BATCH_MESSAGES, check_name
from mqcluster.protocol.requests.lookups import ListNewest, NewestPage
from mqcluster.protocol.summary import ROWS_PER_PAGE
from mqcluster.replication.heartbeat_priority import HeartbeatPriority
from mqcluster.storage.queues import IndexedBatch


class _Unlisted(NamedTuple):
    """The start of a batch, up to the messages that earlier pages had. The newest sorts first."""

    negated_address: int
    batch: IndexedBatch
    messages: int


class NewestHandlers:
    """Merges a topic's queues by where their batches first lay in the log, which is the order of their arrival."""

    def __init__(self, heartbeats: HeartbeatPriority, machine: Machine, deliverer: Deliverer) -> None:
        self._heartbeats = heartbeats
        self._deliverer = deliverer
        self._topics = machine.topics
        self._queues = machine.queues
        self._tombstones = machine.tombstones

    @handles(ListNewest)
    async def list_newest(self, request: ListNewest, exchange: Exchange) -> NewestPage:
        check_name("topic", request.topic)
        async with exchange.connection.reading:
            topic = self._topics.get(request.topic)
            slices = TimeSlices(self._heartbeats)
            ends = {}
            for queue in range(topic.queues):
                await slices.yield_if_over()
                ends[queue] = self._queues.offset_from(topic.id, queue, request.before)
            # From here to the read, nothing may pause: retention could drop the batches meanwhile.
            screen = without_deleted_sources(self._tombstones, request.topic, topic.id, None)
            sources: list[Source] = []
            room = ROWS_PER_PAGE
            for _, batch, messages in self._newest_first(topic.id, ends):
                end = batch.offset + messages
                start = max(batch.offset, end - room)
                sources.append(Source(batch, len(sources), start, filter=screen, cut_at=end))
                if not (room := room - (end - start)):
                    break
            delivery = await self._deliverer.deliver(sources, ROWS_PER_PAGE * MAX_BATCH_MESSAGES)
        exchange.reply_blob = delivery.blob
        addresses = tuple(sources[batch.stream].batch.first_extent.address for batch in delivery.batches)
        if not delivery.cursors:
            return NewestPage(delivery.batches, addresses, more_before=None)
        last = sources[len(delivery.cursors) - 1]
        more_before = last.batch.first_extent.address + last.cursor - last.batch.offset
        return NewestPage(delivery.batches, addresses, more_before)

    def _newest_first(self, topic_id: int, ends: dict[int, int]) -> Iterator[_Unlisted]:
        """Yield the batches that lie before an offset of each queue."""
        heap: list[_Unlisted] = []

        def push_batch_before(queue: int, end: int) -> None:
            if end > self._queues.span(topic_id, queue).start:
                batch = next(self._queues.batches(topic_id, queue, end - 1))
                heapq.heappush(heap, _Unlisted(-batch.first_extent.address, batch, end - batch.offset))

        for queue, end in ends.items():
            push_batch_before(queue, end)
        while heap:
            yield (newest := heapq.heappop(heap))
            push_batch_before(newest.batch.queue, newest.batch.offset)
