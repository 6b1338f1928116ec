"""What a group member holds: its queues, and for each fetched message whether it is still open."""

import copy
import re
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Final

from mqcluster.client.message import ACKED, Message, ReceivedBatch, Unread
from mqcluster.protocol.compression import expanded_size
from mqcluster.protocol.groups import Assignment, is_retries
from mqcluster.protocol.util.ranges import add_range

OPEN: Final = 0
DONE: Final = 2  # reported, failed, or left to the queue's next owner
FAILING: Final = 3  # its failure is on its way to the leader, or it waits for a retry in place
_ACKED_RUNS = re.compile(bytes([ACKED]) + b"+")
_REPORTED = bytes.maketrans(bytes([ACKED]), bytes([DONE]))


class OwnedQueue:
    """One queue, for one epoch."""

    def __init__(self, assignment: Assignment) -> None:
        self.queue, self.epoch, self.suspect_ends = assignment.queue, assignment.epoch, assignment.suspect_ends
        self.cursors = list(assignment.starts)
        self.active = True  # false once it is being handed back, or is lost
        self.stopped_at = 0.0
        self.batches: set[InFlightBatch] = set()  # those with open messages
        self.acks: dict[int, list[int]] = {}  # by stream: acknowledged, and not yet sent

    def acknowledge(self, stream: int, start: int, end: int) -> None:
        if start < end:
            add_range(self.acks.setdefault(stream, []), start, end)


class InFlightBatch(ReceivedBatch):
    """A batch from a claim. It has a flag for each position up to its last message's."""

    flags: bytearray

    def __init__(
        self,
        group: tuple[str, str],
        topic: str,
        header: Sequence[Any],
        payload: memoryview,
        owned_queue: OwnedQueue,
        on_ack: Callable[["InFlightBatch", Message], None],
        on_fail: Callable[["InFlightBatch", Message, str], None],
    ) -> None:
        super().__init__(group, topic, header, payload)
        self.owned_queue, self.size_bytes, self.watched = owned_queue, expanded_size(payload, self._columns_bytes), True
        self.open_count = self.count
        self.in_place: dict[int, tuple[int, bool]] = {}  # position -> (attempt, did it kill a worker)
        self.unread: Unread | None = None
        self._on_ack, self._on_fail = on_ack, on_fail
        if type(self.positions) is range:
            self.flags = bytearray(self.count)
        else:
            # What the broker left out between its messages is filtered, or was acknowledged before.
            self.flags = bytearray([DONE]) * (self.positions[0] - self.start)
            self.flags += bytearray([ACKED]) * (self.positions[-1] + 1 - self.positions[0])
            for position in self.positions:
                self.flags[position - self.start] = OPEN

    def attempt(self, position: int) -> int:
        return self.in_place[position][0] if position in self.in_place else super().attempt(position)

    def has_killed(self, position: int) -> bool:
        if position in self.in_place:
            return self.in_place[position][1]
        return is_retries(self.stream) and self.value(self.columns.origins, position - self.start)[2]

    def acknowledged(self, message: Message) -> None:
        self._on_ack(self, message)

    def fail(self, message: Message, error: str) -> None:
        self._on_fail(self, message, error)

    def is_open(self, message: Message) -> bool:
        return self.flags[message.slot] == OPEN

    def close(self, position: int) -> None:
        self.flags[position - self.start] = DONE

    def hold(self, position: int) -> None:
        self.flags[position - self.start] = FAILING

    def reopen(self, failed: Message) -> Message:
        """Return a message's next attempt. The failed one is cut off, so a late `ack` of it settles nothing."""
        again, position, spent = copy.copy(failed), failed.position, copy.copy(self)
        spent.flags, spent.in_place = bytearray([DONE]) * len(self.flags), {position: (failed.attempt, False)}
        failed.batch = spent
        self.in_place[position] = (failed.attempt + 1, False)
        self.flags[again.slot] = OPEN
        return again

    def close_unread(self) -> None:
        unread = self.positions if self.unread is None else [self.start + slot for _, slot, _ in self.unread]
        self.unread = iter(())
        for position in unread:
            self.close(position)

    def collect(self) -> int:
        """Move new acknowledgements to the claim. Return how many messages have closed since the last call."""
        for run in _ACKED_RUNS.finditer(self.flags):
            self.owned_queue.acknowledge(self.stream, self.start + run.start(), self.start + run.end())
        self.flags[:] = self.flags.translate(_REPORTED)
        before, self.open_count = self.open_count, self.flags.count(OPEN) + self.flags.count(FAILING)
        return before - self.open_count


class ShardKeyOrder:
    """For an ordered consumer: the messages that wait behind an earlier one with their shard key."""

    def __init__(self) -> None:
        self.ready: deque[Message] = deque()  # now first in their lanes
        self._behind: dict[tuple[OwnedQueue, str | None], deque[Message] | None] = {}

    def enter(self, owned_queue: OwnedQueue, message: Message) -> bool:
        """Return whether the message is first in its lane. If not, it is kept."""
        key = (owned_queue, message.shard_key)
        if key not in self._behind:
            self._behind[key] = None
            return True
        if (behind := self._behind[key]) is None:
            behind = self._behind[key] = deque()
        behind.append(message)
        return False

    def leave(self, owned_queue: OwnedQueue, message: Message) -> None:
        key = (owned_queue, message.shard_key)
        if behind := self._behind.get(key):
            self.ready.append(behind.popleft())
        else:
            self._behind.pop(key, None)

    def remove(self, owned_queue: OwnedQueue) -> list[Message]:
        """Take out, and return, every message of a claim that has not been handed out."""
        removed = [message for message in self.ready if batch_of(message).owned_queue is owned_queue]
        if removed:
            kept = [message for message in self.ready if batch_of(message).owned_queue is not owned_queue]
            self.ready.clear()
            self.ready += kept
        for key in [key for key in self._behind if key[0] is owned_queue]:
            removed += self._behind.pop(key) or ()
        return removed


def batch_of(message: Message) -> InFlightBatch:
    return message.batch  # type: ignore[return-value]
