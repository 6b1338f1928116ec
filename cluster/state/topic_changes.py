"""The state machine that creates, grows, shrinks and deletes topics."""

from collections.abc import Callable, Iterator

from mqcluster.cluster.state.commands import CreateTopic, DeleteTopic, ShrinkTopic
from mqcluster.cluster.state.groups import ConsumerGroups
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.cluster.state.topic_tombstones import TopicTombstones
from mqcluster.cluster.state.topics import HERE, Topic, Topics
from mqcluster.protocol.errors import Conflict, NotFound
from mqcluster.protocol.groups import stream_of
from mqcluster.protocol.layouts import Layout
from mqcluster.protocol.transactions import PARKED, UNDECIDED
from mqcluster.protocol.util.ranges import size
from mqcluster.scheduler.state.applying import applies
from mqcluster.scheduler.state.delays import Schedule
from mqcluster.scheduler.state.transactions import Transactions
from mqcluster.storage.command_framing import Context
from mqcluster.storage.effects import Effects
from mqcluster.storage.queues import Queues, QueuesChanged


class TopicChanges:
    """Changes a topic together with all that refers to it."""

    def __init__(
        self,
        topics: Topics,
        queues: Queues,
        schedule: Schedule,
        transactions: Transactions,
        consumer_groups: ConsumerGroups,
        tombstones: TopicTombstones,
        effects: Effects,
    ) -> None:
        self._effects = effects
        self._topics = topics
        self._queues = queues
        self._schedule = schedule
        self._transactions = transactions
        self._consumer_groups = consumer_groups
        self._tombstones = tombstones

    @applies
    def create(self, context: Context, command: CreateTopic) -> Topic | None:
        existing = self._topics.find(command.name)
        if existing is not None and command.only_if_new:
            return existing
        return self.place(command.name, command.queues, command.layout)

    def place(self, name: str, queues: int | None, layout: Layout | None = None) -> Topic | None:
        """Take a layout unless a later one is known, and read at least `queues` and all that it writes here."""
        topics = self._topics
        topic = topics.find(name)
        known = topics.layout(name)
        offered = Layout(1, ((HERE, queues or 1),)) if layout is None else layout
        if known is None or offered.version > known.version:
            topics.set_layout(name, offered)
            known = offered
        wanted = max(queues or 0, dict(known.shares).get(HERE, 0))
        if topic is None and wanted:
            topic = topics.set_queues(name, wanted)
            self._tombstones.created(name, topic.id)
        elif topic is not None and wanted > topic.queues:
            topic = self._resize(name, topic, wanted)
        return topic

    @applies
    def shrink(self, context: Context, command: ShrinkTopic) -> None:
        topic = self._topics.get(command.name)
        if command.queues < topic.queues:
            if command.queues < (written := self._topics.write_queues(command.name)):
                raise Conflict(
                    f"topic {command.name!r} writes to {written} queues, so it must read as many. Lower -w first."
                )
            scans = self.waiting_beyond(topic, command.queues)
            self.check_drained(
                command.name,
                command.queues,
                sum(count for rows_from in scans for _, count in rows_from(command.checked_to)),
            )
            self._resize(command.name, topic, command.queues)

    @applies
    def delete(self, context: Context, command: DeleteTopic) -> None:
        name = command.name
        topic_id = command.topic_id
        topic = self._topics.find(name)
        if topic_id != (0 if topic is None else topic.id):
            raise NotFound(f"topic {name!r} was deleted, and may have been created again since.")
        if topic is not None:
            self._tombstones.deleting(context, name, topic_id)
        self._topics.delete(name)
        if topic is not None:
            self._consumer_groups.delete_topic(context, name, topic_id, command.stamp)
            self._transactions.drop_orphans(b"", context.earliest_ms)

    def waiting_beyond(self, topic: Topic, queues: int) -> list[Callable[[int], Iterator[tuple[int, int]]]]:
        """Return scans of the half batches and of the delayed ones, from an id on.

        They yield the id after each batch, and how many messages it has for the queues past these.
        """
        ids = {topic.id, *(subscription.id for subscription in self._consumer_groups.subscriptions.of_topic(topic.id))}

        def half_batches_from(from_id: int) -> Iterator[tuple[int, int]]:
            for half_batch in self._transactions.open_from(from_id):
                count = half_batch.states.count(UNDECIDED) + half_batch.states.count(PARKED)
                is_beyond = half_batch.queue >= queues and half_batch.topic_id in ids
                yield half_batch.last_id + 1, count if is_beyond else 0

        def batches_from(from_id: int) -> Iterator[tuple[int, int]]:
            for delayed in self._schedule.batches_from(from_id):
                is_beyond = delayed.queue >= queues and delayed.topic_id in ids
                yield delayed.last_id + 1, delayed.waiting if is_beyond else 0

        return [half_batches_from, batches_from]

    def check_drained(self, name: str, queues: int, waiting: int) -> None:
        topic = self._topics.get(name)
        unread = sum(self._unread(topic, queue) for queue in range(queues, topic.queues))
        if unread or waiting:
            raise Conflict(
                f"the read count of {name!r} cannot go down to {queues}: the other queues still have {unread:,} unread "
                f"messages, and {waiting:,} scheduled or undecided. Lower only the write count (-w), let every group "
                "drain them, and then lower the read count (-r)."
            )

    def _unread(self, topic: Topic, queue: int) -> int:
        """Count for the group that is furthest behind. Without a group, all that is stored is unread."""
        subscriptions = self._consumer_groups.subscriptions.of_topic(topic.id)
        offsets = self._consumer_groups.offsets
        start, end = self._queues.span(topic.id, queue)

        def behind(subscription: Subscription, stream: int) -> int:
            return self._queues.end(*subscription.place(stream)) - size(offsets.get(subscription, stream).acked)

        fresh = stream_of(queue, retries=False)
        retries = stream_of(queue, retries=True)
        return max(
            (behind(subscription, fresh) + behind(subscription, retries) for subscription in subscriptions),
            default=end - start,
        )

    def _resize(self, name: str, topic: Topic, queues: int) -> Topic:
        for subscription in self._consumer_groups.subscriptions.of_topic(topic.id):
            self._consumer_groups.resize(subscription, queues)
        resized = self._topics.set_queues(name, queues)
        self._effects.append(QueuesChanged(topic.id))
        return resized
