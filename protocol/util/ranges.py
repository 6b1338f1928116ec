"""Sets of offsets as sorted bounds: (0, 5, 7, 9) holds 0 to 4, 7 and 8."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from typing import TypeVar

Bounds = Sequence[int]
Key = TypeVar("Key", int, bytes)


def add_range(bounds: list[Key], start: Key, end: Key) -> None:
    if start < end:
        low, high = bisect_left(bounds, start), bisect_right(bounds, end)
        bounds[low:high] = [start][low % 2 :] + [end][high % 2 :]


def union(bounds: Bounds, more: Bounds) -> tuple[int, ...]:
    merged = list(bounds)
    for start, end in zip(more[::2], more[1::2], strict=True):
        add_range(merged, start, end)
    return tuple(merged)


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
    return sum(bounds[1::2]) - sum(bounds[::2])
