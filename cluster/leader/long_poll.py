"""Holding a read until its topic has something new."""

import trio

LONGEST_WAIT_S = 60.0
ANY_NEW_TOPIC = 0  # in place of a topic's id, for a read of one that does not exist yet


class LongPolls:
    """The reads that wait, by topic id. A consumer group's retries count as a topic, with its subscription's id."""

    def __init__(self) -> None:
        self._waiters: dict[int, set[trio.Event]] = {}

    def notify(self, topic_id: int) -> None:
        for waiter in self._waiters.get(topic_id, ()):
            waiter.set()

    async def wait(self, *topic_ids: int) -> None:
        """Wait until one of these topics has new messages, or is deleted."""
        waiter = trio.Event()
        for topic_id in topic_ids:
            self._waiters.setdefault(topic_id, set()).add(waiter)
        try:
            await waiter.wait()
        finally:
            for topic_id in topic_ids:
                self._waiters[topic_id].discard(waiter)
                if not self._waiters[topic_id]:
                    del self._waiters[topic_id]
