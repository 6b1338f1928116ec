"""For an ordered consumer: lets only one message of each shard key be handled at a time."""

from collections import deque

from mqcluster.client.consumer.in_flight import OwnedQueue, batch_of
from mqcluster.client.message import Message


class ShardKeyOrder:
    """The messages that wait behind an earlier one of their queue with the same shard key."""

    def __init__(self) -> None:
        self.ready: deque[Message] = deque()  # they have waited, and may now be handled
        # By queue and shard key, for each key that is busy. None spares a deque while no message waits.
        self._waiting: dict[tuple[OwnedQueue, str | None], deque[Message] | None] = {}

    def admit(self, queue: OwnedQueue, message: Message) -> bool:
        """Return whether the message may be handled now. If not, it is kept until it is `ready`."""
        key = (queue, message.shard_key)
        if key not in self._waiting:
            self._waiting[key] = None
            return True
        if (waiting := self._waiting[key]) is None:
            waiting = self._waiting[key] = deque()
        waiting.append(message)
        return False

    def release(self, queue: OwnedQueue, message: Message) -> None:
        """Say that a message is finished with, which makes the next of its key ready."""
        key = (queue, message.shard_key)
        if waiting := self._waiting.get(key):
            self.ready.append(waiting.popleft())
        else:
            self._waiting.pop(key, None)

    def remove(self, queue: OwnedQueue) -> list[Message]:
        """Take out, and return, every message of a queue that has not been handed out."""
        removed = [message for message in self.ready if batch_of(message).owned_queue is queue]
        if removed:
            self.ready = deque(message for message in self.ready if batch_of(message).owned_queue is not queue)
        for shard_key in [shard_key for owner, shard_key in self._waiting if owner is queue]:
            removed += self._waiting.pop((queue, shard_key)) or ()
        return removed
