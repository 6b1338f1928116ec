"""What lets a topic be deleted under RocketMQ's consumer groups, which know it only by name.

Their members keep offsets in memory or on their own disks. So a new topic's queues start where the old one's ended,
and every old offset is at or before its head. A group's retries and dead letters share a queue with those of its
other topics. So each names the topic that it came from, and is passed over once that has gone.
"""

import struct
from typing import NamedTuple

from mqcluster.cluster.state.commands_groups import MarkPulled
from mqcluster.protocol.batch import Origin
from mqcluster.scheduler.state.applying import applies
from mqcluster.scheduler.state.format_constants import DEAD_LETTER_TOPIC_PREFIX, RETRY_TOPIC_PREFIX, TOMBSTONE_QUEUES
from mqcluster.storage.command_framing import Context
from mqcluster.storage.queues import Queues
from mqcluster.storage.state import Store

NO_SOURCE = 0

_COPY_PREFIXES = (RETRY_TOPIC_PREFIX, DEAD_LETTER_TOPIC_PREFIX)
_SOURCE = struct.Struct(">II")  # the topic of copies, and one that some came from


class Tombstone(NamedTuple):
    """What is left of the last deleted topic of a name."""

    deleted_at: int = 0  # an address
    ends: tuple[int, ...] = ()  # up to the last queue that had a message


class TopicTombstones:
    """The topics that RocketMQ's consumers read, and the topics that their copies came from."""

    def __init__(self, store: Store, queues: Queues) -> None:
        self._queues = queues
        self._names = store.table(b"P", Tombstone)
        self._sources = store.table(b"S", bool)

    def is_marked(self, name: str) -> bool:
        return self._names.get(name.encode()) is not None

    @applies
    def mark_pulled(self, context: Context, command: MarkPulled) -> None:
        self.mark(command.topic)

    def mark(self, name: str) -> None:
        if not self.is_marked(name):
            self._names.put(name.encode(), Tombstone())

    def created(self, name: str, topic_id: int) -> None:
        for queue, end in enumerate(self._tombstone(name).ends):
            self._queues.start_at(topic_id, queue, end)

    def deleting(self, context: Context, name: str, topic_id: int) -> None:
        if self.is_marked(name):
            ends = self._queues.ends(topic_id, TOMBSTONE_QUEUES)
            used = max((queue + 1 for queue, end in enumerate(ends) if end), default=0)
            self._names.put(name.encode(), Tombstone(context.blob_address, ends[:used]))
            self._sources.clear(_SOURCE.pack(topic_id, 0), _SOURCE.pack(topic_id + 1, 0))

    def head(self, name: str, queue: int) -> int:
        """Return the offset of the first message that a queue ever had or will have."""
        ends = self._tombstone(name).ends
        return ends[queue] if queue < len(ends) else 0

    def was_deleted(self, name: str, position: int) -> bool:
        """Tell whether a message was of an earlier topic of this name. A copy's position says nothing of that."""
        return 0 < position < self._tombstone(name).deleted_at and not name.startswith(_COPY_PREFIXES)

    # Copies

    def add_source(self, topic_id: int, source_id: int) -> None:
        self._sources.put(_SOURCE.pack(topic_id, source_id), True)

    def knows_every_source(self, name: str, topic_id: int) -> bool:
        return self.is_marked(name) and self._sources.get(_SOURCE.pack(topic_id, NO_SOURCE)) is None

    def is_void(self, origin: Origin | None) -> bool:
        return self._is_gone(source_of(origin))

    def deleted_sources(self, name: str, topic_id: int) -> set[int]:
        """Return the ids of the deleted topics that a retry or dead-letter topic has copies from."""
        if not name.startswith(_COPY_PREFIXES):
            return set()
        rows = self._sources.scan(_SOURCE.pack(topic_id, 0), _SOURCE.pack(topic_id + 1, 0))
        pairs = [_SOURCE.unpack(key) for key, _ in rows]
        return {source_id for _, source_id in pairs if self._is_gone(source_id)}

    def _is_gone(self, source_id: int) -> bool:
        return source_id != NO_SOURCE and not self._queues.exists(source_id)

    def _tombstone(self, name: str) -> Tombstone:
        return self._names.get(name.encode()) or Tombstone()


def source_of(origin: Origin | None) -> int:
    return origin[3] if origin is not None and len(origin) == 4 else NO_SOURCE
