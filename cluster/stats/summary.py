"""Cutting a census down to a summary, of what one user may see."""

import time
from bisect import insort
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from mqcluster.cluster.auth.users import ADMIN, ANY_RIGHT, EVERY_TOPIC
from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.stats.collector import Statistics
from mqcluster.protocol.summary import (
    MAX_SUMMARY_ROWS,
    FeedRow,
    Summary,
    TopicRow,
    Totals,
    dead_order,
    feed_order,
    topic_order,
)

T = TypeVar("T")


class _Firsts(Generic[T]):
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


async def summarise(count: Statistics, turns: TimeSlices, may: Callable[[str, str], bool], text: str = "") -> Summary:
    """The totals are of all that `may(right, topic)` allows, and the rows of those with `text` in a name."""
    text = text.lower()
    topics: _Firsts[TopicRow] = _Firsts(topic_order)
    subscriptions: _Firsts[FeedRow] = _Firsts(feed_order)
    dead: _Firsts[FeedRow] = _Firsts(dead_order)
    topic_count = messages = lag = retrying = dead_letters = undecided = parked = 0
    append_rates, consume_rates, groups = [], [], set()
    for topic in count.topics:
        if turns.is_over:
            await turns.rest()
        if may(ANY_RIGHT, topic.name):
            if (topic.undecided or topic.parked) and not may(ADMIN, topic.name):
                topic = topic._replace(undecided=0, parked=0)
            topic_count, messages = topic_count + 1, messages + topic.messages
            undecided, parked = undecided + topic.undecided, parked + topic.parked
            if topic.rate is not None:
                append_rates.append(topic.rate)
            if text in topic.name.lower():
                topics.offer(topic)
    for subscription in count.subscriptions:
        if turns.is_over:
            await turns.rest()
        if may(ANY_RIGHT, subscription.topic or EVERY_TOPIC):
            groups.add(subscription.group)
            lag, retrying, dead_letters = (
                lag + subscription.lag,
                retrying + subscription.retrying,
                dead_letters + subscription.dead_letters,
            )
            if subscription.rate is not None:
                consume_rates.append(subscription.rate)
            if text in subscription.group.lower() or text in (subscription.topic or "").lower():
                subscriptions.offer(subscription)
                if subscription.dead_letters:
                    dead.offer(subscription)
    # Nothing has a rate on the first count, which is not the same as a rate of zero.
    known = append_rates or not topic_count
    append_rate, consume_rate = (sum(rates, 0.0) if known else None for rates in (append_rates, consume_rates))
    rates = append_rate, consume_rate
    totals = Totals(topic_count, len(groups), messages, *rates, lag, retrying, dead_letters, undecided, parked)
    return Summary(
        totals, round((time.monotonic() - count.began_at) * 1000), topics.rows, subscriptions.rows, dead.rows
    )
