"""What a consumer group's members and the leader say to each other.

A group reads each queue as two streams: the queue itself, and the group's own retries from it.
"""

from typing import Final, NamedTuple

from mqcluster.protocol.fields import Attempt, DelayMs, Epoch, ErrorText, Offset, StreamNumber, TimeMs
from mqcluster.protocol.schema import UInt63

# A member sends its next heartbeat as soon as the last is answered, which is at least this often.
SYNC_PERIOD_S = 2.0
# One that has had no message for a while needs no lease, and lets the leader hold its heartbeat this long.
# Meanwhile its connection's pings show that it is alive.
IDLE_HOLD_S = 60.0
IDLE_PING_PERIOD_S = 5.0
# The leader gives a silent member's queues away after LEASE_S. The member itself stops well before,
# which covers the second for which a deposed leader may still answer.
LEASE_S = 8.0
MEMBER_LEASE_S = 6.0

DEFAULT_PREFETCH = 16_384
MAX_PREFETCH = 65_536
MAX_FAILURES_PER_REQUEST = 256

TAGS: Final = "tags"
SQL: Final = "sql"
EVERYTHING = (TAGS, "*")

# A member's state, in its heartbeat.
STAYING: Final = 0
LEAVING: Final = 1  # it hands back its queues and takes no more
CRASHED: Final = 2  # an exception ended it, and counts as if its process had died

# What became of a failure, if it is not the delay in ms before the next attempt.
SETTLED: Final = -1  # it is with the scheduler, or a dead letter, or was acknowledged before
FENCED: Final = -2


def stream_of(queue: int, *, retries: bool) -> int:
    return queue * 2 + retries


def queue_of(stream: int) -> int:
    return stream // 2


def is_retries(stream: int) -> bool:
    return stream % 2 == 1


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
    held_before: UInt63 = 0  # its queues of this topic in the broker groups whose names come before this one's


class Assignment(NamedTuple):
    """A queue that a member owns. The pairs are for the queue and for its retries."""

    queue: int
    epoch: int
    revoked: bool  # the member is to hand it back
    starts: tuple[int, int]  # the offsets to read from
    suspect_ends: tuple[int, int]  # an earlier owner died, and may have been handling a message before these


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
