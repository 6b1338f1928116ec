"""Which member holds which messages of one subscription. It does no I/O and reads no clock."""

from collections import defaultdict
from collections.abc import Hashable, KeysView, Mapping, Sequence
from itertools import islice

from mqcluster.cluster.leader.sharing.key_order import KeyOrder
from mqcluster.protocol.util import ranges
from mqcluster.protocol.util.ranges import Bounds


class LeaseTable:
    """The leases, as ranges of offsets in each stream. A message is free, held by one member, or settled.

    No operation on one member's messages takes longer for there being other members, except `holder`.
    """

    def __init__(self) -> None:
        self.key_order: KeyOrder | None = None  # while a member asks for order
        self._taken: defaultdict[int, list[int]] = defaultdict(list)  # by stream: all that is not free
        self._held: dict[str, dict[int, list[int]]] = {}  # by member and stream, with no empty entry
        self._suspects: dict[int, list[int]] = {}  # by stream: what members held when they died

    # Asking

    @property
    def holders(self) -> KeysView[str]:
        return self._held.keys()

    def held_by(self, member_id: str) -> Mapping[int, Bounds]:
        """Return a member's messages by stream. It is a view, which the next change makes invalid."""
        return self._held.get(member_id, {})

    def holds(self, member_id: str, stream: int, offset: int) -> bool:
        return ranges.contains(self.held_by(member_id).get(stream, ()), offset)

    def holder(self, stream: int, offset: int) -> str | None:
        return next((member_id for member_id in self._held if self.holds(member_id, stream, offset)), None)

    def first_free(self, stream: int) -> int:
        return ranges.first_missing(self._taken[stream])

    def free(self, stream: int, start: int, end: int, most_ranges: int | None = None) -> list[int]:
        """Return the free messages between two offsets, or the first of them."""
        parts = islice(ranges.missing(self._taken[stream], start, end), most_ranges)
        return [bound for part in parts for bound in (part.start, part.stop)]

    def suspects_among(self, stream: int, bounds: Bounds) -> list[int]:
        return ranges.intersection(bounds, self._suspects.get(stream, ()))

    @property
    def has_suspects(self) -> bool:
        return any(self._suspects.values())

    @property
    def suspect_count(self) -> int:
        return sum(map(ranges.size, self._suspects.values()))

    # Changing

    def lease(self, member_id: str, stream: int, bounds: Bounds) -> list[int]:
        """Give a member those of the messages that are free, and return them."""
        leased = ranges.difference(bounds, self._taken[stream])
        if leased:
            ranges.add_all(self._taken[stream], leased)
            ranges.add_all(self._held.setdefault(member_id, {}).setdefault(stream, []), leased)
            if self.key_order is not None:
                self.key_order.note_leased(member_id, stream, leased)
        return leased

    def pass_over(self, stream: int, start: int, end: int) -> None:
        """Note that some messages are acknowledged, so that they are not offered. A member that holds one keeps it."""
        ranges.add_range(self._taken[stream], start, end)

    def settle(self, member_id: str, stream: int, bounds: Bounds) -> bool:
        """End a member's leases on messages that the group is done with. Return whether it held them all."""
        settled = self._end_leases(member_id, stream, bounds)
        if self.key_order is not None:
            self.key_order.note_settled(member_id, stream, settled)
        if stream in self._suspects:
            ranges.remove_all(self._suspects[stream], settled)
        return ranges.size(settled) == ranges.size(bounds)

    def release(self, member_id: str, stream: int, bounds: Bounds) -> None:
        """Free those of the messages that the member holds."""
        released = self._end_leases(member_id, stream, bounds)
        ranges.remove_all(self._taken[stream], released)
        if self.key_order is not None:
            self.key_order.note_released(member_id, stream, released)

    def release_all_but(self, member_id: str, kept: Mapping[int, Bounds]) -> list[int]:
        """Free all that a member holds, except `kept`. Return the streams in which it held anything."""
        held = dict(self.held_by(member_id))
        for stream, bounds in held.items():
            self.release(member_id, stream, ranges.difference(bounds, kept.get(stream, ())))
        return list(held)

    def suspect_all_of(self, member_id: str) -> None:
        """Note that any of a member's messages may have killed it."""
        for stream, bounds in self.held_by(member_id).items():
            ranges.add_all(self._suspects.setdefault(stream, []), bounds)

    def clear_suspects(self) -> None:
        self._suspects.clear()

    def forget(self, streams: Sequence[int]) -> None:
        """Make every message of some streams free, since the group has been moved in them. Order starts afresh."""
        gone = set(streams)
        for stream in gone:
            self._taken.pop(stream, None)
            self._suspects.pop(stream, None)
        for member_id, held in list(self._held.items()):
            for stream in gone.intersection(held):
                del held[stream]
            if not held:
                del self._held[member_id]
        if self.key_order is not None:
            self.key_order = KeyOrder()

    def add_keys(self, stream: int, start: int, keys: Sequence[Hashable]) -> None:
        """Tell the key order of the next messages in the log. Some may be held already, as after a failover."""
        assert self.key_order is not None
        span = (start, start + len(keys))
        free = self.free(stream, *span)
        self.key_order.add(stream, start, keys, free)
        if ranges.size(free) < len(keys):
            for member_id, held in self._held.items():
                if bounds := ranges.intersection(span, held.get(stream, ())):
                    self.key_order.note_leased(member_id, stream, bounds)

    def _end_leases(self, member_id: str, stream: int, bounds: Bounds) -> list[int]:
        held = self._held.get(member_id, {})
        ended = ranges.intersection(bounds, held.get(stream, ()))
        if ended:
            ranges.remove_all(held[stream], ended)
            if not held[stream]:
                del held[stream]
            if not held:
                del self._held[member_id]
        return ended
