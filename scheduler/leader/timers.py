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
from mqcluster.protocol.requests import check_fields
from mqcluster.protocol.util.histogram import Histogram
from mqcluster.protocol.util.tasks import Alarm
from mqcluster.replication.node import Node
from mqcluster.scheduler.leader.release import build_release, plan_release
from mqcluster.scheduler.sorted_batches import pack_sorted_batch, read_due
from mqcluster.scheduler.state.commands import Cancel, Timing
from mqcluster.scheduler.state.delays import EXACT_LANE, Schedule

# The group's time can step, so no sleep is longer.
_LONGEST_SLEEP_S = 1.0
# A client checks `deliver_at` by its own clock, which may be a little ahead.
_CLOCK_SLACK_MS = 60_000


def fix_timing(
    rule: Any, payload: Buffer, crc: int, bodies: Sequence[bytes], columns: Columns, now_ms: int
) -> tuple[Timing, Buffer, int]:
    """Return a delayed batch's timing, and the payload and checksum to store for it."""
    kind, value = check_fields(rule, (int, (int, type(None))))
    if kind == delays.LEVEL and value and not columns.dues:
        return Timing(value, now_ms, now_ms), payload, crc
    values = columns.dues or (value,)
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

    def __init__(self, node: Node, schedule: Schedule) -> None:
        # For each delayed send that is not applied yet, its first due time. No release may pass one.
        self.unapplied_dues_ms: list[int] = []
        self.lateness = Histogram()  # of each release's earliest message
        self._node = node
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
        node = self._node
        schedule = self._schedule
        while True:
            now_ms = node.earliest_ms()
            first = next(schedule.batches_by_due(), None)
            horizon_ms = min([now_ms, *self.unapplied_dues_ms])
            if first is None or first.head_due_ms > now_ms:
                self.wake_by(math.inf if first is None else first.head_due_ms)
                await self._alarm.sleep_until(trio.current_time() + _LONGEST_SLEEP_S)
            elif first.head_due_ms > horizon_ms:
                await node.progressed.wait()
            else:
                plan = plan_release(schedule, horizon_ms)
                addresses = [delayed.address for delayed, _ in plan.delayed_batches]
                size_bytes = sum(delayed.size_bytes for delayed, _ in plan.delayed_batches)
                await node.execute(*await node.read(min(addresses), size_bytes, build_release, plan))
                self.lateness.observe(max(0, node.earliest_ms() - first.head_due_ms) / 1000)

    async def cancel(self, message_id: int) -> None:
        message_id = self._schedule.resolve(message_id)
        node = self._node
        delayed = self._schedule.batch_of(message_id)
        due_ms = 0 if delayed is None else await node.read(delayed.address, 0, read_due, delayed, message_id)
        await node.execute(Cancel(message_id, due_ms))

    def wake(self) -> None:
        self._alarm.ring_by(0)

    def wake_by(self, due_ms: float) -> None:
        if self._node.leading:
            self._alarm.ring_by(trio.current_time() + self._node.seconds_until(due_ms))
