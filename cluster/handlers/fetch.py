"""Reading queues: long polls, for lone readers and for the members of a group."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import trio

from mqcluster.cluster.filters.compiler import Filter, compile_accepted, compile_filter
from mqcluster.cluster.filters.deleted_sources import without_deleted_sources
from mqcluster.cluster.handlers.deliveries import Delivery, Source, deliver
from mqcluster.cluster.leader.long_poll import ANY_NEW_TOPIC, LongPolls
from mqcluster.cluster.leader.throttle import ReaderThrottle, Throttle
from mqcluster.cluster.server.connection_context import ConnectionContext, WithBlob
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.cluster.state.topics import Topic
from mqcluster.protocol.errors import InvalidRequest, ProtocolError
from mqcluster.protocol.groups import EVERYTHING, is_retries, queue_of
from mqcluster.protocol.limits import MAX_BATCH_MESSAGES, MAX_QUEUES, check_name
from mqcluster.protocol.requests import Types, check_fields
from mqcluster.protocol.util.ranges import Bounds
from mqcluster.replication.node import Node

LONGEST_WAIT_S = 60.0
_NO_TOPIC = Topic(ANY_NEW_TOPIC, 0)


class FetchHandlers:
    def __init__(self, node: Node, machine: Machine, growth: LongPolls, pacing: Throttle) -> None:
        self._node, self._growth, self._pacing = node, growth, pacing
        self._topics, self._queues, self._consumer_groups = machine.topics, machine.queues, machine.consumer_groups
        self._tombstones = machine.tombstones

    async def seek(self, name: str, time_ms: int | None) -> Any:
        """Return the topic's id, and each queue's first offset at or after a time (None: its end)."""
        topic = self._find(name)
        offsets = []
        for queue in range(topic.queues):
            offsets.append(self._queues.offset_at(topic.id, queue, time_ms))
            if time_ms:
                await trio.lowlevel.checkpoint()
        return topic.id, offsets

    async def fetch(
        self,
        line: ConnectionContext,
        name: str,
        topic_id: int,
        queues: int,
        cursors: Any,
        kind: str,
        text: str,
        wait_s: float,
    ) -> WithBlob:
        """Wait for messages, or for the topic or its queues to change. They come in the order of the log."""
        _check_poll(cursors, (int, int), wait_s)
        filter_, known = compile_filter(kind, text), Topic(topic_id, queues)
        with trio.move_on_after(min(wait_s, LONGEST_WAIT_S)):
            while self._find(name) == known and not self._behind(name, known, cursors):
                await self._growth.wait(topic_id)
        await self._node.yield_to_heartbeats()
        async with line.turn_to_read():
            topic, screened = self._find(name), without_deleted_sources(self._tombstones, name, topic_id, filter_)
            sources = [
                self._sources((topic_id, queue), queue, offset, (), screened)
                for queue, offset in self._behind(name, known, cursors)
            ]
            delivery = await self._deliver(line, heapq.merge(*sources), MAX_BATCH_MESSAGES)
        return WithBlob((*topic, *delivery[:3]), delivery.blob)

    async def poll(
        self, line: ConnectionContext, subscription_id: int, member_id: str, cursors: Any, credit: int, wait_s: float
    ) -> WithBlob:
        """Wait for messages in the streams that a member owns. Retries come first, so no backlog delays them."""
        _check_poll(cursors, (int, int, int), wait_s)
        began_ms = self._node.real_ms(self._node.latest_ms())
        subscriptions, offsets = self._consumer_groups.subscriptions, self._consumer_groups.offsets
        if (subscription := subscriptions.get(subscription_id)) is not None:
            line.fetched.update(
                {(subscription_id, c[0]): c[1:] for c in cursors if queue_of(c[0]) < subscription.queues}
            )
        with trio.move_on_after(min(wait_s, LONGEST_WAIT_S)):
            while (subscription := subscriptions.get(subscription_id)) is None or not self._owed(
                subscription, member_id, cursors
            ):
                await self._growth.wait(*(() if subscription is None else (subscription.id, subscription.topic_id)))
        await self._node.yield_to_heartbeats()
        async with line.turn_to_read():
            retries: list[Iterator[Source]] = []
            fresh: list[Iterator[Source]] = []
            in_place: list[Any] = []
            if (subscription := subscriptions.get(subscription_id)) is not None:
                for stream, cursor in self._owed(subscription, member_id, cursors):
                    position = offsets.get(subscription, stream)
                    in_place += [(stream, *row) for row in position.in_place_from(cursor)]
                    filter_ = None if is_retries(stream) else compile_accepted(*subscription.filter or EVERYTHING)
                    filter_ = without_deleted_sources(
                        self._tombstones, subscription.topic, subscription.topic_id, filter_
                    )
                    sources = self._sources(subscription.place(stream), stream, cursor, position.acked, filter_)
                    (retries if is_retries(stream) else fresh).append(sources)
            owed = chain(heapq.merge(*retries), heapq.merge(*fresh))
            delivery = await self._deliver(line, owed, max(credit, 1))
        for stream, cursor in delivery.cursors:
            if (fetched := line.fetched.get((subscription_id, stream))) is not None:
                line.fetched[subscription_id, stream] = fetched[0], cursor
        ended_ms = self._node.real_ms(self._node.earliest_ms())
        return WithBlob((*delivery[:3], in_place, began_ms, ended_ms), delivery.blob)

    async def _deliver(self, line: ConnectionContext, sources: Iterable[Source], credit: int) -> Delivery:
        return await deliver(self._node, sources, credit, ReaderThrottle(self._pacing, line))

    def _sources(
        self, place: tuple[int, int], stream: int, cursor: int, acked: Bounds, filter_: Filter | None
    ) -> Iterator[Source]:
        return (Source(batch, stream, cursor, acked, filter_) for batch in self._queues.batches(*place, cursor))

    def _find(self, name: str) -> Topic:
        check_name("topic", name)
        return self._topics.find(name) or _NO_TOPIC

    def _behind(self, name: str, known: Topic, cursors: Any) -> list[tuple[int, int]]:
        topic, behind = self._find(name), []
        for queue, offset in cursors if topic == known else ():
            if queue >= topic.queues or offset > self._queues.end(topic.id, queue):
                raise InvalidRequest(
                    f"topic {name!r} has no offset {offset} in queue {queue}. Start from an earlier one."
                )
            if self._queues.has_from(topic.id, queue, offset):
                behind.append((queue, offset))
        return behind

    def _owed(self, subscription: Subscription, member_id: str, cursors: Any) -> list[tuple[int, int]]:
        return [
            (stream, cursor)
            for stream, epoch, cursor in cursors
            if queue_of(stream) < subscription.queues
            and self._queues.has_from(*subscription.place(stream), cursor)
            and self._consumer_groups.offsets.owned(subscription, queue_of(stream), member_id, epoch)
        ]


def _check_poll(cursors: Any, types: Types, wait_s: float) -> None:
    if len(cursors) > 2 * MAX_QUEUES or not wait_s >= 0:
        raise ProtocolError("a fetch has too many queues, or a negative wait")
    if len({check_fields(cursor, types)[0] for cursor in cursors}) != len(cursors):
        raise ProtocolError("a fetch names a queue twice")
