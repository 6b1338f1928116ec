"""Reading queues: long polls, for readers outside any consumer group."""

import heapq
from collections.abc import Iterator, Sequence

import trio

from mqcluster.cluster.filters.compiler import Filter, compile_filter
from mqcluster.cluster.filters.deleted_sources import without_deleted_sources
from mqcluster.cluster.leader.delivery import Deliverer, Source
from mqcluster.cluster.leader.long_poll import ANY_NEW_TOPIC, LONGEST_WAIT_S, LongPolls
from mqcluster.cluster.leader.starts import offsets_at
from mqcluster.cluster.leader.throttle import ReaderThrottle, Throttle
from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.topics import Topic
from mqcluster.protocol.errors import InvalidRequest, ProtocolError
from mqcluster.protocol.limits import MAX_BATCH_MESSAGES, check_name
from mqcluster.protocol.requests.fetch import Fetch, FetchReply, MissedMessages, QueueOffset, Seek, SeekReply
from mqcluster.replication.heartbeat_priority import HeartbeatPriority

_NO_TOPIC = Topic(ANY_NEW_TOPIC, 0)


class FetchHandlers:
    """Holds each read until it has something to deliver."""

    def __init__(
        self,
        heartbeats: HeartbeatPriority,
        machine: Machine,
        long_polls: LongPolls,
        deliverer: Deliverer,
        throttle: Throttle,
    ) -> None:
        self._heartbeats = heartbeats
        self._long_polls = long_polls
        self._deliverer = deliverer
        self._throttle = throttle
        self._topics = machine.topics
        self._queues = machine.queues
        self._tombstones = machine.tombstones

    @handles(Seek)
    async def seek(self, request: Seek, exchange: Exchange) -> SeekReply:
        topic = self._find(request.topic)
        return SeekReply(topic.id, await offsets_at(self._queues, topic, request.time_ms))

    @handles(Fetch)
    async def fetch(self, request: Fetch, exchange: Exchange) -> FetchReply:
        """The messages come in the order of the log."""
        _check_distinct([cursor.queue for cursor in request.cursors])
        filter_ = compile_filter(request.filter_kind, request.filter_text)
        known = Topic(request.topic_id, request.queues)
        with trio.move_on_after(min(request.wait_s, LONGEST_WAIT_S)):
            while self._find(request.topic) == known and not self._cursors_behind(request, known):
                await self._long_polls.wait(known.id)
        await self._heartbeats.yield_to_heartbeats()
        async with exchange.connection.reading:
            topic = self._find(request.topic)
            screened = without_deleted_sources(self._tombstones, request.topic, topic.id, filter_)
            behind = self._cursors_behind(request, known)
            sources = [self._sources((known.id, queue), queue, offset, screened) for queue, offset in behind]
            gaps = {queue: self._queues.span(known.id, queue).start - offset for queue, offset in behind}
            throttle = ReaderThrottle(self._throttle, exchange.connection)
            delivery = await self._deliverer.deliver(heapq.merge(*sources), MAX_BATCH_MESSAGES, throttle)
        exchange.reply_blob = delivery.blob
        missed = tuple([MissedMessages(queue, gaps[queue]) for queue, _ in delivery.cursors if gaps[queue] > 0])
        return FetchReply(topic.id, topic.queues, delivery.more, delivery.cursors, delivery.batches, missed)

    def _sources(self, place: tuple[int, int], stream: int, cursor: int, filter_: Filter | None) -> Iterator[Source]:
        return (Source(batch, stream, cursor, (), filter_) for batch in self._queues.batches(*place, cursor))

    def _find(self, name: str) -> Topic:
        check_name("topic", name)
        return self._topics.find(name) or _NO_TOPIC

    def _cursors_behind(self, request: Fetch, known: Topic) -> list[QueueOffset]:
        """Return the cursors that have something to read. They mean nothing if the topic has changed."""
        topic = self._find(request.topic)
        if topic != known:
            return []
        behind = []
        for cursor in request.cursors:
            queue, offset = cursor
            if queue >= topic.queues or offset > self._queues.end(topic.id, queue):
                raise InvalidRequest(
                    f"topic {request.topic!r} has no offset {offset} in queue {queue}. Start from an earlier one."
                )
            if self._queues.has_from(topic.id, queue, offset):
                behind.append(cursor)
        return behind


def _check_distinct(streams: Sequence[int]) -> None:
    if len(set(streams)) != len(streams):
        raise ProtocolError("a fetch names a queue twice")
