"""The leader's side of transactions: taking decisions, and checking back on those that never come.

Producers ask for checks by long poll. So none is made, or counted, while no producer is there.
"""

import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import trio

from mqcluster.protocol.batch import NO_COLUMNS
from mqcluster.protocol.codec import Buffer, checksum
from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.requests.transactions import HalfBatchHeader, Verdict
from mqcluster.protocol.transactions import (
    COMMITTED,
    ENDED,
    FORGOTTEN,
    LOCAL_WORK_MS,
    NOT_DUE,
    PARKED,
    RESUME,
    ROLL_BACK_IF_ENDED,
    ROLLED_BACK,
    UNDECIDED,
    UNKNOWN,
)
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import Alarm
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.leadership import Proposals
from mqcluster.replication.log_reader import LogReader
from mqcluster.scheduler.leader.timers import Timers, fix_timing
from mqcluster.scheduler.state.commands import CommittedCopy, Decide, HalfBatchChange, UnknownAnswer
from mqcluster.scheduler.state.transactions import HalfBatch, Transactions
from mqcluster.storage.queues import read_extents
from mqcluster.storage.segments import Segments

_PAGE_MESSAGES = 256
_PAGE_BYTES = MIB
_LONGEST_SLEEP_S = 1.0
# With a short interval, a busy producer must not lose what it was given before it can answer.
_SHORTEST_LEASE_S = 5.0
_REMEMBERED_GROUPS = 4096
_REMEMBERED_ENDS = 65_536
_MOST_CHECKS = 255
_NEVER_MS = 2**63
# Of two verdicts on one transaction in a request, the later counts only if it weighs more.
_WEIGHTS = {ENDED: 0, UNKNOWN: 1, RESUME: 2, ROLL_BACK_IF_ENDED: 3, COMMITTED: 4, ROLLED_BACK: 4}


class CheckPolicy(NamedTuple):
    """When an undecided transaction is checked, and how often before it is parked."""

    first_ms: int
    interval_ms: int
    max_checks: int


class CheckLease(NamedTuple):
    """A half batch that a producer is checking. It is given to no other until it is answered or the time is up."""

    until: float
    checker: Hashable
    producer_group: str
    leased_ms: int  # it covers the checks that were due by then


Allowed = Callable[[str], bool]  # whether the caller may see a topic's transactions
Verdicts = dict[int, Verdict]  # by transaction id, or by index in a half batch


class BackCheck:
    """Proposes verdicts, and leases to producers the transactions that are due for a check."""

    def __init__(
        self,
        proposals: Proposals,
        reader: LogReader,
        group_time: GroupTime,
        transactions: Transactions,
        timers: Timers,
        policy: CheckPolicy,
    ) -> None:
        self._proposals = proposals
        self._reader = reader
        self._time = group_time
        self._transactions = transactions
        self._timers = timers
        self._policy = policy
        self._leases: dict[bytes, CheckLease] = {}
        self._alarms: dict[str, set[Alarm]] = {}
        # No check of a group is due before its floor. Scans start there, past the rows deleted since a checkpoint.
        self._floors_ms: dict[str, int] = {}
        # The transactions whose local work has ended undecided. Forgetting one only puts its rollback off.
        self._ended: OrderedDict[int, None] = OrderedDict()

    async def decide(self, verdicts: Sequence[Verdict]) -> list[int]:
        """Return each transaction's state after its verdict."""
        pending: Verdicts = {}
        for verdict in verdicts:
            if verdict.action not in _WEIGHTS:
                raise ProtocolError(f"{verdict.action} is not a verdict")
            if verdict.action == ENDED:
                self._note_end(verdict.transaction_id)
            earlier = pending.get(verdict.transaction_id)
            if earlier is None or _WEIGHTS[verdict.action] > _WEIGHTS[earlier.action]:
                pending[verdict.transaction_id] = verdict
        states: dict[int, int] = {}
        put_off = self._put_off_rollbacks(pending)
        await self._decide_all(pending, states, self._policy)
        await self._decide_all(
            put_off, states, self._policy._replace(interval_ms=LOCAL_WORK_MS, max_checks=_MOST_CHECKS)
        )
        return [states[verdict.transaction_id] for verdict in verdicts]

    def _note_end(self, transaction_id: int) -> None:
        self._ended[transaction_id] = None
        if len(self._ended) > _REMEMBERED_ENDS:
            self._ended.popitem(last=False)

    def _put_off_rollbacks(self, pending: Verdicts) -> Verdicts:
        """Resolve each `ROLL_BACK_IF_ENDED`. Take out those that may yet be committed, and return them as unknowns."""
        put_off: Verdicts = {}
        for transaction_id in [key for key, verdict in pending.items() if verdict.action == ROLL_BACK_IF_ENDED]:
            half_batch = self._transactions.find(transaction_id)
            if half_batch is None or transaction_id in self._ended or self._has_had_its_time(half_batch):
                pending[transaction_id] = Verdict(transaction_id, ROLLED_BACK, 0)
            else:
                del pending[transaction_id]
                checks_seen = half_batch.checks[transaction_id - half_batch.first_id]
                put_off[transaction_id] = Verdict(transaction_id, UNKNOWN, checks_seen)
        return put_off

    def _has_had_its_time(self, half_batch: HalfBatch) -> bool:
        return half_batch.stored_ms + LOCAL_WORK_MS <= self._time.earliest_ms()

    async def _decide_all(self, pending: Verdicts, states: dict[int, int], policy: CheckPolicy) -> None:
        while pending := {key: verdict for key, verdict in pending.items() if key not in states}:
            await self._decide_some(pending, states, policy)

    async def _decide_some(self, pending: Verdicts, states: dict[int, int], policy: CheckPolicy) -> None:
        rows: list[tuple[HalfBatch, Verdicts]] = []
        size_bytes = 0
        half_batch = None
        for transaction_id in sorted(pending)[: Decide.bound.items]:
            if half_batch is None or transaction_id >= half_batch.first_id + len(half_batch.states):
                if size_bytes >= _PAGE_BYTES:
                    break
                if (half_batch := self._transactions.find(transaction_id)) is None:
                    states[transaction_id] = FORGOTTEN
                    continue
                by_index: Verdicts = {}
                rows.append((half_batch, by_index))
                size_bytes += half_batch.size_bytes
            by_index[transaction_id - half_batch.first_id] = pending[transaction_id]
        if not rows:
            return
        changes, payloads = zip(*await self._build(rows), strict=True)
        dues_ms = [change.copy.timing.first_due_ms for change in changes if change.copy and change.copy.timing]
        with self._timers.holding_back(dues_ms):
            command = Decide(policy.interval_ms, policy.max_checks, changes)
            results = await self._proposals.execute(command, b"".join(payloads))
        for (half_batch, verdicts), result in zip(rows, results, strict=True):
            if not result.is_stale:
                for index in verdicts:
                    states[half_batch.first_id + index] = FORGOTTEN if result.states is None else result.states[index]

    async def _build(self, rows: list[tuple[HalfBatch, Verdicts]]) -> list[tuple[HalfBatchChange, Buffer]]:
        """Only a commit reads its batch. Large ones are taken apart on a thread."""
        now_ms = self._time.latest_ms()
        extents = [half_batch.extent for half_batch, verdicts in rows if _commits(half_batch, verdicts)]

        def build(segments: Segments) -> list[tuple[HalfBatchChange, Buffer]]:
            stored = dict(zip(extents, read_extents(segments, extents), strict=True))
            return [self._change(batch, verdicts, stored.get(batch.extent, b""), now_ms) for batch, verdicts in rows]

        oldest = min([extent.address for extent in extents], default=sys.maxsize)
        return await self._reader.read(oldest, sum(extent.size_bytes for extent in extents), build)

    def _change(
        self, half_batch: HalfBatch, verdicts: Verdicts, stored: Buffer, now_ms: int
    ) -> tuple[HalfBatchChange, Buffer]:
        def places(wanted: int) -> list[int]:
            return [place for place, verdict in verdicts.items() if verdict.action == wanted]

        commits = _commits(half_batch, verdicts)
        copy = None
        payload = stored
        if commits:
            columns_bytes = half_batch.columns_bytes
            crc = half_batch.crc
            timing = None
            # A delayed copy is stored under ids of its own, so it always lists the original ones.
            if len(commits) < len(half_batch.states) or half_batch.rule is not None:
                batch = self._reader.large_batches.unpack(half_batch.extent, stored, columns_bytes, half_batch.first_id)
                columns_bytes, payload = batch.select(commits)
                crc = checksum(payload)
            if half_batch.rule is not None:
                timing, _, _ = fix_timing(half_batch.rule, payload, crc, (), NO_COLUMNS, now_ms)
            copy = CommittedCopy(columns_bytes, len(payload), crc, timing)
        unknowns = [UnknownAnswer(place, verdicts[place].checks_seen) for place in places(UNKNOWN)]
        return HalfBatchChange(
            half_batch.last_id, commits, copy, places(ROLLED_BACK), unknowns, places(RESUME)
        ), payload

    async def wait_for_due(self, producer_group: str, allowed: Allowed) -> None:
        alarm = Alarm()
        alarms = self._alarms.setdefault(producer_group, set())
        alarms.add(alarm)
        try:
            while True:
                await trio.lowlevel.checkpoint_if_cancelled()
                first = next(self._free_rows(producer_group, allowed), None)
                wait_s = self._time.seconds_until(math.inf if first is None else first.next_check_ms)
                if wait_s <= 0:
                    return
                await alarm.sleep_until(trio.current_time() + min(wait_s, _LONGEST_SLEEP_S))
        finally:
            alarms.remove(alarm)
            if not alarms:
                del self._alarms[producer_group]

    async def lease_due(
        self, producer_group: str, allowed: Allowed, checker: Hashable
    ) -> tuple[list[HalfBatchHeader], bytes]:
        """Hand a producer the transactions that are due for a check."""
        now = current_clock().monotonic()
        now_ms = self._time.earliest_ms()
        self._leases = {key: lease for key, lease in self._leases.items() if lease.until > now}
        page = _page(self._free_rows(producer_group, allowed), lambda half_batch: half_batch.next_check_ms <= now_ms)
        lease = CheckLease(
            now + max(self._policy.interval_ms / 1000, _SHORTEST_LEASE_S), checker, producer_group, now_ms
        )
        self._leases.update({half_batch.key: lease for half_batch in page})
        stored = await self._read(page)
        # The read may have taken a while, and a decided transaction is never checked.
        current = [self._transactions.find(half_batch.first_id) or half_batch for half_batch in page]
        return [describe(_only_due(half_batch, now_ms)) for half_batch in current], b"".join(stored)

    def end_leases(self, checker: Hashable) -> None:
        """The producer has gone, or has finished with what it was given."""
        groups = {lease.producer_group for lease in self._leases.values() if lease.checker == checker}
        self._leases = {key: lease for key, lease in self._leases.items() if lease.checker != checker}
        for alarm in chain.from_iterable(self._alarms.get(group, ()) for group in groups):
            alarm.ring_by(0)

    async def list_open(self, from_id: int, allowed: Allowed) -> tuple[list[HalfBatchHeader], bytes]:
        rows = (half_batch for half_batch in self._transactions.open_from(from_id) if allowed(half_batch.topic))
        page = _page(rows, lambda half_batch: True)
        return [describe(half_batch) for half_batch in page], b"".join(await self._read(page))

    def _free_rows(self, producer_group: str, allowed: Allowed) -> Iterator[HalfBatch]:
        rows = self._transactions.by_next_check(producer_group, self._floors_ms.get(producer_group, 0))
        first = next(rows, None)
        if len(self._floors_ms) >= _REMEMBERED_GROUPS:
            self._floors_ms.clear()
        self._floors_ms[producer_group] = _NEVER_MS if first is None else first.next_check_ms
        rows = rows if first is None else chain([first], rows)
        return (half_batch for half_batch in rows if self._is_free(half_batch) and allowed(half_batch.topic))

    def _is_free(self, half_batch: HalfBatch) -> bool:
        lease = self._leases.get(half_batch.key)
        return lease is None or lease.leased_ms < half_batch.next_check_ms or lease.until <= current_clock().monotonic()

    async def _read(self, rows: list[HalfBatch]) -> list[Buffer]:
        # The bytes of a row that is decided are not needed, and retention may have dropped them.
        extents = [half_batch.extent for half_batch in rows if half_batch.is_open]
        if not extents:
            return [b""] * len(rows)
        oldest = min(extent.address for extent in extents)
        size_bytes = sum(extent.size_bytes for extent in extents)
        stored = iter(await self._reader.read(oldest, size_bytes, read_extents, extents))
        return [next(stored) if half_batch.is_open else b"" for half_batch in rows]

    def wake_by(self, producer_group: str, due_ms: int) -> None:
        if due_ms < self._floors_ms.get(producer_group, 0):
            self._floors_ms[producer_group] = due_ms
        for alarm in self._alarms.get(producer_group, ()):
            alarm.ring_by(trio.current_time() + self._time.seconds_until(due_ms))


def _commits(half_batch: HalfBatch, verdicts: Verdicts) -> list[int]:
    """Return the places of the open transactions that are to be committed."""
    return [
        place
        for place, verdict in verdicts.items()
        if verdict.action == COMMITTED and half_batch.states[place] in (UNDECIDED, PARKED)
    ]


def describe(half_batch: HalfBatch) -> HalfBatchHeader:
    """Return a row as a client reads it."""
    return HalfBatchHeader(
        half_batch.producer_group,
        half_batch.topic,
        half_batch.queue,
        half_batch.first_id,
        half_batch.stored_ms,
        half_batch.states,
        half_batch.checks,
        half_batch.columns_bytes,
        half_batch.size_bytes,
    )


def _only_due(half_batch: HalfBatch, now_ms: int) -> HalfBatch:
    pairs = zip(half_batch.states, half_batch.next_checks_ms, strict=True)
    states = [UNDECIDED if state == UNDECIDED and due_ms <= now_ms else NOT_DUE for state, due_ms in pairs]
    return half_batch._replace(states=bytes(states))


def _page(rows: Iterable[HalfBatch], wanted: Callable[[HalfBatch], bool]) -> list[HalfBatch]:
    page: list[HalfBatch] = []
    count = size_bytes = 0
    for half_batch in rows:
        if not wanted(half_batch) or count >= _PAGE_MESSAGES or size_bytes >= _PAGE_BYTES:
            break
        page.append(half_batch)
        count += len(half_batch.states)
        size_bytes += half_batch.size_bytes
    return page
