"""What a group member has in flight: the batches that it was leased, and which of their messages are still open."""

import copy
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import length_hint
from typing import Final, NamedTuple

from mqcluster.client.message import ACKED, Message, Nack, ReceivedBatch, Unread
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.protocol.compression import expanded_size
from mqcluster.protocol.groups import StreamRanges, is_retries
from mqcluster.protocol.requests.fetch import DeliveredBatch
from mqcluster.protocol.requests.members import InPlaceRetry
from mqcluster.protocol.util import ranges
from mqcluster.protocol.util.ranges import Bounds

# A message's flag is one of these, or `ACKED` from its `ack` until the next `collect`.
OPEN: Final = 0
DONE: Final = 2  # its acknowledgement was collected, or it has failed or was given back, or it is another member's
FAILING: Final = 3  # its failure is on its way to the leader, or it waits for a retry in place

_ACKED_RANGES = re.compile(bytes([ACKED]) + b"+")
_OPEN_RANGES = re.compile(b"[%c%c]+" % (OPEN, FAILING))
_ACKED_TO_DONE = bytes.maketrans(bytes([ACKED]), bytes([DONE]))


class MessageSet:
    """Some of a subscription's messages, as ranges of offsets."""

    def __init__(self, named: Iterable[StreamRanges] = ()) -> None:
        self._bounds: dict[tuple[int, int], list[int]] = {}  # by stream and epoch
        self.update(named)

    def __bool__(self) -> bool:
        return bool(self._bounds)

    def of(self, stream: int, epoch: int) -> Bounds:
        return self._bounds.get((stream, epoch), ())

    def add(self, stream: int, epoch: int, bounds: Bounds) -> None:
        if bounds:
            ranges.add_all(self._bounds.setdefault((stream, epoch), []), bounds)

    def update(self, named: Iterable[StreamRanges]) -> None:
        for each in named:
            self.add(*each)

    def listed(self) -> tuple[StreamRanges, ...]:
        return tuple([StreamRanges(*place, tuple(bounds)) for place, bounds in self._bounds.items()])

    def take(self) -> tuple[StreamRanges, ...]:
        """List the messages, and become empty."""
        listed = self.listed()
        self._bounds = {}
        return listed


class InFlightBatch(ReceivedBatch):
    """A batch that was leased. It has a flag for each position up to its last message's."""

    flags: bytearray

    def __init__(
        self,
        group: BrokerGroup,
        topic: str,
        header: DeliveredBatch,
        payload: memoryview,
        leased: StreamRanges,
        on_ack: Callable[["InFlightBatch", Message], None],
        on_fail: Callable[["InFlightBatch", Message, Nack], None],
    ) -> None:
        super().__init__((group.id, group.name), topic, header, payload)
        self.epoch = leased.epoch
        self.subscription_id = 0
        self.is_ordered = False
        self.is_held = True  # false once the leader has taken its messages away
        self.suspects: Bounds = ()  # a member died while it held these
        self.size_bytes = expanded_size(payload, header.columns_bytes)
        self.watched = True
        self.open_count = self.count  # as of the last `recount`
        self.in_place: dict[int, InPlaceRetry] = {}  # by position
        self.unread: Unread | None = None  # None until its bodies are decoded
        self._on_ack = on_ack
        self._on_fail = on_fail
        if type(self.positions) is range:
            self.flags = bytearray(self.count)
        else:
            # What is leased between its messages is filtered out, or was acknowledged before.
            self.flags = bytearray([DONE]) * (self.positions[-1] + 1 - self.start)
            self._set_flags(ranges.clip(leased.bounds, *self.span), ACKED)
            for position in self.positions:
                self.flags[position - self.start] = OPEN

    @property
    def span(self) -> tuple[int, int]:
        """From its first message to after its last."""
        return self.positions[0], self.positions[-1] + 1

    @property
    def unread_count(self) -> int:
        return self.count if self.unread is None else length_hint(self._unread_bodies)

    def attempt(self, position: int) -> int:
        if position in self.in_place:
            return self.in_place[position].attempt
        return super().attempt(position)

    def has_killed(self, position: int) -> bool:
        """Tell whether the message's last attempt ended with the death of a member."""
        if position in self.in_place:
            return self.in_place[position].killed
        if not is_retries(self.stream):
            return False
        _offset, _attempt, killed, *_ = self.value(self.columns.origins, position - self.start)
        return bool(killed)

    def acknowledged(self, message: Message) -> None:
        self._on_ack(self, message)

    def fail(self, message: Message, nack: Nack) -> None:
        self._on_fail(self, message, nack)

    def is_open(self, message: Message) -> bool:
        return self.flags[message.slot] == OPEN

    def open_bounds(self) -> list[int]:
        """Return the messages that are open, or failing."""
        return self._bounds_of(_OPEN_RANGES)

    def open_messages(self) -> Iterator[Message]:
        """Yield a stand-in, without a body, for each message that is open or failing."""
        for start, end in ranges.pairs(self.open_bounds()):
            for position in range(start, end):
                message = Message()
                message.batch = self
                message.slot = position - self.start
                yield message

    def mark_done(self, position: int) -> None:
        self.flags[position - self.start] = DONE

    def mark_failing(self, position: int) -> None:
        self.flags[position - self.start] = FAILING

    def reopen(self, failed: Message) -> Message:
        """Return a message's next attempt, for a retry in place."""
        again = copy.copy(failed)
        position = failed.position
        attempt = failed.attempt
        # The failed attempt gets a copy of the batch with nothing open, so that a late `ack` of it does nothing.
        closed = copy.copy(self)
        closed.flags = bytearray([DONE]) * len(self.flags)
        closed.in_place = {position: InPlaceRetry(self.stream, position, attempt, killed=False)}
        failed.batch = closed
        self.in_place[position] = InPlaceRetry(self.stream, position, attempt + 1, killed=False)
        self.flags[again.slot] = OPEN
        return again

    def start_reading(self) -> Unread:
        """Return the messages that nobody has taken yet. Every caller gets the same iterator."""
        if self.unread is None:
            self.unread = self.open()
        return self.unread

    def take_rest(self) -> Sequence[bytes]:
        """Messages that may have to wait for their keys, or be isolated, are taken one by one."""
        must_be_checked = self.is_ordered or self.suspects or self.in_place or is_retries(self.stream)
        return () if must_be_checked else super().take_rest()

    def close_unread(self) -> list[int]:
        """Close the messages that nobody has taken, and return them. Another thread may be taking some meanwhile."""
        if self.unread is None:
            self.unread = iter(())
            closed = self.open_bounds()
        else:
            closed = []
            for _, slot, _ in self.unread:
                ranges.add_range(closed, self.start + slot, self.start + slot + 1)
        self._set_flags(closed, DONE)
        return closed

    def collect(self) -> "BatchAcks":
        """Return the acknowledgements that are new since the last call."""
        acks = BatchAcks(self, self._bounds_of(_ACKED_RANGES))
        self.flags[:] = self.flags.translate(_ACKED_TO_DONE)
        return acks

    def recount(self) -> int:
        """Return how many messages have closed since the last call."""
        open_before = self.open_count
        self.open_count = self.flags.count(OPEN) + self.flags.count(FAILING)
        return open_before - self.open_count

    def _bounds_of(self, flagged: re.Pattern[bytes]) -> list[int]:
        return [self.start + slot for found in flagged.finditer(self.flags) for slot in found.span()]

    def _set_flags(self, bounds: Bounds, flag: int) -> None:
        for start, end in ranges.pairs(bounds):
            self.flags[start - self.start : end - self.start] = bytes([flag]) * (end - start)


class BatchAcks(NamedTuple):
    """Some acknowledged offsets of one batch. They include those that its lease passed over."""

    batch: InFlightBatch
    bounds: Bounds

    def handled_ids(self) -> Iterator[int]:
        """Yield the id of each message that the program itself acknowledged."""
        batch = self.batch
        positions = batch.positions
        for start, end in ranges.pairs(self.bounds):
            for position in positions[bisect_left(positions, start) : bisect_left(positions, end)]:
                yield batch.id_at(position - batch.start)


def batch_of(message: Message) -> InFlightBatch:
    """Return the batch of a message that came through a consumer group."""
    return message.batch  # type: ignore[return-value]
