"""Choosing a message's queue: as the caller says, by its key, or in turn."""

import random
from collections.abc import Callable

from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.layouts import Layout
from mqcluster.protocol.limits import check_queue
from mqcluster.protocol.sharding import queue_for_key

_LONGEST_RUN = 1024

Slot = tuple[str, int]  # (broker group, queue)
Place = tuple[str | None, int | None] | None  # the broker group and the queue, as far as the caller chose


class Route:
    """A topic's written queues, and the round robin over them for messages that have no key."""

    def __init__(self, topic: str, layout: Layout, confirmed: set[str]) -> None:
        self.topic = topic
        self.layout = layout
        self.slots = layout.slots()
        self.confirmed = confirmed  # the groups that are known to have their queues
        self.unkeyed_sent = 0  # how many messages the round robin has placed
        self._next_index = random.randrange(len(self.slots))

    def next_slot(self, is_up: Callable[[str], bool]) -> Slot:
        """Return the next slot of the round robin, passing over groups that are down unless all are."""
        if len(self.layout.shares) > 1:
            for _ in self.slots:
                if is_up(self.slots[self._next_index][0]):
                    break
                self._next_index = (self._next_index + 1) % len(self.slots)
        return self.slots[self._next_index]

    def advance(self) -> int:
        """Move past that slot, and return how many messages it takes. Runs start short, so that a few spread too."""
        if len(self.slots) == 1:
            return _LONGEST_RUN
        self._next_index = (self._next_index + 1) % len(self.slots)
        return min(self.unkeyed_sent // (2 * len(self.slots)) + 1, _LONGEST_RUN)

    def pinned(self, place: Place, shard_key: str | None, dedup_key: str | None) -> Slot | None:
        """Return the slot that the caller's choice or a key decides, or None if any will do."""
        slots = self.slots
        key = dedup_key if shard_key is None else shard_key
        if place is not None:
            name, queue = place
            if name is not None and not (slots := [slot for slot in slots if slot[0] == name]):
                raise InvalidRequest(
                    f"topic {self.topic!r} is not written in broker group {name!r:.140}. "
                    f"To see where it is, run: mqcluster topic show '{self.topic}'"
                )
            if queue is not None:
                check_queue(self.topic, queue, len(slots))
                return slots[queue]
            if key is None:
                return random.choice(slots)
        return None if key is None else slots[queue_for_key(key, len(slots))]
