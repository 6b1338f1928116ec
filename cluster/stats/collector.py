"""Counting every topic, consumer group and open transaction, for the metrics and the dashboard.

It counts only when asked, in short time slices, and rests in proportion afterwards. All who ask share one count.
"""

import math
from collections import Counter
from operator import itemgetter
from typing import NamedTuple

import trio

from mqcluster.cluster.server.group_listing import subscriptions_in_slices
from mqcluster.cluster.server.time_slices import PAGE_ROWS, TimeSlices
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.cluster.stats.progress import SubscriptionProgress
from mqcluster.protocol.errors import InternalError
from mqcluster.protocol.summary import SubscriptionRow, TopicRow
from mqcluster.protocol.transactions import PARKED, UNDECIDED
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import Signal
from mqcluster.replication.heartbeat_priority import HeartbeatPriority

# After a count it rests this many times as long as it worked, which holds its share of the broker to a twentieth.
_REST_FACTOR = 19
# A caller that would wait longer than this for a new count gets the one before.
_PATIENCE_S = 0.5
# A rate is measured over at least the first of these times, and at most the second.
_SHORTEST_RATE_S = 0.9
_LONGEST_RATE_S = 120.0


class Statistics(NamedTuple):
    """The result of one count."""

    began_at: float
    topics: list[TopicRow]
    subscriptions: list[SubscriptionRow]


class _Sample(NamedTuple):
    """A counter's value at one moment, and how fast it had grown until then."""

    taken_at: float = -math.inf
    value: int = 0
    per_s: float | None = None


class _Rates:
    """How fast counters grow, by topic or subscription id. Counts that come close together share their rates."""

    def __init__(self) -> None:
        self._earlier: dict[int, _Sample] = {}
        self._current: dict[int, _Sample] = {}

    def of(self, row_id: int, value: int) -> float | None:
        now = current_clock().monotonic()
        sample = self._earlier.get(row_id, _Sample())
        elapsed_s = now - sample.taken_at
        if elapsed_s > _LONGEST_RATE_S:
            sample = _Sample(now, value)
        elif elapsed_s >= _SHORTEST_RATE_S:
            sample = _Sample(now, value, max(0, value - sample.value) / elapsed_s)
        self._current[row_id] = sample
        return sample.per_s

    def end_count(self) -> None:
        """Forget the counters that this count did not meet."""
        self._earlier = self._current
        self._current = {}


class StatisticsCollector:
    """Counts on request, and remembers the last count."""

    def __init__(self, heartbeats: HeartbeatPriority, machine: Machine, progress: SubscriptionProgress) -> None:
        self._heartbeats = heartbeats
        self._progress = progress
        self._topics = machine.topics
        self._queues = machine.queues
        self._transactions = machine.transactions
        self._subscriptions = machine.consumer_groups.subscriptions
        self._rates = _Rates()
        self._last: Statistics | None = None
        self._rested_at = -math.inf
        self._wanted = trio.Event()
        self._counted = Signal()

    async def recent(self) -> Statistics:
        if current_clock().monotonic() >= self._rested_at:
            self._wanted.set()
            with trio.move_on_after(math.inf if self._last is None else _PATIENCE_S):
                await self._counted.wait()
        if self._last is None:
            raise InternalError("the broker cannot count its topics and groups. Its log has the cause.")
        return self._last

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            try:
                await self._count()
            finally:
                self._counted.fire()

    async def _count(self) -> None:
        began_at = current_clock().monotonic()
        slices = TimeSlices(self._heartbeats)
        topics = await self._count_topics(slices)
        subscriptions = await self._count_subscriptions(slices)
        self._rates.end_count()
        self._last = Statistics(began_at, topics, subscriptions)
        self._wanted = trio.Event()
        self._rested_at = current_clock().monotonic() + slices.worked_s * _REST_FACTOR

    async def _count_topics(self, slices: TimeSlices) -> list[TopicRow]:
        undecided: Counter[int] = Counter()
        parked: Counter[int] = Counter()
        half_batches = slices.paged(self._transactions.open_from, 0, lambda last: last.first_id + len(last.states))
        async for half_batch in half_batches:
            undecided[half_batch.topic_id] += half_batch.states.count(UNDECIDED)
            parked[half_batch.topic_id] += half_batch.states.count(PARKED)
        rows = []
        async for name, topic in slices.paged(self._topics.after, "", itemgetter(0)):
            spans = [self._queues.span(topic.id, queue) for queue in range(topic.queues)]
            appended = sum(end for _, end in spans)
            kept = appended - sum(start for start, _ in spans)
            rate = self._rates.of(topic.id, appended)
            rows.append(TopicRow(name, topic.queues, kept, appended, rate, undecided[topic.id], parked[topic.id]))
        return rows

    async def _count_subscriptions(self, slices: TimeSlices) -> list[SubscriptionRow]:
        rows = []
        async for group in slices.paged(lambda after: self._subscriptions.groups_after(after, PAGE_ROWS), "", str):
            if not self._subscriptions.has_any(group):
                rows.append(SubscriptionRow(group, None))
            async for subscription in subscriptions_in_slices(self._subscriptions, group, slices):
                rows.append(self._subscription_row(subscription))
        return rows

    def _subscription_row(self, subscription: Subscription) -> SubscriptionRow:
        info = self._progress.describe(subscription)
        consumed = sum(self._queues.end(subscription.topic_id, queue.queue) - queue.lag for queue in info.queues)
        return SubscriptionRow(
            subscription.group,
            info.topic,
            info.broadcast,
            len(info.members),
            info.lag,
            info.retrying,
            info.dead_letters,
            info.oldest_unread_age_ms,
            consumed,
            self._rates.of(subscription.id, consumed),
        )
