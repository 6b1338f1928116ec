"""The requests for the dashboard's figures. Only the user's own topics are counted or listed."""

from typing import Annotated

from msgspec import Meta

from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.requests.base import Request
from mqcluster.protocol.summary import ROWS_PER_PAGE, Place, RowPage, SubscriptionRow, TopicRow, Totals

# In place of a page, the rows that have these keys. That completes a page which other broker groups gave.
OnlyKeys = Annotated[tuple[str, ...], Meta(max_length=ROWS_PER_PAGE)] | None


class Summarise(Request[Totals], tag=85):
    """Ask for the totals: of everything, of one topic, or of one consumer group's subscriptions."""

    right = Right.ANY

    topic: str | None = None
    group: str | None = None


class ListTopicRows(Request[RowPage[TopicRow]], tag=88):
    """Ask for a page of topics with their counts."""

    right = Right.ANY

    name_contains: str = ""
    order: str = "name"  # or the most first: "rate" or "size"
    after: Place | None = None
    only_keys: OnlyKeys = None


class ListSubscriptionRows(Request[RowPage[SubscriptionRow]], tag=89):
    """Ask for a page of subscriptions with their counts. Those that have been stuck for longest come first."""

    right = Right.ANY

    name_contains: str = ""  # the group's or the topic's
    topic: str | None = None
    group: str | None = None
    only_with_dead_letters: bool = False  # these come by name
    by_group: bool = False  # one row for each consumer group, with the sums of all its subscriptions
    after: Place | None = None
    only_keys: OnlyKeys = None
