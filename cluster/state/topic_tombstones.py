"""What lets a topic be deleted under pulling groups, which know it only by name.

Their members keep offsets in memory or on their own disks. So a new topic's queues start where the old one's ended,
and every old offset is at or before its head. A group's retries and dead letters share a queue with those of its
other topics. So each names the topic that it came from, and is passed over once that has gone.
"""

import struct
from collections.abc import Iterable
from itertools import repeat
from typing import NamedTuple

from mqcluster.cluster.filters.compiler import Filter
from mqcluster.protocol.batch import Columns, Origin
from mqcluster.protocol.groups import EVERYTHING
from mqcluster.protocol.limits import MAX_QUEUES
from mqcluster.protocol.rocketmq_groups import COPY_PREFIXES
from mqcluster.replication.commands import Context
from mqcluster.storage.queues import Queues
from mqcluster.storage.state import Store

NO_SOURCE = 0

_SOURCE = struct.Struct(">II")  # the topic of copies, and one that some came from


class _Past(NamedTuple):
    """Of the last deleted topic of a name."""

    deleted_at: int = 0  # an address
    ends: tuple[int, ...] = ()  # up to the last queue that had a message


class TopicTombstones:
    def __init__(self, store: Store, queues: Queues) -> None:
        self._queues = queues
        self._names = store.table(b"P")
        self._sources = store.table(b"S")

    def is_marked(self, name: str) -> bool:
        return self._names.get(name.encode()) is not None

    def mark(self, context: Context, name: str) -> None:
        if not self.is_marked(name):
            self._names.put(name.encode(), tuple(_Past()))

    def created(self, name: str, topic_id: int) -> None:
        for queue, end in enumerate(self._past(name).ends):
            self._queues.start_at(topic_id, queue, end)

    def deleting(self, context: Context, name: str, topic_id: int) -> None:
        if self.is_marked(name):
            ends = self._queues.ends(topic_id, MAX_QUEUES)
            used = max((queue + 1 for queue, end in enumerate(ends) if end), default=0)
            self._names.put(name.encode(), tuple(_Past(context.blob_address, ends[:used])))
            self._sources.clear(_SOURCE.pack(topic_id, 0), _SOURCE.pack(topic_id + 1, 0))

    def head(self, name: str, queue: int) -> int:
        """Return the offset of the first message that a queue ever had or will have."""
        ends = self._past(name).ends
        return ends[queue] if queue < len(ends) else 0

    def was_deleted(self, name: str, position: int) -> bool:
        """Tell whether a message was of an earlier topic of this name. A copy's position says nothing of that."""
        return 0 < position < self._past(name).deleted_at and not name.startswith(COPY_PREFIXES)

    # Copies

    def add_source(self, topic_id: int, source_id: int) -> None:
        self._sources.put(_SOURCE.pack(topic_id, source_id), True)

    def knows_every_source(self, name: str, topic_id: int) -> bool:
        return self.is_marked(name) and self._sources.get(_SOURCE.pack(topic_id, NO_SOURCE)) is None

    def is_void(self, origin: Origin | None) -> bool:
        return self._is_gone(_source_of(origin))

    def screen(self, name: str, topic_id: int, filter_: Filter | None) -> Filter | None:
        """Return a filter that also rejects the copies from deleted topics. It may run on another thread."""
        if not name.startswith(COPY_PREFIXES):
            return filter_
        rows = self._sources.scan(_SOURCE.pack(topic_id, 0), _SOURCE.pack(topic_id + 1, 0))
        if not (gone := set(filter(self._is_gone, [_SOURCE.unpack(key)[1] for key, _ in rows]))):
            return filter_
        spelling, wanted = filter_ or (EVERYTHING, None)

        def passes(columns: Columns, count: int) -> Iterable[bool | None]:
            verdicts = wanted(columns, count) if wanted else repeat(True, count)
            pairs = zip(verdicts, columns.origins or repeat(None), strict=False)
            return [verdict and _source_of(origin) not in gone for verdict, origin in pairs]

        return Filter(spelling, passes)

    def _is_gone(self, source_id: int) -> bool:
        return source_id != NO_SOURCE and not self._queues.exists(source_id)

    def _past(self, name: str) -> _Past:
        return _Past(*self._names.get(name.encode()) or ())


def _source_of(origin: Origin | None) -> int:
    return origin[3] if origin is not None and len(origin) == 4 else NO_SOURCE
