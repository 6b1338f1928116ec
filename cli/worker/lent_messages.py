"""Copying messages from the supervisor to a worker process, where they are ordinary `Message` objects again."""

from collections.abc import Callable, Iterable
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

from mqcluster.client.consumer.in_flight import InFlightBatch
from mqcluster.client.message import ACKED, Message, Nack, ReceivedBatch, position_of
from mqcluster.protocol.batch import Columns
from mqcluster.protocol.requests.fetch import DeliveredBatch


class LentBatch(NamedTuple):
    """Messages that came in one batch. What they share is copied once."""

    group: tuple[str, str]  # the broker group's id and name
    topic: str
    queue: int
    stored_ms: int
    due_ms: int | None
    bodies: list[bytes]
    columns: Columns  # with every message's id and origin


def lend(messages: Iterable[Message]) -> list[LentBatch]:
    return [_copy(batch, list(same_batch)) for batch, same_batch in groupby(messages, attrgetter("batch"))]


def _copy(batch: InFlightBatch, messages: list[Message]) -> LentBatch:
    def values(column: Any) -> list[Any] | None:
        return None if column is None else [batch.value(column, message.slot) for message in messages]

    columns = batch.columns
    if columns.ids is None and columns.origins is None and not batch.in_place:  # the usual case, and far quicker
        ids = [batch.first_id + message.slot for message in messages]
        origins = [(batch.start + message.slot, 1) for message in messages]
    else:
        ids = list(map(position_of, messages))
        origins = [(message.offset, message.attempt) for message in messages]
    copied = Columns(
        tags=values(columns.tags),
        keys=values(columns.keys),
        shard_keys=values(columns.shard_keys),
        properties=columns.properties and [dict(message.all_properties.items()) for message in messages],
        dues=values(columns.dues),
        ids=ids,
        origins=origins,
    )
    bodies = [message.body for message in messages]
    group = (batch.group_id, batch.group_name)
    return LentBatch(group, batch.topic, batch.queue, batch.stored_ms, batch.due_ms, bodies, copied)


class BorrowedBatch(ReceivedBatch):
    """A `LentBatch` in a worker process. It reports the first way in which the program settles each message."""

    flags: bytearray
    watched = True

    def __init__(self, lent: LentBatch, on_settled: Callable[[int, Nack | None], None]) -> None:
        """`on_settled` gets the message's place in this batch."""
        header = DeliveredBatch(
            stream=0,
            size_bytes=0,
            queue=lent.queue,
            first_offset=0,
            messages=len(lent.bodies),
            columns_bytes=0,
            first_id=0,
            stored_ms=lent.stored_ms,
            due_ms=lent.due_ms,
            offsets=None,
        )
        super().__init__(lent.group, lent.topic, header, memoryview(b""))
        self.columns = lent.columns
        self.flags = bytearray(self.count)
        self._bodies = lent.bodies
        self._on_settled = on_settled

    def bodies(self) -> tuple[bytes, ...]:
        return tuple(self._bodies)

    def acknowledged(self, message: Message) -> None:
        self._on_settled(message.slot, None)

    def fail(self, message: Message, nack: Nack) -> None:
        if not self.flags[message.slot]:
            self.flags[message.slot] = ACKED
            self._on_settled(message.slot, nack)

    def close(self, message: Message) -> None:
        """Make a later `ack` or `retry` do nothing, without a report."""
        self.flags[message.slot] = ACKED
