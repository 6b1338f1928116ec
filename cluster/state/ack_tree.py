"""The acknowledged offsets of each stream, stored so that no read or change costs more for the holes that exist.

A stream is normally one row, the root, with a few ranges. A node that grows too large hands aligned *areas*
of its offsets to children, each a row of its own, and takes an area back once little is left in it. So an
acknowledgement rewrites only the nodes that its bounds fall in, and their few ancestors.

A node's `acked` includes the whole of each child's area, and its `Child` says how many offsets there are in fact not
acknowledged. That lets a count, a search or a wide acknowledgement pass a child without reading it.
"""

import struct
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mqcluster.protocol.util.ranges import Bounds, clip, first_missing, size, union, without
from mqcluster.scheduler.state.format_constants import (
    ACK_NODE_AREA_BITS_STEP,
    ACK_NODE_FEW_ENTRIES,
    ACK_NODE_MOST_CHILDREN,
    ACK_NODE_MOST_ENTRIES,
    ACK_NODE_SMALLEST_AREA_BITS,
)
from mqcluster.storage.state import Store

_ALL_BITS = 63
_END_OF_OFFSETS = 1 << _ALL_BITS
_CACHED_CHILDREN = 512
# It follows the stream's key. Large areas come first, so a node and all that is under it are one range of keys.
_AREA_KEY = struct.Struct(">QB")  # first offset, `_ALL_BITS` less the area's bits


class InPlaceRetry(NamedTuple):
    """A message that an ordered consumer retries without moving past it."""

    offset: int
    next_attempt: int
    killed: bool  # a worker died while it handled the message


class Child(NamedTuple):
    """An area of `2 ** bits` offsets that has its own row."""

    start: int
    bits: int
    unacked: int  # never 0

    @property
    def end(self) -> int:
        return self.start + (1 << self.bits)


class AckNode(NamedTuple):
    """What a subscription has done with the messages of a stream, or of one area of it. Each field is sorted."""

    acked: tuple[int, ...] = ()  # as in `protocol.util.ranges`. It includes the children's areas
    in_place: tuple[InPlaceRetry, ...] = ()
    children: tuple[Child, ...] = ()

    @property
    def entries(self) -> int:
        return len(self.acked) + len(self.in_place) + len(self.children)

    @property
    def acked_count(self) -> int:
        return size(self.acked) - sum([child.unacked for child in self.children])

    def retries_in(self, start: int, end: int) -> tuple[InPlaceRetry, ...]:
        return self.in_place[bisect_left(self.in_place, (start,)) : bisect_left(self.in_place, (end,))]

    def children_in(self, start: int, end: int) -> tuple[Child, ...]:
        return self.children[bisect_left(self.children, (start,)) : bisect_left(self.children, (end,))]


class AckWindow(NamedTuple):
    """What is known of the offsets that were asked for, up to `end`."""

    acked: Bounds
    in_place: tuple[InPlaceRetry, ...]
    end: int


class _Piece(NamedTuple):
    """Offsets for which a node's own fields are the whole truth."""

    node: AckNode
    start: int
    end: int


# Changes one node's own fields, at offsets that are in none of its children's areas.
_Change = Callable[[AckNode, Bounds], AckNode]

_NOTHING = AckNode()


class AckTrees:
    """The trees of all streams. A stream is named by the key of its root."""

    def __init__(self, store: Store) -> None:
        self._roots = store.table(b"a", AckNode)
        self._children = store.table(b"N", AckNode, _CACHED_CHILDREN)

    # Reading

    def exists(self, stream: bytes) -> bool:
        return self._roots.get(stream) is not None

    def first_unacked(self, stream: bytes, offset: int) -> int:
        """Return the first offset from `offset` on that is not acknowledged."""
        root = self._root(stream)
        if not root.children:
            return first_missing(root.acked, offset)
        for piece in self._pieces(stream, root, offset, _END_OF_OFFSETS):
            if (found := first_missing(piece.node.acked, piece.start)) < piece.end:
                return found
        return _END_OF_OFFSETS

    def count_from(self, stream: bytes, offset: int) -> int:
        """Count the acknowledged offsets from `offset` on."""
        return self._count_from(stream, self._root(stream), offset)

    def _count_from(self, stream: bytes, node: AckNode, offset: int) -> int:
        count = size(clip(node.acked, offset, _END_OF_OFFSETS))
        for child in node.children:
            if offset <= child.start:
                count -= child.unacked
            elif offset < child.end:
                count += self._count_from(stream, self._read(stream, child), offset) - (child.end - offset)
        return count

    def is_untouched_from(self, stream: bytes, offset: int) -> bool:
        """Tell whether it is certain that nothing from `offset` on is acknowledged or retried in place."""
        acked, in_place, _ = self._root(stream)
        return not (acked and acked[-1] > offset) and not (in_place and in_place[-1].offset >= offset)

    def window(self, stream: bytes, start: int, end: int, most_entries: int) -> AckWindow:
        """Describe some offsets. Stop early, but after `start`, rather than give over `most_entries` of either kind."""
        acked: list[int] = []
        in_place: list[InPlaceRetry] = []
        for piece in self._pieces(stream, self._root(stream), start, end):
            bounds = clip(piece.node.acked, piece.start, piece.end)
            if acked and bounds and acked[-1] == bounds[0]:  # one range, which goes on in this piece
                acked[-1:] = bounds[1:]
            else:
                acked += bounds
            in_place += piece.node.retries_in(piece.start, piece.end)
            too_far = acked[most_entries:][:1] + [retry.offset for retry in in_place[most_entries:][:1]]
            if too_far:
                end = min(too_far)
                return AckWindow(clip(acked, start, end), tuple(in_place[: bisect_left(in_place, (end,))]), end)
        return AckWindow(acked, tuple(in_place), end)

    def _pieces(self, stream: bytes, node: AckNode, start: int, end: int) -> Iterator[_Piece]:
        """Yield pieces that together are these offsets, in order. A row is read only when its turn comes."""
        for child in node.children:
            if child.end <= start:
                continue
            if child.start >= end:
                break
            if start < child.start:
                yield _Piece(node, start, child.start)
            yield from self._pieces(stream, self._read(stream, child), max(start, child.start), min(end, child.end))
            start = child.end
        if start < end:
            yield _Piece(node, start, end)

    # Changing

    def acknowledge(self, stream: bytes, bounds: Bounds) -> int:
        """Return how many of these offsets were not acknowledged before."""
        before = self._root(stream)
        return self._change_root(stream, before, bounds, _with_acks).acked_count - before.acked_count

    def take_back(self, stream: bytes, start: int, end: int) -> None:
        self._change_root(stream, self._root(stream), (start, end), _without_acks)

    def note_retry(self, stream: bytes, retry: InPlaceRetry) -> None:
        def with_retry(node: AckNode, _: Bounds) -> AckNode:
            before = node.retries_in(0, retry.offset)
            after = node.retries_in(retry.offset + 1, _END_OF_OFFSETS)
            return node._replace(in_place=(*before, retry, *after))

        self._change_root(stream, self._root(stream), (retry.offset, retry.offset + 1), with_retry)

    def divide_if_large(self, stream: bytes) -> None:
        """Call it after adding entries. It is a step of its own, since entries of data format 1 never divide a root."""
        root = self._root(stream)
        if (divided := self._divided_if_large(stream, root, 0, _ALL_BITS)) is not root:
            self._roots.put(stream, divided)

    def restart(self, stream: bytes, offset: int) -> None:
        """Forget everything, and have just the offsets before `offset` acknowledged."""
        if self._root(stream).children:
            self._clear_area(stream, 0, _ALL_BITS)
        self._roots.put(stream, AckNode((0, offset) if offset else ()))

    def delete(self, low: bytes, high: bytes) -> None:
        """Delete the streams from `low` up to `high`."""
        self._roots.clear(low, high)
        self._children.clear(low, high)

    def _change_root(self, stream: bytes, root: AckNode, bounds: Bounds, change: _Change) -> AckNode:
        root = self._changed(stream, root, bounds, change)
        self._roots.put(stream, root)
        return root

    def _changed(self, stream: bytes, node: AckNode, bounds: Bounds, change: _Change) -> AckNode:
        """Return a node with a change made at these offsets. Its children are stored, but it is not."""
        for child in node.children:
            if not (inside := clip(bounds, child.start, child.end)):
                continue
            if inside == (child.start, child.end):  # all that the child knows is overwritten
                self._delete_child(stream, child)
                node = _replace_child(node, child, None)
                continue
            bounds = without(bounds, child.start, child.end)
            changed = self._changed(stream, self._read(stream, child), inside, change)
            node = self._with_changed_child(stream, node, child, changed)
        return change(node, bounds) if bounds else node

    def _with_changed_child(self, stream: bytes, parent: AckNode, child: Child, node: AckNode) -> AckNode:
        is_done = node == AckNode((child.start, child.end))
        fits_in_parent = (
            node.entries <= ACK_NODE_FEW_ENTRIES and parent.entries + node.entries <= ACK_NODE_MOST_ENTRIES // 2
        )
        if not (is_done or fits_in_parent):
            return _replace_child(parent, child, self._write(stream, node, child.start, child.bits))
        self._children.delete(_key(stream, child.start, child.bits))
        parent = _replace_child(parent, child, None)
        return AckNode(
            union(without(parent.acked, child.start, child.end), node.acked),
            tuple(sorted(parent.in_place + node.in_place)),
            tuple(sorted(parent.children + node.children)),
        )

    def _divided_if_large(self, stream: bytes, node: AckNode, start: int, bits: int) -> AckNode:
        """Move the entries of an overfull node into children. Those are stored, but it is not."""
        is_large = node.entries > ACK_NODE_MOST_ENTRIES or len(node.children) > ACK_NODE_MOST_CHILDREN
        if not is_large or bits == ACK_NODE_SMALLEST_AREA_BITS:
            return node
        area_starts, area_bits = _areas_for(node, start, start + (1 << bits))
        acked = node.acked
        children = []
        for area_start in area_starts:
            area_end = area_start + (1 << area_bits)
            bounds = clip(node.acked, area_start, area_end)
            inner = AckNode(bounds, node.retries_in(area_start, area_end), node.children_in(area_start, area_end))
            if inner.children and inner.children[0].bits == area_bits:  # the area is a child already
                children.append(inner.children[0])
            elif inner not in (_NOTHING, AckNode((area_start, area_end))):
                children.append(self._write(stream, inner, area_start, area_bits))
                acked = union(without(acked, area_start, area_end), (area_start, area_end))
        return AckNode(acked, (), tuple(children))

    # Rows

    def _root(self, stream: bytes) -> AckNode:
        return self._roots.get(stream) or _NOTHING

    def _read(self, stream: bytes, child: Child) -> AckNode:
        return self._children[_key(stream, child.start, child.bits)]

    def _write(self, stream: bytes, node: AckNode, start: int, bits: int) -> Child:
        node = self._divided_if_large(stream, node, start, bits)
        self._children.put(_key(stream, start, bits), node)
        return Child(start, bits, (1 << bits) - node.acked_count)

    def _delete_child(self, stream: bytes, child: Child) -> None:
        if (
            child.bits == ACK_NODE_SMALLEST_AREA_BITS
        ):  # it has no children, and one row is cheaper to delete than a range
            self._children.delete(_key(stream, child.start, child.bits))
        else:
            self._clear_area(stream, child.start, child.bits)

    def _clear_area(self, stream: bytes, start: int, bits: int) -> None:
        self._children.clear(_key(stream, start, bits), _key(stream, start + (1 << bits), _ALL_BITS))


def _key(stream: bytes, start: int, bits: int) -> bytes:
    return stream + _AREA_KEY.pack(start, _ALL_BITS - bits)


def _areas_for(node: AckNode, start: int, end: int) -> tuple[range, int]:
    """Return the starts and the bits of the smallest areas of which about 64 hold all of a node's entries."""
    offsets = [bound for bound in (*node.acked[:2], *node.acked[-2:]) if start < bound < end]
    offsets += [retry.offset for retry in (*node.in_place[:1], *node.in_place[-1:])]
    offsets += [child.start for child in node.children]
    first = min(offsets)
    last = max(offsets)
    bits = max([child.bits for child in node.children], default=ACK_NODE_SMALLEST_AREA_BITS)
    while (last - first) >> bits >= 1 << ACK_NODE_AREA_BITS_STEP:
        bits += ACK_NODE_AREA_BITS_STEP
    return range(first >> bits << bits, last + 1, 1 << bits), bits


def _replace_child(node: AckNode, old: Child, new: Child | None) -> AckNode:
    index = bisect_left(node.children, old)
    replacement = () if new is None else (new,)
    return AckNode(node.acked, node.in_place, node.children[:index] + replacement + node.children[index + 1 :])


def _with_acks(node: AckNode, bounds: Bounds) -> AckNode:
    in_place = node.in_place
    if in_place:  # keep those that lie in the gaps between the acknowledged ranges
        gaps = [0, *[bisect_left(in_place, (bound,)) for bound in bounds], len(in_place)]
        kept: list[InPlaceRetry] = []
        for start, end in zip(gaps[::2], gaps[1::2], strict=True):
            kept += in_place[start:end]
        in_place = tuple(kept)
    return AckNode(union(node.acked, bounds), in_place, node.children)


def _without_acks(node: AckNode, bounds: Bounds) -> AckNode:
    acked = node.acked
    for start, end in zip(bounds[::2], bounds[1::2], strict=True):
        acked = without(acked, start, end)
    return node._replace(acked=acked)
