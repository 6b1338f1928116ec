"""The table of topics, and of their layouts over the cluster."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from mqcluster.protocol.layouts import Layout, no_such_topic
from mqcluster.protocol.limits import DEFAULT_QUEUES
from mqcluster.storage.queues import Queues
from mqcluster.storage.state import MANY_CACHED_ROWS, Store

# A stored layout names its own group so, which lets a backup be restored under another name.
HERE = ""


class Topic(NamedTuple):
    id: int  # from 1, and never reused
    # How many are read. A send is taken for any of them, since a producer may hear late that fewer are written.
    queues: int


class Topics:
    def __init__(self, store: Store, queues: Queues) -> None:
        self.on_change: Callable[[str], None] = lambda name: None
        self.layouts_written = 0  # since it was opened, new and deleted ones too
        self.created = 0  # topics, since it was opened
        self._queues = queues
        self._topics = store.table(b"t", MANY_CACHED_ROWS // DEFAULT_QUEUES)
        self._layouts = store.table(b"U")  # also of the topics that have queues only in other groups
        self._names = store.table(b"I")  # by id
        self._counters = store.table(b"n")

    @property
    def layout_changes(self) -> int:
        return self._counters.get(b"layouts") or 0

    def find(self, name: str) -> Topic | None:
        row = self._topics.get(name.encode())
        return None if row is None else Topic(*row)

    def get(self, name: str) -> Topic:
        topic = self.find(name)
        if topic is None:
            raise no_such_topic(name)
        return topic

    def name_of(self, topic_id: int) -> str | None:
        name: str | None = self._names.get(topic_id.to_bytes(4))
        return name

    def layout(self, name: str) -> Layout | None:
        row = self._layouts.get(name.encode())
        return None if row is None else Layout(*row)

    def write_queues(self, name: str) -> int:
        layout = self.layout(name)
        return 0 if layout is None else dict(layout.shares).get(HERE, 0)

    def after(self, name: str) -> Iterator[tuple[str, Topic]]:
        return ((key.decode(), Topic(*row)) for key, row in self._topics.scan(name.encode() + b"\0"))

    def layouts_after(self, name: str) -> Iterator[tuple[str, Layout]]:
        return ((key.decode(), Layout(*row)) for key, row in self._layouts.scan(name.encode() + b"\0"))

    def set_layout(self, name: str, layout: Layout) -> None:
        if self.layout(name) is not None:
            self._count(b"layouts")
        self._layouts.put(name.encode(), tuple(layout))
        self.layouts_written += 1
        self.on_change(name)

    def set_queues(self, name: str, queues: int) -> Topic:
        """Create the topic if it is new."""
        before = self.find(name)
        self.created += before is None
        topic = Topic(self.new_id() if before is None else before.id, queues)
        self._topics.put(name.encode(), tuple(topic))
        self._names.put(topic.id.to_bytes(4), name)
        self.on_change(name)
        return topic

    def delete(self, name: str) -> None:
        if (topic := self.find(name)) is not None:
            self._queues.drop(topic.id)
            self._names.delete(topic.id.to_bytes(4))
        self._topics.delete(name.encode())
        self._layouts.delete(name.encode())
        self.layouts_written += 1
        self._count(b"layouts")
        self.on_change(name)

    def new_id(self) -> int:
        """Open a new set of queues in the index."""
        topic_id = self._count(b"topic")
        self._queues.create(topic_id)
        return topic_id

    def _count(self, counter: bytes) -> int:
        count: int = (self._counters.get(counter) or 0) + 1
        self._counters.put(counter, count)
        return count
