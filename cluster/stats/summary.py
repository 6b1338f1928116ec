"""Reducing the statistics to a summary of what one user may see."""

from bisect import insort
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.stats.collector import Statistics
from mqcluster.protocol.auth.rights import EVERY_TOPIC, Right
from mqcluster.protocol.summary import (
    MAX_SUMMARY_ROWS,
    SubscriptionRow,
    Summary,
    TopicRow,
    Totals,
    dead_order,
    subscription_order,
    topic_order,
)
from mqcluster.protocol.util.clock import current_clock

T = TypeVar("T")


class _TopRows(Generic[T]):
    """The first rows in an order, without one long sort."""

    def __init__(self, order: Callable[[T], Any]) -> None:
        self._order = order
        self._ranked: list[tuple[Any, int, T]] = []
        self._offered = 0

    @property
    def rows(self) -> tuple[T, ...]:
        return tuple(row for _, _, row in self._ranked)

    def offer(self, row: T) -> None:
        self._offered += 1
        insort(self._ranked, (self._order(row), self._offered, row))
        del self._ranked[MAX_SUMMARY_ROWS:]


async def summarise(
    statistics: Statistics, slices: TimeSlices, may: Callable[[Right, str], bool], text: str = ""
) -> Summary:
    """The totals are of all that `may(right, topic)` allows, and the rows of those with `text` in a name."""
    text = text.lower()
    topics: _TopRows[TopicRow] = _TopRows(topic_order)
    subscriptions: _TopRows[SubscriptionRow] = _TopRows(subscription_order)
    dead: _TopRows[SubscriptionRow] = _TopRows(dead_order)
    topic_count = messages = lag = retrying = dead_letters = undecided = parked = 0
    append_rates = []
    consume_rates = []
    groups = set()
    for topic in statistics.topics:
        if slices.is_over:
            await slices.rest()
        if may(Right.ANY, topic.name):
            if (topic.undecided or topic.parked) and not may(Right.ADMIN, topic.name):
                topic = topic._replace(undecided=0, parked=0)
            topic_count += 1
            messages += topic.messages
            undecided += topic.undecided
            parked += topic.parked
            if topic.rate is not None:
                append_rates.append(topic.rate)
            if text in topic.name.lower():
                topics.offer(topic)
    for subscription in statistics.subscriptions:
        if slices.is_over:
            await slices.rest()
        if may(Right.ANY, subscription.topic or EVERY_TOPIC):
            groups.add(subscription.group)
            lag += subscription.lag
            retrying += subscription.retrying
            dead_letters += subscription.dead_letters
            if subscription.rate is not None:
                consume_rates.append(subscription.rate)
            if text in subscription.group.lower() or text in (subscription.topic or "").lower():
                subscriptions.offer(subscription)
                if subscription.dead_letters:
                    dead.offer(subscription)
    # Nothing has a rate on the first count, which is not the same as a rate of zero.
    has_rates = bool(append_rates) or not topic_count
    append_rate = sum(append_rates, 0.0) if has_rates else None
    consume_rate = sum(consume_rates, 0.0) if has_rates else None
    totals = Totals(
        topic_count, len(groups), messages, append_rate, consume_rate, lag, retrying, dead_letters, undecided, parked
    )
    age_ms = round((current_clock().monotonic() - statistics.began_at) * 1000)
    return Summary(totals, age_ms, topics.rows, subscriptions.rows, dead.rows)
