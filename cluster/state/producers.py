"""Producer sequences, which store each request once and in order however often it is sent.

A request has its producer's next sequence number, and a floor: the lowest that the producer still waits
for. Results from the floor up are remembered. A number below the floor has been given up, and is refused.
"""

import struct
from typing import Any

from msgspec.structs import astuple

from mqcluster.cluster.state.commands import OpenProducer, Send
from mqcluster.cluster.state.send_results import SendResult, read_batch_result
from mqcluster.protocol.errors import OutOfSequence, ProducerExpired
from mqcluster.protocol.schema import Struct
from mqcluster.scheduler.state.applying import applies
from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.scheduler.state.format_constants import PRODUCER_MEMORY_MS, SEND_WINDOW
from mqcluster.storage.canonical import without_defaults
from mqcluster.storage.command_framing import Context
from mqcluster.storage.rows import RowCodec
from mqcluster.storage.state import Store

_TABLE = b"p"
_KEY = struct.Struct(">Q")


class Producer(Struct):
    """What is remembered of a producer's requests."""

    last_sequence: int
    broken: bool  # a chained request was refused, so every later one is too
    used_ms: int
    results: tuple[SendResult, ...]  # of the requests up to the last
    user: str  # ids can be guessed, and another user's send would take the place of this one's next


def _read_producer(plain: Any) -> Producer:
    producer = Producer(*plain[: len(Producer.__struct_fields__)])
    producer.results = tuple(tuple(map(read_batch_result, result)) for result in producer.results)
    return producer


def _canonical_producer(plain: Any) -> Any:
    """Leave out why a batch was refused. Data format 1 has a text, where a replica that replays it has a code."""
    last_sequence, broken, used_ms, results, *rest = plain
    outcomes = [[None if isinstance(batch[0], str) else batch for batch in result] for result in results]
    return without_defaults(Producer)([last_sequence, broken, used_ms, outcomes, *rest])


class Producers:
    """The table of producers, by id."""

    def __init__(self, store: Store, expiry: Expiry) -> None:
        self._producers = store.table(_TABLE, Producer, codec=RowCodec(_read_producer, astuple, _canonical_producer))
        self._expiry = expiry
        expiry.register(_TABLE, self._forget)

    @applies
    def open(self, context: Context, command: OpenProducer) -> int:
        """Return a new producer's id. Ids come from the log, so an unknown one is always an expired one."""
        key = _KEY.pack(context.blob_address)
        self._producers.put(key, Producer(0, False, context.latest_ms, (), command.user))
        self._expiry.add(_TABLE, key, context.latest_ms + PRODUCER_MEMORY_MS)
        return context.blob_address

    def get(self, producer_id: int) -> Producer:
        producer = self._producers.get(_KEY.pack(producer_id))
        if producer is None:
            raise ProducerExpired("the group has forgotten this producer, which was idle for an hour. Send again.")
        return producer

    def record(self, send: Send, producer: Producer, result: SendResult, broken: bool, now_ms: int) -> None:
        """Remember a send's result, with those of the earlier requests that the producer still waits for."""
        awaited = send.sequence - send.floor
        kept = producer.results[-awaited:] if awaited > 0 else ()
        self._producers.put(
            _KEY.pack(send.producer_id), Producer(send.sequence, broken, now_ms, (*kept, result), producer.user)
        )

    def _forget(self, key: bytes, now_ms: int) -> int | None:
        expires_ms = self._producers[key].used_ms + PRODUCER_MEMORY_MS
        if expires_ms >= now_ms:
            return expires_ms
        self._producers.delete(key)
        return None


def earlier_result(producer: Producer, sequence: int, floor: int) -> SendResult | None:
    """Return the result of a repeated request, or None for the one that is next. Refuse any other."""
    age = producer.last_sequence - sequence
    if age >= len(producer.results):
        raise ProducerExpired("the producer has given this request up")
    if age >= 0:
        return producer.results[-1 - age]
    if sequence != max(producer.last_sequence + 1, floor) or sequence - floor >= SEND_WINDOW:
        raise OutOfSequence("an earlier request of this producer has not arrived")
    return None
