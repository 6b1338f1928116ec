"""Which queues have had messages lately, so that a poll need not look at every queue of its topic."""

from itertools import takewhile

from mqcluster.storage.queues import QueuesChanged


class Arrivals:
    """The order in which each topic's queues last grew. A message costs the same however many groups read it."""

    def __init__(self) -> None:
        self.count = 0  # of the changes so far
        self._latest: dict[int, dict[int, int]] = {}  # by topic id and queue: `count` after its last change, rising

    def note(self, change: QueuesChanged) -> None:
        if change.queue is None:  # the topic was deleted, or its subscriptions are told to look at all its queues
            self._latest.pop(change.topic_id, None)
            return
        self.count += 1
        queues = self._latest.setdefault(change.topic_id, {})
        queues.pop(change.queue, None)
        queues[change.queue] = self.count

    def since(self, topic_id: int, count: int) -> list[int]:
        """Return a topic's queues that have grown since `self.count` had this value."""
        queues = self._latest.get(topic_id, {})
        return list(takewhile(lambda queue: queues[queue] > count, reversed(queues)))
