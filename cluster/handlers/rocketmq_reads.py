"""The leader's handling of a pulling group's reads, offsets and retries."""

from collections.abc import Callable
from typing import Any, NamedTuple

import trio

from mqcluster.cluster.filters.compiler import compile_accepted, compile_filter
from mqcluster.cluster.filters.deleted_sources import without_deleted_sources
from mqcluster.cluster.handlers.deliveries import Source, deliver
from mqcluster.cluster.handlers.fetch import LONGEST_WAIT_S
from mqcluster.cluster.handlers.produce import ProduceHandlers
from mqcluster.cluster.leader.long_poll import ANY_NEW_TOPIC, LongPolls
from mqcluster.cluster.leader.throttle import ReaderThrottle
from mqcluster.cluster.server.connection_context import ConnectionContext, WithBlob
from mqcluster.cluster.state.commands_groups import MarkPulled, MessageCopy, QueueOffset, SendBack, SetOffsets
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.topic_tombstones import NO_SOURCE
from mqcluster.cluster.state.topics import Topic
from mqcluster.protocol.batch import check_payload, pack_payload
from mqcluster.protocol.codec import checksum
from mqcluster.protocol.delays import MAX_LEVELS
from mqcluster.protocol.errors import Conflict, DiskFull, ProtocolError
from mqcluster.protocol.groups import EVERYTHING
from mqcluster.protocol.limits import (
    MAX_BATCH_MESSAGES,
    MAX_QUEUES,
    MIB,
    check_body_size,
    check_key,
    check_name,
    check_queue,
)
from mqcluster.protocol.requests import check_fields, check_number_rows
from mqcluster.protocol.rocketmq_groups import retry_topic
from mqcluster.replication.node import Node

# RocketMQ starts a new group at the head of a queue that is whole and still in memory, wherever it asks to start.
_RECENT_BYTES = 1024 * MIB


class _Span(NamedTuple):
    topic_id: int
    head: int  # where the queue began
    start: int  # what retention has kept
    end: int


class RocketMQReadHandlers:
    def __init__(
        self,
        node: Node,
        machine: Machine,
        growth: LongPolls,
        sends: ProduceHandlers,
        check_group: Callable[[str], None],
    ) -> None:
        self._node, self._growth, self._sends, self._check_group = node, growth, sends, check_group
        self._topics, self._queues, self._subscriptions = (
            machine.topics,
            machine.queues,
            machine.consumer_groups.subscriptions,
        )
        self._state, self._tombstones = machine.rocketmq_groups, machine.tombstones
        self._sent_back: dict[tuple[int, ...], int] = {}  # by a group's subscriptions, while there is no room

    async def read(
        self,
        line: ConnectionContext,
        group: str,
        name: str,
        queue: int,
        offset: int,
        spelling: Any,
        credit: int,
        wait_s: float,
    ) -> WithBlob:
        """Wait for messages. Return the queue's first offset and end, where to go on, and the batches."""
        self._check_group(group)
        if not wait_s >= 0:
            raise ProtocolError("a read has a negative wait")
        if self._topic_id(group, name, queue) != ANY_NEW_TOPIC and not self._tombstones.is_marked(name):
            await self._node.execute(MarkPulled(name))
        with trio.move_on_after(min(wait_s, LONGEST_WAIT_S)):
            while (span := self._span(group, name, queue)).end == max(offset, span.head):
                await self._growth.wait(span.topic_id)
        await self._node.yield_to_heartbeats()
        async with line.turn_to_read():
            topic_id, head, start, end = self._span(group, name, queue)
            # An offset of an earlier topic just goes on at the head. A client would take 10 s and more to correct it.
            offset, start = (max(offset, head), 0) if start == head else (offset, start)
            if not start <= offset < end:
                return WithBlob((start, end, min(max(offset, start), end), ()), b"")
            if spelling is None:
                filter_ = compile_accepted(*self._stored_filter(group, name))
            else:
                filter_ = compile_filter(*check_fields(spelling, (str, str)))
            screened = without_deleted_sources(self._tombstones, name, topic_id, filter_)
            sources = (Source(b, queue, offset, (), screened) for b in self._queues.batches(topic_id, queue, offset))
            credit = min(max(credit, 1), MAX_BATCH_MESSAGES)
            delivery = await deliver(self._node, sources, credit, ReaderThrottle(self._sends.pacing, line))
        return WithBlob((start, end, delivery.cursors[0][1], delivery.headers), delivery.blob)

    async def offset(self, group: str, name: str, queue: int) -> tuple[int | None, bool]:
        """Return the group's offset in a queue, and whether the queue is young enough to be read from its head."""
        self._check_group(group)
        topic_id, head, start, _ = self._span(group, name, queue)
        first = next(self._queues.batches(topic_id, queue, 0), None)
        recent = self._node.log.applied.end - _RECENT_BYTES
        young = start == head and (first is None or first.extent.address > recent)
        return self._state.offset(self._subscriptions.find(group, name, ""), queue), young

    async def set_offsets(self, group: str, name: str, offsets: Any, only_forward: bool) -> None:
        self._check_group(group)
        check_name("topic", name)
        if len(check_number_rows(offsets, 2)) > MAX_QUEUES or any(queue >= MAX_QUEUES for queue, _ in offsets):
            raise ProtocolError("offsets are given for queues that no topic has")
        subscription = self._subscriptions.find(group, name, "")
        if moved := [
            QueueOffset(queue, offset)
            for queue, offset in offsets
            if self._state.would_move(subscription, queue, offset, only_forward)
        ]:
            await self._node.execute(SetOffsets(group, name, moved, only_forward, self._node.latest_ms()))

    async def stored_at(self, name: str, places: Any) -> list[int]:
        """Return when the message at each (queue, offset) was stored, or 0 if there is none."""
        check_name("topic", name)
        topic, times_ms = self._topics.get(name), []
        for queue, offset in check_number_rows(places[:MAX_QUEUES], 2):
            check_queue(name, queue, topic.queues)
            batch = next(self._queues.batches(topic.id, queue, offset), None)
            times_ms.append(batch.stored_ms if batch is not None and batch.offset <= offset else 0)
        return times_ms

    async def find_place(self, name: str, position: int) -> tuple[int, ...] | None:
        """Return the queue and offset of a message that went straight into its queue. It needs no look-up index.

        Return () if its topic has been deleted.
        """
        check_name("topic", name)
        if self._tombstones.was_deleted(name, position):
            return ()
        topic = self._topics.get(name)
        for queue in range(topic.queues):
            if (offset := self._queues.offset_of(topic.id, queue, position)) is not None:
                return queue, offset
            await self._node.yield_to_heartbeats()
        return None

    async def send_back(
        self,
        payload: memoryview,
        group: str,
        name: str,
        origin: Any,
        columns_bytes: int,
        level: int,
        limit: int,
        token: str,
    ) -> None:
        """Retry a message after a delay level. With level 0, or past the limit of retries, it is a dead letter."""
        self._check_group(group)
        check_name("topic", name)
        message_id, queue, offset, attempt = check_fields(origin, (int, int, int, int))
        check_queue(name, queue, MAX_QUEUES)
        check_key("a send-back's token", token)
        bodies, columns = check_payload(payload, 1, columns_bytes, checksum(payload))
        check_body_size(len(bodies[0]))
        if self._tombstones.was_deleted(name, message_id):
            return
        self._check_room(group)
        if self._subscriptions.find(group, name, "") is not None:
            own_limit = self._subscriptions.settings(group).max_retries
            limit = limit if own_limit is None else own_limit
        topic = self._topics.find(name) if name != retry_topic(group) else None  # it may be in another broker group
        name, source_id = (name, topic.id) if topic else (retry_topic(group), NO_SOURCE)
        columns = columns._replace(dues=None, ids=[message_id] if message_id else None)
        columns_bytes, data = pack_payload(bodies, columns._replace(origins=[(offset, attempt + 1, False, source_id)]))
        copy = MessageCopy(message_id, columns_bytes, len(data), checksum(data))
        level = 0 if attempt > limit else min(level, MAX_LEVELS)
        await self._node.execute(SendBack(group, name, source_id, queue, level, copy, token), data)

    def _check_room(self, group: str) -> None:
        """A send-back is how a member gets past a message, so it may use the room that is kept for acknowledging.

        It can be repeated at will, though. So a group gets one for each message that it is owed.
        """
        try:
            self._sends.check_room()
        except DiskFull:
            subscriptions = [
                subscription for subscription in self._subscriptions.of_group(group) if not subscription.broadcast
            ]
            offsets = sum(
                self._state.offset(subscription, queue) or 0
                for subscription in subscriptions
                for queue in range(subscription.queues)
            )
            reached = max(
                offsets, self._sent_back.get(key := tuple(subscription.id for subscription in subscriptions), 0)
            )
            if reached >= sum(
                sum(self._queues.ends(subscription.topic_id, subscription.queues)) for subscription in subscriptions
            ):
                raise
            self._sent_back[key] = reached + 1
        else:
            self._sent_back.clear()

    def _span(self, group: str, name: str, queue: int) -> _Span:
        topic_id, head = self._topic_id(group, name, queue), self._tombstones.head(name, queue)
        start, end = self._queues.span(topic_id, queue)
        return _Span(topic_id, head, max(start, head), max(end, head))

    def _topic_id(self, group: str, name: str, queue: int) -> int:
        """A retry topic that does not exist yet is read as empty."""
        check_name("topic", name)
        absent = name == retry_topic(group) and self._topics.find(name) is None
        topic = Topic(ANY_NEW_TOPIC, 1) if absent else self._topics.get(name)
        check_queue(name, queue, topic.queues)
        return topic.id

    def _stored_filter(self, group: str, name: str) -> tuple[str, str]:
        if name == retry_topic(group):
            return EVERYTHING
        subscription = self._subscriptions.find(group, name, "")
        if subscription is None or subscription.filter is None:
            raise Conflict(f"group {group!r} has not said what it reads of {name!r}. Its next heartbeat will.")
        return subscription.filter
