"""Producer sequences, which store each request once and in order however often it is sent.

A request has its producer's next sequence number, and a floor: the lowest that the producer still waits
for. Results from the floor up are remembered. A number below the floor has been given up, and is refused.
"""

import struct
from typing import Any, NamedTuple

from mqcluster.protocol.errors import OutOfSequence, ProducerExpired
from mqcluster.protocol.limits import MAX_SENDS_IN_FLIGHT, PRODUCER_MEMORY_MS
from mqcluster.replication.commands import Context
from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.storage.state import Store

_TABLE = b"p"
_KEY = struct.Struct(">Q")


class Producer(NamedTuple):
    last_sequence: int
    broken: bool  # a chained request was refused, so every later one is too
    used_ms: int
    results: tuple[Any, ...]  # of the requests up to the last
    user: str  # ids can be guessed, and another user's send would take the place of this one's next


class Producers:
    def __init__(self, store: Store, expiry: Expiry) -> None:
        self._producers = store.table(_TABLE)
        self._expiry = expiry
        expiry.register(_TABLE, self._forget)

    def open(self, context: Context, user: str = "") -> int:
        """Return a new producer's id. Ids come from the log, so an unknown one is always an expired one."""
        key = _KEY.pack(context.blob_address)
        self._producers.put(key, (0, False, context.latest_ms, (), user))
        self._expiry.add(_TABLE, key, context.latest_ms + PRODUCER_MEMORY_MS)
        return context.blob_address

    def get(self, producer_id: int) -> Producer:
        row = self._producers.get(_KEY.pack(producer_id))
        if row is None:
            raise ProducerExpired("the group has forgotten this producer, which was idle for an hour. Send again.")
        return Producer(*row)

    def record(
        self, producer_id: int, producer: Producer, sequence: int, floor: int, result: Any, broken: bool, now_ms: int
    ) -> None:
        kept = producer.results[-(sequence - floor) :] if floor < sequence else ()
        self._producers.put(_KEY.pack(producer_id), (sequence, broken, now_ms, (*kept, result), producer.user))

    def _forget(self, key: bytes, now_ms: int) -> int | None:
        expires_ms = Producer(*self._producers.get(key)).used_ms + PRODUCER_MEMORY_MS
        if expires_ms >= now_ms:
            return expires_ms
        self._producers.delete(key)
        return None


def earlier_result(producer: Producer, sequence: int, floor: int) -> Any:
    """Return the result of a repeated request, or None for the one that is next. Refuse any other."""
    age = producer.last_sequence - sequence
    if age >= len(producer.results):
        raise ProducerExpired("the producer has given this request up")
    if age >= 0:
        return producer.results[-1 - age]
    if sequence != max(producer.last_sequence + 1, floor) or sequence - floor >= MAX_SENDS_IN_FLIGHT:
        raise OutOfSequence("an earlier request of this producer has not arrived")
    return None
