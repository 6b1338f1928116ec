"""The requests that send messages, and that cancel a delayed one."""

from bisect import bisect_right
from collections.abc import Collection
from itertools import accumulate
from typing import NamedTuple, Self

from mqcluster.protocol import delays
from mqcluster.protocol.auth.quotas import Traffic
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.errors import Error, PackedError, unpack_error
from mqcluster.protocol.requests.base import Done, Request
from mqcluster.protocol.schema import Struct, UInt32, UInt63


class ProducerOpened(Struct):
    """The id of a new producer."""

    producer_id: UInt63


class DelayLevel(Struct, tag=delays.LEVEL):
    """Deliver after the delay of a level."""

    level: UInt63

    def kind_and_value(self) -> tuple[int, int | None]:
        return delays.LEVEL, self.level


class DelayBy(Struct, tag=delays.AFTER):
    """Deliver after a delay."""

    delay_ms: UInt63 | None  # None: each message has its own, in the `dues` column

    def kind_and_value(self) -> tuple[int, int | None]:
        return delays.AFTER, self.delay_ms


class DeliverAt(Struct, tag=delays.AT):
    """Deliver at a time."""

    time_ms: UInt63 | None  # None: each message has its own, in the `dues` column

    def kind_and_value(self) -> tuple[int, int | None]:
        return delays.AT, self.time_ms


Delay = DelayLevel | DelayBy | DeliverAt


class Half(Struct, tag=delays.HALF):
    """Deliver each message once its transaction commits."""

    producer_group: str
    delay: Delay | None  # it counts from the commit
    immunity_ms: UInt63 = 0  # the producer is not to be checked sooner than this after the send


DeliveryRule = Delay | Half


class OpenProducer(Request[ProducerOpened], tag=2):
    """Ask for a producer id, under which sends are numbered so that a repeat is stored once."""

    right = Right.PRODUCE


class BatchHeader(Struct):
    """Describes one batch of a send. The batches' payloads follow each other in the request's blob."""

    topic: str
    queue: UInt63
    messages: UInt63
    columns_bytes: UInt63
    size_bytes: UInt63
    crc: UInt32
    dedup_key: str | None
    rule: DeliveryRule | None  # None: deliver at once
    dedup_keys: tuple[str, ...] = ()  # one for each message. Not with a `dedup_key`, a half rule or due times


class BatchStored(Struct, tag=0):
    """A batch that is stored. `Outcome` has the same fields, and explains them."""

    first_id: int
    messages: int
    queue: int
    offset: int | None
    received_ms: int | None
    first_due_ms: int | None
    duplicate: bool

    def outcome(self) -> Self:
        return self


class BatchRefused(Struct, tag=1):
    """A batch that is not stored, and why."""

    error: PackedError

    def outcome(self) -> Error:
        return unpack_error(self.error)


class SplitOutcome(NamedTuple):
    """What became of a batch in which some messages repeated their deduplication keys."""

    first_indexes: list[int]  # of the messages that each part is for
    parts: list[BatchStored | Error]

    def locate(self, index: int) -> tuple[BatchStored | Error, int]:
        """Return the part that is for a message, and the message's index in it."""
        part = bisect_right(self.first_indexes, index) - 1
        return self.parts[part], index - self.first_indexes[part]


class BatchSplit(Struct, tag=2):
    """A batch in which some messages repeated their deduplication keys."""

    parts: tuple[BatchStored | BatchRefused, ...]  # for its messages, in order. A refusal is of one

    def outcome(self) -> SplitOutcome:
        counts = [part.messages if isinstance(part, BatchStored) else 1 for part in self.parts[:-1]]
        return SplitOutcome(list(accumulate(counts, initial=0)), [part.outcome() for part in self.parts])


class SendOutcomes(Struct):
    """What became of each batch of a send, in order."""

    rows: tuple[BatchStored | BatchRefused | BatchSplit, ...]


class Send(Request[SendOutcomes], tag=3):
    """Store batches of messages. The reply says what became of each batch."""

    right = Right.PRODUCE
    writes = True
    traffic = Traffic.SEND

    producer_id: UInt63
    sequence: UInt63
    floor: UInt63  # the lowest sequence for which the producer still awaits a reply
    chained: bool  # store it only if the producer's previous request was stored
    batches: tuple[BatchHeader, ...]

    def named_topics(self) -> Collection[str]:
        return {batch.topic for batch in self.batches}


class CancelMessage(Request[Done], tag=20):
    """Cancel a delayed message that is not due yet."""

    right = Right.PRODUCE
    writes = True

    message_id: str
