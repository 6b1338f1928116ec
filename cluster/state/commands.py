"""The log commands of sending, topics and retention. Tags are stored in the log, so one is never reused.

`commands_groups` has those of consumer groups, and `scheduler.state.commands` those of delays and transactions.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple, TypeVar

from mqcluster.cluster.state.send_results import SendResult
from mqcluster.cluster.state.subscriptions import FilterSpelling
from mqcluster.cluster.state.topics import HERE, Topic
from mqcluster.protocol.codec import encode
from mqcluster.protocol.layouts import Layout
from mqcluster.protocol.limits import MAX_QUEUES, MAX_REQUEST_BATCHES, check_token
from mqcluster.protocol.schema import Struct, UInt16, UInt32, UInt63, to_plain
from mqcluster.scheduler.state.applying import FEW_ROWS, HIGHEST_BOUND, Bound, Command, MessageId, decode_command
from mqcluster.scheduler.state.commands import DelayRule, Timing
from mqcluster.scheduler.state.format_constants import TRIM_WORK
from mqcluster.storage.queues import Head

Result = TypeVar("Result")
_COLUMNS_BYTES = attrgetter("columns_bytes")
_ITEMS_PER_TIMER = 3
_ITEMS_PER_REPEATED_KEY = 3  # it is read from the state's file
_NEW_KEYS_PER_ITEM = 2

DELETION = Bound(HIGHEST_BOUND, "subscriptions, delayed batches and half batches")


class Barrier(Command[None], tag=34):
    """Change nothing. That it commits proves that its proposer still leads."""

    bound = FEW_ROWS


class UseFeatureLevel(Command[None], tag=41):
    """Note that every broker has a feature level, which keeps older ones out from now on."""

    bound = FEW_ROWS

    level: UInt63


class Once(Command[Result], tag=21):
    """Apply another command, unless one of its type with this token has been applied. See `tokens`."""

    bound = Bound(HIGHEST_BOUND, "items, within the bound of the command that it wraps")
    is_traced = True

    token: str
    encoded_command: bytes

    def unwrap(self) -> Command[Result]:
        return decode_command(self.encoded_command)

    def cost(self) -> int:
        return self.unwrap().checked_cost()


def once(token: str, command: Command[Result]) -> Once[Result]:
    """Wrap a command, so that a repeat only gets the result that it had when this token was first used."""
    check_token(token)
    return Once(token, command.encode())


# Sending


class OpenProducer(Command[int], tag=1):
    """Start a producer's sequence of sends. The result is the producer's id."""

    bound = FEW_ROWS

    user: str = ""


class HalfRule(Struct):
    """What makes a batch one of transactions."""

    producer_group: str
    delay: DelayRule | None  # it counts from the commit
    first_check_ms: UInt63  # how long after the send


class KeyColumn(Struct):
    """A deduplication key for each message that was sent in a batch."""

    keys: Sequence[str]
    left_out: Sequence[UInt32] = ()  # the indexes of those that were repeats, whose messages are not in the blob


class SendBatch(Struct):
    """A batch in a send's blob, and where it goes."""

    topic: str
    queue: UInt63
    messages: UInt32
    columns_bytes: UInt63
    size_bytes: UInt63
    crc: UInt32
    dedup_key: str | None = None
    timing: Timing | None = None
    half: HalfRule | None = None
    key_column: KeyColumn | None = None  # only without a `dedup_key` and a `half`, and with one due time at most
    no_room: bool = False  # the leader has refused it, and left its bytes out
    key_hashes: bytes | None = None  # for the look-up index: the CRC-32 of each key and shard key, as little-endian u32

    def all_dedup_keys(self) -> Sequence[str]:
        if self.key_column is not None:
            return self.key_column.keys
        return () if self.dedup_key is None else (self.dedup_key,)

    def messages_per_key(self) -> int:
        return self.messages if self.key_column is None else 1


class Send(Command[SendResult], tag=2):
    """Store a producer's batches. `producers` explains the sequence and the floor."""

    bound = Bound(MAX_REQUEST_BATCHES, "batches")

    producer_id: UInt63
    sequence: UInt63
    floor: UInt63
    chained: bool  # store all the batches or none, and after a refusal nothing more from this producer
    dedup_ms: int  # how long a deduplication key is remembered
    batches: Sequence[SendBatch]
    hashes_keys: bool = False  # whether its deduplication keys go in the journal, or else in a row each

    def encode(self) -> bytes:
        """Skip the usual check, for speed. Each field was checked against the same bound when its request was read."""
        return encode(to_plain(self))

    def needs_indexing(self) -> bool:
        """Only a batch with attributes can have keys."""
        return any(map(_COLUMNS_BYTES, self.batches)) and any(
            batch.columns_bytes and batch.key_hashes != b"" for batch in self.batches
        )

    def cost(self) -> int:
        """A timer and a deduplication key each take more rows. That paces a send, but never has it refused."""
        cost = count = len(self.batches)
        for batch in self.batches:
            if batch.timing is not None:
                cost += _ITEMS_PER_TIMER
            if batch.dedup_key is not None:
                cost += _ITEMS_PER_REPEATED_KEY  # which it may be
            elif (column := batch.key_column) is not None:
                cost += len(column.keys) // _NEW_KEYS_PER_ITEM + len(column.left_out) * _ITEMS_PER_REPEATED_KEY
        return max(count, min(cost, self.bound.items))


# Topics


class CreateTopic(Command[Topic | None], tag=3):
    """Create a topic, grow it, or note its layout. The result is None if it has no queues in this broker group."""

    bound = Bound(MAX_QUEUES, "queues")

    name: str
    queues: UInt63 | None  # read at least this many
    layout: Layout | None = None  # None: all its queues are here
    only_if_new: bool = False
    by_restarts: bool = False  # false only in entries of 0.1.0, which rewrote every subscription of a growing topic

    def cost(self) -> int:
        return max(self.queues or 1, 0 if self.layout is None else dict(self.layout.shares).get(HERE, 0))


class BeginShrink(Command[int], tag=24):
    """Mark a topic as about to read fewer queues. See `shrinking`. The result is the mark's address."""

    bound = Bound(MAX_QUEUES, "queues")

    name: str
    queues: UInt63


class ShrinkTopic(Command[None], tag=20):
    """Read fewer of a topic's queues."""

    bound = Bound(MAX_QUEUES, "queues")

    name: str
    queues: UInt63
    checked_to: MessageId  # the leader found nothing waiting for the other queues among the ids before this
    begun_at: UInt63 = 0  # the result of its `BeginShrink`. It is 0 only in entries of 0.1.0, which check every reader


class DeleteTopic(Command[None], tag=17):
    """Delete a topic, with its subscriptions, timers and transactions."""

    bound = DELETION
    is_traced = True

    name: str
    topic_id: UInt63  # so that a repeated request does not delete a newer topic of the same name
    stamp: UInt63 = 0  # the leader's time, so that no other broker group's copy of its subscriptions is adopted
    in_steps: bool = False  # leave most subscriptions' rows to `Expire`. False only in entries of 0.1.0


# Retention


class SkipFiltered(Command[None], tag=30):
    """Acknowledge a queue up to `end`, for a subscription whose filter rejects all that it is owed there."""

    bound = FEW_ROWS

    subscription_id: UInt32
    queue: UInt16
    epoch: UInt63  # this and the filter are as the leader saw them. If either has changed, nothing is skipped
    filter: FilterSpelling
    end: UInt63


class TrimQueues(Command[bool], tag=31):
    """Drop some queues' batches before an address. The result is False if a consumer group holds one back.

    Only 0.1.0 proposed it.
    """

    bound = Bound(TRIM_WORK, "queues and their readers")

    address: UInt63
    even_if_owed: bool = False
    max_work: UInt32 = TRIM_WORK  # counted in queues and their readers

    def cost(self) -> int:
        return self.max_work


class QueueTrim(Struct):
    """How far one queue is to be trimmed."""

    head: Head  # as the leader saw it. A deleted topic has nothing else left to drop
    offset: UInt63
    layout_version: UInt63  # if the topic's is another by now, its retention may be too, and nothing is dropped


class TrimChosenQueues(Command[tuple[int, ...]], tag=120):
    """Drop each queue's batches up to an offset, as far as no group is owed them.

    It may stop among a queue's readers (see `trim_checks`). The result has, for each queue that it finished, how many
    messages were dropped.
    """

    bound = Bound(TRIM_WORK, "queues and their readers")

    trims: Sequence[QueueTrim]
    max_work: UInt32 = TRIM_WORK

    def cost(self) -> int:
        return max(self.max_work, len(self.trims))


class RelocatedRow(Struct):
    """A row whose bytes have been copied into the blob."""

    table: bytes
    key: bytes
    from_address: UInt63  # if the row no longer points there, the copy is stale and is ignored
    size_bytes: UInt32


class Relocate(Command[None], tag=32):
    """Point rows at new copies of their bytes."""

    bound = Bound(1024, "rows")
    is_traced = True

    rows: Sequence[RelocatedRow]

    def cost(self) -> int:
        return len(self.rows)


class TruncateLog(Command[None], tag=33):
    """Make an address the start of the log."""

    bound = FEW_ROWS

    address: UInt63


class LogRange(NamedTuple):
    """Whole records of the log."""

    start: UInt63
    end: UInt63


class ThinLog(Command[None], tag=121):
    """Give up parts of the log that no row points into. All other records keep their addresses."""

    bound = Bound(64, "gaps")

    gaps: Sequence[LogRange]

    def cost(self) -> int:
        return len(self.gaps)


class GiveUp(Command[None], tag=35):
    """Drop a row whose bytes are lost, and in a queue all before it. Only `mqcluster recover` proposes it."""

    bound = FEW_ROWS

    table: bytes
    key: bytes
