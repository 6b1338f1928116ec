"""The parts of the log that have been given up: all before its start, and the gaps that thinning has made after it.

Each begins and ends at a record, so what is kept between them is whole records at their own addresses.
"""

from bisect import bisect_right
from collections.abc import Iterator

from mqcluster.protocol.util import ranges


class Gaps:
    """A set of addresses, as of one entry. It never changes, so any thread may use it.

    A log's gaps only grow. So of two sets from one log, the one with the greater `size_bytes` includes the other.
    """

    def __init__(self, bounds: ranges.Bounds = ()) -> None:
        self.bounds = tuple(bounds)
        self.size_bytes = ranges.size(bounds)
        self.log_start = self.skip(0)
        # From here on the log has no gap, so a follower can be sent it entry by entry.
        self.whole_from = bounds[-1] if bounds else 0

    def __contains__(self, address: int) -> bool:
        return ranges.contains(self.bounds, address)

    def plus(self, bounds: ranges.Bounds) -> "Gaps":
        return Gaps(ranges.union(self.bounds, bounds))

    def skip(self, address: int) -> int:
        """Return the first address from this one on that is kept."""
        return ranges.first_missing(self.bounds, address)

    def around(self, address: int) -> range:
        """Return the gap that an address is in."""
        place = bisect_right(self.bounds, address)
        return range(self.bounds[place - 1], self.bounds[place])

    def within(self, start: int, end: int) -> tuple[int, ...]:
        """Return the bounds of the gaps between two addresses."""
        return ranges.clip(self.bounds, start, end) if start < end else ()

    def kept(self, start: int, end: int) -> Iterator[range]:
        """Yield the runs of records between two addresses."""
        return ranges.missing(self.bounds, start, end)

    def kept_bytes(self, start: int, end: int) -> int:
        return max(0, end - start) - ranges.size(self.within(start, end))

    def run_end(self, address: int, end: int) -> int:
        """Return where the next gap begins, or `end` if that comes first. It is `address` itself in a gap."""
        return address if address in self else next((run.stop for run in self.kept(address, end)), end)


NO_GAPS = Gaps()
