"""When each of RocketMQ's queue locks was last taken or renewed, in this term."""

from collections import OrderedDict
from typing import NamedTuple

from mqcluster.protocol.rocketmq_groups import LOCK_S
from mqcluster.protocol.util.clock import current_clock


class Lock(NamedTuple):
    """One consumer group's lock on a queue."""

    group: str
    topic: str
    queue: int


class LockRenewals:
    """A renewal outlasts its member's connection, since the member may still be handling the queue's messages."""

    def __init__(self) -> None:
        self._clock = current_clock()
        self._term_began_at = self._clock.monotonic()
        self._renewed_at: OrderedDict[Lock, float] = OrderedDict()  # the oldest first

    def renew(self, lock: Lock) -> None:
        """Note a renewal. Each also forgets two that have lapsed, if there are any."""
        for _ in range(2):
            oldest = next(iter(self._renewed_at), None)
            if oldest is not None and self.has_lapsed(oldest, holder_is_member=False):
                del self._renewed_at[oldest]
        self._renewed_at[lock] = self._clock.monotonic()
        self._renewed_at.move_to_end(lock)

    def has_lapsed(self, lock: Lock, *, holder_is_member: bool) -> bool:
        """A lock from an earlier leader counts from this one's start, if its holder has come."""
        renewed_at = self._renewed_at.get(lock, self._term_began_at if holder_is_member else None)
        return renewed_at is None or renewed_at + LOCK_S < self._clock.monotonic()
