"""Counting every topic, consumer group and open transaction, for the metrics and the dashboard.

It counts only when asked, in short time slices, and rests in proportion afterwards. All who ask share one count.
"""

import math
from collections import Counter
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

import trio

from mqcluster.cluster.server.group_listing import subscriptions_in_slices
from mqcluster.cluster.server.time_slices import PAGE_ROWS, TimeSlices
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.cluster.state.topics import HERE
from mqcluster.cluster.stats.counters import Counters
from mqcluster.cluster.stats.progress import SubscriptionProgress
from mqcluster.cluster.stats.rates import Rates
from mqcluster.protocol.errors import InternalError
from mqcluster.protocol.reports import TopicUsage
from mqcluster.protocol.summary import SubscriptionRow, TopicRow
from mqcluster.protocol.transactions import PARKED, UNDECIDED
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import Signal
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.heartbeat_priority import HeartbeatPriority

# After a count it rests this many times as long as it worked, which holds its share of the broker to a twentieth.
_REST_FACTOR = 19
# A caller that would wait longer than this for a new count gets the one before.
_PATIENCE_S = 0.5
# A rate is of the present while the time that it averages began this recently, plus a few counts and their rests.
_PRESENT_S = 5.0
_PRESENT_COUNTS = 3
# The id under which `Rates` keeps the broker's count of handled messages. No topic or subscription has it.
_HANDLED = 0


class Statistics(NamedTuple):
    """The result of one count."""

    began_at: float
    counted_ms: int  # the group's time then
    rates_expire_at: float
    topics: list[TopicRow]
    subscriptions: list[SubscriptionRow]


class StatisticsCollector:
    """Counts on request, and remembers the last count."""

    def __init__(
        self,
        heartbeats: HeartbeatPriority,
        time: GroupTime,
        machine: Machine,
        progress: SubscriptionProgress,
        counters: Counters,
        broker_group: str,
        usage_of: Callable[[str], TopicUsage | None],
    ) -> None:
        self._usage_of = usage_of
        self._time = time
        self._counters = counters
        self._broker_group = broker_group
        self._heartbeats = heartbeats
        self._progress = progress
        self._topics = machine.topics
        self._queues = machine.queues
        self._transactions = machine.transactions
        self._subscriptions = machine.consumer_groups.subscriptions
        self._rates = Rates()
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
        counted_ms = self._time.latest_ms()
        slices = TimeSlices(self._heartbeats)
        self._rates.begin_count(began_at)
        topics = await self._count_topics(slices)
        subscriptions = await self._count_subscriptions(slices, counted_ms)
        self._rates.end_count()
        self._wanted = trio.Event()
        self._rested_at = current_clock().monotonic() + slices.worked_s * _REST_FACTOR
        rates_expire_at = self._rates.since + _PRESENT_S + _PRESENT_COUNTS * (self._rested_at - began_at)
        self._last = Statistics(began_at, counted_ms, rates_expire_at, topics, subscriptions)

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
            rate = self._rates.of(topic.id, appended, most_if_new=kept)
            rows.append(
                TopicRow(
                    name,
                    topic.queues,
                    kept,
                    appended,
                    rate,
                    undecided[topic.id],
                    parked[topic.id],
                    self._is_home_of(name),
                    self._usage_of(name),
                )
            )
        return rows

    def _is_home_of(self, topic: str) -> bool:
        """A topic's home is the first broker group in which it is written."""
        layout = self._topics.layout(topic)
        return layout is None or layout.renamed(HERE, self._broker_group).written_groups()[:1] == [self._broker_group]

    async def _count_subscriptions(self, slices: TimeSlices, counted_ms: int) -> list[SubscriptionRow]:
        # A new subscription may have started in the middle of its topic, and has not consumed what it skipped.
        handled = self._rates.growth_of(_HANDLED, self._counters.acknowledged_messages + self._counters.failed_messages)
        rows = []
        async for group in slices.paged(lambda after: self._subscriptions.groups_after(after, PAGE_ROWS), "", str):
            if not self._subscriptions.has_any(group):
                rows.append(SubscriptionRow(group, None, rate=0.0))
            async for subscription in subscriptions_in_slices(self._subscriptions, group, slices):
                rows.append(self._subscription_row(subscription, counted_ms, handled))
        return rows

    def _subscription_row(self, subscription: Subscription, counted_ms: int, handled: int) -> SubscriptionRow:
        info = self._progress.describe(subscription, counted_ms)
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
            self._rates.of(subscription.id, consumed, most_if_new=handled),
        )
