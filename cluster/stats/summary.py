"""Adding the statistics up, for one user or for the metrics."""

from bisect import insort
from collections.abc import AsyncIterator, Callable
from typing import Any, Generic, NamedTuple, TypeVar

from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.stats.collector import Statistics
from mqcluster.protocol.auth.rights import EVERY_TOPIC, Right
from mqcluster.protocol.summary import SubscriptionRow, TopicRow, Totals
from mqcluster.protocol.util.clock import current_clock

T = TypeVar("T")

MAX_SUMMARY_ROWS = 200


class FirstRows(Generic[T]):
    """The first rows in an order, without one long sort."""

    def __init__(self, order: Callable[[T], Any], limit: int) -> None:
        self.offered = 0
        self._order = order
        self._limit = limit
        self._ranked: list[tuple[Any, int, T]] = []

    @property
    def rows(self) -> tuple[T, ...]:
        return tuple(row for _, _, row in self._ranked)

    def offer(self, row: T) -> None:
        self.offered += 1
        insort(self._ranked, (self._order(row), self.offered, row))
        del self._ranked[self._limit :]


class VisibleStatistics:
    """The rows that `may(right, topic)` allows, in time slices. A rate that is not of the present is left out."""

    def __init__(self, statistics: Statistics, slices: TimeSlices, may: Callable[[Right, str], bool]) -> None:
        self.counted_ms = statistics.counted_ms
        self._statistics = statistics
        self._slices = slices
        self._may = may
        self._has_rates = current_clock().monotonic() < statistics.rates_expire_at

    async def topics(self, name: str | None = None) -> AsyncIterator[TopicRow]:
        for row in self._statistics.topics:
            if self._slices.is_over:
                await self._slices.rest()
            if name in (None, row.name) and self._may(Right.ANY, row.name):
                if (row.undecided or row.parked) and not self._may(Right.ADMIN, row.name):
                    row = row._replace(undecided=0, parked=0)
                yield row if self._has_rates else row._replace(rate=None)

    async def subscriptions(self, topic: str | None = None, group: str | None = None) -> AsyncIterator[SubscriptionRow]:
        """Those of one group follow each other."""
        for row in self._statistics.subscriptions:
            if self._slices.is_over:
                await self._slices.rest()
            is_wanted = topic in (None, row.topic) and group in (None, row.group)
            if is_wanted and self._may(Right.ANY, row.topic or EVERY_TOPIC):
                yield row if self._has_rates else row._replace(rate=None)

    async def totals(self, topic: str | None = None, group: str | None = None) -> Totals:
        topics = home_topics = messages = undecided = parked = lag = retrying = dead_letters = 0
        append_rates = []
        async for row in self.topics(topic):
            topics += 1
            home_topics += row.is_home
            messages += row.messages
            undecided += row.undecided
            parked += row.parked
            append_rates.append(row.rate)
        groups = set()
        consume_rates = []
        ages_ms = []
        async for subscription in self.subscriptions(topic, group):
            groups.add(subscription.group)
            lag += subscription.lag
            retrying += subscription.retrying
            dead_letters += subscription.dead_letters
            consume_rates.append(subscription.rate)
            if subscription.oldest_unread_age_ms is not None:
                ages_ms.append(subscription.oldest_unread_age_ms)
        return Totals(
            topics=topics,
            groups=len(groups),
            messages=messages,
            append_rate=_total_rate(append_rates),
            consume_rate=_total_rate(consume_rates),
            lag=lag,
            retrying=retrying,
            dead_letters=dead_letters,
            undecided=undecided,
            parked=parked,
            home_topics=home_topics,
            oldest_unread_age_ms=max(ages_ms, default=None),
            age_ms=round((current_clock().monotonic() - self._statistics.began_at) * 1000),
            counted_ms=self.counted_ms,
        )


def _total_rate(rates: list[float | None]) -> float | None:
    """A rate that is not known yet is not a rate of zero."""
    return None if None in rates else sum(filter(None, rates), 0.0)


class Summary(NamedTuple):
    """What the metrics tell: the totals, and at most `MAX_SUMMARY_ROWS` rows of each kind."""

    totals: Totals
    topics: tuple[TopicRow, ...]  # the busiest first
    subscriptions: tuple[SubscriptionRow, ...]  # the furthest behind first
    dead: tuple[SubscriptionRow, ...]  # those with the most dead letters


async def summarise(statistics: Statistics, slices: TimeSlices) -> Summary:
    topics: FirstRows[TopicRow] = FirstRows(lambda row: (-(row.rate or 0), -row.messages), MAX_SUMMARY_ROWS)
    behind: FirstRows[SubscriptionRow] = FirstRows(lambda row: (-row.lag, -(row.rate or 0)), MAX_SUMMARY_ROWS)
    dead: FirstRows[SubscriptionRow] = FirstRows(lambda row: -row.dead_letters, MAX_SUMMARY_ROWS)
    for topic in statistics.topics:
        await slices.yield_if_over()
        topics.offer(topic)
    for subscription in statistics.subscriptions:
        await slices.yield_if_over()
        behind.offer(subscription)
        if subscription.dead_letters:
            dead.offer(subscription)
    totals = await VisibleStatistics(statistics, slices, lambda right, topic: True).totals()
    return Summary(totals, topics.rows, behind.rows, dead.rows)
