"""The state machine of pulling groups. It keeps them in the feeds, positions and dead letters of any other group."""

from typing import Any

from mqcluster.cluster.state.dead_letters import DeadLetter
from mqcluster.cluster.state.dedup import DedupKeys
from mqcluster.cluster.state.groups import ConsumerGroups
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.cluster.state.topic_changes import TopicChanges
from mqcluster.cluster.state.topic_tombstones import NO_SOURCE, TopicTombstones
from mqcluster.cluster.state.topics import Topic, Topics
from mqcluster.protocol.groups import stream_of
from mqcluster.protocol.rocketmq_groups import dead_letter_topic, retry_topic
from mqcluster.protocol.util.ranges import first_missing
from mqcluster.replication.commands import Context
from mqcluster.scheduler.leader.timers import schedule_batch
from mqcluster.scheduler.state.delays import Schedule
from mqcluster.storage.queues import Queues

# Send-backs' tokens are kept among the deduplication keys, under an id that no topic has.
_TOKENS = 0
_TOKEN_MEMORY_MS = 600_000  # a gateway repeats a send-back for 10 s


class RocketMQGroups:
    def __init__(
        self,
        topics: Topics,
        queues: Queues,
        schedule: Schedule,
        consumer_groups: ConsumerGroups,
        topic_changes: TopicChanges,
        tombstones: TopicTombstones,
        dedup_keys: DedupKeys,
    ) -> None:
        self._topics, self._queues, self._schedule, self._topic_changes = topics, queues, schedule, topic_changes
        self._consumer_groups, self._feeds, self._positions = (
            consumer_groups,
            consumer_groups.feeds,
            consumer_groups.positions,
        )
        self._tombstones, self._dedup_keys = tombstones, dedup_keys

    def offset(self, feed: Subscription | None, queue: int) -> int | None:
        """Return where the group goes on in a queue, or None if that was never set. Setting it starts an epoch."""
        if feed is None or not self._positions.ownership(feed, queue).epoch:
            return None
        return first_missing(self._positions.get(feed, stream_of(queue, retries=False)).acked)

    def would_move(self, feed: Subscription | None, queue: int, offset: int, only_forward: bool) -> bool:
        before = self.offset(feed, queue)
        return before is None or (offset > before if only_forward else offset != before)

    def enrol(self, context: Context, group: str, topic: str, filter_: Any) -> None:
        self._feeds.save(self._feed(context, group, topic)._replace(filter=filter_))

    def set_offsets(self, context: Context, group: str, topic: str, offsets: Any, only_forward: bool) -> None:
        feed = self._feed(context, group, topic)
        for queue, offset in offsets:
            if queue < feed.queues and self.would_move(feed, queue, offset, only_forward):
                before, offset = self.offset(feed, queue), min(offset, self._queues.end(feed.topic_id, queue))
                self._consumer_groups.acknowledged_messages += max(offset - (before or 0), 0)
                self._positions.move(feed, queue, offset)
        if not feed.started:
            self._feeds.save(feed._replace(started=True))

    def lock(self, context: Context, group: str, topic: str, moves: Any) -> None:
        """Each move names the holder that it replaces, so of two members that ask together one gets the queue."""
        feed = self._feed(context, group, topic)
        for queue, before, after in moves:
            ownership = self._positions.ownership(feed, queue)
            if queue < feed.queues and (ownership.owner if ownership.held else "") == before:
                self._positions.set_ownership(feed, queue, ownership._replace(owner=after, held=bool(after)))

    def send_back(
        self, context: Context, group: str, topic: str, source_id: int, queue: int, level: int, copy: Any, token: str
    ) -> None:
        """Schedule a copy of a message for the group's retry topic, or with level 0 make it a dead letter."""
        if source_id != NO_SOURCE and not self._queues.exists(source_id):
            return
        if self._dedup_keys.find(_TOKENS, key := f"{group} {token}", context.earliest_ms):
            return
        feed = self._feed(context, group, topic)
        self._dedup_keys.remember(_TOKENS, key, True, context.latest_ms + _TOKEN_MEMORY_MS)
        message_id, columns_bytes, size_bytes, crc = copy
        extent, now_ms = context.extent(0, size_bytes, crc), context.latest_ms
        self._consumer_groups.failed_messages += 1
        if level:
            place = (self.retry_topic_for(context, group, source_id), 0)
            schedule_batch(self._schedule, context, (level, now_ms, now_ms, None), place, extent, 1, columns_bytes)
            return
        message_id = message_id or extent.address
        letter = DeadLetter(message_id, extent, columns_bytes, queue, now_ms, "the consumer sent it back")
        self._consumer_groups.dead_letters.add(feed.id, letter)
        dead = self._own_topic(context, dead_letter_topic(group))
        self._tombstones.add_source(dead.id, source_id)
        if source_id == NO_SOURCE:  # the letter is listed under the retry topic
            self._tombstones.add_source(feed.topic_id, NO_SOURCE)
        self._queues.append(dead.id, 0, extent, 1, columns_bytes, message_id, now_ms)

    def delete_group(self, context: Context, group: str, stamp: int = 0) -> None:
        """A group's retry topic goes with it, or a new group of that name would get the old retries.

        One that no pulling member has used is a topic like any other.
        """
        retries = self._feeds.find(group, retry_topic(group), "")
        self._consumer_groups.delete_group(context, group, stamp)
        if retries is not None and self._tombstones.is_marked(retries.topic):
            self._topic_changes.delete(context, retries.topic, retries.topic_id)

    def retry_topic_for(self, context: Context, group: str, source_id: int) -> int:
        """Return the id of the group's retry topic, which is about to get a copy from that topic."""
        topic_id = self._feed(context, group, retry_topic(group)).topic_id
        self._tombstones.add_source(topic_id, source_id)
        return topic_id

    def _feed(self, context: Context, group: str, topic: str) -> Subscription:
        if topic == retry_topic(group):
            self._own_topic(context, topic)
        return self._feeds.ensure(group, topic, "")

    def _own_topic(self, context: Context, name: str) -> Topic:
        self._tombstones.mark(context, name)
        self._topic_changes.place(context, name, 1)
        return self._topics.get(name)
