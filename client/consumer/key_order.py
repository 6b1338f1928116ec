"""For an ordered consumer: lets only one message of each shard key be handled at a time."""

from collections import deque
from collections.abc import Hashable, Iterable

from mqcluster.client.message import Message
from mqcluster.protocol.groups import order_key


class ShardKeyOrder:
    """The messages that wait behind an earlier one with the same shard key."""

    def __init__(self, order: int) -> None:
        self.ready: deque[Message] = deque()  # they have waited, and may now be handled
        self.waiting_count = 0
        self._order = order
        # For each key that is busy. None spares a deque while no message waits.
        self._waiting: dict[Hashable, deque[Message] | None] = {}

    def admit(self, message: Message) -> bool:
        """Return whether the message may be handled now. If not, it is kept until it is `ready`."""
        key = message.shard_key or self._key_of(message)
        if key not in self._waiting:
            self._waiting[key] = None
            return True
        if (waiting := self._waiting[key]) is None:
            waiting = self._waiting[key] = deque()
        waiting.append(message)
        self.waiting_count += 1
        return False

    def release(self, message: Message) -> None:
        """Say that a message is finished with, which makes the next of its key ready."""
        key = message.shard_key or self._key_of(message)
        if waiting := self._waiting.get(key):
            self.ready.append(waiting.popleft())
            self.waiting_count -= 1
        else:
            self._waiting.pop(key, None)

    def remove_unstarted(self, recalled: Iterable[Message]) -> list[Message]:
        """Take out, and return, every message that has not been handed out. `recalled` were admitted, but not begun."""
        removed = [message for waiting in self._waiting.values() for message in waiting or ()]
        self._waiting = dict.fromkeys(self._waiting)
        self.waiting_count = 0
        for message in (*self.ready, *recalled):
            self.release(message)
        removed += self.ready
        self.ready.clear()
        return removed

    def _key_of(self, message: Message) -> Hashable:
        return order_key(self._order, message.shard_key, message.batch.stream, message.position)
