"""The state machine that creates, grows, shrinks and deletes topics."""

from collections.abc import Callable, Iterator

from mqcluster.cluster.state.commands import BeginShrink, CreateTopic, DeleteTopic, ShrinkTopic
from mqcluster.cluster.state.groups import ConsumerGroups
from mqcluster.cluster.state.queue_restarts import QueueRestart
from mqcluster.cluster.state.recurring import RecurringMessages
from mqcluster.cluster.state.shrinking import ShrinkMark
from mqcluster.cluster.state.stamps import Stamps
from mqcluster.cluster.state.topic_tombstones import TopicTombstones
from mqcluster.cluster.state.topics import HERE, Topic, Topics
from mqcluster.protocol.errors import Conflict, NotFound
from mqcluster.protocol.layouts import Layout
from mqcluster.protocol.transactions import PARKED, UNDECIDED
from mqcluster.scheduler.state.applying import applies
from mqcluster.scheduler.state.delays import Schedule
from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.scheduler.state.format_constants import SUBSCRIPTIONS_PER_SWEEP
from mqcluster.scheduler.state.transactions import Transactions
from mqcluster.storage.command_framing import Context
from mqcluster.storage.effects import Effects
from mqcluster.storage.queues import Queues, QueuesChanged

_LEFT_SUBSCRIPTIONS = b"T"


def not_drained(name: str, queues: int, unread: int, waiting: int) -> Conflict:
    return Conflict(
        f"the read count of {name!r} cannot go down to {queues}: the other queues still have {unread:,} unread "
        f"messages, and {waiting:,} scheduled or undecided. Lower only the write count (-w), let every group "
        "drain them, and then lower the read count (-r)."
    )


def changed_meanwhile(name: str) -> Conflict:
    return Conflict(
        f"the read count of {name!r} was not lowered: while its last queues were checked, they got a message, or one "
        "of its groups changed. Try again."
    )


class TopicChanges:
    """Changes a topic together with all that refers to it."""

    def __init__(
        self,
        topics: Topics,
        queues: Queues,
        schedule: Schedule,
        transactions: Transactions,
        consumer_groups: ConsumerGroups,
        recurring: RecurringMessages,
        tombstones: TopicTombstones,
        stamps: Stamps,
        expiry: Expiry,
        effects: Effects,
    ) -> None:
        self._effects = effects
        self._topics = topics
        self._queues = queues
        self._schedule = schedule
        self._transactions = transactions
        self._consumer_groups = consumer_groups
        self._recurring = recurring
        self._tombstones = tombstones
        self._subscriptions = consumer_groups.subscriptions
        self._shrink_marks = consumer_groups.subscriptions.shrink_marks
        self._restarts = consumer_groups.offsets.restarts
        self._stamps = stamps
        self._expiry = expiry
        expiry.register(_LEFT_SUBSCRIPTIONS, self._sweep_subscriptions, is_long=True)

    @applies
    def create(self, context: Context, command: CreateTopic) -> Topic | None:
        existing = self._topics.find(command.name)
        if existing is not None and command.only_if_new:
            return existing
        return self.place(
            command.name, command.queues, command.layout, context.blob_address if command.by_restarts else None
        )

    def place(
        self, name: str, queues: int | None, layout: Layout | None = None, epoch: int | None = None
    ) -> Topic | None:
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
            topic = self._resize(name, topic, wanted, epoch)
        return topic

    @applies
    def begin_shrink(self, context: Context, command: BeginShrink) -> int:
        topic = self._topics.get(command.name)
        self._shrink_marks.put(topic.id, self._mark(topic, command.queues, context.blob_address))
        return context.blob_address

    def _mark(self, topic: Topic, queues: int, address: int) -> ShrinkMark:
        return ShrinkMark(address, self._queues.messages_ever(topic.id, range(queues, topic.queues)))

    @applies
    def shrink(self, context: Context, command: ShrinkTopic) -> None:
        name = command.name
        topic = self._topics.get(name)
        if command.queues < topic.queues:
            if command.queues < (written := self._topics.write_queues(name)):
                raise Conflict(f"topic {name!r} writes to {written} queues, so it must read as many. Lower -w first.")
            if not command.queues:
                self.check_no_schedules(name, topic)
            if command.begun_at and self._shrink_marks.get(topic.id) != self._mark(
                topic, command.queues, command.begun_at
            ):
                raise changed_meanwhile(name)
            going = range(command.queues, topic.queues)
            unread = 0 if command.begun_at else sum(self._unread(topic, queue) for queue in going)
            scans = self.waiting_beyond(topic, command.queues)
            waiting = sum(count for rows_from in scans for _, count in rows_from(command.checked_to))
            if unread or waiting:
                raise not_drained(name, command.queues, unread, waiting)
            self._resize(name, topic, command.queues, context.blob_address if command.begun_at else None)
        self._shrink_marks.remove(topic.id)

    def check_no_schedules(self, name: str, topic: Topic) -> None:
        """Refuse to take a topic's last queues from a broker group whose leader sends it recurring messages."""
        if (schedule := next(self._recurring.names_in(topic.id), None)) is not None:
            raise Conflict(
                f"topic {name!r} cannot leave this broker group, which has its schedule {schedule!r}. "
                "Add each of its schedules again, which moves it to a group where the topic is written."
            )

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
            self._restarts.delete_topic(topic_id)
            self._recurring.note_topic_deleted(topic_id, context.earliest_ms)
            self._shrink_marks.remove(topic_id)
            if command.stamp:
                self._stamps.delete_topic(name, command.stamp)
            self._delete_subscriptions(
                topic_id, SUBSCRIPTIONS_PER_SWEEP if command.in_steps else None, context.earliest_ms
            )
            self._transactions.drop_orphans(b"", context.earliest_ms, as_released=not command.in_steps)

    def _delete_subscriptions(self, topic_id: int, limit: int | None, now_ms: int) -> None:
        """Delete some of a deleted topic's subscriptions. Leave the rest to the expiry, or else drop the timers."""
        left = self._subscriptions.left_by(topic_id, limit)
        self._consumer_groups.delete_subscriptions(left)
        if len(left) == limit:
            self._subscriptions.forget_up_to(left[-1])
            self._expiry.add(_LEFT_SUBSCRIPTIONS, topic_id.to_bytes(4), now_ms - 1)  # which is due at once
        else:
            self._schedule.drop_orphans(b"", now_ms, as_released=limit is None)

    def _sweep_subscriptions(self, key: bytes, now_ms: int) -> None:
        self._delete_subscriptions(int.from_bytes(key), SUBSCRIPTIONS_PER_SWEEP, now_ms)

    def waiting_beyond(self, topic: Topic, queues: int) -> list[Callable[[int], Iterator[tuple[int, int]]]]:
        """Return scans of the half batches and of the delayed ones, from an id on.

        They yield the id after each batch, and how many messages it has for the queues past these.
        """

        def is_of_topic(owner_id: int) -> bool:
            subscription = self._subscriptions.get(owner_id)
            return topic.id == (owner_id if subscription is None else subscription.topic_id)

        def half_batches_from(from_id: int) -> Iterator[tuple[int, int]]:
            for half_batch in self._transactions.open_from(from_id):
                count = half_batch.states.count(UNDECIDED) + half_batch.states.count(PARKED)
                is_beyond = half_batch.queue >= queues and is_of_topic(half_batch.topic_id)
                yield half_batch.last_id + 1, count if is_beyond else 0

        def batches_from(from_id: int) -> Iterator[tuple[int, int]]:
            for delayed in self._schedule.batches_from(from_id):
                is_beyond = delayed.queue >= queues and is_of_topic(delayed.topic_id)
                yield delayed.last_id + 1, delayed.waiting if is_beyond else 0

        return [half_batches_from, batches_from]

    def _unread(self, topic: Topic, queue: int) -> int:
        """Count for the group that is furthest behind. Without a group, all that is stored is unread."""
        start, end = self._queues.span(topic.id, queue)
        counts = [self._consumer_groups.unread(each, queue) for each in self._subscriptions.of_topic(topic.id)]
        return max(counts, default=end - start)

    def _resize(self, name: str, topic: Topic, queues: int, epoch: int | None) -> Topic:
        """A queue that comes back was drained when it went. Either way, a new epoch fences its last owners."""
        if epoch is None:
            for subscription in self._subscriptions.of_topic(topic.id):
                self._consumer_groups.rewrite_for(subscription, queues)
        elif self._subscriptions.subscriptions_after(b"", topic.id, 1):
            for queue in range(min(queues, topic.queues), max(queues, topic.queues)):
                restart = QueueRestart(self._topics.last_id, epoch, self._queues.end(topic.id, queue))
                self._restarts.put(topic.id, queue, restart)
        self._shrink_marks.remove(topic.id)
        resized = self._topics.set_queues(name, queues)
        self._effects.append(QueuesChanged(topic.id))
        return resized
