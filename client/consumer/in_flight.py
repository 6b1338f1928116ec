"""What a group member has in flight: the queues that it owns, and which of their fetched messages are still open."""

import copy
import re
from collections.abc import Callable, Iterator
from typing import Final

from mqcluster.client.message import ACKED, Message, Nack, ReceivedBatch, Unread
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.protocol.compression import expanded_size
from mqcluster.protocol.groups import Assignment, is_retries
from mqcluster.protocol.requests.fetch import DeliveredBatch
from mqcluster.protocol.requests.members import InPlaceRetry
from mqcluster.protocol.util.ranges import add_range

# A message's flag is one of these, or `ACKED` from its `ack` until the next `collect`.
OPEN: Final = 0
DONE: Final = 2  # its acknowledgement was collected, or it has failed, or it is left to the queue's next owner
FAILING: Final = 3  # its failure is on its way to the leader, or it waits for a retry in place

_ACKED_RANGES = re.compile(bytes([ACKED]) + b"+")
_ACKED_TO_DONE = bytes.maketrans(bytes([ACKED]), bytes([DONE]))


class OwnedQueue:
    """A queue that is assigned to this member, for one epoch.

    It is read as two streams, the queue itself and its retries. `is_retries(stream)` indexes the pairs.
    """

    def __init__(self, assignment: Assignment) -> None:
        self.number = assignment.queue
        self.epoch = assignment.epoch
        self.suspect_ends = assignment.suspect_ends
        self.next_offsets = list(assignment.starts)  # where the next poll starts
        self.active = True  # false once it is being handed back, or is lost
        self.stopped_at = 0.0  # when it ceased to be active
        self.batches: set[InFlightBatch] = set()  # those with open messages
        self.acks: dict[int, list[int]] = {}  # by stream: the bounds of the ranges that are acknowledged and unsent

    def acknowledge(self, stream: int, start: int, end: int) -> None:
        if start < end:
            add_range(self.acks.setdefault(stream, []), start, end)

    def skip_to(self, stream: int, offset: int) -> None:
        """Acknowledge what the broker passed over, which is filtered out or was acknowledged before."""
        self.acknowledge(stream, self.next_offsets[is_retries(stream)], offset)
        self.next_offsets[is_retries(stream)] = offset


class InFlightBatch(ReceivedBatch):
    """A batch that was fetched from an owned queue. It has a flag for each position up to its last message's."""

    flags: bytearray

    def __init__(
        self,
        group: BrokerGroup,
        topic: str,
        header: DeliveredBatch,
        payload: memoryview,
        owned_queue: OwnedQueue,
        on_ack: Callable[["InFlightBatch", Message], None],
        on_fail: Callable[["InFlightBatch", Message, Nack], None],
    ) -> None:
        super().__init__((group.id, group.name), topic, header, payload)
        self.owned_queue = owned_queue
        self.size_bytes = expanded_size(payload, header.columns_bytes)
        self.watched = True
        self.open_count = self.count  # as of the last `collect`
        self.in_place: dict[int, InPlaceRetry] = {}  # by position
        self.unread: Unread | None = None  # None until its bodies are decoded
        self._on_ack = on_ack
        self._on_fail = on_fail
        if type(self.positions) is range:
            self.flags = bytearray(self.count)
        else:
            # What the broker left out between its messages is filtered, or was acknowledged before.
            first = self.positions[0]
            last = self.positions[-1]
            self.flags = bytearray([DONE]) * (first - self.start) + bytearray([ACKED]) * (last + 1 - first)
            for position in self.positions:
                self.flags[position - self.start] = OPEN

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

    def open_ids(self) -> Iterator[str]:
        message = Message()
        message.batch = self
        for message.slot, flag in enumerate(self.flags):
            if flag == OPEN:
                yield message.id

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

    def close_unread(self) -> None:
        """Leave the messages that nobody has taken to the queue's next owner."""
        positions = self.positions
        if self.unread is not None:
            positions = [self.start + slot for _, slot, _ in self.unread]
        self.unread = iter(())
        for position in positions:
            self.mark_done(position)

    def collect(self) -> int:
        """Move new acknowledgements to the queue. Return how many messages have closed since the last call."""
        for acked in _ACKED_RANGES.finditer(self.flags):
            self.owned_queue.acknowledge(self.stream, self.start + acked.start(), self.start + acked.end())
        self.flags[:] = self.flags.translate(_ACKED_TO_DONE)
        open_before = self.open_count
        self.open_count = self.flags.count(OPEN) + self.flags.count(FAILING)
        return open_before - self.open_count


def batch_of(message: Message) -> InFlightBatch:
    """Return the batch of a message that came through a consumer group."""
    return message.batch  # type: ignore[return-value]
