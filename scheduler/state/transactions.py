"""The state machine of transactions. Half messages that were sent together share one row."""

import struct
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

from mqcluster.protocol.transactions import COMMITTED, PARKED, ROLLED_BACK, UNDECIDED
from mqcluster.scheduler.state.applying import applies
from mqcluster.scheduler.state.commands import (
    ChangeResult,
    CommittedCopy,
    Decide,
    DelayRule,
    HalfBatchChange,
    UnknownAnswer,
)
from mqcluster.scheduler.state.delays import Schedule
from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.scheduler.state.format_constants import DECISION_MEMORY_MS, ORPHANS_PER_STEP, ORPHANS_PER_SWEEP
from mqcluster.storage.command_framing import Context
from mqcluster.storage.effects import Effect, Effects
from mqcluster.storage.queues import Extent, Queues
from mqcluster.storage.state import Store

_TABLE = b"h"
OPEN = b"O"
_RECENT_ROWS = 1024
_ORPHANS = b"2"  # in the expiry, for the next step of `drop_orphans`
_ID = struct.Struct(">Q")


class HalfBatch(NamedTuple):
    """A batch of half messages. Each message is a transaction, whose id is the message's."""

    producer_group: str
    topic: str
    topic_id: int
    queue: int
    rule: DelayRule | None  # the delay, which counts from the commit
    stored_ms: int
    next_check_ms: int  # the earliest among its undecided messages
    states: bytes
    checks: bytes  # how many checks each has answered with "unknown"
    columns_bytes: int
    address: int
    size_bytes: int
    crc: int
    record_address: int
    own_checks_ms: tuple[int, ...] = ()  # each one's next check, once they may differ
    moved_bytes: int = 0  # how far retention has carried it forward

    @property
    def first_id(self) -> int:
        return self.address - self.moved_bytes

    @property
    def extent(self) -> Extent:
        return Extent(self.address, self.size_bytes, self.crc, self.record_address)

    @property
    def last_id(self) -> int:
        return self.first_id + len(self.states) - 1

    @property
    def key(self) -> bytes:
        return _ID.pack(self.last_id)

    @property
    def check_key(self) -> bytes:
        return self.producer_group.encode() + b"\0" + _ID.pack(self.next_check_ms) + self.key

    @property
    def next_checks_ms(self) -> tuple[int, ...]:
        return self.own_checks_ms or (self.next_check_ms,) * len(self.states)

    @property
    def is_open(self) -> bool:
        return UNDECIDED in self.states or PARKED in self.states


class CheckScheduled(Effect):
    """A producer group has a transaction that is to be checked at this time."""

    producer_group: str
    due_ms: int


class Transactions:
    """The half batches, from their send until an hour after their last decision."""

    def __init__(self, store: Store, queues: Queues, schedule: Schedule, expiry: Expiry, effects: Effects) -> None:
        self._effects = effects
        self._queues = queues
        self._schedule = schedule
        self._expiry = expiry
        self._rows = store.table(_TABLE, HalfBatch)  # by last id
        self._by_check = store.table(b"H", bool)  # rows with an undecided message, by producer group and next check
        self._open = store.table(OPEN, bool)  # rows with an undecided or parked one
        self._recent: dict[int, bytes] = {}  # first id -> key, which spares most decisions a scan
        expiry.register(_TABLE, self._forget)
        expiry.register(_ORPHANS, self.drop_orphans, is_long=True)
        expiry.register(OPEN, partial(self.drop_orphans, as_released=True), is_long=True)

    def find(self, transaction_id: int) -> HalfBatch | None:
        if (key := self._recent.pop(transaction_id, None)) is not None and (found := self._rows.get(key)):
            return found
        for _, half_batch in self._rows.scan(_ID.pack(transaction_id)):
            return half_batch if half_batch.first_id <= transaction_id else None
        return None

    def by_next_check(self, producer_group: str, from_ms: int = 0) -> Iterator[HalfBatch]:
        name = producer_group.encode()
        keys = self._by_check.scan(name + b"\0" + _ID.pack(from_ms), name + b"\1")
        return (self._rows[key[-_ID.size :]] for key, _ in keys)

    def open_from(self, transaction_id: int) -> Iterator[HalfBatch]:
        return (self._rows[key] for key, _ in self._open.scan(_ID.pack(transaction_id)))

    def owed(self, key: bytes) -> HalfBatch | None:
        half_batch = self._rows.get(key)
        return half_batch if half_batch is not None and half_batch.is_open else None

    def relocate(self, key: bytes, extent: Extent) -> None:
        half_batch = self._rows[key]
        moved = half_batch._replace(address=extent.address, record_address=extent.record_address)
        self._rows.put(key, moved._replace(moved_bytes=extent.address - half_batch.first_id))

    def give_up(self, key: bytes, now_ms: int) -> None:
        half_batch = self._rows[key]
        self._save(now_ms, half_batch, _orphaned(half_batch))

    def begin(self, context: Context, half_batch: HalfBatch) -> None:
        self._save(context.latest_ms, None, half_batch)
        if len(self._recent) >= _RECENT_ROWS:
            self._recent.clear()
        self._recent[half_batch.first_id] = half_batch.key

    def drop_orphans(self, start: bytes, now_ms: int, *, as_released: bool = False) -> None:
        """Roll back the transactions of deleted topics. It looks at some now, and leaves the rest to the expiry.

        A deletion by 0.1.0 goes in longer steps, `as_released`.
        """
        most = ORPHANS_PER_SWEEP if as_released else ORPHANS_PER_STEP
        keys = [key for key, _ in islice(self._open.scan(start), most + 1)]
        for key in keys[:most]:
            if not self._queues.exists(self._rows[key].topic_id):
                self.give_up(key, now_ms)
        if len(keys) > most:
            table, at_ms = (OPEN, now_ms) if as_released else (_ORPHANS, now_ms - 1)  # which is due at once
            self._expiry.add(table, keys[-1], at_ms)

    @applies
    def decide(self, context: Context, command: Decide) -> tuple[ChangeResult, ...]:
        results = []
        start = 0
        for change in command.changes:
            results.append(self._change(context, command, change, start))
            if change.copy is not None:
                start += change.copy.size_bytes
        return tuple(results)

    def _change(self, context: Context, command: Decide, change: HalfBatchChange, start: int) -> ChangeResult:
        """The first decision stands. A copy that includes a message that was decided meanwhile is of no use."""
        half_batch = self._rows.get(_ID.pack(change.last_id))
        if half_batch is None:
            return ChangeResult(states=None)
        if not self._queues.exists(half_batch.topic_id):
            changed = _orphaned(half_batch)
        elif any(half_batch.states[index] not in (UNDECIDED, PARKED) for index in change.commits):
            return ChangeResult(half_batch.states, is_stale=True)
        else:
            if change.copy is not None:
                self._publish(context, half_batch, change.commits, start, change.copy)
            changed = _decided(half_batch, change.commits, change.rollbacks)
            changed = _checked(changed, change.unknowns, command.max_checks, context.earliest_ms + command.interval_ms)
            changed = _rescheduled(_resumed(changed, change.resumes, context.earliest_ms))
        self._save(context.latest_ms, half_batch, changed)
        return ChangeResult(changed.states)

    def _publish(
        self, context: Context, half_batch: HalfBatch, commits: Sequence[int], start: int, copy: CommittedCopy
    ) -> None:
        extent = context.extent(start, copy.size_bytes, copy.crc)
        if copy.timing is None:
            self._queues.append(
                half_batch.topic_id,
                half_batch.queue,
                extent,
                len(commits),
                copy.columns_bytes,
                half_batch.first_id,
                context.latest_ms,
            )
        else:
            due_ms = self._schedule.add(
                context, copy.timing, half_batch.topic_id, half_batch.queue, extent, len(commits), copy.columns_bytes
            )
            for copy_id, index in enumerate(commits, extent.address):
                self._schedule.alias(half_batch.first_id + index, copy_id, due_ms)

    def _save(self, now_ms: int, before: HalfBatch | None, after: HalfBatch) -> None:
        if before == after:
            return
        self._rows.put(after.key, after)
        if before is not None and UNDECIDED in before.states:
            self._by_check.delete(before.check_key)
        if UNDECIDED in after.states:
            self._by_check.put(after.check_key, True)
            self._effects.append(CheckScheduled(after.producer_group, after.next_check_ms))
        if before is None:
            self._open.put(after.key, True)
        elif not after.is_open:
            self._open.delete(after.key)
            self._expiry.add(_TABLE, after.key, now_ms + DECISION_MEMORY_MS)

    def _forget(self, key: bytes, now_ms: int) -> None:
        self._rows.delete(key)


def _decided(half_batch: HalfBatch, commits: Sequence[int], rollbacks: Sequence[int]) -> HalfBatch:
    states = bytearray(half_batch.states)
    for indexes, decision in ((commits, COMMITTED), (rollbacks, ROLLED_BACK)):
        for index in indexes:
            if states[index] in (UNDECIDED, PARKED):
                states[index] = decision
    return half_batch._replace(states=bytes(states))


def _orphaned(half_batch: HalfBatch) -> HalfBatch:
    return _decided(half_batch, (), range(len(half_batch.states)))


def _checked(
    half_batch: HalfBatch, unknowns: Sequence[UnknownAnswer], max_checks: int, next_check_ms: int
) -> HalfBatch:
    """Count answers of "unknown". Each names the count that it saw, so a repeated one is not counted."""
    if not unknowns:
        return half_batch
    states = bytearray(half_batch.states)
    checks = bytearray(half_batch.checks)
    times_ms = list(half_batch.next_checks_ms)
    for answer in unknowns:
        index = answer.index
        if states[index] == UNDECIDED and checks[index] == answer.checks_seen:
            checks[index] = answer.checks_seen + 1
            times_ms[index] = next_check_ms
            states[index] = PARKED if checks[index] >= max_checks else UNDECIDED
    return half_batch._replace(states=bytes(states), checks=bytes(checks), own_checks_ms=tuple(times_ms))


def _resumed(half_batch: HalfBatch, resumes: Sequence[int], now_ms: int) -> HalfBatch:
    if not resumes:
        return half_batch
    states = bytearray(half_batch.states)
    checks = bytearray(half_batch.checks)
    times_ms = list(half_batch.next_checks_ms)
    for index in resumes:
        if states[index] == PARKED:
            states[index] = UNDECIDED
            checks[index] = 0
            times_ms[index] = now_ms
    return half_batch._replace(states=bytes(states), checks=bytes(checks), own_checks_ms=tuple(times_ms))


def _rescheduled(half_batch: HalfBatch) -> HalfBatch:
    if not half_batch.own_checks_ms:
        return half_batch
    times_ms = {ms for ms, state in zip(half_batch.own_checks_ms, half_batch.states, strict=True) if state == UNDECIDED}
    own_checks_ms = half_batch.own_checks_ms if len(times_ms) > 1 else ()
    return half_batch._replace(
        next_check_ms=min(times_ms, default=half_batch.next_check_ms), own_checks_ms=own_checks_ms
    )
