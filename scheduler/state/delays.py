"""The schedule: which delayed messages wait, and how far each lane has been released.

A lane is a delay level, or 0 for exact times. A delayed batch's messages stay in the log, in order of due time. The
state has two rows for a batch, however many messages and due times it has.
"""

import heapq
import struct
from collections.abc import Container, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from mqcluster.protocol.errors import Conflict
from mqcluster.protocol.reports import LaneStatus
from mqcluster.scheduler.state.applying import applies
from mqcluster.scheduler.state.commands import Cancel, Release, ReleaseStep, Timing
from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.scheduler.state.format_constants import (
    CANCEL_MEMORY_MS,
    DEFAULT_LEVELS_MS,
    DUE_TIME_BYTES,
    ORPHANS_PER_STEP,
    ORPHANS_PER_SWEEP,
)
from mqcluster.storage.command_framing import Context
from mqcluster.storage.effects import Effect, Effects
from mqcluster.storage.queues import Extent, Queues
from mqcluster.storage.state import Store

EXACT_LANE = 0

_ORPHANS = b"1"  # in the expiry, for the next step of `drop_orphans`
_ID = struct.Struct(">Q")
_LANE = struct.Struct(">H")
_DUE = struct.Struct(">HQQ")  # lane, due time, message id
_CANCELLED = b"c"
_ALIASES = b"A"
DELAYED_BATCHES = b"r"


class DelayedBatch(NamedTuple):
    """A batch with messages that wait for their due time."""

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
    cursor: int | None  # where the next message starts in a sorted batch (see `sorted_batches`), or None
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


class LaneCounts(NamedTuple):
    """How many of a lane's messages have been released, and how many wait."""

    released: int = 0
    waiting: int = 0


class TimerAdded(Effect):
    """A batch was scheduled."""

    due_ms: int


def not_waiting() -> Conflict:
    return Conflict("the message is not waiting, so it cannot be cancelled: it has been released, or had no delay.")


class Schedule:
    """The delayed batches, by id and by due time."""

    def __init__(self, store: Store, queues: Queues, expiry: Expiry, effects: Effects) -> None:
        self._queues = queues
        self._expiry = expiry
        self._effects = effects
        self._levels = store.cell(b"slevels", tuple[int, ...], DEFAULT_LEVELS_MS)
        self._version = store.cell(b"sversion", Version, Version())
        self._lane_counts = store.table(b"o", LaneCounts)
        self._batches = store.table(DELAYED_BATCHES, DelayedBatch)  # by last id
        self._by_due = store.table(b"d", int)  # the next message of each batch -> the batch's last id
        self._cancelled = store.table(_CANCELLED, int)  # a message's id -> its due time
        self._aliases = store.table(_ALIASES, int)  # a message's id -> its id in the batch that holds a copy of it
        expiry.register(_CANCELLED, self._forget_cancel)
        expiry.register(_ALIASES, self._forget_alias)
        expiry.register(_ORPHANS, self.drop_orphans, is_long=True)
        expiry.register(DELAYED_BATCHES, partial(self.drop_orphans, as_released=True), is_long=True)

    # Questions

    @property
    def levels_ms(self) -> tuple[int, ...]:
        return self._levels.get()

    @property
    def version(self) -> Version:
        return self._version.get()

    def resolve(self, message_id: int) -> int:
        return self._aliases.get(_ID.pack(message_id)) or message_id

    def batch_of(self, message_id: int) -> DelayedBatch | None:
        for _, delayed in self._batches.scan(_ID.pack(message_id)):
            return delayed if delayed.first_id <= message_id else None
        return None

    def owed(self, key: bytes) -> DelayedBatch | None:
        return self._batches.get(key)

    def batches_from(self, message_id: int) -> Iterator[DelayedBatch]:
        return (delayed for _, delayed in self._batches.scan(_ID.pack(message_id)))

    def due_if_cancelled(self, message_id: int) -> int | None:
        return self._cancelled.get(_ID.pack(message_id))

    def cancelled_in(self, delayed: DelayedBatch) -> set[int]:
        rows = (
            self._cancelled.scan(_ID.pack(delayed.first_id), _ID.pack(delayed.last_id + 1)) if delayed.cancels else ()
        )
        return {_ID.unpack(key)[0] for key, _ in rows}

    def batches_by_due(
        self, leaving_out: Container[int] = (), after: tuple[int, int] | None = None
    ) -> Iterator[DelayedBatch]:
        """Yield the batches in the order of their next messages, from `after` a due time and id.

        It yields none whose last id is in `leaving_out`.
        """
        start = b"" if after is None else _DUE.pack(0, *after)[_LANE.size :] + b"\0"
        lanes = [key for key, counts in self._lane_counts.scan() if counts.waiting]
        heads = [((key[_LANE.size :], last) for key, last in self._lane_rows(lane, start)) for lane in lanes]
        for _, last_id in heapq.merge(*heads):
            if last_id not in leaving_out:
                yield self._batches[_ID.pack(last_id)]

    def batches_in(self, lane: int) -> Iterator[DelayedBatch]:
        """The same for one lane."""
        return (self._batches[_ID.pack(last_id)] for _, last_id in self._lane_rows(_LANE.pack(lane)))

    def lanes(self) -> list[LaneStatus]:
        levels_ms = self.levels_ms
        counts = dict.fromkeys(range(len(levels_ms) + 1), (0, 0))
        for key, (released, waiting) in self._lane_counts.scan():
            if waiting or _LANE.unpack(key)[0] in counts:
                counts[_LANE.unpack(key)[0]] = released, waiting
        lanes = []
        for lane, (released, waiting) in counts.items():
            head = next(self._lane_rows(_LANE.pack(lane)), None)
            delay_ms = levels_ms[lane - 1] if 0 < lane <= len(levels_ms) else None
            lanes.append(LaneStatus(lane or None, delay_ms, released, waiting, head and _DUE.unpack(head[0])[1]))
        return lanes

    def _lane_rows(self, lane: bytes, start: bytes = b"") -> Iterator[tuple[bytes, int]]:
        return self._by_due.scan(lane + start, lane + b"\xff")

    # Changes

    def set_levels(self, levels_ms: tuple[int, ...]) -> None:
        """Waiting messages keep their due times, and each lane is sorted by them, so none moves or is held up."""
        self._levels.set(levels_ms)

    def add(
        self,
        context: Context,
        timing: Timing,
        topic_id: int,
        queue: int,
        extent: Extent,
        count: int,
        columns_bytes: int,
    ) -> int:
        """Schedule a batch, and return its first due time."""
        lane = timing.lane
        due_ms = timing.first_due_ms
        if lane != EXACT_LANE:
            levels_ms = self.levels_ms
            lane = min(lane, len(levels_ms))
            due_ms = max(timing.received_ms, context.latest_ms) + levels_ms[lane - 1]
        delayed = DelayedBatch(
            topic_id,
            queue,
            lane,
            first_id=extent.address,
            messages=count,
            waiting=count,
            cancels=0,
            head_due_ms=due_ms,
            head_id=extent.address + (timing.first_index or 0),
            columns_bytes=columns_bytes,
            cursor=None if timing.first_index is None else count * DUE_TIME_BYTES,
            address=extent.address,
            size_bytes=extent.size_bytes,
            crc=extent.crc,
            record_address=extent.record_address,
        )
        self._save(delayed)
        self._count(lane, released=0, waiting=count)
        self._effects.append(TimerAdded(due_ms))
        return due_ms

    def relocate(self, key: bytes, extent: Extent) -> None:
        delayed = self._batches[key]
        moved = delayed._replace(address=extent.address, record_address=extent.record_address)
        self._batches.put(key, moved._replace(dropped_bytes=delayed.size_bytes - extent.size_bytes))

    def give_up(self, key: bytes, now_ms: int) -> None:
        delayed = self._batches[key]
        self._by_due.delete(delayed.due_key)
        self._save(delayed._replace(waiting=0))
        self._count(delayed.lane, released=0, waiting=-delayed.waiting)

    def alias(self, message_id: int, copy_id: int, due_ms: int) -> None:
        self._aliases.put(_ID.pack(message_id), copy_id)
        self._expiry.add(_ALIASES, _ID.pack(message_id), due_ms + CANCEL_MEMORY_MS)

    def drop_orphans(self, start: bytes, now_ms: int, *, as_released: bool = False) -> None:
        """Drop the batches of deleted topics and groups. It looks at some now, and leaves the rest to the expiry.

        A deletion by 0.1.0 goes in longer steps, `as_released`.
        """
        most = ORPHANS_PER_SWEEP if as_released else ORPHANS_PER_STEP
        rows = list(islice(self._batches.scan(start), most + 1))
        for key, delayed in rows[:most]:
            if not self._queues.exists(delayed.topic_id):
                self.give_up(key, now_ms)
        if len(rows) > most:
            table, at_ms = (DELAYED_BATCHES, now_ms) if as_released else (_ORPHANS, now_ms - 1)  # which is due at once
            self._expiry.add(table, rows[-1][0], at_ms)

    @applies
    def cancel(self, context: Context, command: Cancel) -> None:
        key = _ID.pack(command.message_id)
        if self._cancelled.get(key) is not None:
            return
        delayed = self.batch_of(command.message_id)
        if delayed is None or (command.due_ms, command.message_id) < (delayed.head_due_ms, delayed.head_id):
            raise not_waiting()
        self._cancelled.put(key, command.due_ms)
        self._expiry.add(_CANCELLED, key, context.latest_ms + CANCEL_MEMORY_MS)
        self._by_due.delete(delayed.due_key)
        self._save(delayed._replace(waiting=delayed.waiting - 1, cancels=delayed.cancels + 1))
        self._count(delayed.lane, released=0, waiting=-1)
        releases, cancels, earliest_ms = self.version
        self._version.set(Version(releases, cancels + 1, min(command.due_ms, earliest_ms or command.due_ms)))

    @applies
    def release(self, context: Context, command: Release) -> None:
        """Put batches in their queues and move the delayed batches and their lanes past them.

        The entry names the version that it was built from. So one that is repeated, or that comes after
        another release, or after a cancel that may concern it, does nothing.
        """
        releases, cancels, earliest_cancel_ms = self.version
        if command.built_from.releases != releases:
            return
        self._version.set(Version(releases + 1, cancels, None))
        if (
            command.built_from.cancels != cancels
            and earliest_cancel_ms is not None
            and earliest_cancel_ms <= command.last_due_ms
        ):
            return
        self._advance(command.steps)
        start = 0
        for batch in command.batches:
            extent = context.extent(start, batch.size_bytes, batch.crc)
            if self._queues.exists(batch.topic_id):
                self._queues.append(
                    batch.topic_id,
                    batch.queue,
                    extent,
                    batch.messages,
                    batch.columns_bytes,
                    batch.first_id,
                    context.latest_ms,
                    batch.due_ms,
                )
            start += batch.size_bytes

    def _advance(self, steps: Sequence[ReleaseStep]) -> None:
        released_by_lane: dict[int, int] = {}
        for step in steps:
            # A batch is gone if its topic is, or if this step only skips and the rest was cancelled since.
            if (delayed := self._batches.get(_ID.pack(step.last_id))) is not None:
                self._by_due.delete(delayed.due_key)
                self._save(
                    delayed._replace(
                        waiting=delayed.waiting - step.released,
                        cursor=step.cursor,
                        head_due_ms=step.head_due_ms,
                        head_id=step.head_id,
                    )
                )
                released_by_lane[delayed.lane] = released_by_lane.get(delayed.lane, 0) + step.released
        for lane, released in released_by_lane.items():
            self._count(lane, released=released, waiting=-released)
            # Nothing is left before the head. Saying so spares later scans the deleted rows.
            prefix = _LANE.pack(lane)
            head = next(self._lane_rows(prefix), None)
            self._by_due.clear(prefix, prefix + b"\xff" if head is None else head[0])

    def _save(self, delayed: DelayedBatch) -> None:
        if delayed.waiting:
            self._batches.put(_ID.pack(delayed.last_id), delayed)
            self._by_due.put(delayed.due_key, delayed.last_id)
        else:
            self._batches.delete(_ID.pack(delayed.last_id))

    def _count(self, lane: int, *, released: int, waiting: int) -> None:
        key = _LANE.pack(lane)
        before = self._lane_counts.get(key) or LaneCounts()
        self._lane_counts.put(key, LaneCounts(before.released + released, before.waiting + waiting))

    def _forget_cancel(self, key: bytes, now_ms: int) -> int | None:
        if self.batch_of(_ID.unpack(key)[0]) is not None:
            return max(now_ms, self._cancelled[key]) + CANCEL_MEMORY_MS
        self._cancelled.delete(key)
        return None

    def _forget_alias(self, key: bytes, now_ms: int) -> int | None:
        if self.batch_of(self._aliases[key]) is not None:
            return now_ms + CANCEL_MEMORY_MS
        self._aliases.delete(key)
        return None
