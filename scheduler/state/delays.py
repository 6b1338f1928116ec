"""The schedule: which delayed messages wait, and how far each lane has been released.

A lane is a delay level, or 0 for exact times. A run is one delayed batch, whose messages stay in the
log in order of due time. The state has two rows for a run, however many messages and due times it has.
"""

import heapq
import struct
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from mqcluster.protocol.errors import Conflict
from mqcluster.protocol.reports import LaneStatus
from mqcluster.protocol.util.times import parse_levels_ms
from mqcluster.replication.commands import Context
from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.storage.queues import Extent, Queues
from mqcluster.storage.state import Store

EXACT_LANE = 0
DEFAULT_LEVELS_MS = parse_levels_ms("1s 5s 10s 30s 1m 2m 3m 4m 5m 6m 7m 8m 9m 10m 20m 30m 1h 2h")
CANCEL_MEMORY_MS = 3_600_000

_ID = struct.Struct(">Q")
_LANE = struct.Struct(">H")
_DUE = struct.Struct(">HQQ")  # lane, due time, message id
_CANCELLED, _ALIASES, RUNS = b"c", b"A", b"r"
_ORPHANS_PER_SWEEP = 2000


class DelayedBatch(NamedTuple):
    topic_id: int
    queue: int
    lane: int
    first_id: int
    messages: int
    waiting: int  # neither released nor cancelled
    cancels: int
    head_due_ms: int  # the next message, by (due time, id)
    head_id: int
    columns_bytes: int  # of a batch with one due time
    cursor: int | None  # where the next message starts in a sorted run (see `runs`); None for such a batch
    address: int
    size_bytes: int
    crc: int
    record_address: int
    dropped_bytes: int = 0  # the released messages that a move left out. Cursors and the size still count them

    @property
    def extent(self) -> Extent:
        return Extent(self.address, self.size_bytes - self.dropped_bytes, self.crc, self.record_address)

    @property
    def last_id(self) -> int:
        return self.first_id + self.messages - 1

    @property
    def due_key(self) -> bytes:
        return _DUE.pack(self.lane, self.head_due_ms, self.head_id)


class Version(NamedTuple):
    """The state that a release was built from."""

    releases: int = 0
    cancels: int = 0
    earliest_cancel_ms: int | None = None  # among the cancels since the last release


def not_waiting() -> Conflict:
    return Conflict("the message is not waiting, so it cannot be cancelled: it has been released, or had no delay.")


class Schedule:
    def __init__(self, store: Store, queues: Queues, expiry: Expiry) -> None:
        self.on_added: Callable[[int], None] = lambda due_ms: None
        self._queues, self._expiry = queues, expiry
        self._settings = store.table(b"s")
        self._offsets = store.table(b"o")  # the offset table: lane -> (released, waiting)
        self._runs = store.table(RUNS)  # last id -> Run
        self._by_due = store.table(b"d")  # the head of each run -> its last id
        self._cancelled = store.table(_CANCELLED)
        self._aliases = store.table(_ALIASES)  # a message's id -> its id in the run that holds a copy of it
        expiry.register(_CANCELLED, self._forget_cancel)
        expiry.register(_ALIASES, self._forget_alias)
        expiry.register(RUNS, self.drop_orphans)

    # Questions

    @property
    def levels_ms(self) -> tuple[int, ...]:
        return self._settings.get(b"levels") or DEFAULT_LEVELS_MS

    @property
    def version(self) -> Version:
        return Version(*self._settings.get(b"version") or ())

    def resolve(self, message_id: int) -> int:
        return self._aliases.get(_ID.pack(message_id)) or message_id

    def run_of(self, message_id: int) -> DelayedBatch | None:
        row = self._runs.first(_ID.pack(message_id))
        run = None if row is None else DelayedBatch(*row[1])
        return run if run is not None and run.first_id <= message_id else None

    def owed(self, key: bytes) -> DelayedBatch | None:
        row = self._runs.get(key)
        return None if row is None else DelayedBatch(*row)

    def runs_from(self, message_id: int) -> Iterator[DelayedBatch]:
        return (DelayedBatch(*row) for _, row in self._runs.scan(_ID.pack(message_id)))

    def due_if_cancelled(self, message_id: int) -> int | None:
        due_ms: int | None = self._cancelled.get(_ID.pack(message_id))
        return due_ms

    def cancelled_in(self, run: DelayedBatch) -> set[int]:
        rows = self._cancelled.scan(_ID.pack(run.first_id), _ID.pack(run.last_id + 1)) if run.cancels else ()
        return {_ID.unpack(key)[0] for key, _ in rows}

    def runs_by_due(self) -> Iterator[DelayedBatch]:
        """Yield every run, in the order of its next message."""
        lanes = [key for key, (_, waiting) in self._offsets.scan() if waiting]
        heads = [((key[_LANE.size :], last) for key, last in self._lane_rows(lane)) for lane in lanes]
        for _, last_id in heapq.merge(*heads):
            yield DelayedBatch(*self._runs.get(_ID.pack(last_id)))

    def runs_in(self, lane: int) -> Iterator[DelayedBatch]:
        """The same for one lane."""
        return (DelayedBatch(*self._runs.get(_ID.pack(last_id))) for _, last_id in self._lane_rows(_LANE.pack(lane)))

    def lanes(self) -> list[LaneStatus]:
        levels_ms = self.levels_ms
        counts = dict.fromkeys(range(len(levels_ms) + 1), (0, 0))
        for key, (released, waiting) in self._offsets.scan():
            if waiting or _LANE.unpack(key)[0] in counts:
                counts[_LANE.unpack(key)[0]] = released, waiting
        lanes = []
        for lane, (released, waiting) in counts.items():
            head = next(self._lane_rows(_LANE.pack(lane)), None)
            delay_ms = levels_ms[lane - 1] if 0 < lane <= len(levels_ms) else None
            lanes.append(LaneStatus(lane or None, delay_ms, released, waiting, head and _DUE.unpack(head[0])[1]))
        return lanes

    def _lane_rows(self, lane: bytes) -> Iterator[tuple[bytes, Any]]:
        return self._by_due.scan(lane, lane + b"\xff")

    # Changes

    def set_levels(self, context: Context, levels_ms: tuple[int, ...]) -> None:
        """Waiting messages keep their due times, and each lane is sorted by them, so none moves or is held up."""
        self._settings.put(b"levels", levels_ms)

    def add(self, run: DelayedBatch) -> None:
        self._save(run)
        self._count(run.lane, released=0, waiting=run.messages)
        self.on_added(run.head_due_ms)

    def relocate(self, key: bytes, extent: Extent) -> None:
        run = DelayedBatch(*self._runs.get(key))
        moved = run._replace(address=extent.address, record_address=extent.record_address)
        self._runs.put(key, tuple(moved._replace(dropped_bytes=run.size_bytes - extent.size_bytes)))

    def give_up(self, key: bytes, now_ms: int) -> None:
        run = DelayedBatch(*self._runs.get(key))
        self._by_due.delete(run.due_key)
        self._save(run._replace(waiting=0))
        self._count(run.lane, released=0, waiting=-run.waiting)

    def alias(self, message_id: int, copy_id: int, due_ms: int) -> None:
        self._aliases.put(_ID.pack(message_id), copy_id)
        self._expiry.add(_ALIASES, _ID.pack(message_id), due_ms + CANCEL_MEMORY_MS)

    def drop_orphans(self, start: bytes, now_ms: int) -> None:
        """Drop the runs of deleted topics and groups. It looks at some now, and leaves the rest to the expiry."""
        rows = list(islice(self._runs.scan(start), _ORPHANS_PER_SWEEP + 1))
        for key, row in rows[:_ORPHANS_PER_SWEEP]:
            if not self._queues.exists(DelayedBatch(*row).topic_id):
                self.give_up(key, now_ms)
        if len(rows) > _ORPHANS_PER_SWEEP:
            self._expiry.add(RUNS, rows[-1][0], now_ms)

    def cancel(self, context: Context, message_id: int, due_ms: int) -> None:
        """Cancel a message. The leader has read its due time, which never changes, from the log."""
        key = _ID.pack(message_id)
        if self._cancelled.get(key) is not None:
            return
        run = self.run_of(message_id)
        if run is None or (due_ms, message_id) < (run.head_due_ms, run.head_id):
            raise not_waiting()
        self._cancelled.put(key, due_ms)
        self._expiry.add(_CANCELLED, key, context.latest_ms + CANCEL_MEMORY_MS)
        self._by_due.delete(run.due_key)
        self._save(run._replace(waiting=run.waiting - 1, cancels=run.cancels + 1))
        self._count(run.lane, released=0, waiting=-1)
        releases, cancels, earliest_ms = self.version
        self._settings.put(b"version", (releases, cancels + 1, min(due_ms, earliest_ms or due_ms)))

    def release(self, context: Context, built_from: Any, last_due_ms: int, steps: Any, batches: Any) -> None:
        """Put batches in their queues and move their runs and lanes past them.

        The entry names the version that it was built from. So one that is repeated, or that comes after
        another release, or after a cancel that may concern it, does nothing.
        """
        releases, cancels, earliest_cancel_ms = self.version
        if built_from[0] != releases:
            return
        self._settings.put(b"version", (releases + 1, cancels, None))
        if built_from[1] != cancels and earliest_cancel_ms is not None and earliest_cancel_ms <= last_due_ms:
            return
        self._advance(steps)
        start = 0
        for topic_id, queue, count, columns_bytes, size_bytes, crc, first_id, due_ms in batches:
            extent = context.extent(start, size_bytes, crc)
            if self._queues.exists(topic_id):
                self._queues.append(topic_id, queue, extent, count, columns_bytes, first_id, context.latest_ms, due_ms)
            start += size_bytes

    def _advance(self, steps: Any) -> None:
        released_by_lane: dict[int, int] = {}
        for last_id, released, cursor, head_due_ms, head_id in steps:
            # A run is gone if its topic is, or if this step only skips and the rest was cancelled since.
            if (row := self._runs.get(_ID.pack(last_id))) is not None:
                run = DelayedBatch(*row)
                self._by_due.delete(run.due_key)
                waiting = run.waiting - released
                self._save(run._replace(waiting=waiting, cursor=cursor, head_due_ms=head_due_ms, head_id=head_id))
                released_by_lane[run.lane] = released_by_lane.get(run.lane, 0) + released
        for lane, released in released_by_lane.items():
            self._count(lane, released=released, waiting=-released)
            # Nothing is left before the head. Saying so spares later scans the deleted rows.
            prefix = _LANE.pack(lane)
            head = next(self._lane_rows(prefix), None)
            self._by_due.clear(prefix, prefix + b"\xff" if head is None else head[0])

    def _save(self, run: DelayedBatch) -> None:
        if run.waiting:
            self._runs.put(_ID.pack(run.last_id), tuple(run))
            self._by_due.put(run.due_key, run.last_id)
        else:
            self._runs.delete(_ID.pack(run.last_id))

    def _count(self, lane: int, *, released: int, waiting: int) -> None:
        key = _LANE.pack(lane)
        released_before, waiting_before = self._offsets.get(key) or (0, 0)
        self._offsets.put(key, (released_before + released, waiting_before + waiting))

    def _forget_cancel(self, key: bytes, now_ms: int) -> int | None:
        if self.run_of(_ID.unpack(key)[0]) is not None:
            return max(now_ms, int(self._cancelled.get(key))) + CANCEL_MEMORY_MS
        self._cancelled.delete(key)
        return None

    def _forget_alias(self, key: bytes, now_ms: int) -> int | None:
        if self.run_of(self._aliases.get(key)) is not None:
            return now_ms + CANCEL_MEMORY_MS
        self._aliases.delete(key)
        return None
