"""The leader's side of delays: fixing due times, releasing what is due, and cancelling."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import trio

from mqcluster.protocol import delays
from mqcluster.protocol.batch import Columns
from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.util.histogram import Histogram
from mqcluster.protocol.util.tasks import Alarm, Signal
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.leadership import Proposals
from mqcluster.replication.log_reader import LogReader
from mqcluster.scheduler.leader.release import build_release, plan_release
from mqcluster.scheduler.sorted_batches import pack_sorted_batch, read_due
from mqcluster.scheduler.state.commands import Cancel, Timing
from mqcluster.scheduler.state.delays import EXACT_LANE, Schedule

# The group's time can step, so no sleep is longer.
_LONGEST_SLEEP_S = 1.0
# A client checks `deliver_at` by its own clock, which may be a little ahead.
_CLOCK_SLACK_MS = 60_000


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
        lateness: Histogram,
    ) -> None:
        # For each delayed send that is not applied yet, its first due time. No release may pass one.
        self.unapplied_dues_ms: list[int] = []
        self._proposals = proposals
        self._reader = reader
        self._time = time
        self._progressed = progressed  # fired whenever an entry may have been applied
        self._lateness = lateness
        self._schedule = schedule
        self._alarm = Alarm()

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
        schedule = self._schedule
        while True:
            now_ms = self._time.earliest_ms()
            first = next(schedule.batches_by_due(), None)
            horizon_ms = min([now_ms, *self.unapplied_dues_ms])
            if first is None or first.head_due_ms > now_ms:
                self.wake_by(math.inf if first is None else first.head_due_ms)
                await self._alarm.sleep_until(trio.current_time() + _LONGEST_SLEEP_S)
            elif first.head_due_ms > horizon_ms:
                await self._progressed.wait()
            else:
                plan = plan_release(schedule, horizon_ms)
                addresses = [delayed.address for delayed, _ in plan.delayed_batches]
                size_bytes = sum(delayed.size_bytes for delayed, _ in plan.delayed_batches)
                await self._proposals.execute(*await self._reader.read(min(addresses), size_bytes, build_release, plan))
                self._lateness.observe(max(0, self._time.earliest_ms() - first.head_due_ms) / 1000)

    async def cancel(self, message_id: int) -> None:
        message_id = self._schedule.resolve(message_id)
        delayed = self._schedule.batch_of(message_id)
        due_ms = 0 if delayed is None else await self._reader.read(delayed.address, 0, read_due, delayed, message_id)
        await self._proposals.execute(Cancel(message_id, due_ms))

    def wake_by(self, due_ms: float) -> None:
        self._alarm.ring_by(trio.current_time() + self._time.seconds_until(due_ms))
