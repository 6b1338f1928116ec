"""The requests about recurring messages, and the one that lists delayed messages."""

from collections.abc import Collection
from typing import Annotated, NamedTuple

from msgspec import Meta

from mqcluster.protocol.auth.quotas import Traffic
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.fields import LogAddress, TimeMs
from mqcluster.protocol.recurrence import Recurrence
from mqcluster.protocol.requests.base import OperatorRequest, Request, Rows
from mqcluster.protocol.schema import Struct, UInt32

MAX_DELAYED_PER_PAGE = 1000


class ListedSchedule(Struct):
    """A recurring message, and how far it has come."""

    name: str
    topic: str
    recurrence: Recurrence
    columns_bytes: int
    payload: bytes  # a batch of one
    next_ms: int | None
    last_ms: int | None
    fired: int


class ScheduleRemoved(Struct):
    """The reply to `RemoveSchedule`."""

    last_ms: int  # the last of its times that was sent, or 0


class AddSchedule(OperatorRequest[ListedSchedule], tag=150):
    """Add a recurring message, or change the one with this name. The blob is the message, as a batch of one."""

    name: str
    topic: str
    recurrence: Recurrence
    columns_bytes: UInt32
    sent_until_ms: TimeMs = 0  # another broker group has sent its times up to this one
    token: str = ""

    def named_topics(self) -> Collection[str]:
        return (self.topic,)


class RemoveSchedule(OperatorRequest[ScheduleRemoved], tag=151):
    """Remove a recurring message. The handler checks the user's right on its topic."""

    name: str
    token: str = ""


class LocateSchedule(Request[Rows[str]], tag=152):
    """Ask for the topic of the recurring message with this name, if this broker group has one.

    It is refused if the user could not change that one.
    """

    right = Right.ADMIN

    name: str


class ListSchedules(Request[Rows[ListedSchedule]], tag=153):
    """Ask for a page of the recurring messages whose topics the user may read, by name."""

    right = Right.ANY

    after: str


class DelayedMessage(NamedTuple):
    """A message that waits. Its part of the reply's blob is a batch of one."""

    due_ms: int
    size_bytes: int
    columns_bytes: int
    topic: str
    queue: int
    position: int  # orders the messages that have one due time


class ListDelayed(Request[Rows[DelayedMessage]], tag=154):
    """Ask for a page of a topic's delayed messages that come after this due time and id, soonest first."""

    right = Right.CONSUME
    traffic = Traffic.READ

    topic: str | None  # None for all that the user may read
    after_due_ms: TimeMs
    after_id: LogAddress
    limit: Annotated[int, Meta(gt=0, le=MAX_DELAYED_PER_PAGE)]

    def named_topics(self) -> Collection[str]:
        return () if self.topic is None else (self.topic,)
