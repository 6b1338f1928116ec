"""What makes it safe to stop reading a topic's last queues, though no command can look at all their readers.

1. `BeginShrink` stores a mark. Whatever could make a message owed again takes the mark away: a subscription that is
   new, moved back or deleted, or a redrive.
2. The leader finds, in short slices, that the queues are drained (see `leader.drain_check`).
3. `ShrinkTopic` takes effect only if the mark is still there, and the queues have had no message since.
"""

from typing import NamedTuple

from mqcluster.storage.state import Store


class ShrinkMark(NamedTuple):
    """When a topic's shrinking began."""

    address: int  # of its `BeginShrink`
    messages_ever: int  # in the queues that are to go


class ShrinkMarks:
    """The table of marks, by topic id."""

    def __init__(self, store: Store) -> None:
        self._marks = store.table(b"K", ShrinkMark)

    def get(self, topic_id: int) -> ShrinkMark | None:
        return self._marks.get(topic_id.to_bytes(4))

    def put(self, topic_id: int, mark: ShrinkMark) -> None:
        self._marks.put(topic_id.to_bytes(4), mark)

    def remove(self, topic_id: int) -> None:
        if self.get(topic_id) is not None:
            self._marks.delete(topic_id.to_bytes(4))
