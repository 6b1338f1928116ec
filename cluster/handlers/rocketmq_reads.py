"""The leader's handling of a RocketMQ consumer group's reads, offsets and retries."""

from typing import NamedTuple

import trio

from mqcluster.cluster.filters.compiler import Filter, compile_accepted, compile_filter
from mqcluster.cluster.filters.deleted_sources import without_deleted_sources
from mqcluster.cluster.handlers.rocketmq_members import RocketMQMemberHandlers
from mqcluster.cluster.leader.delivery import Deliverer, Source
from mqcluster.cluster.leader.long_poll import ANY_NEW_TOPIC, LONGEST_WAIT_S, LongPolls
from mqcluster.cluster.leader.room import Room
from mqcluster.cluster.leader.throttle import ReaderThrottle, Throttle
from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.cluster.server.group_listing import subscriptions_in_slices
from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.state.commands_groups import MarkPulled, MessageCopy, QueueOffset, SendBack, SetOffsets
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.topic_tombstones import NO_SOURCE
from mqcluster.cluster.state.topics import Topic
from mqcluster.protocol.batch import pack_payload
from mqcluster.protocol.codec import checksum
from mqcluster.protocol.delays import MAX_LEVELS
from mqcluster.protocol.errors import Conflict, DiskFull
from mqcluster.protocol.groups import EVERYTHING
from mqcluster.protocol.limits import (
    MAX_BATCH_MESSAGES,
    MAX_QUEUES,
    MIB,
    check_body_size,
    check_name,
    check_queue,
    check_token,
)
from mqcluster.protocol.requests import fetch
from mqcluster.protocol.requests import rocketmq as requests
from mqcluster.protocol.requests.base import Done, Rows
from mqcluster.protocol.requests.rocketmq import FoundOffset, GroupOffset, ReadQueueReply
from mqcluster.protocol.rocketmq_groups import dead_letter_topic, retry_topic
from mqcluster.protocol.unpacking import check_payload
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.heartbeat_priority import HeartbeatPriority
from mqcluster.replication.leadership import Proposals
from mqcluster.storage.log import CommitLog

# RocketMQ starts a new group at the head of a queue that is whole and still in memory, wherever it asks to start.
_RECENT_BYTES = 1024 * MIB


class _QueueSpan(NamedTuple):
    """The offsets of one queue."""

    topic_id: int
    head: int  # where the queue began, which is past the offsets of an earlier topic of the same name
    start: int  # what retention has kept
    end: int


class RocketMQReadHandlers:
    """These members read one queue at a time, commit offsets, and send failed messages back."""

    def __init__(
        self,
        proposals: Proposals,
        time: GroupTime,
        log: CommitLog,
        heartbeats: HeartbeatPriority,
        machine: Machine,
        long_polls: LongPolls,
        deliverer: Deliverer,
        throttle: Throttle,
        room: Room,
        members: RocketMQMemberHandlers,
    ) -> None:
        self._proposals = proposals
        self._time = time
        self._log = log
        self._heartbeats = heartbeats
        self._long_polls = long_polls
        self._deliverer = deliverer
        self._throttle = throttle
        self._room = room
        self._members = members
        self._check_group = members.check_group
        self._topics = machine.topics
        self._queues = machine.queues
        self._subscriptions = machine.consumer_groups.subscriptions
        self._groups = machine.rocketmq_groups
        self._tombstones = machine.tombstones
        self._stamps = machine.stamps
        self._sent_back: dict[tuple[int, ...], int] = {}  # by a group's subscription ids, while there is no room

    @handles(requests.ReadQueue)
    async def read(self, request: requests.ReadQueue, exchange: Exchange) -> ReadQueueReply:
        group = request.group
        name = request.topic
        queue = request.queue
        offset = request.offset
        self._check_group(group)
        if self._topic_id(group, name, queue) != ANY_NEW_TOPIC and not self._tombstones.is_marked(name):
            await self._proposals.execute(MarkPulled(name))
        with trio.move_on_after(min(request.wait_s, LONGEST_WAIT_S)):
            while (span := self._span(group, name, queue)).end == max(offset, span.head):
                await self._long_polls.wait(span.topic_id)
        await self._heartbeats.yield_to_heartbeats()
        async with exchange.connection.reading:
            topic_id, head, start, end = self._span(group, name, queue)
            if start == head:
                # An offset of an earlier topic just goes on at the head. A client would take 10 s to correct it.
                offset = max(offset, head)
                start = 0
            if not start <= offset < end:
                exchange.reply_blob = b""
                return ReadQueueReply(start, end, min(max(offset, start), end), ())
            filter_ = without_deleted_sources(self._tombstones, name, topic_id, self._filter_of(request))
            batches = self._queues.batches(topic_id, queue, offset)
            sources = (Source(batch, queue, offset, (), filter_) for batch in batches)
            credit = min(max(request.credit, 1), MAX_BATCH_MESSAGES)
            throttle = ReaderThrottle(self._throttle, exchange.connection)
            delivery = await self._deliverer.deliver(sources, credit, throttle)
        exchange.reply_blob = delivery.blob
        return ReadQueueReply(start, end, delivery.cursors[0].offset, delivery.batches)

    @handles(requests.GetOffset)
    async def get_offset(self, request: requests.GetOffset, exchange: Exchange) -> GroupOffset:
        self._check_group(request.group)
        span = self._span(request.group, request.topic, request.queue)
        first = next(self._queues.batches(span.topic_id, request.queue, 0), None)
        is_recent = first is None or first.extent.address > self._log.applied.end - _RECENT_BYTES
        subscription = self._subscriptions.find(request.group, request.topic, "")
        return GroupOffset(self._groups.offset(subscription, request.queue), span.start == span.head and is_recent)

    @handles(requests.SetOffsets)
    async def set_offsets(self, request: requests.SetOffsets, exchange: Exchange) -> Done:
        self._check_group(request.group)
        check_name("topic", request.topic)
        # A client that has just reconnected commits before its gateway has heard what kind it is.
        only_forward = request.only_forward or await self._members.has_push_consumers(request.group)
        subscription = self._subscriptions.find(request.group, request.topic, "")
        moved = [
            QueueOffset(queue, offset)
            for queue, offset in request.offsets
            if self._groups.would_move(subscription, queue, offset, only_forward)
        ]
        if moved:
            command = SetOffsets(request.group, request.topic, moved, only_forward, self._time.latest_ms())
            await self._proposals.execute(command)
        return Done()

    @handles(requests.GetStoredTimes)
    async def get_stored_times(self, request: requests.GetStoredTimes, exchange: Exchange) -> Rows[int]:
        check_name("topic", request.topic)
        topic = self._topics.get(request.topic)
        times_ms = []
        for queue, offset in request.places[:MAX_QUEUES]:
            check_queue(request.topic, queue, topic.queues)
            batch = next(self._queues.batches(topic.id, queue, offset), None)
            times_ms.append(batch.stored_ms if batch is not None and batch.offset <= offset else 0)
        return Rows(tuple(times_ms))

    @handles(requests.FindOffset)
    async def find_offset(self, request: requests.FindOffset, exchange: Exchange) -> FoundOffset:
        """It needs no look-up index."""
        check_name("topic", request.topic)
        if self._tombstones.was_deleted(request.topic, request.message_id):
            return FoundOffset(None, topic_was_deleted=True)
        topic = self._topics.get(request.topic)
        for queue in range(topic.queues):
            if (offset := self._queues.offset_of(topic.id, queue, request.message_id)) is not None:
                return FoundOffset(fetch.QueueOffset(queue, offset))
            await self._heartbeats.yield_to_heartbeats()
        return FoundOffset(None)

    @handles(requests.SendBack)
    async def send_back(self, request: requests.SendBack, exchange: Exchange) -> Done:
        group = request.group
        name = request.topic
        message = request.message
        self._check_group(group)
        check_name("topic", name)
        check_queue(name, message.queue, MAX_QUEUES)
        check_token(request.token)
        bodies, columns = check_payload(exchange.blob, 1, request.columns_bytes, checksum(exchange.blob))
        check_body_size(len(bodies[0]))
        if not self._tombstones.was_deleted(name, message.id):
            await self._check_room(group, name)
        if self._tombstones.was_deleted(name, message.id):  # perhaps during that check
            return Done()
        level = 0 if message.attempt > self._max_retries(request) else min(request.delay_level, MAX_LEVELS)
        topic = None if name == retry_topic(group) else self._topics.find(name)
        if topic is None:  # it may be in another broker group
            name = retry_topic(group)
            source_id = NO_SOURCE
        else:
            source_id = topic.id
        origin = (message.offset, message.attempt + 1, False, source_id)
        columns = columns._replace(dues=None, ids=[message.id] if message.id else None, origins=[origin])
        columns_bytes, payload = pack_payload(bodies, columns)
        copy = MessageCopy(message.id, columns_bytes, len(payload), checksum(payload))
        token = f"{request.topic} {self._restarted_ms(group, request.topic)} {request.token}"
        command = SendBack(group, name, source_id, message.queue, level, copy, token)
        await self._proposals.execute(command, payload)
        return Done()

    def _restarted_ms(self, group: str, topic: str) -> int:
        """Return when the group was last reset or deleted. It then gets old messages again, as new attempts."""
        subscriptions = [self._subscriptions.find(group, name, "") for name in (topic, retry_topic(group))]
        stamps = [self._stamps.of_subscription(each.id) for each in subscriptions if each is not None]
        resets_ms = [stamp.started for stamp in stamps if stamp.start_ms is not None]  # a first commit is no reset
        return max([self._stamps.of_group(group).deleted, *resets_ms])

    def _max_retries(self, request: requests.SendBack) -> int:
        """A limit that an operator has set for the group beats the consumer's own."""
        if self._subscriptions.find(request.group, request.topic, "") is None:
            return request.max_retries
        group_limit = self._subscriptions.settings(request.group).max_retries
        return request.max_retries if group_limit is None else group_limit

    async def _check_room(self, group: str, topic: str) -> None:
        """A send-back is how a member gets past a message, so it may use the room that is kept for acknowledging.

        It can be repeated at will, though. So a group gets one for each message that it is owed.
        """
        try:
            self._room.check(topic)
            self._room.check(retry_topic(group))
            self._room.check(dead_letter_topic(group))
        except DiskFull:
            ids = []
            committed = 0
            stored = 0
            async for each in subscriptions_in_slices(self._subscriptions, group, TimeSlices(self._heartbeats)):
                if not each.broadcast:
                    ids.append(each.id)
                    committed += sum(self._groups.offset(each, queue) or 0 for queue in range(each.queues))
                    stored += sum(self._queues.ends(each.topic_id, each.queues))
            key = tuple(ids)
            reached = max(committed, self._sent_back.get(key, 0))
            if reached >= stored:
                raise
            self._sent_back[key] = reached + 1
        else:
            self._sent_back.clear()

    def _span(self, group: str, name: str, queue: int) -> _QueueSpan:
        topic_id = self._topic_id(group, name, queue)
        head = self._tombstones.head(name, queue)
        start, end = self._queues.span(topic_id, queue)
        return _QueueSpan(topic_id, head, max(start, head), max(end, head))

    def _topic_id(self, group: str, name: str, queue: int) -> int:
        """A retry topic that does not exist yet is read as empty."""
        check_name("topic", name)
        absent = name == retry_topic(group) and self._topics.find(name) is None
        topic = Topic(ANY_NEW_TOPIC, 1) if absent else self._topics.get(name)
        check_queue(name, queue, topic.queues)
        return topic.id

    def _filter_of(self, request: requests.ReadQueue) -> Filter:
        if request.filter is not None:
            return compile_filter(*request.filter)
        if request.topic == retry_topic(request.group):
            return compile_accepted(*EVERYTHING)
        subscription = self._subscriptions.find(request.group, request.topic, "")
        if subscription is None or subscription.filter is None:
            raise Conflict(
                f"group {request.group!r} has not said what it reads of {request.topic!r}. Its next heartbeat will."
            )
        return compile_accepted(*subscription.filter)
