"""What a consumer group's members and the leader say to each other.

A group reads each queue as two streams: the queue itself, and the group's own retries from it.
"""

from collections.abc import Hashable
from typing import Annotated, Final, NamedTuple

from msgspec import Meta

from mqcluster.protocol.fields import Attempt, DelayMs, Epoch, ErrorText, Offset, StreamNumber, TimeMs
from mqcluster.protocol.schema import UInt63

# A member sends its next heartbeat as soon as the last is answered, which is at least this often.
SYNC_PERIOD_S = 2.0
# One that has had no message for a while needs no lease, and lets the leader hold its heartbeat this long.
# Meanwhile its connection's pings show that it is alive.
IDLE_HOLD_S = 60.0
IDLE_PING_PERIOD_S = 5.0
# A member that has not been heard for LEASE_S counts as silent, or as dead. It starts no message well before that,
# which covers the second for which a deposed leader may still answer.
LEASE_S = 8.0
MEMBER_LEASE_S = 6.0
# For how long a silent member keeps the messages that it has, unless it asks for another time.
DEFAULT_SILENT_LEASE_S = 300.0
# After a member has died, each message that it may have been handling is isolated, to find out whether one of them
# killed it. That goes on for this long: each death then clears some more.
ISOLATION_S = 2.0

MAX_PREFETCH = 65_536
DEFAULT_PREFETCH = MAX_PREFETCH  # a member holds only as many as its pace calls for
MAX_FAILURES_PER_REQUEST = 256
MAX_SUCCESSES_PER_REQUEST = 1024

TAGS: Final = "tags"
SQL: Final = "sql"
EVERYTHING = (TAGS, "*")

# A member's state, in its heartbeat.
STAYING: Final = 0
LEAVING: Final = 1  # it gives back all that it holds
CRASHED: Final = 2  # an exception ended it, and counts as if its process had died

# Which of its messages a member wants one at a time, and in order.
UNORDERED: Final = 0
KEYED: Final = 1  # those with the same shard key
ORDERED: Final = 2  # and those of one queue that have none

# With its member's id, the name of a broadcast member that lasts only as long as its connection.
TEMPORARY_PREFIX: Final = "%LIVE%"

# What became of a failure, if it is not the delay in ms before the next attempt.
SETTLED: Final = -1  # it is with the scheduler, or a dead letter, or was acknowledged before
FENCED: Final = -2


def stream_of(queue: int, *, retries: bool) -> int:
    return queue * 2 + retries


def queue_of(stream: int) -> int:
    return stream // 2


def is_retries(stream: int) -> bool:
    return stream % 2 == 1


def order_key(order: int, shard_key: str | None, stream: int, offset: int) -> Hashable:
    """Return what a message has in common with those that it must be handled before or after."""
    if shard_key is not None:
        return shard_key
    return queue_of(stream) if order == ORDERED else (stream, offset)


class FilterSpec(NamedTuple):
    """A filter as its user wrote it."""

    kind: str  # `TAGS` or `SQL`
    text: str


class JoinInfo(NamedTuple):
    """All that the leader needs to know of a member. Each heartbeat repeats it, so any leader can take it up."""

    group: str
    topic: str
    broadcast: str  # the broadcast member's name, or empty
    member_id: str
    filter_kind: str
    filter_text: str
    start_ms: TimeMs | None  # for a new group; None is the end
    state: UInt63
    order: Annotated[int, Meta(ge=UNORDERED, le=ORDERED)] = UNORDERED
    lease_ms: UInt63 = int(DEFAULT_SILENT_LEASE_S * 1000)  # for how long it keeps its messages while it is silent


class StreamRanges(NamedTuple):
    """Some messages of one stream."""

    stream: StreamNumber
    epoch: Epoch  # of its queue, when they were leased
    bounds: Annotated[tuple[Offset, ...], Meta(min_length=2)]  # each range's start and end, in order


class Failure(NamedTuple):
    """A message whose handler failed."""

    stream: StreamNumber
    epoch: Epoch
    position: Offset
    attempt: Attempt
    in_place: bool  # it keeps its place in its queue, and holds up those behind it
    error: ErrorText
    delay_ms: DelayMs | None = None  # until the next attempt, in place of the group's delay
    rejected: bool = False  # it becomes a dead letter, whatever retries it has left
