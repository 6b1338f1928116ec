"""The log commands of consumer groups. Tags are stored in the log, so one is never reused.

A change that other broker groups must learn of has a `stamp`: the leader's time. An entry that 0.1.0 wrote has none.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple

from msgspec import Meta

from mqcluster.cluster.state.commands import DELETION
from mqcluster.cluster.state.dead_letters import DeadLetter
from mqcluster.cluster.state.roster import RosterEntry
from mqcluster.cluster.state.subscriptions import FilterSpelling
from mqcluster.protocol.groups import MAX_FAILURES_PER_REQUEST, Failure
from mqcluster.protocol.limits import MAX_QUEUES
from mqcluster.protocol.requests.shared_settings import SettingsPage
from mqcluster.protocol.schema import Struct, UInt16, UInt32, UInt63
from mqcluster.scheduler.state.applying import FEW_ROWS, Bound, Command, MessageId
from mqcluster.scheduler.state.format_constants import SENT_BACK_ERROR

Offset = Annotated[int, Meta(ge=0)]

SUBSCRIPTIONS_PER_COMMAND = 64
_ITEMS_PER_SUBSCRIPTION = 8


class MessageCopy(Struct):
    """One message, copied into the blob as a batch of its own."""

    message_id: MessageId
    columns_bytes: UInt32
    size_bytes: UInt32
    crc: UInt32


class Starts(Struct):
    """Where the leader found a command's time to fall in each queue, which spares every replica the search."""

    topic_id: UInt32
    offsets: tuple[UInt63, ...]


# Members


class JoinGroup(Command[None], tag=8):
    """Subscribe a group, or one broadcast member of it, to a topic."""

    bound = Bound(MAX_QUEUES, "queues")

    group: str
    topic: str
    broadcast: str  # the broadcast member's name, or empty
    filter: FilterSpelling
    start_ms: UInt63 | None  # where a new subscription starts; None is the end
    stamp: UInt63 = 0
    is_provisional: bool = False  # a broker group that has the topic could not be asked whether the group has started
    starts: Starts | None = None


class RosterChange(Struct):
    """A member's new entry, or None to take it off the roster."""

    subscription_id: UInt32
    member_id: str
    entry: RosterEntry | None

    def cost(self) -> int:
        return 1 if self.entry is None else 1 + sum([len(each.bounds) // 2 for each in self.entry.held])


class UpdateRoster(Command[None], tag=26):
    """Note which members may hold messages."""

    bound = Bound(256, "members and ranges")

    changes: Sequence[RosterChange]

    def cost(self) -> int:
        return sum([change.cost() for change in self.changes])


class StreamAck(Struct):
    """The offsets that a member has finished with in one stream."""

    stream: UInt63
    epoch: UInt63
    bounds: tuple[Offset, ...]  # as in `protocol.util.ranges`


class Acknowledge(Command[bool], tag=27):
    """Note that a group is done with some messages, except in the queues that it has been moved in since.

    The result is whether it was done with any of them already.
    """

    bound = Bound(512, "ranges")

    subscription_id: UInt63
    acks: Sequence[StreamAck]

    def cost(self) -> int:
        return sum([len(ack.bounds) // 2 for ack in self.acks])


class FailedMessage(Struct):
    """A delivery that failed."""

    failure: Failure
    copy: MessageCopy | None  # None if it is retried in place


class FailMessages(Command[tuple[int, ...]], tag=11):
    """Retry messages, or make them dead letters. Each result is SETTLED, FENCED, or a retry in place's delay in ms."""

    bound = Bound(MAX_FAILURES_PER_REQUEST, "messages")
    is_traced = True

    subscription_id: UInt63
    member_id: str
    killed: bool  # the member died while it handled them
    messages: Sequence[FailedMessage]
    by_lease: bool = False  # the member must be on the roster. In an entry of 0.1.0, it must own the queue

    def cost(self) -> int:
        return len(self.messages)


# Operators


class UpdateGroup(Command[None], tag=12):
    """Create a group if it is new, and change the settings that are not None."""

    bound = FEW_ROWS

    group: str
    max_retries: UInt63 | None
    retry_delays_ms: tuple[UInt63, ...] | None
    topic: str | None  # whose subscription gets the filter
    filter: FilterSpelling | None
    stamp: UInt63 = 0


class ResetGroup(Command[None], tag=13):
    """Move a group's subscriptions to a topic to a point in time."""

    bound = Bound(MAX_QUEUES, "queues")

    group: str
    topic: str
    time_ms: UInt63 | None  # None is the end
    stamp: UInt63 = 0
    subscription_ids: Sequence[UInt32] | None = None  # None is all, or else a new one
    queues: UInt16 = MAX_QUEUES  # of the topic, as the leader saw it. Only the cost depends on it
    starts: Starts | None = None

    def cost(self) -> int:
        return max(1, self.queues) * (1 if self.subscription_ids is None else len(self.subscription_ids))


class DeleteSubscriptions(Command[None], tag=25):
    """Delete some subscriptions of a group that has too many for one `DeleteGroup`."""

    bound = Bound(
        SUBSCRIPTIONS_PER_COMMAND * _ITEMS_PER_SUBSCRIPTION, "rows and ranges of rows, 8 for each subscription"
    )

    subscription_ids: Sequence[UInt32]

    def cost(self) -> int:
        return len(self.subscription_ids) * _ITEMS_PER_SUBSCRIPTION


class DeleteGroup(Command[None], tag=16):
    """Delete a group, with its offsets, retries and dead letters."""

    bound = DELETION

    group: str
    stamp: UInt63 = 0


class RemoveMember(Command[None], tag=50):
    """Delete a broadcast member's subscriptions, or the last of many, and drop its scheduled retries."""

    bound = DELETION

    group: str
    broadcast: str
    subscription_ids: Sequence[UInt32]
    stamp: UInt63  # the leader's time, so that no other broker group's copy of the subscriptions is adopted


class AdoptSettings(Command[None], tag=23):
    """Take those of another broker group's shared settings that are newer."""

    bound = Bound(2 * MAX_QUEUES, "groups and queues")

    page: SettingsPage
    starts: Sequence[Starts | None] = ()  # for each of the page's subscriptions


# Dead letters


class PurgeDeadLetters(Command[int], tag=15):
    """Delete one dead letter of a group, or all of them. The result is how many went."""

    bound = Bound(SUBSCRIPTIONS_PER_COMMAND, "subscriptions")
    is_traced = True

    group: str
    message_id: MessageId | None = None
    subscription_ids: Sequence[UInt32] | None = None  # None is all

    def cost(self) -> int:
        return len(self.subscription_ids) if self.subscription_ids else self.bound.items


class RedriveProgress(NamedTuple):
    """How far one request to redrive has come. It is stored under the request's token."""

    round: int
    redriven: int = 0

    def covers(self, letter: DeadLetter) -> bool:
        """Tell whether a letter was there when the request began."""
        return letter.round < self.round


class BeginRedrive(Command[RedriveProgress], tag=22):
    """Begin a round of redriving. See `redrives`."""

    bound = FEW_ROWS

    group: str


class RedrivenLetter(Struct):
    """A dead letter that goes back to a queue."""

    queue: UInt16
    copy: MessageCopy


class Redrive(Command[None], tag=14):
    """Put dead letters among their subscription's retries."""

    bound = Bound(256, "dead letters")
    is_traced = True

    subscription_id: UInt32
    letters: Sequence[RedrivenLetter]
    token: str | None = None  # of its `BeginRedrive`. Without one, every letter that is named is taken

    def cost(self) -> int:
        return len(self.letters)


class RedriveToTopic(Command[None], tag=64):
    """As `Redrive`, but to the group's retry topic, which is where RocketMQ's consumers look."""

    bound = Bound(256, "dead letters")
    is_traced = True

    subscription_id: UInt32
    letters: Sequence[RedrivenLetter]
    token: str | None = None

    def cost(self) -> int:
        return len(self.letters)


# RocketMQ's consumers


class Enrol(Command[None], tag=60):
    """Subscribe a RocketMQ group to a topic, or change its filter."""

    bound = FEW_ROWS

    group: str
    topic: str
    filter: FilterSpelling


class QueueOffset(Struct):
    """Where a group goes on in a queue."""

    queue: UInt16
    offset: UInt63


class SetOffsets(Command[None], tag=61):
    """Commit a RocketMQ group's offsets."""

    bound = Bound(MAX_QUEUES, "queues")

    group: str
    topic: str
    offsets: Sequence[QueueOffset]
    only_forward: bool
    stamp: UInt63 = 0

    def cost(self) -> int:
        return len(self.offsets)


class LockChange(Struct):
    """A queue's lock changes hands. An empty name is nobody."""

    queue: UInt16
    before: str  # it must still be the holder, so that only one of two members that ask together gets the queue
    after: str


class LockQueues(Command[None], tag=62):
    """Take or give back the locks with which RocketMQ's consumers keep order."""

    bound = Bound(MAX_QUEUES, "queues")

    group: str
    topic: str
    changes: Sequence[LockChange]

    def cost(self) -> int:
        return len(self.changes)


class SendBack(Command[None], tag=63):
    """Schedule a copy of a message for the group's retry topic, or make it a dead letter."""

    bound = FEW_ROWS
    is_traced = True

    group: str
    topic: str
    source_id: UInt32  # the id of the topic that it came from, or NO_SOURCE
    queue: UInt16
    level: UInt63  # its delay level, or 0 for a dead letter
    copy: MessageCopy
    token: str
    error: str = SENT_BACK_ERROR  # what a dead letter is listed with


class MarkPulled(Command[None], tag=65):
    """Note that RocketMQ's consumers read a topic, so that it gets a tombstone if it is deleted."""

    bound = FEW_ROWS

    topic: str
