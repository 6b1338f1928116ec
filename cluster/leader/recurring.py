"""The leader's duty for recurring messages: working out their times, and sending each when it is due."""

import logging
from contextlib import aclosing

import trio

from mqcluster.cluster.leader.room import Room
from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.state.commands_recurring import FireSchedules, Firing
from mqcluster.cluster.state.recurring import NextTime, Recurring, RecurringMessages, RecurringPayload
from mqcluster.cluster.state.topics import Topics
from mqcluster.protocol.codec import checksum
from mqcluster.protocol.recurrence_times import last_by, next_after
from mqcluster.protocol.sharding import queue_for_key
from mqcluster.protocol.util.supervisor import Part, Supervisor
from mqcluster.protocol.util.tasks import Alarm
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.heartbeat_priority import HeartbeatPriority
from mqcluster.replication.leadership import Proposals

logger = logging.getLogger("mqcluster.cluster")

# A schedule that is no further behind than this sends every time that it owes. One that is sends only the last.
CATCH_UP_MS = 5 * 60_000
# The group's time can step, so no sleep is longer.
_LONGEST_SLEEP_S = 1.0
# Between two entries, so that schedules never take all of the broker's time.
_PAUSE_S = 0.02
_SET_ASIDE_S = 5.0


class RecurringSender:
    """Proposes the times that are due, the oldest first."""

    def __init__(
        self,
        proposals: Proposals,
        time: GroupTime,
        heartbeats: HeartbeatPriority,
        recurring: RecurringMessages,
        topics: Topics,
        room: Room,
        supervisor: Supervisor,
    ) -> None:
        self._proposals = proposals
        self._time = time
        self._heartbeats = heartbeats
        self._recurring = recurring
        self._topics = topics
        self._room = room
        self._supervisor = supervisor
        self._alarm = Alarm()
        # Those whose topics have no room, or that this broker cannot work out, as in a time zone that only others know.
        self._set_aside: set[NextTime] = set()
        self._try_again_at = 0.0

    def wake(self) -> None:
        self._alarm.ring_by(trio.current_time())

    async def send_recurring_messages(self) -> None:
        """The leader's duty."""
        while True:
            if self._room.is_full():
                await trio.sleep(_LONGEST_SLEEP_S)
                continue
            slices = TimeSlices(self._heartbeats)
            now_ms = self._time.earliest_ms()
            times = await self._soonest_times(now_ms, slices)
            if due := [time for time in times if time.next_ms <= now_ms]:
                await trio.sleep(_PAUSE_S if await self._fire(due, now_ms, slices) else 0)
            else:
                wait_s = self._time.seconds_until(times[0].next_ms) if times else _LONGEST_SLEEP_S
                await self._alarm.sleep_until(trio.current_time() + min(wait_s, _LONGEST_SLEEP_S))

    async def _soonest_times(self, now_ms: int, slices: TimeSlices) -> list[NextTime]:
        """Return as many times as one command takes, but none after the first that is not due."""
        if trio.current_time() >= self._try_again_at:
            self._set_aside.clear()
            self._try_again_at = trio.current_time() + _SET_ASIDE_S
        times = []
        first: NextTime | None = None
        async with aclosing(slices.paged(self._recurring.next_times, first, lambda last: last)) as all_times:
            async for time in all_times:
                if time not in self._set_aside:
                    times.append(time)
                    if time.next_ms > now_ms or len(times) == FireSchedules.bound.items:
                        break
        return times

    async def _fire(self, due: list[NextTime], now_ms: int, slices: TimeSlices) -> bool:
        """Tell whether there was anything to propose."""
        firings = []
        payloads = []
        for time in due:
            await slices.yield_if_over()
            if (row := self._recurring.due_at(time)) is None:
                continue
            self._set_aside.add(time)
            if self._room.refusal(self._topics.name_of(row.topic_id)) is not None:
                continue
            with self._supervisor.containing(Part.DUTY, "working out a schedule's times"):
                payload = self._recurring.payload_of(row.name)
                own = await self._firings(row, payload, now_ms, FireSchedules.bound.items // len(due), slices)
                firings += own
                payloads += [payload.data] * len(own)
                self._set_aside.remove(time)
        if firings:
            await self._proposals.execute(FireSchedules(firings), b"".join(payloads))
        if behind := [firing.name for firing in firings if firing.due_ms > firing.expected_ms]:
            logger.warning(
                "these schedules were over %d minutes behind, and sent only their last time: %.1000s",
                CATCH_UP_MS // 60_000,
                ", ".join(behind),
            )
        return bool(firings)

    async def _firings(
        self, row: Recurring, payload: RecurringPayload, now_ms: int, limit: int, slices: TimeSlices
    ) -> list[Firing]:
        """Return a schedule's first due times. With one in each entry, it might never catch up on distant brokers."""
        firings = [self._firing(row, payload, now_ms)]
        while len(firings) < limit and (next_ms := firings[-1].next_ms) is not None and next_ms <= now_ms:
            await slices.yield_if_over()  # a rare date takes milliseconds to find
            firings.append(self._firing(row._replace(next_ms=next_ms), payload, now_ms))
        return firings

    def _firing(self, row: Recurring, payload: RecurringPayload, now_ms: int) -> Firing:
        assert row.next_ms is not None
        due_ms = row.next_ms
        if now_ms - due_ms > CATCH_UP_MS:
            due_ms = last_by(row.recurrence, due_ms, now_ms)
        written_queues = self._topics.write_queues(self._topics.name_of(row.topic_id) or "")
        return Firing(
            row.name,
            row.revision,
            expected_ms=row.next_ms,
            due_ms=due_ms,
            next_ms=next_after(row.recurrence, due_ms),
            topic_id=row.topic_id,
            queue=queue_for_key(row.name, written_queues or 1),
            columns_bytes=payload.columns_bytes,
            size_bytes=len(payload.data),
            crc=checksum(payload.data),
        )
