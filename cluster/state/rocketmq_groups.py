"""The state machine of RocketMQ's consumer groups, which use the same tables as any other group."""

from mqcluster.cluster.state.commands import DeleteTopic
from mqcluster.cluster.state.commands_groups import DeleteGroup, Enrol, LockQueues, SendBack, SetOffsets
from mqcluster.cluster.state.dead_letters import DeadLetter
from mqcluster.cluster.state.dedup import DedupKeys
from mqcluster.cluster.state.groups import ConsumerGroups, DeliveryFailed, MessagesAcknowledged
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.cluster.state.topic_changes import TopicChanges
from mqcluster.cluster.state.topic_tombstones import NO_SOURCE, TopicTombstones
from mqcluster.cluster.state.topics import Topic, Topics
from mqcluster.protocol.groups import stream_of
from mqcluster.scheduler.state.applying import applies
from mqcluster.scheduler.state.commands import Timing
from mqcluster.scheduler.state.delays import Schedule
from mqcluster.scheduler.state.format_constants import (
    DEAD_LETTER_TOPIC_PREFIX,
    RETRY_TOPIC_PREFIX,
    SEND_BACK_TOKEN_MEMORY_MS,
)
from mqcluster.storage.command_framing import Context
from mqcluster.storage.effects import Effects
from mqcluster.storage.queues import Queues

# Send-backs' tokens are kept among the deduplication keys, under an id that no topic has.
_TOKENS = 0


class RocketMQGroups:
    """Applies what RocketMQ's consumers do: commit offsets, lock queues, and send messages back."""

    def __init__(
        self,
        topics: Topics,
        queues: Queues,
        schedule: Schedule,
        consumer_groups: ConsumerGroups,
        topic_changes: TopicChanges,
        tombstones: TopicTombstones,
        dedup_keys: DedupKeys,
        effects: Effects,
    ) -> None:
        self._effects = effects
        self._topics = topics
        self._queues = queues
        self._schedule = schedule
        self._topic_changes = topic_changes
        self._consumer_groups = consumer_groups
        self._subscriptions = consumer_groups.subscriptions
        self._offsets = consumer_groups.offsets
        self._tombstones = tombstones
        self._dedup_keys = dedup_keys

    def offset(self, subscription: Subscription | None, queue: int) -> int | None:
        """Return where the group goes on in a queue, or None if that was never set. Setting it starts an epoch."""
        if subscription is None or not self._offsets.ownership(subscription, queue).epoch:
            return None
        return self._offsets.first_unacked(subscription, stream_of(queue, retries=False))

    def would_move(self, subscription: Subscription | None, queue: int, offset: int, only_forward: bool) -> bool:
        before = self.offset(subscription, queue)
        return before is None or (offset > before if only_forward else offset != before)

    @applies
    def enrol(self, context: Context, command: Enrol) -> None:
        self._subscriptions.save(self._subscription(command.group, command.topic)._replace(filter=command.filter))

    @applies
    def set_offsets(self, context: Context, command: SetOffsets) -> None:
        subscription = self._subscription(command.group, command.topic)
        for wanted in command.offsets:
            if wanted.queue < subscription.queues and self.would_move(
                subscription, wanted.queue, wanted.offset, command.only_forward
            ):
                before = self.offset(subscription, wanted.queue) or 0
                offset = min(wanted.offset, self._queues.end(subscription.topic_id, wanted.queue))
                self._effects.append(MessagesAcknowledged(max(offset - before, 0)))
                if offset < before:
                    self._subscriptions.shrink_marks.remove(subscription.topic_id)
                self._offsets.move(subscription, wanted.queue, offset)
        if not subscription.started:
            self._consumer_groups.start_at_own_offsets(subscription, command.stamp)

    @applies
    def lock(self, context: Context, command: LockQueues) -> None:
        subscription = self._subscription(command.group, command.topic)
        for change in command.changes:
            ownership = self._offsets.ownership(subscription, change.queue)
            holder = ownership.owner if ownership.held else ""
            if change.queue < subscription.queues and holder == change.before:
                changed = ownership._replace(owner=change.after, held=bool(change.after))
                self._offsets.set_ownership(subscription, change.queue, changed)

    @applies
    def send_back(self, context: Context, command: SendBack) -> None:
        if command.source_id != NO_SOURCE and not self._queues.exists(command.source_id):
            return
        token_key = f"{command.group} {command.token}"
        if self._dedup_keys.find_row(_TOKENS, token_key, context.earliest_ms):
            return
        subscription = self._subscription(command.group, command.topic)
        now_ms = context.latest_ms
        self._dedup_keys.remember_in_row(_TOKENS, token_key, True, now_ms + SEND_BACK_TOKEN_MEMORY_MS)
        copy = command.copy
        extent = context.extent(0, copy.size_bytes, copy.crc)
        self._effects.append(DeliveryFailed())
        if command.level:
            topic_id = self.retry_topic_for(command.group, command.source_id)
            self._schedule.add(
                context, Timing(command.level, now_ms, now_ms), topic_id, 0, extent, 1, copy.columns_bytes
            )
            return
        message_id = copy.message_id or extent.address
        letter = DeadLetter(message_id, extent, copy.columns_bytes, command.queue, now_ms, command.error)
        self._consumer_groups.dead_letters.add(subscription.id, letter)
        dead = self._own_topic(DEAD_LETTER_TOPIC_PREFIX + command.group)
        self._tombstones.add_source(dead.id, command.source_id)
        if command.source_id == NO_SOURCE:  # the letter is listed under the retry topic
            self._tombstones.add_source(subscription.topic_id, NO_SOURCE)
        self._queues.append(dead.id, 0, extent, 1, copy.columns_bytes, message_id, now_ms)

    @applies
    def delete_group(self, context: Context, command: DeleteGroup) -> None:
        """A group's retry topic goes with it, or a new group of that name would get the old retries.

        One that no RocketMQ consumer has used is a topic like any other.
        """
        retries = self._subscriptions.find(command.group, RETRY_TOPIC_PREFIX + command.group, "")
        self._consumer_groups.delete_group(context, command.group, command.stamp)
        if retries is not None and self._tombstones.is_marked(retries.topic):
            self._topic_changes.delete(context, DeleteTopic(retries.topic, retries.topic_id))

    def retry_topic_for(self, group: str, source_id: int) -> int:
        """Return the id of the group's retry topic, which is about to get a copy from that topic."""
        topic_id = self._subscription(group, RETRY_TOPIC_PREFIX + group).topic_id
        self._tombstones.add_source(topic_id, source_id)
        return topic_id

    def _subscription(self, group: str, topic: str) -> Subscription:
        if topic == RETRY_TOPIC_PREFIX + group:
            self._own_topic(topic)
        return self._subscriptions.ensure(group, topic, "")

    def _own_topic(self, name: str) -> Topic:
        self._tombstones.mark(name)
        self._topic_changes.place(name, 1)
        return self._topics.get(name)
