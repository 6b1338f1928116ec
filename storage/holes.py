"""Gives the file system back the space of the log's gaps, by punching holes in segments and removing empty ones.

Nothing reads a gap, so none of this is synced. What a power cut brings back is freed again after the next start.
"""

from mqcluster.storage.gaps import Gaps
from mqcluster.storage.segments import Segments, segment_name

# An empty file. It says that the log alone cannot rebuild the state store, for when that store is not there to say so.
THINNED_FILE = "thinned"


class HolePuncher:
    """Frees the gaps after the log's start. Its methods block, and one thread at a time may call them."""

    def __init__(self, segments: Segments) -> None:
        self.can_punch = True  # False once the file system has refused. Only whole files are freed then
        self._segments = segments
        self._freed: dict[int, int] = {}  # by file, how much of it was kept when it was last freed
        self._is_marked = False

    def free_all(self, gaps: Gaps, end: int) -> None:
        """Free the gaps of the files that end by `end`. Nothing may be writing to those."""
        if gaps.whole_from == gaps.log_start:
            self._freed.clear()
            return
        segment_bytes = self._segments.segment_bytes
        freed = {}
        for start in self._segments.starts():
            if gaps.log_start < start + segment_bytes <= end:
                freed[start] = gaps.kept_bytes(start, start + segment_bytes)
                if freed[start] != self._freed.get(start):
                    self.free_file(gaps, start)
        self._freed = freed

    def free_file(self, gaps: Gaps, start: int) -> None:
        segments = self._segments
        end = start + segments.segment_bytes
        bounds = gaps.within(start, end)
        if not bounds or gaps.whole_from == gaps.log_start:
            return
        self._mark()
        if bounds == (start, end):
            segments.disk.remove(segment_name(start))
        elif self.can_punch and segments.is_whole(start):
            with segments.disk.open(segment_name(start), writable=True) as file:
                for low, high in zip(bounds[::2], bounds[1::2], strict=True):
                    self.can_punch = self.can_punch and file.punch(low - start, high - low)

    def _mark(self) -> None:
        if not self._is_marked:
            self._segments.disk.open(THINNED_FILE, writable=True).close()
            self._segments.disk.sync()
            self._is_marked = True
