"""A message as a consumer gets it."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import repeat, starmap
from typing import TYPE_CHECKING, Any, Final, NamedTuple, TypeVar

from mqcluster.client.producer.delay_rules import read_delay_ms
from mqcluster.protocol.batch import Columns, unpack_bodies, unpack_columns
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.ids import format_id
from mqcluster.protocol.limits import MAX_ERROR_CHARS
from mqcluster.protocol.rocketmq_groups import ROCKETMQ_PROPERTY
from mqcluster.protocol.util.times import Duration, from_epoch_ms

if TYPE_CHECKING:
    from mqcluster.client.consumer.ack_queue import AckQueue

# Holds a request's caller, correlation id and deadline. Programs neither set nor see it.
REQUEST_PROPERTY = "mqcluster.request"
# Holds an outbox row's key, for the inbox. A message that is sent on with its properties must not inherit it.
OUTBOX_PROPERTY = "mqcluster.outbox"
HIDDEN = frozenset((REQUEST_PROPERTY, OUTBOX_PROPERTY, ROCKETMQ_PROPERTY))

ACKED: Final = 1
OPEN_TO_ACKED: Final = bytes.maketrans(b"\0", bytes([ACKED]))

Header = TypeVar("Header", bound=Sequence[Any])
# For each message of a batch: a blank `Message`, its slot and its body.
Unread = Iterator[tuple["Message", int, bytes]]
# Making each message's number anew would be a tenth of the time that reading it takes.
_SLOTS = tuple(range(4096))


class Nack(NamedTuple):
    """What a program says of a message that it has not handled."""

    reason: str
    delay_ms: int | None = None  # None: the group's
    rejected: bool = False
    released: bool = False  # it is given back, and has not failed


class ReceivedBatch:
    """What the messages of one batch share. Its attributes are decoded when one is first asked for."""

    # A consumer group's batches have these (see `consumer/in_flight.py`).
    flags: bytearray | None = None
    watched = False
    # And these, if its messages go to other threads (see `consumer/ack_queue.py`).
    ack_queue: "AckQueue | None" = None
    marks: bytearray
    marks_are_queued = False

    def __init__(self, group: tuple[str, str], topic: str, header: Sequence[Any], payload: memoryview) -> None:
        """`group` is the broker group's id and name, and `header` has the fields of a `DeliveredBatch`."""
        self.group_id, self.group_name = group
        self.topic = topic
        stream, _, queue, first_offset, count, columns_bytes, first_id, stored_ms, due_ms, offsets = header
        self.stream: int = stream
        self.queue: int = queue
        self.start: int = first_offset
        self.count: int = count
        self._columns_bytes: int = columns_bytes
        self.first_id: int = first_id
        self.stored_ms: int = stored_ms
        self.due_ms: int | None = due_ms
        self.positions: Sequence[int] = offsets or range(first_offset, first_offset + count)
        self._packed_columns = bytes(payload[: self._columns_bytes])
        self._payload = payload
        self._unread_bodies: Iterator[bytes] = iter(())

    @cached_property
    def columns(self) -> Columns:
        return unpack_columns(self._packed_columns, self._columns_bytes)

    @cached_property
    def stored_at(self) -> datetime:
        return from_epoch_ms(self.stored_ms)

    def bodies(self) -> tuple[bytes, ...]:
        """Decode the bodies, once, and let go of the reply that they came in."""
        payload = self._payload
        self._payload = memoryview(b"")
        return unpack_bodies(payload, self._columns_bytes)

    def open(self) -> Unread:
        """Return a blank message with its slot and body, for each. Readers fill them in, in their own loops."""
        self._unread_bodies = iter(self.bodies())
        slots = self.positions
        if type(slots) is not range:
            slots = [position - self.start for position in slots]
        else:
            slots = _SLOTS if self.count <= len(_SLOTS) else range(self.count)
        kind = Message if self.ack_queue is None else self.ack_queue.message_type
        return zip(starmap(kind, repeat(())), slots, self._unread_bodies, strict=False)

    def take_rest(self) -> Sequence[bytes]:
        """Take the bodies that no reader has reached, all in one step even if other threads are reading."""
        return tuple(self._unread_bodies)

    def messages(self) -> Iterator["Message"]:
        message: Message
        for message, message.slot, message.body in self.open():
            message.batch = self
            yield message

    def value(self, column: Sequence[Any] | None, slot: int) -> Any:
        """Return one message's value in a column. A filtered batch has values only for the messages that came."""
        if column is None:
            return None
        positions = self.positions
        return column[slot if type(positions) is range else bisect_left(positions, self.start + slot)]

    def id_at(self, slot: int) -> int:
        return int(self.value(self.columns.ids, slot) or self.first_id + slot)

    def offset_of(self, position: int) -> int:
        return position

    def attempt(self, position: int) -> int:
        origin = self.value(self.columns.origins, position - self.start)
        if origin is None:
            return 1
        _, attempt, *_ = origin
        return int(attempt)

    def acknowledged(self, message: "Message") -> None:
        """Called by `ack` while the batch is watched."""

    def fail(self, message: "Message", nack: Nack) -> None:
        raise InvalidRequest("only a consumer group can retry, reject or release a message. Subscribe with group=.")


def split_reply(headers: Iterable[Header], blob: memoryview) -> Iterator[tuple[Header, memoryview]]:
    """Pair each header with its part of the blob. A header's second field is that part's size."""
    start = 0
    for header in headers:
        end = start + header[1]
        yield header, blob[start:end]
        start = end


class Message:
    """A message that was received. Only its body is its own: all else is read from its batch when it is asked for."""

    __slots__ = ("batch", "body", "slot")
    body: bytes
    slot: int  # its position, from the start of its batch
    batch: ReceivedBatch

    @property
    def position(self) -> int:
        """Its place in the stream that it came from, which for a retry is not its queue."""
        return self.batch.start + self.slot

    def ack(self) -> None:
        """Say that the group is done with it. That is committed within milliseconds, and on leaving the block."""
        batch = self.batch
        flags = batch.flags
        if flags is not None and not flags[self.slot]:
            flags[self.slot] = ACKED
            if batch.watched:
                batch.acknowledged(self)

    def ack_from(self, slot: int) -> None:
        """For `MessageBatch`: acknowledge the open messages of this one's batch from a slot on."""
        batch = self.batch
        if batch.flags is not None:
            batch.flags[slot:] = batch.flags[slot:].translate(OPEN_TO_ACKED)
            if batch.watched:
                batch.acknowledged(self)

    def retry(
        self, reason: str | BaseException = "the consumer asked for a retry", *, delay: Duration | None = None
    ) -> None:
        """Have it delivered again after `delay`, or else after the group's next retry delay.

        If it has no retries left, it becomes a dead letter with this reason.
        """
        self._fail(Nack(_as_text(reason), None if delay is None else read_delay_ms(delay)))

    def reject(self, reason: str | BaseException = "the consumer rejected it") -> None:
        """Make it a dead letter with this reason, whatever retries it has left."""
        self._fail(Nack(_as_text(reason), rejected=True))

    def release(self) -> None:
        """Give it back unhandled, for any member to take at once. That uses up no attempt."""
        self._fail(Nack("", released=True))

    def _fail(self, nack: Nack) -> None:
        self.batch.fail(self, nack)

    @property
    def id(self) -> str:
        return format_id(self.batch.group_id, position_of(self))

    @property
    def topic(self) -> str:
        return self.batch.topic

    @property
    def broker_group(self) -> str:
        return self.batch.group_name

    @property
    def queue(self) -> int:
        return self.batch.queue

    @property
    def offset(self) -> int:
        """Its place in its queue, which a retry keeps. A half message has none yet, and gives -1."""
        origin = self.batch.value(self.batch.columns.origins, self.slot)
        return self.batch.offset_of(self.position) if origin is None else int(origin[0])

    @property
    def tag(self) -> str | None:
        return self.batch.value(self.batch.columns.tags, self.slot)  # type: ignore[no-any-return]

    @property
    def keys(self) -> list[str]:
        return list(self.batch.value(self.batch.columns.keys, self.slot) or ())

    @property
    def shard_key(self) -> str | None:
        return self.batch.value(self.batch.columns.shard_keys, self.slot)  # type: ignore[no-any-return]

    @property
    def properties(self) -> dict[str, str]:
        properties = dict(self.all_properties.items())  # twice as fast as from the mapping
        for name in HIDDEN:
            properties.pop(name, None)
        return properties

    @property
    def all_properties(self) -> Mapping[str, str]:
        return self.batch.value(self.batch.columns.properties, self.slot) or {}

    @property
    def attempt(self) -> int:
        """Which delivery this is, from 1. Only failures count: going to another member does not."""
        return self.batch.attempt(self.position)

    @property
    def stored_at(self) -> datetime:
        """When it entered its queue, by the group's time."""
        return self.batch.stored_at

    @property
    def due_at(self) -> datetime | None:
        due_ms = self.batch.due_ms or self.batch.value(self.batch.columns.dues, self.slot)
        return None if due_ms is None else from_epoch_ms(due_ms)

    def __repr__(self) -> str:
        return f"<Message {self.id} {self.topic}/{self.queue}@{self.offset} {self.body[:40]!r}>"


def position_of(message: Message) -> int:
    """Return where in the log it was first stored, which its id names."""
    return message.batch.id_at(message.slot)


def _as_text(reason: str | BaseException) -> str:
    if isinstance(reason, BaseException):
        reason = describe_error(reason)
    if not isinstance(reason, str):
        raise InvalidRequest(f"the reason must be text or an exception, not {reason!r:.40}. Give a delay as delay=.")
    if len(reason) <= MAX_ERROR_CHARS:
        return reason
    # A traceback ends with what went wrong, so a long reason loses its middle.
    start = reason[: MAX_ERROR_CHARS // 4] + "\n...\n"
    return start + reason[len(start) - MAX_ERROR_CHARS :]


def describe_error(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:  # noqa: BLE001 - a program's own `__str__` may be broken, which must not end its consumer
        text = ""
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
