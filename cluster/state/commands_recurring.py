"""The log commands of recurring messages. The leader works out every time, and applying only compares them."""

from collections.abc import Sequence

from mqcluster.protocol.recurrence import Recurrence
from mqcluster.protocol.schema import Struct, UInt16, UInt32, UInt63
from mqcluster.scheduler.state.applying import FEW_ROWS, Bound, Command


class AddSchedule(Command[None], tag=80):
    """Add a recurring message, or change the one with this name."""

    bound = FEW_ROWS

    name: str
    topic: str
    recurrence: Recurrence
    columns_bytes: UInt32
    payload: bytes  # a batch of one
    first_ms: UInt63  # not used if it has this recurrence already
    sent_until_ms: UInt63  # by another broker group
    checked_topic: str  # the topic of the one that it replaces, on which the user has the right; or empty
    most_schedules: UInt32
    user: str = ""  # who adds it
    bytes_per_s: UInt32 = 0  # the most that it sends
    send_rate: UInt63 | None = None  # the user's quota, in which all of its schedules together must fit


class RemoveSchedule(Command[int], tag=81):
    """Remove a recurring message. The result is the last of its times that was sent, or 0."""

    bound = FEW_ROWS

    name: str
    checked_topic: str  # as in `AddSchedule`


class Firing(Struct):
    """One time of one recurring message, whose copy is in the blob."""

    name: str
    revision: UInt63  # this and the next are the state that it was built from
    expected_ms: UInt63
    due_ms: UInt63  # later than `expected_ms` if times are skipped
    next_ms: UInt63 | None
    topic_id: UInt32
    queue: UInt16
    columns_bytes: UInt32
    size_bytes: UInt32
    crc: UInt32


class FireSchedules(Command[None], tag=82):
    """Put recurring messages in their queues, and move each on to its next time."""

    bound = Bound(256, "recurring messages")

    firings: Sequence[Firing]

    def cost(self) -> int:
        return len(self.firings)

    def needs_indexing(self) -> bool:
        return any(firing.columns_bytes for firing in self.firings)
