"""The state machine of consumer groups: joining, acknowledging, failing, and the operator's changes."""

import struct
from collections.abc import Sequence

from mqcluster.cluster.state.ack_tree import InPlaceRetry
from mqcluster.cluster.state.commands_groups import (
    Acknowledge,
    DeleteSubscriptions,
    FailMessages,
    JoinGroup,
    MessageCopy,
    PurgeDeadLetters,
    RemoveMember,
    ResetGroup,
    Starts,
    UpdateGroup,
    UpdateRoster,
)
from mqcluster.cluster.state.dead_letters import DeadLetter, DeadLetters
from mqcluster.cluster.state.offsets import Offsets
from mqcluster.cluster.state.queue_owners import QueueOwners
from mqcluster.cluster.state.roster import Roster, RosterEntry
from mqcluster.cluster.state.stamps import Stamps, SubscriptionStamps, next_stamp
from mqcluster.cluster.state.subscriptions import Subscription, Subscriptions
from mqcluster.cluster.state.topics import Topics
from mqcluster.protocol.groups import FENCED, SETTLED, Failure, queue_of, stream_of
from mqcluster.protocol.util import ranges
from mqcluster.scheduler.state.applying import applies
from mqcluster.scheduler.state.commands import Timing
from mqcluster.scheduler.state.delays import EXACT_LANE, Schedule
from mqcluster.storage.command_framing import Context
from mqcluster.storage.effects import Effect, Effects
from mqcluster.storage.queues import Queues
from mqcluster.storage.state import Store

_ID = struct.Struct(">I")


class MessagesAcknowledged(Effect):
    """A group has finished with more messages."""

    messages: int


class DeliveryFailed(Effect):
    """A member could not handle a message."""


class ConsumerGroups:
    """The groups' subscriptions, offsets and dead letters, and the changes that span them."""

    def __init__(
        self, store: Store, topics: Topics, queues: Queues, schedule: Schedule, stamps: Stamps, effects: Effects
    ) -> None:
        self._effects = effects
        self.subscriptions = Subscriptions(store, topics, effects)
        self.offsets = Offsets(store, queues)
        self.dead_letters = DeadLetters(store)
        self.roster = Roster(store)
        self.queue_owners = QueueOwners(queues, self.subscriptions, self.offsets)
        self._queues = queues
        self._schedule = schedule
        self._stamps = stamps
        self._retry_counts = store.table(b"y", int)

    def retries_ever(self, subscription: Subscription) -> int:
        """Return how many messages have been put in, or scheduled for, the subscription's retry streams."""
        count = self._retry_counts.get(_ID.pack(subscription.id)) or 0
        # The retries of a queue count for as long as the topic has that queue.
        counted = self.subscriptions.counted_queues(subscription)
        added = self._queues.messages_ever(subscription.id, range(counted, subscription.queues))
        return count + added - self._queues.messages_ever(subscription.id, range(subscription.queues, counted))

    def unread(self, subscription: Subscription, queue: int) -> int:
        """Return how many messages of a queue, and of its retries, the subscription has not acknowledged."""
        return sum(
            self._queues.end(*subscription.place(stream)) - self.offsets.acked_count(subscription, stream)
            for stream in (stream_of(queue, retries=False), stream_of(queue, retries=True))
        )

    # Members

    @applies
    def join(self, context: Context, command: JoinGroup) -> None:
        subscription = self.subscriptions.ensure(command.group, command.topic, command.broadcast)
        if command.broadcast or subscription.filter is None:
            subscription = subscription._replace(filter=command.filter)
        else:
            subscription.check_member(command.filter)
        self.subscriptions.save(subscription)
        if (member_id := subscription.temporary_member) and self.roster.find(subscription.id, member_id) is None:
            # Every leader then knows of the subscription, and ends it if its member does not come.
            self.roster.put(subscription.id, member_id, RosterEntry(session=0, client_name="", lease_ms=0))
        if not subscription.started:
            starts = self.start(subscription, command.start_ms, command.starts)
            self._stamp_start(subscription, command.start_ms, command.stamp, starts if command.is_provisional else ())

    @applies
    def update_roster(self, context: Context, command: UpdateRoster) -> None:
        for change in command.changes:
            if self.subscriptions.get(change.subscription_id) is not None:
                self.roster.put(change.subscription_id, change.member_id, change.entry)

    @applies
    def acknowledge(self, context: Context, command: Acknowledge) -> bool:
        """It does not ask who holds the messages: one that has been handled is done, however late that is heard."""
        if (subscription := self.subscriptions.get(command.subscription_id)) is None:
            return False
        offsets = self.offsets
        has_repeats = False
        for ack in command.acks:
            is_current = offsets.is_in_epoch(subscription, ack.stream, ack.epoch)
            if is_current and ack.bounds[-1] <= self._queues.end(*subscription.place(ack.stream)):
                new_count = offsets.acknowledge(subscription, ack.stream, ack.bounds)
                has_repeats |= new_count < ranges.size(ack.bounds)
                self._effects.append(MessagesAcknowledged(new_count))
                offsets.divide_if_large(subscription, ack.stream)
        return has_repeats

    @applies
    def fail(self, context: Context, command: FailMessages) -> tuple[int, ...]:
        subscription = self.subscriptions.get(command.subscription_id)
        if subscription is None:
            return (FENCED,) * len(command.messages)
        results = []
        start = 0
        for failed in command.messages:
            if self._admit_failure(subscription, command, failed.failure):
                results.append(self._fail(context, subscription, command.killed, failed.failure, failed.copy, start))
            else:
                results.append(FENCED)
            if failed.copy is not None:
                start += failed.copy.size_bytes
            if command.by_lease:
                self.offsets.divide_if_large(subscription, failed.failure.stream)
        return tuple(results)

    def _admit_failure(self, subscription: Subscription, command: FailMessages, failure: Failure) -> bool:
        """The leader has checked the lease. Since then the member may have been dropped, or the group moved."""
        if not command.by_lease:
            return self.queue_owners.admit_failure(subscription, command.member_id, failure, killed=command.killed)
        is_member = self.roster.find(subscription.id, command.member_id) is not None
        return is_member and self.offsets.is_in_epoch(subscription, failure.stream, failure.epoch)

    def _fail(
        self,
        context: Context,
        subscription: Subscription,
        killed: bool,
        failure: Failure,
        copy: MessageCopy | None,
        start: int,
    ) -> int:
        stream, _, offset, attempt, in_place, error, *_ = failure
        queue = queue_of(stream)
        offsets = self.offsets
        settings = self.subscriptions.settings(subscription.group)
        if offsets.is_acked(subscription, stream, offset):
            return SETTLED
        self._effects.append(DeliveryFailed())
        if copy is None:
            offsets.note_retry(subscription, stream, InPlaceRetry(offset, attempt + 1, killed))
            return settings.retry_delay_ms(failure)
        # The original is acknowledged by the same entry that stores its successor, so there is always just one.
        offsets.acknowledge(subscription, stream, (offset, offset + 1))
        extent = context.extent(start, copy.size_bytes, copy.crc)
        if in_place or failure.rejected or settings.is_last(attempt, in_place=False):
            letter = DeadLetter(
                copy.message_id, extent, copy.columns_bytes, queue, context.latest_ms, error, rejected=failure.rejected
            )
            self.dead_letters.add(subscription.id, letter)
        else:
            timing = Timing(EXACT_LANE, context.latest_ms, context.latest_ms + settings.retry_delay_ms(failure))
            self._schedule.add(context, timing, subscription.id, queue, extent, 1, copy.columns_bytes)
            self.count_retries(subscription, 1)
        return SETTLED

    # Operators

    @applies
    def update_group(self, context: Context, command: UpdateGroup) -> None:
        if command.topic is not None:
            subscription = self.subscriptions.ensure(command.group, command.topic, "")
            if not command.stamp:  # 0.1.0 kept no previous filter
                self.subscriptions.save(subscription._replace(filter=command.filter))
            else:
                self.subscriptions.save(subscription.with_filter(command.filter))
                before = self._stamps.of_subscription(subscription.id)
                self._stamps.set_subscription(
                    subscription.id, before._replace(filter=next_stamp(before.filter, command.stamp))
                )
        self.subscriptions.configure(command.group, command.max_retries, command.retry_delays_ms)
        if command.stamp:
            stamps = self._stamps.of_group(command.group)
            if command.max_retries is not None:
                stamps = stamps._replace(max_retries=next_stamp(stamps.max_retries, command.stamp))
            if command.retry_delays_ms is not None:
                stamps = stamps._replace(retry_delays=next_stamp(stamps.retry_delays, command.stamp))
            self._stamps.set_group(command.group, stamps)

    @applies
    def reset(self, context: Context, command: ResetGroup) -> None:
        self.subscriptions.settings(command.group)  # refuses a group that does not exist
        if command.subscription_ids is None:
            subscriptions = self.subscriptions.of_group_in(command.group, command.topic)
            subscriptions = subscriptions or [self.subscriptions.ensure(command.group, command.topic, "")]
        else:
            subscriptions = self._existing(command.subscription_ids)
        for subscription in subscriptions:
            self.start(subscription, command.time_ms, command.starts)
            self._stamp_start(subscription, command.time_ms, command.stamp)

    @applies
    def purge(self, context: Context, command: PurgeDeadLetters) -> int:
        self.subscriptions.settings(command.group)  # refuses a group that does not exist
        ids = command.subscription_ids
        subscriptions = self.subscriptions.of_group(command.group) if ids is None else self._existing(ids)
        if command.message_id is None:
            return sum(self.dead_letters.purge(subscription.id) for subscription in subscriptions)
        return sum(self.dead_letters.remove(subscription.id, command.message_id) for subscription in subscriptions)

    def delete_group(self, context: Context, group: str, stamp: int) -> None:
        self.subscriptions.settings(group)  # refuses a group that does not exist
        self.delete_subscriptions(self.subscriptions.of_group(group))
        self._schedule.drop_orphans(b"", context.earliest_ms, as_released=not stamp)
        self.subscriptions.delete_group(group)
        if stamp:
            self._stamps.delete_group(group, stamp)

    @applies
    def delete_named(self, context: Context, command: DeleteSubscriptions) -> None:
        self.delete_subscriptions(self._existing(command.subscription_ids))

    @applies
    def remove_member(self, context: Context, command: RemoveMember) -> None:
        self.delete_subscriptions(self._existing(command.subscription_ids))
        self._schedule.drop_orphans(b"", context.earliest_ms)
        self._stamps.remove_member(command.group, command.broadcast, command.stamp)

    def _existing(self, subscription_ids: Sequence[int]) -> list[Subscription]:
        return list(filter(None, map(self.subscriptions.get, subscription_ids)))

    def delete_subscriptions(self, subscriptions: list[Subscription]) -> None:
        """The caller drops their scheduled retries."""
        for subscription in subscriptions:
            self.offsets.delete(subscription)
            self.roster.delete_subscription(subscription.id)
            self.dead_letters.purge(subscription.id)
            self._retry_counts.delete(_ID.pack(subscription.id))
            self._stamps.delete_subscription(subscription.id)
            self._queues.drop(subscription.id)
            self.subscriptions.delete(subscription)

    def rewrite_for(self, subscription: Subscription, queues: int) -> None:
        """Do for one subscription what a `QueueRestart` does for all."""
        changed = range(min(queues, subscription.queues), max(queues, subscription.queues))
        for queue in changed:
            self.offsets.vacate(subscription, queue, self._queues.end(subscription.topic_id, queue))
        resized = subscription._replace(queues=queues)
        if self._retry_counts.get(_ID.pack(subscription.id)) is not None:
            self.count_retries(resized, 0)
        self.subscriptions.set_counted_queues(subscription, queues)

    def _stamp_start(
        self, subscription: Subscription, time_ms: int | None, stamp: int, provisional_offsets: tuple[int, ...] = ()
    ) -> None:
        if stamp:
            start_ms = stamp if time_ms is None else min(time_ms, stamp)
            filter_stamp = self._stamps.of_subscription(subscription.id).filter
            stamps = SubscriptionStamps(filter_stamp, stamp, start_ms, provisional_offsets)
            self._stamps.set_subscription(subscription.id, stamps)

    def start_at_own_offsets(self, subscription: Subscription, stamp: int) -> None:
        """RocketMQ's consumers set their offsets queue by queue, so no one time says where they started."""
        self.subscriptions.save(subscription._replace(started=True))
        if stamp:
            stamps = self._stamps.of_subscription(subscription.id)
            self._stamps.set_subscription(subscription.id, stamps._replace(started=stamp, start_ms=None))

    def start(self, subscription: Subscription, time_ms: int | None, found: Starts | None = None) -> tuple[int, ...]:
        """Move a subscription to the first messages that were stored at or after a time, or (None) to the end.

        Return each queue's offset.
        """
        starts = self.offsets_at(subscription, time_ms, found)
        for queue, offset in enumerate(starts):
            self.offsets.move(subscription, queue, offset)
        self.subscriptions.save(subscription._replace(started=True))
        return starts

    def offsets_at(self, subscription: Subscription, time_ms: int | None, found: Starts | None) -> tuple[int, ...]:
        """Return where a time falls in each queue. Only those that the leader has not `found` are searched."""
        topic_id = subscription.topic_id
        # Since the leader looked, the topic may have been replaced or resized.
        starts = list(found.offsets[: subscription.queues]) if found is not None and found.topic_id == topic_id else []
        starts += [
            self._queues.offset_at(topic_id, queue, time_ms) for queue in range(len(starts), subscription.queues)
        ]
        return tuple(starts)

    def count_retries(self, subscription: Subscription, count: int) -> None:
        """Call it before the retries are put in their queue."""
        self._retry_counts.put(_ID.pack(subscription.id), self.retries_ever(subscription) + count)
        if self.subscriptions.counted_queues(subscription) != subscription.queues:
            self.subscriptions.set_counted_queues(subscription, subscription.queues)
