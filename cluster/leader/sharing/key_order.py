"""Which messages an ordered member may be leased. It does no I/O and reads no clock.

A key is with one member at a time, and its messages are leased in the order of the log, whichever queues they are in.
Most steps work on a batch's set of keys, so that a fast member costs no Python code for each message.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice
from operator import attrgetter
from typing import NamedTuple

from mqcluster.protocol.util import ranges
from mqcluster.protocol.util.ranges import Bounds

# How far it looks past the messages that wait for their keys.
MOST_WAITING_MESSAGES = 65_536
MOST_WAITING_BATCHES = 16_384

_SEQUENCE = attrgetter("sequence")
_START = attrgetter("start")
_NO_KEYS = frozenset([None])


class Appetite(NamedTuple):
    """What a member asks for."""

    messages: int
    follows_keys: bool  # whether it takes a message that has to wait for another of its key, which it has or gets
    most_keys: int | None = None  # how many of its keys it may follow, and how many new ones it may take


@dataclass(slots=True)
class _Batch:
    """Messages that lie next to each other in a stream."""

    sequence: int  # its place in the order of the log
    stream: int
    start: int
    keys: Sequence[Hashable]  # None for a message that is filtered out or acknowledged, and so waits for nothing
    distinct_keys: frozenset[Hashable]
    waiting: list[int]  # the bounds of those that are free
    held_count: int = 0


class KeyOrder:
    """The keys of the messages that are next in the log, and who has each key."""

    def __init__(self) -> None:
        self._known_to: dict[int, int] = {}  # by stream
        self._batches: defaultdict[int, list[_Batch]] = defaultdict(list)  # by stream, in order of offset
        self._waiting: list[_Batch] = []  # those with free messages, in the order of the log
        self._waiting_count = 0
        self._sequences = count()
        self._holders: dict[Hashable, str] = {}  # by key
        self._held: dict[str, Counter[Hashable]] = {}  # by member: how many messages of each key it holds

    @property
    def has_room(self) -> bool:
        return self._waiting_count < MOST_WAITING_MESSAGES and len(self._waiting) < MOST_WAITING_BATCHES

    def known_to(self, stream: int) -> int:
        """Return the offset from which a stream's keys are still to be added."""
        return self._known_to.get(stream, 0)

    def add(self, stream: int, start: int, keys: Sequence[Hashable], free: Bounds) -> None:
        """Add messages that follow, in the log, all that were added before."""
        batch = _Batch(next(self._sequences), stream, start, keys, frozenset(keys), waiting=[])
        self._known_to[stream] = start + len(keys)
        self._batches[stream].append(batch)
        self._add_waiting(batch, free)

    def choose(self, member_id: str, appetite: Appetite) -> dict[int, list[int]]:
        """Return, by stream, what a member may be leased now. So may any part of that up to a place in the log."""
        chooser = _Chooser(member_id, appetite, self._holders, self._held.get(member_id, Counter()))
        for batch in self._waiting:
            if not chooser.consider(batch):
                break
        return chooser.chosen

    def note_leased(self, member_id: str, stream: int, bounds: Bounds) -> None:
        for batch, part in self._parts(stream, bounds):
            self._remove_waiting(batch, part)
            batch.held_count += ranges.size(part)
            counts = _count_keys(batch, part)
            if counts:
                self._held.setdefault(member_id, Counter()).update(counts)
                self._holders.update(dict.fromkeys(counts, member_id))

    def note_settled(self, member_id: str, stream: int, bounds: Bounds) -> None:
        for batch, part in self._parts(stream, bounds):
            self._let_go(member_id, batch, part)
            if not batch.held_count and not batch.waiting:
                batches = self._batches[stream]
                del batches[bisect_left(batches, batch.start, key=_START)]

    def note_released(self, member_id: str, stream: int, bounds: Bounds) -> None:
        for batch, part in self._parts(stream, bounds):
            self._let_go(member_id, batch, part)
            self._add_waiting(batch, part)

    def _parts(self, stream: int, bounds: Bounds) -> list[tuple[_Batch, Bounds]]:
        """Divide some offsets among their batches. Those that are not known yet are left out."""
        if not bounds:
            return []
        batches = self._batches[stream]
        first = max(bisect_right(batches, bounds[0], key=_START) - 1, 0)
        touched = batches[first : bisect_left(batches, bounds[-1], key=_START)]
        parts = [(batch, ranges.clip(bounds, batch.start, batch.start + len(batch.keys))) for batch in touched]
        return [(batch, part) for batch, part in parts if part]

    def _let_go(self, member_id: str, batch: _Batch, part: Bounds) -> None:
        batch.held_count -= ranges.size(part)
        held = self._held.get(member_id, Counter())
        for key, messages in _count_keys(batch, part).items():
            if (left := held.get(key, 0) - messages) > 0:
                held[key] = left
            else:
                held.pop(key, None)
                # Two members have one key only if they got its messages before anyone asked for order.
                if self._holders.get(key) == member_id:
                    del self._holders[key]
        if not held:
            self._held.pop(member_id, None)

    def _add_waiting(self, batch: _Batch, part: Bounds) -> None:
        if part and not batch.waiting:
            self._waiting.insert(bisect_left(self._waiting, batch.sequence, key=_SEQUENCE), batch)
        ranges.add_all(batch.waiting, part)
        self._waiting_count += ranges.size(part)

    def _remove_waiting(self, batch: _Batch, part: Bounds) -> None:
        if count_before := ranges.size(batch.waiting):
            ranges.remove_all(batch.waiting, part)
            self._waiting_count -= count_before - ranges.size(batch.waiting)
            if not batch.waiting:
                del self._waiting[bisect_left(self._waiting, batch.sequence, key=_SEQUENCE)]


def _count_keys(batch: _Batch, part: Bounds) -> Counter[Hashable]:
    slices = (batch.keys[start - batch.start : end - batch.start] for start, end in ranges.pairs(part))
    counts = Counter(chain.from_iterable(slices))
    counts.pop(None, None)
    return counts


class _Chooser:
    """One member's pass over the waiting batches. A key that it passes over once, it passes over to the end."""

    def __init__(
        self, member_id: str, appetite: Appetite, holders: dict[Hashable, str], own_keys: Counter[Hashable]
    ) -> None:
        self.chosen: dict[int, list[int]] = {}
        self._holders = holders
        self._follows_keys = appetite.follows_keys
        self._takes_any_key = appetite.follows_keys and appetite.most_keys is None
        self._nobody_else = {None, member_id}
        self._messages_left = appetite.messages
        self._keys_left = appetite.most_keys or appetite.messages
        self._followed = set(islice(own_keys, appetite.most_keys)) if appetite.follows_keys else set()
        self._begun: set[Hashable] = set()  # it gets the first message of each, and no more

    def consider(self, batch: _Batch) -> bool:
        """Choose from the next batch. Return whether to go on."""
        keys = batch.distinct_keys
        if keys == _NO_KEYS:  # these wait for nothing, and cost the member no credit
            ranges.add_all(self.chosen.setdefault(batch.stream, []), batch.waiting)
            return True
        if self._holders.keys() >= keys and self._followed.isdisjoint(keys):
            return True
        if self._takes_any_key and None not in keys and self._nobody_else.issuperset(map(self._holders.get, keys)):
            waiting_count = ranges.size(batch.waiting)
            if waiting_count <= self._messages_left:
                self._messages_left -= waiting_count
                ranges.add_all(self.chosen.setdefault(batch.stream, []), batch.waiting)
                return self._messages_left > 0
            if self.chosen:  # it will go whole in the next reply
                return False
        if offsets := list(self._choose_singly(batch)):
            ranges.add_all(self.chosen.setdefault(batch.stream, []), ranges.of_offsets(offsets))
        return self._messages_left > 0 and bool(self._keys_left or self._followed)

    def _choose_singly(self, batch: _Batch) -> Iterator[int]:
        for start, end in ranges.pairs(batch.waiting):
            for offset, key in enumerate(batch.keys[start - batch.start : end - batch.start], start):
                if key is None:
                    yield offset
                    continue
                if key not in self._followed:
                    if key in self._holders or key in self._begun or not self._keys_left:
                        continue
                    self._keys_left -= 1
                    (self._followed if self._follows_keys else self._begun).add(key)
                yield offset
                self._messages_left -= 1
                if not self._messages_left:
                    return
