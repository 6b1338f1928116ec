"""For each subscription: each queue's epoch and lock, and what has been acknowledged in each stream."""

import struct
from typing import NamedTuple

from mqcluster.cluster.state.ack_tree import AckTrees, AckWindow, InPlaceRetry
from mqcluster.cluster.state.queue_restarts import QueueRestarts
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.cluster.state.trim_checks import TrimChecks
from mqcluster.protocol.groups import is_retries, queue_of, stream_of
from mqcluster.protocol.util.ranges import Bounds
from mqcluster.storage.queues import Queues
from mqcluster.storage.state import Store

_KEY = struct.Struct(">IH")  # subscription, queue or stream


class Trial(NamedTuple):
    """The message that an owner was handling on its own, in a row of 0.1.0."""

    stream: int
    offset: int
    attempt: int
    in_place: bool


class Ownership(NamedTuple):
    """A queue's epoch, which grows whenever its leases become void, and the RocketMQ consumer that has locked it."""

    owner: str = ""
    epoch: int = 0
    held: bool = False  # false once the owner has handed it back
    # Only 0.1.0's commands use the rest (see `queue_owners`).
    trial: Trial | None = None
    suspect_ends: tuple[int, int] = (0, 0)
    absent_since_ms: int | None = None


class Offsets:
    """The tables of owners and of acknowledged offsets."""

    def __init__(self, store: Store, queues: Queues) -> None:
        self._queues = queues
        self.restarts = QueueRestarts(store)
        self.trim_checks = TrimChecks(store)
        self._owners = store.table(b"w", Ownership)
        self._acks = AckTrees(store)

    def ownership(self, subscription: Subscription, queue: int) -> Ownership:
        stored = self._owners.get(_KEY.pack(subscription.id, queue)) or Ownership()
        restart = self.restarts.find(subscription, queue)
        return stored if restart is None or stored.epoch >= restart.epoch else Ownership(epoch=restart.epoch)

    def is_in_epoch(self, subscription: Subscription, stream: int, epoch: int) -> bool:
        """Tell whether a lease from this epoch is still about the same messages."""
        queue = queue_of(stream)
        return queue < subscription.queues and self.ownership(subscription, queue).epoch == epoch

    def set_ownership(self, subscription: Subscription, queue: int, ownership: Ownership) -> None:
        self._owners.put(_KEY.pack(subscription.id, queue), ownership)

    def first_unacked(self, subscription: Subscription, stream: int, offset: int = 0) -> int:
        """Return the first offset from `offset` on that is not acknowledged."""
        key = _KEY.pack(subscription.id, stream)
        return self._acks.first_unacked(key, max(offset, self._floor(subscription, stream)))

    def is_acked(self, subscription: Subscription, stream: int, offset: int) -> bool:
        return self.first_unacked(subscription, stream, offset) > offset

    def acked_count(self, subscription: Subscription, stream: int) -> int:
        floor = self._floor(subscription, stream)
        return floor + self._acks.count_from(_KEY.pack(subscription.id, stream), floor)

    def is_untouched_from(self, subscription: Subscription, stream: int, offset: int) -> bool:
        """Tell whether it is certain that no message from `offset` on is acknowledged or retried in place."""
        key = _KEY.pack(subscription.id, stream)
        return offset >= self._floor(subscription, stream) and self._acks.is_untouched_from(key, offset)

    def window(self, subscription: Subscription, stream: int, start: int, end: int, most_entries: int) -> AckWindow:
        """Describe some offsets, or only the first of them if there is too much to say."""
        if start < (floor := min(self._floor(subscription, stream), end)):
            return AckWindow((start, floor), (), floor)
        return self._acks.window(_KEY.pack(subscription.id, stream), start, end, most_entries)

    def _floor(self, subscription: Subscription, stream: int) -> int:
        """Return the offset before which everything counts as acknowledged, though no row may say so.

        That is what retention has dropped, and what a queue held when it was added again.
        """
        floor, _ = self._queues.span(*subscription.place(stream))
        if is_retries(stream) or self._acks.exists(_KEY.pack(subscription.id, stream)):
            return floor
        restart = self.restarts.find(subscription, queue_of(stream))
        return floor if restart is None else max(floor, restart.offset)

    def _key_to_change(self, subscription: Subscription, stream: int) -> bytes:
        """Write the floor into a stream's rows, and return their key."""
        key = _KEY.pack(subscription.id, stream)
        floor = self._floor(subscription, stream)
        if floor and self._acks.first_unacked(key, 0) < floor:
            self._acks.acknowledge(key, (0, floor))
        return key

    def acknowledge(self, subscription: Subscription, stream: int, bounds: Bounds) -> int:
        """Return how many of these offsets were not acknowledged before."""
        return self._acks.acknowledge(self._key_to_change(subscription, stream), bounds)

    def note_retry(self, subscription: Subscription, stream: int, retry: InPlaceRetry) -> None:
        self._acks.note_retry(self._key_to_change(subscription, stream), retry)

    def divide_if_large(self, subscription: Subscription, stream: int) -> None:
        self._acks.divide_if_large(_KEY.pack(subscription.id, stream))

    def move(self, subscription: Subscription, queue: int, offset: int) -> None:
        """Start a queue again at `offset`."""
        self._acks.restart(_KEY.pack(subscription.id, stream_of(queue, retries=False)), offset)
        self.trim_checks.note_owed(subscription.topic_id, queue, offset)
        self._void_fetches(subscription, queue)

    def owe_again(self, subscription: Subscription, queue: int, start: int, end: int) -> None:
        """Take back the acknowledgement of some offsets, and void the queue's leases."""
        self._acks.take_back(self._key_to_change(subscription, stream_of(queue, retries=False)), start, end)
        self.trim_checks.note_owed(subscription.topic_id, queue, start)
        self._void_fetches(subscription, queue)

    def _void_fetches(self, subscription: Subscription, queue: int) -> None:
        before = self.ownership(subscription, queue)
        self.set_ownership(subscription, queue, Ownership(before.owner, before.epoch + 1, before.held))

    def vacate(self, subscription: Subscription, queue: int, offset: int) -> None:
        self.move(subscription, queue, offset)
        self.set_ownership(subscription, queue, Ownership(epoch=self.ownership(subscription, queue).epoch))

    def delete(self, subscription: Subscription) -> None:
        low = _KEY.pack(subscription.id, 0)
        high = _KEY.pack(subscription.id + 1, 0)
        self._owners.clear(low, high)
        self._acks.delete(low, high)
