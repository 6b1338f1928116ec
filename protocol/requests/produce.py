"""The requests that send messages, and that cancel a delayed one."""

from collections.abc import Collection
from typing import Any

from mqcluster.protocol.batch import Outcome
from mqcluster.protocol.errors import Error, PackedError, unpack_error
from mqcluster.protocol.requests.base import Request, Right
from mqcluster.protocol.schema import Struct, UInt32, UInt63

# A kind and a value, whose type depends on the kind. `protocol/delays.py` lists them.
DelayRule = tuple[UInt63, Any]
# An `Outcome`, or an error. Read it with `read_outcome`.
PackedOutcome = tuple[Any, ...]

_ERROR_FIELDS = len(PackedError._fields)
_OUTCOME_FIELDS = len(Outcome._fields)


class OpenProducer(Request[int], tag=2):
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
    rule: DelayRule | None


class Send(Request[tuple[PackedOutcome, ...]], tag=3):
    """Store batches of messages. The reply says what became of each batch."""

    right = Right.PRODUCE
    writes = True

    producer_id: UInt63
    sequence: UInt63
    floor: UInt63  # the lowest sequence for which the producer still awaits a reply
    chained: bool  # store it only if the producer's previous request was stored
    batches: tuple[BatchHeader, ...]

    def named_topics(self) -> Collection[str]:
        return {batch.topic for batch in self.batches}


def read_outcome(packed: PackedOutcome) -> Outcome | Error:
    """Return what became of one batch. On the wire, only its length tells an error from an outcome."""
    if len(packed) == _ERROR_FIELDS:
        return unpack_error(packed)
    return Outcome._make(packed[:_OUTCOME_FIELDS])


class CancelMessage(Request[None], tag=20):
    """Cancel a delayed message that is not due yet."""

    right = Right.PRODUCE
    writes = True

    message_id: str
