"""The replica's own reads of the log, done on threads so that a slow disk never holds up the event loop."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import trio

from mqcluster.replication.segment_gc import SegmentCollector
from mqcluster.storage.log import CommitLog
from mqcluster.storage.records import LogDamaged
from mqcluster.storage.segments import Records

# A reader that got one read for each turn of a busy event loop might never catch up.
_READS_AHEAD = 4


@dataclass
class _Read:
    """What one reader has asked for, and what has come of it."""

    term: int  # in another, the end of the log may have been replaced
    address: int  # where the reader is expected to ask next
    end: int
    about_bytes: int
    done: bool = False
    results: deque[Records] = field(default_factory=deque)
    damage: LogDamaged | None = None


class BackgroundReads:
    """Reads for callers that cannot wait: they ask, and ask again after `on_done`. Each has one read at a time."""

    def __init__(self, log: CommitLog, segment_gc: SegmentCollector, on_done: Callable[[], None]) -> None:
        self._log = log
        self._segment_gc = segment_gc
        self._on_done = on_done
        self._reads: dict[str, _Read] = {}  # by reader
        self._asked, self._to_start = trio.open_memory_channel[_Read](float("inf"))

    def read(self, term: int, reader: str, address: int, end: int, about_bytes: int) -> Records | None:
        """Do as `Segments.read_entries`, or return None if the records have not been read yet."""
        read = self._reads.get(reader)
        if read is not None and not read.done:
            return None
        if read is None or (read.term, read.address) != (term, address):
            self._reads[reader] = _Read(term, address, end, about_bytes)
            self._asked.send_nowait(self._reads[reader])
            return None
        if len(read.results) <= 1:
            del self._reads[reader]
        if read.damage is not None:
            raise read.damage
        records = read.results.popleft()
        read.address += len(records.data)
        return records

    def forget(self, reader: str) -> None:
        """Let go of what was read for a reader that has left."""
        self._reads.pop(reader, None)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            async for read in self._to_start:
                nursery.start_soon(self._perform, read)

    async def _perform(self, read: _Read) -> None:
        with self._segment_gc.keeping(self._log.gaps):
            try:
                read.results = await trio.to_thread.run_sync(self._read_ahead, read)
            except LogDamaged as damage:
                read.damage = damage
        read.done = True
        self._on_done()

    def _read_ahead(self, read: _Read) -> deque[Records]:
        read_entries = self._log.segments.read_entries
        results = deque([read_entries(read.address, read.end, read.about_bytes)])
        enough = min(read.end, read.address + _READS_AHEAD * read.about_bytes)
        with suppress(LogDamaged):  # the reader meets it when it gets there
            while (address := results[-1].entries[-1].end) < enough:
                results.append(read_entries(address, read.end, read.about_bytes))
        return results
