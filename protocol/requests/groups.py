"""An operator's requests about consumer groups and their dead letters."""

from collections.abc import Collection
from typing import Annotated, NamedTuple

from msgspec import Meta

from mqcluster.protocol.auth.quotas import Counted, Creation, Traffic
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.fields import LogAddress, SubscriptionId, TimeMs
from mqcluster.protocol.groups import FilterSpec
from mqcluster.protocol.reports import ConsumerGroupInfo, HeldMessage
from mqcluster.protocol.requests.base import Done, OperatorRequest, ReplyT, Request, Rows
from mqcluster.protocol.schema import Struct, UInt63


class ListGroups(Request[Rows[str]], tag=33):
    """Ask for a page of the consumer groups' names, in order. An empty page is the last."""

    right = Right.ANY

    after: str


class SubscriptionName(NamedTuple):
    """Names a subscription within its group. They are listed in this order."""

    topic: str = ""
    broadcast: str = ""


class SubscriptionChoice(NamedTuple):
    """Picks some of a group's subscriptions. None stands for any, and an empty `broadcast` for the shared one."""

    topic: str | None = None
    broadcast: str | None = None

    def includes(self, topic: str, broadcast: str) -> bool:
        return self.topic in (None, topic) and self.broadcast in (None, broadcast)


class GroupPage(Struct):
    """A consumer group, with some of its subscriptions."""

    info: ConsumerGroupInfo
    more_after: SubscriptionName | None  # None on the last page


class ShowGroup(Request[GroupPage], tag=34):
    """Ask for a consumer group's settings, and for the members and progress of a page of its subscriptions."""

    right = Right.ANY

    group: str
    after: SubscriptionName = SubscriptionName()
    only: SubscriptionChoice = SubscriptionChoice()


MAX_HELD_LISTED = 1000
MAX_HELD_SKIPPED = 20_000


class ListHeldMessages(Request[Rows[HeldMessage]], tag=41):
    """Ask for the messages that a group's members have held for longest, in the topics that the user may see."""

    right = Right.ANY

    group: str
    limit: Annotated[int, Meta(ge=1, le=MAX_HELD_LISTED)]
    skip: Annotated[int, Meta(ge=0, le=MAX_HELD_SKIPPED)] = 0  # how many the earlier pages had


class GroupChange(OperatorRequest[ReplyT]):
    """An operator's change to a whole consumer group, which needs the admin right on each of its topics."""

    group: str

    def named_group(self) -> str:
        return self.group


class UpdateGroup(GroupChange[Done], tag=35):
    """Change a consumer group's retry settings, or its filter on one topic. None leaves a setting as it is."""

    max_retries: UInt63 | None
    retry_delays_ms: tuple[int, ...] | None
    topic: str | None
    filter: FilterSpec | None
    token: str = ""

    def named_topics(self) -> Collection[str]:
        return () if self.topic is None else (self.topic,)

    def creation(self) -> Creation:
        return Creation(Counted.GROUP, self.group)


class ResetGroup(OperatorRequest[Done], tag=36):
    """Move a consumer group's offsets in one topic to a time."""

    group: str
    topic: str
    time_ms: TimeMs | None  # None: the end
    token: str = ""

    def named_topics(self) -> Collection[str]:
        return (self.topic,)


class DeleteGroup(GroupChange[Done], tag=37):
    """Delete a consumer group that has no live members."""

    token: str = ""


class RemoveMember(GroupChange[Done], tag=45):
    """Delete all that a group keeps for a broadcast member which is not running."""

    broadcast: str
    token: str = ""


class DeadLetterHeader(NamedTuple):
    """Describes one dead letter. Each is a batch of one message in the reply's blob."""

    id: int
    size_bytes: int
    columns_bytes: int
    queue: int
    died_ms: int
    error: str
    rejected: bool = False


class DeadLetterPage(Struct):
    """Some of the dead letters of one subscription."""

    subscription_id: SubscriptionId
    topic: str
    broadcast: str  # the broadcast member's name, or empty
    letters: tuple[DeadLetterHeader, ...]


class ListDeadLetters(Request[DeadLetterPage], tag=38):
    """Ask for a page of a group's dead letters, from a subscription and a message on. An empty page is the last."""

    right = Right.CONSUME
    traffic = Traffic.READ

    group: str
    from_subscription_id: SubscriptionId
    from_message_id: LogAddress
    only: SubscriptionChoice = SubscriptionChoice()

    def named_group(self) -> str:
        return self.group


class DeadLetterCount(Struct):
    """How many dead letters a request acted on."""

    letters: int


class RedriveDeadLetters(GroupChange[DeadLetterCount], tag=39):
    """Deliver one dead letter of a group again, or all of them."""

    message_id: str | None
    token: str = ""
    only: SubscriptionChoice = SubscriptionChoice()


class PurgeDeadLetters(GroupChange[DeadLetterCount], tag=40):
    """Delete one dead letter of a group, or all of them."""

    message_id: str | None
    token: str = ""
