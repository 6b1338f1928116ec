"""The parts of the log that have been given up: all before its start, and the gaps that thinning has made after it.

Each begins and ends at a record, so what is kept between them is whole records at their own addresses.
"""

import math
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from operator import attrgetter
from typing import NamedTuple

from mqcluster.protocol.util import ranges

_GAPS_PER_PAGE = 256


class _Page(NamedTuple):
    """Some gaps that follow each other."""

    start: int  # of the first
    size_bytes: int  # of them all
    bounds: ranges.Bounds


_NO_PAGE = _Page(0, 0, ())
_START = attrgetter("start")


class Gaps:
    """A set of addresses, as of one entry. It never changes, so any thread may use it.

    A log's gaps only grow. So of two sets from one log, the one with the greater `size_bytes` includes the other.

    A topic that is kept long beside one that is not can leave millions of gaps. So they are packed into pages. A larger
    set shares the pages that it leaves as they were, and a question reads only the pages that it is about.
    """

    def __init__(self, pages: Sequence[_Page] = ()) -> None:
        self._pages = pages or [_NO_PAGE]
        self._bytes_before_page = list(accumulate(map(attrgetter("size_bytes"), self._pages), initial=0))
        self.size_bytes = self._bytes_before_page[-1]
        self.log_start = self.skip(0)
        # From here on the log has no gap, so a follower can be sent it entry by entry.
        self.whole_from = pages[-1].bounds[-1] if pages else 0

    @classmethod
    def of(cls, bounds: ranges.Bounds) -> "Gaps":
        return cls(_paged(bounds))

    def __contains__(self, address: int) -> bool:
        return ranges.contains(self._bounds_near(address), address)

    def plus(self, bounds: ranges.Bounds) -> "Gaps":
        if not bounds:
            return self
        changed = self._pages_between(min(bounds), max(bounds))
        merged = ranges.union([bound for page in self._pages[changed] for bound in page.bounds], bounds)
        return Gaps([*self._pages[: changed.start], *_paged(merged), *self._pages[changed.stop :]])

    def skip(self, address: int) -> int:
        """Return the first address from this one on that is kept."""
        return ranges.first_missing(self._bounds_near(address), address)

    def around(self, address: int) -> range:
        """Return the gap that an address is in."""
        bounds = self._bounds_near(address)
        place = bisect_right(bounds, address)
        return range(bounds[place - 1], bounds[place])

    def within(self, start: int, end: int) -> tuple[int, ...]:
        """Return the bounds of the gaps between two addresses."""
        if start >= end:
            return ()
        pages = self._pages[self._pages_between(start, end)]
        return tuple(chain.from_iterable(ranges.clip(page.bounds, start, end) for page in pages))

    def kept(self, start: int, end: int) -> Iterator[range]:
        """Yield the runs of records between two addresses."""
        while (start := self.skip(start)) < end:
            run = range(start, self.run_end(start, end))
            yield run
            start = run.stop

    def kept_bytes(self, start: int, end: int) -> int:
        return end - start - (self._bytes_before(end) - self._bytes_before(start)) if start < end else 0

    def run_end(self, address: int, end: int) -> int:
        """Return where the next gap begins, or `end` if that comes first. It is `address` itself in a gap."""
        number = self._page_number(address)
        bounds = self._pages[number].bounds
        place = bisect_right(bounds, address)
        if place % 2:
            return address
        if place < len(bounds):
            return min(end, bounds[place])
        return min(end, self._pages[number + 1].start) if number + 1 < len(self._pages) else end

    def _page_number(self, address: int) -> int:
        """Return the last page that starts by an address, or else the first."""
        return max(0, bisect_right(self._pages, address, key=_START) - 1)

    def _pages_between(self, start: int, end: int) -> slice:
        return slice(self._page_number(start), self._page_number(end) + 1)

    def _bounds_near(self, address: int) -> ranges.Bounds:
        return self._pages[self._page_number(address)].bounds

    def _bytes_before(self, address: int) -> int:
        """Return the size of the gaps before an address."""
        number = self._page_number(address)
        in_page = ranges.clip(self._pages[number].bounds, 0, address) if address else ()
        return self._bytes_before_page[number] + ranges.size(in_page)


def _paged(bounds: ranges.Bounds) -> list[_Page]:
    """Split gaps evenly, so that a page which overflows leaves no tiny one."""
    if not bounds:
        return []
    gaps = len(bounds) // 2
    pages = math.ceil(gaps / _GAPS_PER_PAGE)
    cuts = [2 * (gaps * number // pages) for number in range(pages + 1)]
    parts = (bounds[low:high] for low, high in pairwise(cuts))
    return [_Page(part[0], ranges.size(part), array("Q", part)) for part in parts]


NO_GAPS = Gaps()
