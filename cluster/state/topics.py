"""The table of topics, and of their layouts over the cluster."""

from collections.abc import Iterator
from typing import NamedTuple

from mqcluster.cluster.state.owners import Owners
from mqcluster.protocol.auth.quotas import Counted
from mqcluster.protocol.layouts import Layout, no_such_topic
from mqcluster.protocol.limits import DEFAULT_QUEUES
from mqcluster.storage.effects import Effect, Effects
from mqcluster.storage.queues import Queues
from mqcluster.storage.state import MANY_CACHED_ROWS, Store

# A stored layout names its own group so, which lets a backup be restored under another name.
HERE = ""


class Topic(NamedTuple):
    """A topic's queues in this broker group."""

    id: int  # from 1, and never reused
    # How many are read. A send is taken for any of them, since a producer may hear late that fewer are written.
    queues: int


class TopicCreated(Effect):
    """A topic got its first queues in this broker group."""


class TopicChanged(Effect):
    """A topic was created, resized or deleted, or got a new layout."""

    name: str


class LayoutWritten(Effect):
    """Some topic's layout was stored or deleted."""


class Topics:
    """The tables of topics and of layouts, by name."""

    def __init__(self, store: Store, queues: Queues, owners: Owners, effects: Effects) -> None:
        self.owners = owners
        self._effects = effects
        self._queues = queues
        self._topics = store.table(b"t", Topic, MANY_CACHED_ROWS // DEFAULT_QUEUES)
        self._layouts = store.table(b"U", Layout)  # also of the topics that have queues only in other groups
        self._names = store.table(b"I", str)  # by id
        self._last_id = store.cell(b"ntopic", int, 0)
        self._layout_changes = store.cell(b"nlayouts", int, 0)
        owners.register(Counted.TOPIC, lambda name: self.find(name) is not None or self.layout(name) is not None)

    @property
    def layout_changes(self) -> int:
        return self._layout_changes.get()

    @property
    def last_id(self) -> int:
        return self._last_id.get()

    def find(self, name: str) -> Topic | None:
        return self._topics.get(name.encode())

    def get(self, name: str) -> Topic:
        topic = self.find(name)
        if topic is None:
            raise no_such_topic(name)
        return topic

    def name_of(self, topic_id: int) -> str | None:
        return self._names.get(_id_key(topic_id))

    def layout(self, name: str) -> Layout | None:
        return self._layouts.get(name.encode())

    def write_queues(self, name: str) -> int:
        layout = self.layout(name)
        return 0 if layout is None else dict(layout.shares).get(HERE, 0)

    def after(self, name: str) -> Iterator[tuple[str, Topic]]:
        return ((key.decode(), row) for key, row in self._topics.scan(name.encode() + b"\0"))

    def layouts_after(self, name: str) -> Iterator[tuple[str, Layout]]:
        return ((key.decode(), row) for key, row in self._layouts.scan(name.encode() + b"\0"))

    def set_layout(self, name: str, layout: Layout) -> None:
        if self.layout(name) is not None:
            self._layout_changes.set(self.layout_changes + 1)
        self._layouts.put(name.encode(), layout)
        self._effects.append(LayoutWritten())
        self._effects.append(TopicChanged(name))

    def set_queues(self, name: str, queues: int) -> Topic:
        """Create the topic if it is new."""
        before = self.find(name)
        if before is None:
            self._effects.append(TopicCreated())
        topic = Topic(self.new_id() if before is None else before.id, queues)
        self._topics.put(name.encode(), topic)
        self._names.put(_id_key(topic.id), name)
        self._effects.append(TopicChanged(name))
        return topic

    def delete(self, name: str) -> None:
        if (topic := self.find(name)) is not None:
            self._queues.drop(topic.id)
            self._names.delete(_id_key(topic.id))
        self._topics.delete(name.encode())
        self._layouts.delete(name.encode())
        self.owners.release(Counted.TOPIC, name)
        self._effects.append(LayoutWritten())
        self._layout_changes.set(self.layout_changes + 1)
        self._effects.append(TopicChanged(name))

    def new_id(self) -> int:
        """Open a new set of queues in the index."""
        topic_id = self._last_id.get() + 1
        self._last_id.set(topic_id)
        self._queues.create(topic_id)
        return topic_id


def _id_key(topic_id: int) -> bytes:
    return topic_id.to_bytes(4)
