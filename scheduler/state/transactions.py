"""The state machine of transactions. Half messages that were sent together share one row."""

import struct
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from mqcluster.protocol.transactions import (
    AGAIN,
    COMMITTED,
    DECISION_MEMORY_MS,
    FORGOTTEN,
    PARKED,
    ROLLED_BACK,
    UNDECIDED,
)
from mqcluster.replication.commands import Context
from mqcluster.scheduler.leader.timers import schedule_batch
from mqcluster.scheduler.state.delays import Schedule
from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.storage.queues import Extent, Queues
from mqcluster.storage.state import Store

_TABLE, OPEN = b"h", b"O"
_RECENT_ROWS = 1024
_ORPHANS_PER_SWEEP = 2000
_ID = struct.Struct(">Q")


class HalfBatch(NamedTuple):
    """A batch of half messages. Each message is a transaction, whose id is the message's."""

    producer_group: str
    topic: str
    topic_id: int
    queue: int
    rule: Any  # the delay, which counts from the commit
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
    def key(self) -> bytes:
        return _ID.pack(self.first_id + len(self.states) - 1)

    @property
    def check_key(self) -> bytes:
        return self.producer_group.encode() + b"\0" + _ID.pack(self.next_check_ms) + self.key

    @property
    def next_checks_ms(self) -> tuple[int, ...]:
        return self.own_checks_ms or (self.next_check_ms,) * len(self.states)

    @property
    def is_open(self) -> bool:
        return UNDECIDED in self.states or PARKED in self.states


class Transactions:
    def __init__(self, store: Store, queues: Queues, schedule: Schedule, expiry: Expiry) -> None:
        self.on_check_due: Callable[[str, int], None] = lambda producer_group, due_ms: None
        self._queues, self._schedule, self._expiry = queues, schedule, expiry
        self._rows = store.table(_TABLE)  # by last id
        self._by_check = store.table(b"H")  # rows with an undecided message, by producer group and next check
        self._open = store.table(OPEN)  # rows with an undecided or parked one
        self._recent: dict[int, bytes] = {}  # first id -> key, which spares most decisions a scan
        expiry.register(_TABLE, self._forget)
        expiry.register(OPEN, self.drop_orphans)

    def find(self, transaction_id: int) -> HalfBatch | None:
        if (key := self._recent.pop(transaction_id, None)) is not None and (found := self._rows.get(key)):
            return HalfBatch(*found)
        row = self._rows.first(_ID.pack(transaction_id))
        halves = None if row is None else HalfBatch(*row[1])
        return halves if halves is not None and halves.first_id <= transaction_id else None

    def by_next_check(self, producer_group: str, from_ms: int = 0) -> Iterator[HalfBatch]:
        name = producer_group.encode()
        keys = self._by_check.scan(name + b"\0" + _ID.pack(from_ms), name + b"\1")
        return (HalfBatch(*self._rows.get(key[-_ID.size :])) for key, _ in keys)

    def open_from(self, transaction_id: int) -> Iterator[HalfBatch]:
        return (HalfBatch(*self._rows.get(key)) for key, _ in self._open.scan(_ID.pack(transaction_id)))

    def owed(self, key: bytes) -> HalfBatch | None:
        row = self._rows.get(key)
        return halves if row is not None and (halves := HalfBatch(*row)).is_open else None

    def relocate(self, key: bytes, extent: Extent) -> None:
        halves = HalfBatch(*self._rows.get(key))
        moved = halves._replace(address=extent.address, record_address=extent.record_address)
        self._rows.put(key, tuple(moved._replace(moved_bytes=extent.address - halves.first_id)))

    def give_up(self, key: bytes, now_ms: int) -> None:
        halves = HalfBatch(*self._rows.get(key))
        self._save(now_ms, halves, _orphaned(halves))

    def begin(self, context: Context, halves: HalfBatch) -> None:
        self._save(context.latest_ms, None, halves)
        if len(self._recent) >= _RECENT_ROWS:
            self._recent.clear()
        self._recent[halves.first_id] = halves.key

    def drop_orphans(self, start: bytes, now_ms: int) -> None:
        """Roll back the transactions of deleted topics. It looks at some now, and leaves the rest to the expiry."""
        keys = [key for key, _ in islice(self._open.scan(start), _ORPHANS_PER_SWEEP + 1)]
        for key in keys[:_ORPHANS_PER_SWEEP]:
            if not self._queues.exists(HalfBatch(*self._rows.get(key)).topic_id):
                self.give_up(key, now_ms)
        if len(keys) > _ORPHANS_PER_SWEEP:
            self._expiry.add(OPEN, keys[-1], now_ms)

    def decide(self, context: Context, interval_ms: int, max_checks: int, changes: Any) -> Any:
        """Change transactions, a row at a time. Return each row's states afterwards.

        A change is (the row's last id, commits, their copy, rollbacks, unknowns, resumes), by place in the row.
        The first decision stands. A copy that includes a message decided meanwhile is of no use, so then
        nothing in that row changes, and the leader builds it again.
        """
        results: list[bytes | int] = []
        start = 0
        for last_id, commits, copy, rollbacks, unknowns, resumes in changes:
            row = self._rows.get(_ID.pack(last_id))
            halves = None if row is None else HalfBatch(*row)
            if halves is None:
                results.append(FORGOTTEN)
            elif not self._queues.exists(halves.topic_id):
                self._save(context.latest_ms, halves, changed := _orphaned(halves))
                results.append(changed.states)
            elif any(halves.states[place] not in (UNDECIDED, PARKED) for place in commits):
                results.append(AGAIN)
            else:
                if commits:
                    self._publish(context, halves, commits, start, copy)
                changed = _decided(halves, commits, rollbacks)
                changed = _checked(changed, unknowns, max_checks, context.earliest_ms + interval_ms)
                changed = _rescheduled(_resumed(changed, resumes, context.earliest_ms))
                self._save(context.latest_ms, halves, changed)
                results.append(changed.states)
            start += copy[1] if copy else 0
        return tuple(results)

    def _publish(self, context: Context, halves: HalfBatch, commits: Any, start: int, copy: Any) -> None:
        count, (columns_bytes, size_bytes, crc, timing) = len(commits), copy
        extent, place = context.extent(start, size_bytes, crc), (halves.topic_id, halves.queue)
        if timing is None:
            self._queues.append(*place, extent, count, columns_bytes, halves.first_id, context.latest_ms)
        else:
            _, due_ms = schedule_batch(self._schedule, context, timing, place, extent, count, columns_bytes)
            for copy_id, index in enumerate(commits, extent.address):
                self._schedule.alias(halves.first_id + index, copy_id, due_ms)

    def _save(self, now_ms: int, before: HalfBatch | None, after: HalfBatch) -> None:
        if before == after:
            return
        self._rows.put(after.key, tuple(after))
        if before is not None and UNDECIDED in before.states:
            self._by_check.delete(before.check_key)
        if UNDECIDED in after.states:
            self._by_check.put(after.check_key, True)
            self.on_check_due(after.producer_group, after.next_check_ms)
        if before is None:
            self._open.put(after.key, True)
        elif not after.is_open:
            self._open.delete(after.key)
            self._expiry.add(_TABLE, after.key, now_ms + DECISION_MEMORY_MS)

    def _forget(self, key: bytes, now_ms: int) -> None:
        self._rows.delete(key)


def _decided(halves: HalfBatch, commits: Any, rollbacks: Any) -> HalfBatch:
    states = bytearray(halves.states)
    for places, decision in ((commits, COMMITTED), (rollbacks, ROLLED_BACK)):
        for place in places:
            if states[place] in (UNDECIDED, PARKED):
                states[place] = decision
    return halves._replace(states=bytes(states))


def _orphaned(halves: HalfBatch) -> HalfBatch:
    return _decided(halves, (), range(len(halves.states)))


def _checked(halves: HalfBatch, unknowns: Any, max_checks: int, next_check_ms: int) -> HalfBatch:
    """Count answers of "unknown". Each names the count that it saw, so a repeated one is not counted."""
    if not unknowns:
        return halves
    states, checks, times_ms = bytearray(halves.states), bytearray(halves.checks), list(halves.next_checks_ms)
    for place, seen in unknowns:
        if states[place] == UNDECIDED and checks[place] == seen:
            checks[place], times_ms[place] = seen + 1, next_check_ms
            states[place] = PARKED if checks[place] >= max_checks else UNDECIDED
    return halves._replace(states=bytes(states), checks=bytes(checks), own_checks_ms=tuple(times_ms))


def _resumed(halves: HalfBatch, resumes: Any, now_ms: int) -> HalfBatch:
    if not resumes:
        return halves
    states, checks, times_ms = bytearray(halves.states), bytearray(halves.checks), list(halves.next_checks_ms)
    for place in resumes:
        if states[place] == PARKED:
            states[place], checks[place], times_ms[place] = UNDECIDED, 0, now_ms
    return halves._replace(states=bytes(states), checks=bytes(checks), own_checks_ms=tuple(times_ms))


def _rescheduled(halves: HalfBatch) -> HalfBatch:
    if not halves.own_checks_ms:
        return halves
    times_ms = {ms for ms, state in zip(halves.own_checks_ms, halves.states, strict=True) if state == UNDECIDED}
    own_checks_ms = halves.own_checks_ms if len(times_ms) > 1 else ()
    return halves._replace(next_check_ms=min(times_ms, default=halves.next_check_ms), own_checks_ms=own_checks_ms)
