"""Which parts of the log the look-up index has to read. Plain sends are never read again."""

from bisect import bisect_right

from mqcluster.protocol.limits import KIB
from mqcluster.protocol.util.ranges import add_range

# Reading across a gap this small is cheaper than another read.
_GAP_BYTES = 16 * KIB
_MOST_RANGES = 16_384


class IndexedRanges:
    """Ranges of whole records. They may hold too much, but never too little."""

    def __init__(self) -> None:
        self._bounds = [0, 1]

    def add(self, address: int, end: int) -> None:
        bounds = self._bounds
        if end < bounds[-1]:  # it is told late
            add_range(bounds, address, end)
        elif address - bounds[-1] <= _GAP_BYTES or len(bounds) >= 2 * _MOST_RANGES:
            bounds[-1] = end
        else:
            bounds += address, end

    def include_all_before(self, address: int) -> None:
        """Count everything before an address in, since it is not known or no longer needed."""
        add_range(self._bounds, 0, address)

    def next_from(self, address: int, stop: int) -> tuple[int, int]:
        """Return the first range between two addresses. If there is none, it starts at `stop`."""
        index = bisect_right(self._bounds, address) // 2 * 2
        start, end = self._bounds[index : index + 2] or (stop, stop)
        return min(max(start, address), stop), min(end, stop)
