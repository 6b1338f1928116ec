"""The state machine of consumer groups: joining, owning, acknowledging, failing, and the operator's changes.

A change that other broker groups must learn of has a `stamp`: the leader's time. An entry that 0.1.0 wrote has none.
"""

import struct
from typing import Any

from mqcluster.cluster.state.dead_letters import DeadLetter, DeadLetters
from mqcluster.cluster.state.offsets import Offsets, Ownership
from mqcluster.cluster.state.stamps import Stamps, next_stamp
from mqcluster.cluster.state.subscriptions import Subscription, Subscriptions
from mqcluster.cluster.state.topics import Topics
from mqcluster.protocol.groups import FENCED, SETTLED, Failure, queue_of
from mqcluster.protocol.util.ranges import contains, size
from mqcluster.replication.commands import Context
from mqcluster.scheduler.leader.timers import schedule_batch
from mqcluster.scheduler.state.delays import EXACT_LANE, Schedule
from mqcluster.storage.queues import Queues
from mqcluster.storage.state import Store

_ID = struct.Struct(">I")


class ConsumerGroups:
    def __init__(self, store: Store, topics: Topics, queues: Queues, schedule: Schedule, stamps: Stamps) -> None:
        self.acknowledged_messages = self.failed_messages = 0  # since it was opened, for the metrics
        self.feeds = Subscriptions(store, topics)
        self.positions = Offsets(store, queues)
        self.dead_letters = DeadLetters(store)
        self._queues, self._schedule = queues, schedule
        self._stamps = stamps
        self._retry_counts = store.table(b"y")

    def retries_ever(self, feed: Subscription) -> int:
        """Return how many messages have been put in, or scheduled for, the retry streams of the feed's queues."""
        return self._retry_counts.get(_ID.pack(feed.id)) or 0

    # Members

    def join(
        self, context: Context, group: str, topic: str, broadcast: str, filter_: Any, start_ms: Any, stamp: int = 0
    ) -> None:
        feed = self.feeds.ensure(group, topic, broadcast)
        if not broadcast:
            feed.check_filter(filter_)
        feed = self.feeds.save(feed._replace(filter=filter_))
        if not feed.started:
            self.start(feed, start_ms)
            self._stamp_start(feed, start_ms, stamp)

    def assign(self, context: Context, feed_id: int, moves: Any) -> None:
        """Give queues new owners. Each move names the epoch that it ends, so a stale one does nothing."""
        if (feed := self.feeds.get(feed_id)) is None:
            return
        for queue, epoch, member_id in moves:
            before = self.positions.ownership(feed, queue)
            if before.epoch == epoch:
                suspect_ends = self._ends(feed, queue) if before.held else before.suspect_ends
                self.positions.set_ownership(feed, queue, Ownership(member_id, epoch + 1, True, None, suspect_ends))
        self.feeds.on_change(feed_id)

    def _ends(self, feed: Subscription, queue: int) -> tuple[int, int]:
        return self._queues.end(feed.topic_id, queue), self._queues.end(feed.id, queue)

    def note_absence(self, context: Context, feed_id: int, member_ids: Any, absent: bool) -> None:
        if (feed := self.feeds.get(feed_id)) is None:
            return
        for queue in range(feed.queues):
            ownership = self.positions.ownership(feed, queue)
            if ownership.held and ownership.owner in member_ids:
                since_ms = (ownership.absent_since_ms or context.latest_ms) if absent else None
                self.positions.set_ownership(feed, queue, ownership._replace(absent_since_ms=since_ms))

    def acknowledge(self, context: Context, feed_id: int, member_id: str, acks: Any, trials: Any, releases: Any) -> Any:
        """Return the queues whose acknowledgements are refused, since the member no longer owns them."""
        feed = self.feeds.get(feed_id)
        if feed is None:
            return tuple(queue_of(ack[0]) for ack in acks)
        positions, refused = self.positions, []
        for stream, epoch, bounds in acks:
            if positions.owned(feed, queue_of(stream), member_id, epoch) is None:
                refused.append(queue_of(stream))
            elif bounds[-1] <= self._queues.end(*feed.place(stream)):
                before = positions.get(feed, stream)
                positions.set(feed, stream, after := before.with_acks(bounds))
                self.acknowledged_messages += size(after.acked) - size(before.acked)
        for queue, epoch, trial in trials:
            if (ownership := positions.owned(feed, queue, member_id, epoch)) is not None:
                positions.set_ownership(feed, queue, ownership._replace(trial=trial))
        for queue, epoch in releases:
            if positions.owned(feed, queue, member_id, epoch) is not None:
                positions.set_ownership(feed, queue, Ownership(member_id, epoch))
                self.feeds.on_change(feed_id)
        return tuple(refused)

    def fail(self, context: Context, feed_id: int, member_id: str, killed: bool, failures: Any) -> Any:
        """Retry or bury messages. Each comes with a copy of itself, unless it stays in place."""
        feed, results, start = self.feeds.get(feed_id), [], 0
        for fields, copy in failures:
            results.append(
                FENCED if feed is None else self._fail(context, feed, member_id, killed, Failure(*fields), copy, start)
            )
            start += copy[2] if copy else 0
        return tuple(results)

    def _fail(
        self,
        context: Context,
        feed: Subscription,
        member_id: str,
        killed: bool,
        failure: Failure,
        copy: Any,
        start: int,
    ) -> int:
        stream, epoch, offset, attempt, in_place, error = failure
        queue, positions = queue_of(stream), self.positions
        if (ownership := positions.owned(feed, queue, member_id, epoch)) is None:
            return FENCED
        if killed:  # it may be alive after all, and must not be told that it acknowledged what is now retried
            positions.set_ownership(feed, queue, Ownership(epoch=epoch, suspect_ends=self._ends(feed, queue)))
        elif ownership.trial is not None and ownership.trial[:2] == (stream, offset):
            positions.set_ownership(feed, queue, ownership._replace(trial=None))
        position, settings = positions.get(feed, stream), self.feeds.settings(feed.group)
        if contains(position.acked, offset):
            return SETTLED
        self.failed_messages += 1
        if copy is None:
            positions.set(feed, stream, position.with_failure(offset, attempt + 1, killed=killed))
            return settings.delay_ms(attempt)
        # The original is acknowledged by the same entry that stores its successor, so there is always just one.
        positions.set(feed, stream, position.with_acks((offset, offset + 1)))
        message_id, columns_bytes, size_bytes, crc = copy
        extent = context.extent(start, size_bytes, crc)
        if in_place or settings.is_last(attempt, in_place=False):
            letter = DeadLetter(message_id, extent, columns_bytes, queue, context.latest_ms, error)
            self.dead_letters.add(feed.id, letter)
        else:
            timing = (EXACT_LANE, context.latest_ms, context.latest_ms + settings.delay_ms(attempt), None)
            schedule_batch(self._schedule, context, timing, (feed.id, queue), extent, 1, columns_bytes)
            self.count_retries(feed, 1)
        return SETTLED

    # Operators

    def update_group(
        self, context: Context, group: str, max_retries: Any, delays_ms: Any, topic: Any, filter_: Any, stamp: int = 0
    ) -> None:
        if topic is not None:
            feed = self.feeds.save(self.feeds.ensure(group, topic, "")._replace(filter=filter_))
            if stamp:
                before = self._stamps.of_feed(feed.id)
                self._stamps.set_feed(feed.id, before._replace(filter=next_stamp(before.filter, stamp)))
        self.feeds.configure(group, max_retries, delays_ms)
        if stamp:
            stamps = self._stamps.of_group(group)
            if max_retries is not None:
                stamps = stamps._replace(max_retries=next_stamp(stamps.max_retries, stamp))
            if delays_ms is not None:
                stamps = stamps._replace(retry_delays=next_stamp(stamps.retry_delays, stamp))
            self._stamps.set_group(group, stamps)

    def reset(self, context: Context, group: str, topic: str, time_ms: int | None, stamp: int = 0) -> None:
        self.feeds.settings(group)
        feeds = [feed for feed in self.feeds.of_group(group) if feed.topic == topic]
        for feed in feeds or [self.feeds.ensure(group, topic, "")]:
            self.start(feed, time_ms)
            self._stamp_start(feed, time_ms, stamp)

    def purge(self, context: Context, group: str, message_id: int | None) -> int:
        self.feeds.settings(group)
        letters, feeds = self.dead_letters, self.feeds.of_group(group)
        return sum(letters.purge(f.id) if message_id is None else letters.remove(f.id, message_id) for f in feeds)

    def delete_group(self, context: Context, group: str, stamp: int) -> None:
        self.feeds.settings(group)
        self.delete_feeds(context, self.feeds.of_group(group))
        self.feeds.delete_group(group)
        if stamp:
            self._stamps.delete_group(group, stamp)

    def delete_feeds(self, context: Context, feeds: list[Subscription]) -> None:
        for feed in feeds:
            self.positions.delete(feed)
            self.dead_letters.purge(feed.id)
            self._retry_counts.delete(_ID.pack(feed.id))
            self._stamps.delete_feed(feed.id)
            self._queues.drop(feed.id)
            self.feeds.delete(feed)
        self._schedule.drop_orphans(b"", context.earliest_ms)

    def resize(self, feed: Subscription, queues: int) -> None:
        """A queue that comes back was drained when it went. Either way, the new epoch fences its last owner."""
        for queue in range(min(queues, feed.queues), max(queues, feed.queues)):
            self.positions.vacate(feed, queue, self._queues.end(feed.topic_id, queue))
            if retries := self._queues.end(feed.id, queue):
                self.count_retries(feed, retries if queue < queues else -retries)
        self.feeds.save(feed._replace(queues=queues))

    def _stamp_start(self, feed: Subscription, time_ms: int | None, stamp: int) -> None:
        if stamp:
            start_ms = stamp if time_ms is None else min(time_ms, stamp)
            self._stamps.set_feed(feed.id, self._stamps.of_feed(feed.id)._replace(started=stamp, start_ms=start_ms))

    def start(self, feed: Subscription, time_ms: int | None) -> None:
        """Move a feed to the first messages that were stored at or after a time, or (None) to the end."""
        for queue in range(feed.queues):
            self.positions.move(feed, queue, self._queues.offset_at(feed.topic_id, queue, time_ms))
        self.feeds.save(feed._replace(started=True))

    def count_retries(self, feed: Subscription, count: int) -> None:
        self._retry_counts.put(_ID.pack(feed.id), self.retries_ever(feed) + count)
