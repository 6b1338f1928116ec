"""The leader's duty for recurring messages: working out their times, and sending each when it is due."""

import logging
from itertools import islice, takewhile

import trio

from mqcluster.cluster.leader.room import Room
from mqcluster.cluster.state.commands_recurring import FireSchedules, Firing
from mqcluster.cluster.state.recurring import Recurring, RecurringMessages, RecurringPayload
from mqcluster.cluster.state.topics import Topics
from mqcluster.protocol.codec import checksum
from mqcluster.protocol.recurrence_times import last_by, next_after
from mqcluster.protocol.sharding import queue_for_key
from mqcluster.protocol.util.supervisor import Part, Supervisor
from mqcluster.protocol.util.tasks import Alarm
from mqcluster.replication.group_time import GroupTime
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
        recurring: RecurringMessages,
        topics: Topics,
        room: Room,
        supervisor: Supervisor,
    ) -> None:
        self._proposals = proposals
        self._time = time
        self._recurring = recurring
        self._topics = topics
        self._room = room
        self._supervisor = supervisor
        self._alarm = Alarm()
        # The revisions whose times this broker cannot work out, as for a time zone that only others know.
        self._set_aside: set[int] = set()
        self._try_again_at = 0.0

    def wake(self) -> None:
        self._alarm.ring_by(trio.current_time())

    async def send_recurring_messages(self) -> None:
        """The leader's duty."""
        while True:
            now_ms = self._time.earliest_ms()
            if self._room.is_full():
                await trio.sleep(_LONGEST_SLEEP_S)
            elif due := self._due_by(now_ms):
                await self._fire(due, now_ms)
                await trio.sleep(_PAUSE_S)
            else:
                await self._alarm.sleep_until(trio.current_time() + self._seconds_to_next())

    def _due_by(self, now_ms: int) -> list[tuple[Recurring, RecurringPayload]]:
        if trio.current_time() >= self._try_again_at:
            self._set_aside.clear()
            self._try_again_at = trio.current_time() + _SET_ASIDE_S
        due = takewhile(lambda row: (row.next_ms or 0) <= now_ms, self._recurring.by_next_time())
        rows = islice((row for row in due if row.revision not in self._set_aside), FireSchedules.bound.items)
        return [(row, self._recurring.payload_of(row.name)) for row in rows]

    def _seconds_to_next(self) -> float:
        for row in self._recurring.by_next_time():
            if row.next_ms is not None and row.revision not in self._set_aside:
                return min(self._time.seconds_until(row.next_ms), _LONGEST_SLEEP_S)
        return _LONGEST_SLEEP_S

    async def _fire(self, due: list[tuple[Recurring, RecurringPayload]], now_ms: int) -> None:
        firings = []
        payloads = []
        for row, payload in due:
            self._set_aside.add(row.revision)
            if self._room.refusal(self._topics.name_of(row.topic_id)) is not None:
                continue
            with self._supervisor.containing(Part.DUTY, "working out a schedule's times"):
                firings.append(self._firing(row, payload, now_ms))
                payloads.append(payload.data)
                self._set_aside.remove(row.revision)
            if row.recurrence.cron:  # a rare date takes milliseconds to find
                await trio.lowlevel.checkpoint()
        if firings:
            await self._proposals.execute(FireSchedules(firings), b"".join(payloads))
        if behind := [firing.name for firing in firings if firing.due_ms > firing.expected_ms]:
            logger.warning(
                "these schedules were over %d minutes behind, and sent only their last time: %.1000s",
                CATCH_UP_MS // 60_000,
                ", ".join(behind),
            )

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
