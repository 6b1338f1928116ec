"""For each feed: who owns each queue, and what has been acknowledged in each stream."""

import struct
from bisect import bisect_left
from typing import NamedTuple

from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.protocol.groups import stream_of
from mqcluster.protocol.util.ranges import Bounds, first_missing, union
from mqcluster.storage.queues import Queues
from mqcluster.storage.state import Store

_KEY = struct.Struct(">IH")  # feed, queue or stream


class Ownership(NamedTuple):
    owner: str = ""
    epoch: int = 0
    held: bool = False  # false once the owner has handed it back
    # The message that the owner is handling on its own: (stream, position, attempt, in place).
    # If the owner dies now, that message counts as failed.
    trial: tuple[int, int, int, bool] | None = None
    suspect_ends: tuple[int, int] = (0, 0)
    # Since when no leader has heard from the owner, so that a run of failovers does not renew its lease.
    absent_since_ms: int | None = None


class StreamOffsets(NamedTuple):
    acked: Bounds = ()
    # (position, next attempt, did it kill a worker), for messages that an ordered consumer retries in place.
    # They are sorted, since an outage behind the handler can put a whole prefetch window here.
    in_place: tuple[tuple[int, int, bool], ...] = ()

    def with_acks(self, bounds: Bounds) -> "StreamOffsets":
        places = [0, *map(self._place, bounds), len(self.in_place)] if self.in_place else []
        kept: list[tuple[int, int, bool]] = []
        for start, end in zip(places[::2], places[1::2], strict=True):
            kept += self.in_place[start:end]
        return StreamOffsets(union(self.acked, bounds), tuple(kept))

    def with_failure(self, position: int, next_attempt: int, *, killed: bool) -> "StreamOffsets":
        before, after = self.in_place[: self._place(position)], self.in_place_from(position + 1)
        return StreamOffsets(self.acked, (*before, (position, next_attempt, killed), *after))

    def in_place_from(self, position: int) -> tuple[tuple[int, int, bool], ...]:
        return self.in_place[self._place(position) :]

    def _place(self, position: int) -> int:
        return bisect_left(self.in_place, (position,))


class Offsets:
    def __init__(self, store: Store, queues: Queues) -> None:
        self._queues = queues
        self._owners = store.table(b"w")
        self._positions = store.table(b"a")

    def ownership(self, feed: Subscription, queue: int) -> Ownership:
        return Ownership(*self._owners.get(_KEY.pack(feed.id, queue)) or ())

    def owned(self, feed: Subscription, queue: int, member_id: str, epoch: int) -> Ownership | None:
        """The fence: return the queue's ownership only if it is this member's, in this epoch."""
        ownership = self.ownership(feed, queue) if queue < feed.queues else None
        return ownership if ownership is not None and ownership[:2] == (member_id, epoch) else None

    def set_ownership(self, feed: Subscription, queue: int, ownership: Ownership) -> None:
        self._owners.put(_KEY.pack(feed.id, queue), tuple(ownership))

    def get(self, feed: Subscription, stream: int) -> StreamOffsets:
        """What retention dropped before the feed came to it counts as acknowledged."""
        position = StreamOffsets(*self._positions.get(_KEY.pack(feed.id, stream)) or ())
        start, _ = self._queues.span(*feed.place(stream))
        return position.with_acks((0, start)) if first_missing(position.acked) < start else position

    def set(self, feed: Subscription, stream: int, position: StreamOffsets) -> None:
        self._positions.put(_KEY.pack(feed.id, stream), tuple(position))

    def move(self, feed: Subscription, queue: int, offset: int) -> None:
        """Start a queue again at `offset`. The new epoch voids whatever its owner has fetched."""
        self.set(feed, stream_of(queue, retries=False), StreamOffsets((0, offset) if offset else ()))
        owner, epoch, held, *_ = self.ownership(feed, queue)
        self.set_ownership(feed, queue, Ownership(owner, epoch + 1, held))

    def vacate(self, feed: Subscription, queue: int, offset: int) -> None:
        self.move(feed, queue, offset)
        self.set_ownership(feed, queue, Ownership(epoch=self.ownership(feed, queue).epoch))

    def delete(self, feed: Subscription) -> None:
        for table in (self._owners, self._positions):
            table.clear(_KEY.pack(feed.id, 0), _KEY.pack(feed.id + 1, 0))
