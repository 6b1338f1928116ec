"""Sets of offsets as sorted bounds: (0, 5, 7, 9) holds 0 to 4, 7 and 8."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import TypeVar

Bounds = Sequence[int]
Key = TypeVar("Key", int, bytes)

# Each change in place may move the whole list. So with more bounds than this to take out, it is built again.
_MOST_BOUNDS_IN_PLACE = 64
_PAST_ALL = 2**64


def add_range(bounds: list[Key], start: Key, end: Key) -> None:
    """Add `start` up to `end` to the set, in place."""
    if start >= end:
        return
    low = bisect_left(bounds, start)
    high = bisect_right(bounds, end)
    # An odd index lies inside an existing range, whose own bound then stands.
    new_start = [] if low % 2 else [start]
    new_end = [] if high % 2 else [end]
    bounds[low:high] = new_start + new_end


def of_offsets(offsets: Sequence[int]) -> list[int]:
    """Return the set of some offsets that are in rising order."""
    bounds: list[int] = []
    for offset in offsets:
        if bounds and bounds[-1] == offset:
            bounds[-1] = offset + 1
        else:
            bounds += offset, offset + 1
    return bounds


def union(bounds: Bounds, more: Bounds) -> tuple[int, ...]:
    merged = list(bounds)
    add_all(merged, more)
    return tuple(merged)


def clip(bounds: Bounds, start: int, end: int) -> tuple[int, ...]:
    """Return the part of the set from `start` up to `end`, which must be after it."""
    low = bisect_right(bounds, start)
    high = bisect_left(bounds, end)
    # An odd index lies inside a range, which is cut there.
    new_start = (start,) if low % 2 else ()
    new_end = (end,) if high % 2 else ()
    return (*new_start, *bounds[low:high], *new_end)


def without(bounds: Bounds, start: int, end: int) -> tuple[int, ...]:
    """Return the set less `start` up to `end`, which must be after it."""
    low = bisect_left(bounds, start)
    high = bisect_right(bounds, end)
    new_end = (start,) if low % 2 else ()
    new_start = (end,) if high % 2 else ()
    return (*bounds[:low], *new_end, *new_start, *bounds[high:])


def contains(bounds: Bounds, offset: int) -> bool:
    return bisect_right(bounds, offset) % 2 == 1


def first_missing(bounds: Bounds, offset: int = 0) -> int:
    """Return the first offset from `offset` on that is not in the set."""
    place = bisect_right(bounds, offset)
    return bounds[place] if place % 2 else offset


def missing(bounds: Bounds, start: int, end: int) -> Iterator[range]:
    """Yield the parts of a range that are not in the set."""
    while (start := first_missing(bounds, start)) < end:
        place = bisect_right(bounds, start)
        stop = min(bounds[place], end) if place < len(bounds) else end
        yield range(start, stop)
        start = stop


def size(bounds: Bounds) -> int:
    """Count the offsets in the set."""
    return sum(bounds[1::2]) - sum(bounds[::2])


def pairs(bounds: Bounds) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each range."""
    return zip(bounds[::2], bounds[1::2], strict=True)


def add_all(bounds: list[int], more: Bounds) -> None:
    for start, end in pairs(more):
        add_range(bounds, start, end)


def remove_all(bounds: list[int], unwanted: Bounds) -> None:
    """Take another set out of this one, in place."""
    if len(unwanted) > _MOST_BOUNDS_IN_PLACE:
        bounds[:] = intersection(bounds, (-1, *unwanted, _PAST_ALL))  # which is all that is not unwanted
        return
    for start, end in pairs(unwanted):
        if start < end:
            low = bisect_left(bounds, start)
            high = bisect_right(bounds, end)
            new_end = [start] if low % 2 else []
            new_start = [end] if high % 2 else []
            bounds[low:high] = new_end + new_start


def intersection(first: Bounds, second: Bounds) -> list[int]:
    """Return what is in both sets. It takes a step for each range of the one that has fewer."""
    few, many = (first, second) if len(first) <= len(second) else (second, first)
    return [bound for start, end in pairs(few) if start < end for bound in clip(many, start, end)]


def difference(few: Bounds, many: Bounds) -> list[int]:
    """Return what is only in the first set. It takes a step for each range of that."""
    rest: list[int] = []
    for start, end in pairs(few):
        if start < end:
            # The other set's bounds inside a range are those of what is left of it, but for its two ends.
            low = bisect_right(many, start)
            high = bisect_left(many, end)
            if not low % 2:
                rest.append(start)
            rest += many[low:high]
            if not high % 2:
                rest.append(end)
    return rest
