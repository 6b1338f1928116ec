"""For each subscription: who owns each queue, and what has been acknowledged in each stream."""

import struct
from bisect import bisect_left, bisect_right
from typing import NamedTuple

from mqcluster.cluster.state.queue_restarts import QueueRestarts
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.protocol.groups import is_retries, queue_of, stream_of
from mqcluster.protocol.util.ranges import Bounds, first_missing, union
from mqcluster.storage.queues import Queues
from mqcluster.storage.state import Store

_KEY = struct.Struct(">IH")  # subscription, queue or stream


class Trial(NamedTuple):
    """The message that an owner is handling on its own. If the owner dies now, that message counts as failed."""

    stream: int
    offset: int
    attempt: int
    in_place: bool


class InPlaceRetry(NamedTuple):
    """A message that an ordered consumer retries without moving past it."""

    offset: int
    next_attempt: int
    killed: bool  # a worker died while it handled the message


class Ownership(NamedTuple):
    """Which member has a queue. The epoch grows whenever what the last owner fetched becomes void."""

    owner: str = ""
    epoch: int = 0
    held: bool = False  # false once the owner has handed it back
    trial: Trial | None = None
    # The ends of the queue and of its retries when an owner died. It may have been handling a message before them.
    suspect_ends: tuple[int, int] = (0, 0)
    # Since when no leader has heard from the owner, so that a run of failovers does not renew its lease.
    absent_since_ms: int | None = None


class StreamOffsets(NamedTuple):
    """What a subscription has done with one stream's messages."""

    acked: tuple[int, ...] = ()  # as in `protocol.util.ranges`
    # These are sorted, since an outage behind the handler can put a whole prefetch window here.
    in_place: tuple[InPlaceRetry, ...] = ()

    def with_acks(self, bounds: Bounds) -> "StreamOffsets":
        # Keep the retries that lie in the gaps between the acknowledged ranges.
        gaps = [0, *map(self._index_of, bounds), len(self.in_place)] if self.in_place else []
        kept: list[InPlaceRetry] = []
        for start, end in zip(gaps[::2], gaps[1::2], strict=True):
            kept += self.in_place[start:end]
        return StreamOffsets(union(self.acked, bounds), tuple(kept))

    def without_acks(self, start: int, end: int) -> "StreamOffsets":
        # An odd number of bounds on either side means that a range crosses that edge, and is now cut there.
        before = self.acked[: bisect_left(self.acked, start)]
        after = self.acked[bisect_right(self.acked, end) :]
        new_end = (start,) if len(before) % 2 else ()
        new_start = (end,) if len(after) % 2 else ()
        return self._replace(acked=(*before, *new_end, *new_start, *after))

    def with_failure(self, offset: int, next_attempt: int, *, killed: bool) -> "StreamOffsets":
        before = self.in_place[: self._index_of(offset)]
        after = self.in_place_from(offset + 1)
        return StreamOffsets(self.acked, (*before, InPlaceRetry(offset, next_attempt, killed), *after))

    def in_place_from(self, offset: int) -> tuple[InPlaceRetry, ...]:
        return self.in_place[self._index_of(offset) :]

    def _index_of(self, offset: int) -> int:
        return bisect_left(self.in_place, (offset,))


class Offsets:
    """The tables of owners and of acknowledged offsets."""

    def __init__(self, store: Store, queues: Queues) -> None:
        self._queues = queues
        self.restarts = QueueRestarts(store)
        self._owners = store.table(b"w", Ownership)
        self._offsets = store.table(b"a", StreamOffsets)

    def ownership(self, subscription: Subscription, queue: int) -> Ownership:
        stored = self._owners.get(_KEY.pack(subscription.id, queue)) or Ownership()
        restart = self.restarts.find(subscription, queue)
        return stored if restart is None or stored.epoch >= restart.epoch else Ownership(epoch=restart.epoch)

    def owned(self, subscription: Subscription, queue: int, member_id: str, epoch: int) -> Ownership | None:
        """The fence: return the queue's ownership only if it is this member's, in this epoch."""
        ownership = self.ownership(subscription, queue) if queue < subscription.queues else None
        return ownership if ownership is not None and (ownership.owner, ownership.epoch) == (member_id, epoch) else None

    def set_ownership(self, subscription: Subscription, queue: int, ownership: Ownership) -> None:
        self._owners.put(_KEY.pack(subscription.id, queue), ownership)

    def get(self, subscription: Subscription, stream: int) -> StreamOffsets:
        """What retention dropped before the subscription came to it counts as acknowledged."""
        offsets = self._offsets.get(_KEY.pack(subscription.id, stream)) or self._initial(subscription, stream)
        start, _ = self._queues.span(*subscription.place(stream))
        return offsets.with_acks((0, start)) if first_missing(offsets.acked) < start else offsets

    def _initial(self, subscription: Subscription, stream: int) -> StreamOffsets:
        restart = None if is_retries(stream) else self.restarts.find(subscription, queue_of(stream))
        return StreamOffsets((0, restart.offset) if restart is not None and restart.offset else ())

    def set(self, subscription: Subscription, stream: int, offsets: StreamOffsets) -> None:
        self._offsets.put(_KEY.pack(subscription.id, stream), offsets)

    def move(self, subscription: Subscription, queue: int, offset: int) -> None:
        """Start a queue again at `offset`. The new epoch voids whatever its owner has fetched."""
        self._restart(subscription, queue, StreamOffsets((0, offset) if offset else ()))

    def owe_again(self, subscription: Subscription, queue: int, start: int, end: int) -> None:
        """Take back the acknowledgement of some offsets, and have the queue's owner fetch anew."""
        before = self.get(subscription, stream_of(queue, retries=False))
        self._restart(subscription, queue, before.without_acks(start, end))

    def _restart(self, subscription: Subscription, queue: int, offsets: StreamOffsets) -> None:
        self.set(subscription, stream_of(queue, retries=False), offsets)
        before = self.ownership(subscription, queue)
        self.set_ownership(subscription, queue, Ownership(before.owner, before.epoch + 1, before.held))

    def vacate(self, subscription: Subscription, queue: int, offset: int) -> None:
        self.move(subscription, queue, offset)
        self.set_ownership(subscription, queue, Ownership(epoch=self.ownership(subscription, queue).epoch))

    def delete(self, subscription: Subscription) -> None:
        for table in (self._owners, self._offsets):
            table.clear(_KEY.pack(subscription.id, 0), _KEY.pack(subscription.id + 1, 0))
