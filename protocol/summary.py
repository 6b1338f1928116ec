"""A broker group's topics and consumer groups in brief: totals, and pages of rows."""

from typing import Generic, NamedTuple, Self, TypeVar

from mqcluster.protocol.reports import TopicUsage
from mqcluster.protocol.schema import Struct

ROWS_PER_PAGE = 50


class TopicRow(NamedTuple):
    """A topic's counts in one broker group."""

    name: str
    queues: int
    messages: int  # that are kept
    appended: int  # ever
    rate: float | None  # appended a second; None until it has been counted twice
    undecided: int
    parked: int
    is_home: bool  # true in just one of its broker groups, so that their counts of topics add up
    usage: TopicUsage | None = None  # only the leader knows

    @property
    def key(self) -> str:
        return self.name

    def joined(self, other: Self) -> Self:
        """Add what another broker group has of the topic."""
        return self._replace(
            queues=self.queues + other.queues,
            messages=self.messages + other.messages,
            appended=self.appended + other.appended,
            rate=_sum_if_known(self.rate, other.rate),
            undecided=self.undecided + other.undecided,
            parked=self.parked + other.parked,
            usage=self.usage.joined(other.usage) if self.usage and other.usage else self.usage or other.usage,
        )


class SubscriptionRow(NamedTuple):
    """A subscription's counts in one broker group, or the sums over a consumer group's subscriptions."""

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
    has_others: bool = False  # the counts are of several subscriptions, of which it names the one that is worst off

    @property
    def key(self) -> str:
        return f"{self.group} {self.topic or ''} {self.broadcast or ''}"  # no name has a space

    def joined(self, other: Self) -> Self:
        """Add what another broker group has. The same members are in both."""
        return self.plus(other)._replace(members=max(self.members, other.members))

    def plus(self, other: Self) -> Self:
        """Add another subscription of the group."""
        worse = max(self, other, key=lambda row: (row.oldest_unread_age_ms or 0, row.lag, row.dead_letters))
        return worse._replace(
            members=self.members + other.members,
            lag=self.lag + other.lag,
            retrying=self.retrying + other.retrying,
            dead_letters=self.dead_letters + other.dead_letters,
            consumed=self.consumed + other.consumed,
            rate=_sum_if_known(self.rate, other.rate),
            has_others=self.has_others or other.has_others or self.key != other.key,
        )


class Totals(NamedTuple):
    """The sums over all that the user may see and has asked about."""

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
    home_topics: int  # those of the topics that this broker group counts for the whole cluster
    oldest_unread_age_ms: int | None
    age_ms: int  # since the counting began
    counted_ms: int  # the group's time then


class Place(NamedTuple):
    """Where a row stands in its list. Of a row's places in several broker groups, the first counts."""

    rank: int
    key: str


Row = TypeVar("Row", TopicRow, SubscriptionRow)


class RowPage(Struct, Generic[Row]):
    """At most `ROWS_PER_PAGE` rows of a list, in order."""

    places: tuple[Place, ...]
    rows: tuple[Row, ...]
    more: bool


def _sum_if_known(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first + second
