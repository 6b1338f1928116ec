"""The log commands of delays, transactions and expiry. Tags are stored in the log, so one is never reused."""

from collections.abc import Sequence
from typing import NamedTuple

from mqcluster.protocol.requests.shared_settings import CurrentLevels
from mqcluster.protocol.schema import Struct, UInt16, UInt32, UInt63
from mqcluster.scheduler.state.applying import FEW_ROWS, Bound, Command, MessageId
from mqcluster.scheduler.state.format_constants import ORPHANS_PER_SWEEP, ROWS_PER_SWEEP

LevelsMs = tuple[UInt63, ...]


class Expire(Command[None], tag=4):
    """Forget some of the rows whose time is up."""

    bound = Bound(ROWS_PER_SWEEP + ORPHANS_PER_SWEEP, "rows, with those of one step of a deletion")

    max_rows: UInt32 = ROWS_PER_SWEEP
    one_long_row: bool = False  # stop after a row that goes on with a deletion. False only in entries of 0.1.0

    def cost(self) -> int:
        """Deletions are rare, so a step of one is not charged to every sweep."""
        return self.max_rows


# Delays


class DelayRule(NamedTuple):
    """A delay as its producer gave it. `protocol.delays` has the kinds."""

    kind: UInt63
    value: UInt63


class Timing(Struct):
    """A batch's delay, once the leader has fixed it."""

    lane: UInt63  # its delay level, or 0 for an exact time
    received_ms: int
    first_due_ms: int  # not used for a level, whose delay comes from the replicated list
    first_index: UInt32 | None = None  # in a sorted batch, the message that is due first


class BuiltFrom(Struct):
    """How many releases and cancels had been applied when a release was built."""

    releases: UInt63
    cancels: UInt63


class ReleaseStep(Struct):
    """How far a release takes one delayed batch."""

    last_id: MessageId  # names the batch
    released: UInt32
    cursor: UInt63 = 0  # this and the rest describe its next message, if it has one
    head_due_ms: int = 0
    head_id: MessageId = 0


class ReleasedBatch(Struct):
    """A batch in a release's blob, and the queue that gets it."""

    topic_id: UInt32
    queue: UInt16
    messages: UInt32
    columns_bytes: UInt32
    size_bytes: UInt32
    crc: UInt32
    first_id: MessageId  # 0 if the batch lists its ids
    due_ms: int | None  # None if it lists its due times


class Release(Command[None], tag=5):
    """Put messages that are due in their queues."""

    bound = Bound(1280, "delayed batches and released ones")
    is_traced = True

    built_from: BuiltFrom
    last_due_ms: int
    steps: Sequence[ReleaseStep]
    batches: Sequence[ReleasedBatch]

    def cost(self) -> int:
        return len(self.steps) + len(self.batches)


class Cancel(Command[None], tag=6):
    """Cancel a delayed message. The leader has read its due time, which never changes, from the log."""

    bound = FEW_ROWS
    is_traced = True

    message_id: MessageId
    due_ms: int


class SetLevels(Command[None], tag=7):
    """Replace the list of delay levels."""

    bound = FEW_ROWS

    levels_ms: LevelsMs
    stamp: UInt63 = 0  # the leader's time, which makes the change prevail in the other broker groups


class ReportLevels(Command[CurrentLevels], tag=40):
    """Note the delay levels that one broker is configured with."""

    bound = FEW_ROWS

    address: str
    levels_ms: LevelsMs | None
    is_new: bool  # the broker has just joined
    members: Sequence[str]  # the addresses of all the group's brokers
    stamp: UInt63 = 0  # as in `SetLevels`. It counts only if this report changes the list


# Transactions


class CommittedCopy(Struct):
    """The committed messages of a half batch, copied into the blob."""

    columns_bytes: UInt32
    size_bytes: UInt32
    crc: UInt32
    timing: Timing | None


class UnknownAnswer(Struct):
    """A producer did not know how a transaction ended."""

    index: UInt32
    checks_seen: UInt63  # so that a repeated answer is not counted


class HalfBatchChange(Struct):
    """The verdicts on one half batch. Messages are named by their index in it."""

    last_id: MessageId  # names the batch
    commits: Sequence[UInt32]
    copy: CommittedCopy | None
    rollbacks: Sequence[UInt32]
    unknowns: Sequence[UnknownAnswer]
    resumes: Sequence[UInt32]


class ChangeResult(NamedTuple):
    """What came of a `HalfBatchChange`."""

    states: bytes | None  # of its messages afterwards; None if the batch is forgotten
    is_stale: bool = False  # nothing changed, and the leader must build the change again


class Decide(Command[tuple[ChangeResult, ...]], tag=18):
    """Commit, roll back, park or resume transactions."""

    bound = Bound(1024, "verdicts")
    is_traced = True

    interval_ms: UInt63  # until the next check, after an unknown answer
    max_checks: UInt63
    changes: Sequence[HalfBatchChange]

    def cost(self) -> int:
        return sum(
            len(each.commits) + len(each.rollbacks) + len(each.unknowns) + len(each.resumes) or 1
            for each in self.changes
        )
