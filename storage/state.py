"""The state store: ordered tables, derived by applying the log, and checkpointed with its place in it.

Changes collect in memory. A checkpoint freezes them, writes them on another thread and drops them, so
memory stays flat and a restart replays only the entries since. Values are tuples of plain CBOR values.
"""

import math
from array import array
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, Generic, TypeVar

from mqcluster.protocol.schema import from_plain
from mqcluster.protocol.util.ranges import Bounds, add_range
from mqcluster.storage.disk import Disk
from mqcluster.storage.gaps import Gaps
from mqcluster.storage.leaves import STATE_FILE, Leaf, Leaves
from mqcluster.storage.records import ORIGIN, Mark
from mqcluster.storage.rows import RowCodec, codec_of

StoredRow = tuple[bytes, Any]
Row = TypeVar("Row")

APPLIED_KEY = b"\0applied"
CONFIGURATION_KEY = b"mroster"
_LOG_START_KEY = b"\0front"
_GAPS = b"G"
_CACHED_ROWS = 4096
# For small rows that every send needs. It covers 16,384 busy topics of four queues.
MANY_CACHED_ROWS = 65_536
_CACHED_LEAVES = 8
_LEAVES_FOR_ROWS = 256  # reads of single rows keep more, since they come in any order. That is 50,000 small rows
# New keys are put in order when a scan needs that, or when there are this many.
_MOST_UNSORTED_KEYS = 4096
_KEYS_MERGED_PER_INSERT = 64  # inserting one key takes about as long as passing this many in a merge
_LOW = attrgetter("low")
_ABSENT: Any = object()


class TooManyLeaves(Exception):
    """A block of `Store.reading_at_most` has reached its limit."""


class Changes:
    """Ranges that were cleared, and rows that were set or (None) deleted since."""

    def __init__(self) -> None:
        self.rows: dict[bytes, Any] = {}
        self.cleared: list[bytes] = []  # sorted bounds, as in `protocol.util.ranges`
        self.unsorted_keys: list[bytes] = []  # of the newest rows
        self._keys: list[bytes] = []

    @property
    def keys(self) -> list[bytes]:
        """The keys of the rows, in order."""
        if self.unsorted_keys:
            self.sort_keys()
        return self._keys

    def sort_keys(self) -> None:
        if len(self.unsorted_keys) * _KEYS_MERGED_PER_INSERT < len(self._keys):
            for key in self.unsorted_keys:
                insort(self._keys, key)
        else:
            self._keys += self.unsorted_keys
            self._keys.sort()
        self.unsorted_keys.clear()

    def clear(self, low: bytes, high: bytes) -> None:
        start = bisect_left(self.keys, low)
        stop = bisect_left(self.keys, high)
        for key in self.keys[start:stop]:
            del self.rows[key]
        del self.keys[start:stop]
        add_range(self.cleared, low, high)


class Store:
    """All the tables' rows, as plain values under whole keys."""

    def __init__(self, reader: Leaves, writer: Leaves) -> None:
        self._reader = reader
        self._writer = writer
        self._recent: deque[Leaf] = deque(maxlen=_CACHED_LEAVES)
        self._leaves_for_rows: list[Leaf] = []  # in order
        self._leaves_left = math.inf
        self._fresh = Changes()
        self._layers = [self._fresh]  # newest first; a second one is being written
        self.tables: dict[bytes, Table[Any]] = {}  # by prefix
        applied = self.get(APPLIED_KEY)
        self.checkpointed = ORIGIN if applied is None else from_plain(applied, Mark)
        # Where in the log no row points: now, as of the checkpoint that is being written, and as of the last one.
        self.gaps = self._load_gaps()
        self._frozen_gaps = self.gaps
        self.checkpointed_gaps = self.gaps

    def _load_gaps(self) -> Gaps:
        log_start = self.get(_LOG_START_KEY)
        bounds = array("Q", [0, log_start] if log_start else [])
        for key, end in self.scan(_gap_key(0), _gap_key(2**63)):
            bounds.extend((int.from_bytes(key[len(_GAPS) :]), end))
        return Gaps.of(bounds)

    @classmethod
    def open(cls, disk: Disk, *, create: bool = False) -> "Store":
        opened = [Leaves(disk.path / STATE_FILE, create=create)]
        try:
            opened.append(Leaves(disk.path / STATE_FILE))
            return cls(opened[1], opened[0])
        except BaseException:
            for leaves in opened:
                leaves.close()
            raise

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def table(
        self, prefix: bytes, row_type: type[Row], cached_rows: int = _CACHED_ROWS, codec: RowCodec | None = None
    ) -> "Table[Row]":
        """Return the table whose keys start with `prefix`. It needs a `codec` only if its type does not say enough."""
        if prefix not in self.tables:
            declared: Any = row_type
            self.tables[prefix] = Table(self, prefix, cached_rows, codec or codec_of(declared))
        return self.tables[prefix]

    def cell(self, key: bytes, row_type: type[Row], default: Row) -> "Cell[Row]":
        """Return the single row that has this key."""
        return Cell(self.table(key, row_type), default)

    @property
    def unsaved_rows(self) -> int:
        return len(self._fresh.rows) + len(self._fresh.cleared)

    @property
    def rows_in_memory(self) -> int:
        """Unlike `unsaved_rows`, this counts those of the checkpoint that is being written."""
        return sum([len(layer.rows) for layer in self._layers])

    @property
    def log_start(self) -> int:
        """The address of the log's first record that any row may point to."""
        return self.gaps.log_start

    def add_gaps(self, bounds: Bounds) -> None:
        """Give up parts of the log. Gaps that touch become one, and one at the front moves the log's start."""
        self.gaps = self.gaps.plus(bounds)
        for gap in dict.fromkeys(map(self.gaps.around, bounds[::2])):
            self.clear(_gap_key(gap.start), _gap_key(gap.stop))
            self.put(_gap_key(gap.start) if gap.start else _LOG_START_KEY, gap.stop)

    def get(self, key: bytes) -> Any:
        for layer in self._layers:
            if key in layer.rows:
                return layer.rows[key]
            if layer.cleared and bisect_right(layer.cleared, key) % 2:
                return None
        leaf = self._leaf_for_row(key)
        position = bisect_left(leaf.keys, key)
        return leaf.values[position] if position < len(leaf.keys) and leaf.keys[position] == key else None

    def _leaf_for_row(self, key: bytes) -> Leaf:
        leaves = self._leaves_for_rows
        place = bisect_right(leaves, key, key=_LOW)
        if place and key < leaves[place - 1].high:
            return leaves[place - 1]
        leaf = self._leaf(key)
        if len(leaves) == _LEAVES_FOR_ROWS:
            leaves.clear()
        insort(leaves, leaf, key=_LOW)
        return leaf

    def _leaf(self, key: bytes) -> Leaf:
        """A leaf from before the checkpoint that is being written is still right, under that one's layer."""
        for leaf in self._recent:
            if leaf.low <= key < leaf.high:
                return leaf
        if self._leaves_left <= 0:
            raise TooManyLeaves
        self._leaves_left -= 1
        self._recent.appendleft(leaf := self._reader.find(key))
        return leaf

    @contextmanager
    def reading_at_most(self, leaves: float) -> Iterator[None]:
        """Bound a scan, which must pass over any number of rows that were deleted since the last checkpoint."""
        self._leaves_left = leaves
        try:
            yield
        finally:
            self._leaves_left = math.inf

    def forget_leaves(self) -> None:
        """Have the next reads go to the file."""
        self._recent.clear()
        self._leaves_for_rows.clear()

    def put(self, key: bytes, value: Any) -> None:
        fresh = self._fresh
        if key not in fresh.rows:
            fresh.unsorted_keys.append(key)
            if len(fresh.unsorted_keys) == _MOST_UNSORTED_KEYS:
                fresh.sort_keys()
        fresh.rows[key] = value

    def clear(self, low: bytes, high: bytes) -> None:
        if low < high:
            self._fresh.clear(low, high)

    def scan(self, low: bytes, high: bytes) -> Iterator[StoredRow]:
        """Yield the rows from `low` up to `high`. Do not change the store, or yield to trio, meanwhile."""
        return self._scan(0, low, high)

    def _scan(self, depth: int, low: bytes, high: bytes) -> Iterator[StoredRow]:
        if depth == len(self._layers):
            while low < high:
                leaf = self._leaf(low)
                start = bisect_left(leaf.keys, low)
                stop = bisect_left(leaf.keys, high)
                yield from zip(leaf.keys[start:stop], leaf.values[start:stop], strict=True)
                low = leaf.high
            return
        layer = self._layers[depth]
        keys = layer.keys
        rows = layer.rows
        position = bisect_left(keys, low)
        stop = bisect_left(keys, high)
        for key, value in self._scan_beneath(depth, low, high):
            while position < stop and (newer := keys[position]) <= key:
                position += 1
                if rows[newer] is not None:
                    yield newer, rows[newer]
            if key not in rows:
                yield key, value
        for index in range(position, stop):
            if (value := rows[keys[index]]) is not None:
                yield keys[index], value

    def _scan_beneath(self, depth: int, low: bytes, high: bytes) -> Iterator[StoredRow]:
        """Scan the older layers, around the ranges that this one has cleared."""
        cleared = self._layers[depth].cleared
        for place in range(bisect_right(cleared, low) // 2 * 2, len(cleared), 2):
            if low < cleared[place]:
                yield from self._scan(depth + 1, low, min(cleared[place], high))
            low = cleared[place + 1]
            if low >= high:
                return
        yield from self._scan(depth + 1, low, high)

    def begin_checkpoint(self, applied: Mark) -> Changes:
        """Freeze the changes so far. Call it between entries, and again only after `end_checkpoint`."""
        self.put(APPLIED_KEY, tuple(applied))
        self._frozen_gaps = self.gaps
        frozen = self._fresh
        frozen.sort_keys()  # here, since the other thread must not change it
        self._fresh = Changes()
        self._layers = [self._fresh, frozen]
        return frozen

    def write_checkpoint(self, frozen: Changes) -> None:
        """It blocks, and may run on another thread."""
        cleared = dict(zip(frozen.cleared[::2], frozen.cleared[1::2], strict=True))
        self._writer.write(cleared, frozen.keys, frozen.rows)

    def end_checkpoint(self) -> None:
        rows = self._layers.pop().rows
        self.forget_leaves()
        self.checkpointed = from_plain(rows[APPLIED_KEY], Mark)
        self.checkpointed_gaps = self._frozen_gaps

    def checkpoint(self, applied: Mark) -> None:
        """Write all the changes, also those of a checkpoint that was begun and given up while it waited for space."""
        if len(self._layers) > 1:
            self.write_checkpoint(self._layers[-1])
            self.end_checkpoint()
        self.write_checkpoint(self.begin_checkpoint(applied))
        self.end_checkpoint()


def _gap_key(start: int) -> bytes:
    return _GAPS + start.to_bytes(8)


class Table(Generic[Row]):
    """The rows under one prefix, with a cache of those that were looked up. Rows are never changed in place."""

    def __init__(self, store: Store, prefix: bytes, cached_rows: int, codec: RowCodec) -> None:
        self.read_row: Callable[[Any], Row] = codec.read
        self.canonical_row = codec.canonical
        self._write_row = codec.write
        self._store = store
        self._prefix = prefix
        self._end = prefix[:-1] + bytes([prefix[-1] + 1])
        self._cached_rows = cached_rows
        self._cache: dict[bytes, Row | None] = {}

    def get(self, key: bytes) -> Row | None:
        row = self._cache.get(key, _ABSENT)
        if row is _ABSENT:
            if len(self._cache) >= self._cached_rows:
                self._cache.clear()
            plain = self._store.get(self._prefix + key)
            row = self._cache[key] = None if plain is None else self.read_row(plain)
        return row

    def __getitem__(self, key: bytes) -> Row:
        """Return a row that must exist, because another row refers to it."""
        if (row := self.get(key)) is None:
            raise KeyError(self._prefix + key)
        return row

    def put(self, key: bytes, row: Row) -> None:
        if key in self._cache:
            self._cache[key] = row
        self._store.put(self._prefix + key, self._write_row(row))

    def delete(self, key: bytes) -> None:
        if key in self._cache:
            self._cache[key] = None
        self._store.put(self._prefix + key, None)

    def clear(self, low: bytes, high: bytes) -> None:
        """Delete the rows from `low` up to `high`, at a cost that does not depend on how many there are."""
        self._cache.clear()
        self._store.clear(self._prefix + low, self._prefix + high)

    def scan(self, low: bytes = b"", high: bytes | None = None) -> Iterator[tuple[bytes, Row]]:
        end = self._end if high is None else self._prefix + high
        prefix_bytes = len(self._prefix)
        for key, plain in self._store.scan(self._prefix + low, end):
            yield key[prefix_bytes:], self.read_row(plain)

    def first(self, low: bytes = b"", high: bytes | None = None) -> tuple[bytes, Row] | None:
        return next(self.scan(low, high), None)


class Cell(Generic[Row]):
    """A table of one row, which has a default until it is first set."""

    def __init__(self, table: Table[Row], default: Row) -> None:
        self._table = table
        self._default = default

    def get(self) -> Row:
        row = self._table.get(b"")
        return self._default if row is None else row

    def set(self, row: Row) -> None:
        self._table.put(b"", row)
