"""A broker group's topics and consumer groups in brief: totals, and the rows that most need a look."""

from typing import NamedTuple

MAX_SUMMARY_ROWS = 200


class TopicRow(NamedTuple):
    """A topic's counts in one broker group."""

    name: str
    queues: int
    messages: int  # that are kept
    appended: int  # ever
    rate: float | None  # appended a second; None until it has been counted twice
    undecided: int
    parked: int


class SubscriptionRow(NamedTuple):
    """A subscription's counts in one broker group."""

    group: str
    topic: str | None  # None for a group that reads nothing yet
    broadcast: str | None = None
    members: int = 0  # only the leader knows
    lag: int = 0
    retrying: int = 0
    dead_letters: int = 0
    oldest_unread_age_ms: int | None = None
    consumed: int = 0  # the topic's messages that it is past: acknowledged, filtered out, retried or skipped
    rate: float | None = None  # consumed a second


class Totals(NamedTuple):
    """The sums over all that the user may see."""

    topics: int
    groups: int
    messages: int
    append_rate: float | None
    consume_rate: float | None
    lag: int
    retrying: int
    dead_letters: int
    undecided: int
    parked: int


class Summary(NamedTuple):
    """The totals, and at most `MAX_SUMMARY_ROWS` rows of each kind."""

    totals: Totals
    age_ms: int  # since the counting began
    topics: tuple[TopicRow, ...]  # the busiest first
    subscriptions: tuple[SubscriptionRow, ...]  # the furthest behind first
    dead: tuple[SubscriptionRow, ...]  # those with the most dead letters


def topic_order(row: TopicRow) -> tuple[float, int]:
    return -(row.rate or 0), -row.messages


def subscription_order(row: SubscriptionRow) -> tuple[int, float]:
    return -row.lag, -(row.rate or 0)


def dead_order(row: SubscriptionRow) -> int:
    return -row.dead_letters
