"""The leader's side of delays: fixing due times, releasing what is due, and cancelling."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import trio

from mqcluster.protocol import delays
from mqcluster.protocol.batch import Columns
from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import BrokerFailed, Deposed, Error, NotLeader, ProtocolError
from mqcluster.protocol.util.histogram import Histogram
from mqcluster.protocol.util.supervisor import Part, Supervisor
from mqcluster.protocol.util.tasks import Alarm, Signal
from mqcluster.replication.disk_space import DiskSpace, Use
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.leadership import Proposals
from mqcluster.replication.log_reader import LogReader
from mqcluster.scheduler.leader.release import Plan, build_release, ids_in_release, plan_release
from mqcluster.scheduler.leader.set_aside import RETRY_S, SetAside
from mqcluster.scheduler.leader.turns import Turns
from mqcluster.scheduler.sorted_batches import pack_sorted_batch, read_due
from mqcluster.scheduler.state.commands import Cancel, Release, Timing
from mqcluster.scheduler.state.delays import EXACT_LANE, DelayedBatch, Schedule
from mqcluster.storage.records import LogDamaged

# The group's time can step, so no sleep is longer.
_LONGEST_SLEEP_S = 1.0
# A client checks `deliver_at` by its own clock, which may be a little ahead.
_CLOCK_SLACK_MS = 60_000
_LOOKUPS_PER_SLICE = 256
_REPAIR_WAIT_S = 1.0


def fix_timing(
    rule: tuple[int, int | None], payload: Buffer, crc: int, bodies: Sequence[bytes], columns: Columns, now_ms: int
) -> tuple[Timing, Buffer, int]:
    """Return a delayed batch's timing, and the payload and checksum to store for it.

    The rule is a kind and a value, as `protocol.delays` lists them.
    """
    kind, value = rule
    if kind == delays.LEVEL and value and not columns.dues:
        return Timing(value, now_ms, now_ms), payload, crc
    values: Sequence[Any] = columns.dues or (value,)
    if kind not in (delays.AFTER, delays.AT) or (value is None) != bool(columns.dues) or min(values) < 0:
        raise ProtocolError(f"a batch has a malformed delay: {rule!r:.60}")
    delays.check_delay("the due time", delays.due_time(kind, max(values), now_ms) - now_ms - _CLOCK_SLACK_MS)
    dues_ms = [delays.due_time(kind, value, now_ms) for value in values]
    if value is not None:
        return Timing(EXACT_LANE, now_ms, dues_ms[0]), payload, crc
    delayed = pack_sorted_batch(bodies, columns, dues_ms)
    return Timing(EXACT_LANE, now_ms, delayed.first_due_ms, delayed.first_index), delayed.data, delayed.dues_crc


class Timers:
    """Releases delayed messages when they are due, and cancels them."""

    def __init__(
        self,
        proposals: Proposals,
        reader: LogReader,
        time: GroupTime,
        progressed: Signal,
        schedule: Schedule,
        disks: DiskSpace,
        lateness: Histogram,
        supervisor: Supervisor,
    ) -> None:
        # For each delayed send that is not applied yet, its first due time. No release may pass one.
        self.unapplied_dues_ms: list[int] = []
        self._proposals = proposals
        self._reader = reader
        self._time = time
        self._progressed = progressed  # fired whenever an entry may have been applied
        self._lateness = lateness
        self._schedule = schedule
        self._disks = disks
        self._supervisor = supervisor
        self._alarm = Alarm()
        self._turns = Turns()
        self._set_aside = SetAside()
        self._impatient_until = -math.inf  # a repair has just failed to come in time

    @contextmanager
    def holding_back(self, dues_ms: list[int]) -> Iterator[None]:
        self.unapplied_dues_ms += dues_ms
        try:
            yield
        finally:
            for due_ms in dues_ms:
                self.unapplied_dues_ms.remove(due_ms)

    async def release_due_messages(self) -> None:
        """The leader's duty."""
        set_aside = self._set_aside
        while True:
            set_aside.take_back(trio.current_time())
            now_ms = self._time.earliest_ms()
            first = next(self._schedule.batches_by_due(set_aside.retry_times), None)
            if first is None or first.head_due_ms > now_ms:
                self.wake_by(math.inf if first is None else first.head_due_ms)
                await self._alarm.sleep_until(min(trio.current_time() + _LONGEST_SLEEP_S, set_aside.next_retry_at))
            elif first.head_due_ms > self._horizon_ms():
                await self._progressed.wait()
            else:
                await self._release_some()

    def _horizon_ms(self) -> int:
        return min([self._time.earliest_ms(), *self.unapplied_dues_ms])

    async def _release_some(self) -> None:
        """Make one release. Waiting for room or for a repair is done outside its turn, so that cancels go on."""
        set_aside = self._set_aside
        await self._disks.wait_until_allowed(Use.COPY)
        batches: list[DelayedBatch] = []
        try:
            async with self._turns.for_release():
                plan = plan_release(self._schedule, self._horizon_ms(), set_aside.most_batches, set_aside.retry_times)
                if not (batches := plan.delayed_batches):
                    return
                command, blob = await self._build(plan)
                if self._disks.allows(Use.COPY, len(blob)):
                    await self._proposals.execute(command, blob)
                    set_aside.note_success()
                    self._lateness.observe(max(0, self._time.earliest_ms() - batches[0].head_due_ms) / 1000)
                    return
        except (Deposed, NotLeader):
            raise
        except Exception as error:
            if not batches or (isinstance(error, BrokerFailed) and not isinstance(error, LogDamaged)):
                raise
            await self._note_failure(batches, error)
        else:
            with trio.move_on_after(_LONGEST_SLEEP_S):  # by when a smaller release may be the next
                await self._disks.wait_until_allowed(Use.COPY, len(blob))

    async def _build(self, plan: Plan) -> tuple[Release, bytes]:
        read = partial(
            self._reader.read_once, min(delayed.address for delayed in plan.delayed_batches), plan.work_bytes
        )
        with self._reader.keeping_log():
            if plan.cancelled is None:
                plan = plan._replace(cancelled=await self._cancelled_among(await read(ids_in_release, plan)))
            return await read(build_release, plan)

    async def _cancelled_among(self, message_ids: list[int]) -> set[int]:
        cancelled = set()
        for count, message_id in enumerate(message_ids, 1):
            if self._schedule.due_if_cancelled(message_id) is not None:
                cancelled.add(message_id)
            if count % _LOOKUPS_PER_SLICE == 0:
                await trio.lowlevel.checkpoint()
        return cancelled

    async def _note_failure(self, batches: list[DelayedBatch], error: Exception) -> None:
        """Most damage is repaired in a moment, and waiting for that keeps the order. Otherwise, find the culprit."""
        if isinstance(error, LogDamaged):
            is_patient = trio.current_time() >= self._impatient_until
            with trio.move_on_after(_REPAIR_WAIT_S if is_patient else 0):
                await self._reader.mend(error)
                return
            self._impatient_until = trio.current_time() + 2 * RETRY_S
        if (culprit := self._set_aside.note_failure(batches, trio.current_time())) is not None:
            with self._supervisor.containing(Part.DUTY, "releasing a timer"):
                raise Error(f"the delayed batch at byte {culprit.address:,} is set aside for {RETRY_S:g} s") from error

    async def cancel(self, message_id: int) -> None:
        message_id = self._schedule.resolve(message_id)
        delayed = self._schedule.batch_of(message_id)
        due_ms = 0 if delayed is None else await self._reader.read(delayed.address, 0, read_due, delayed, message_id)
        async with self._turns.for_cancel():
            await self._proposals.execute(Cancel(message_id, due_ms))

    def wake_by(self, due_ms: float) -> None:
        self._alarm.ring_by(trio.current_time() + self._time.seconds_until(due_ms))
