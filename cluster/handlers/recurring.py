"""The requests about recurring messages."""

from itertools import islice

from mqcluster.cluster.auth.acl import first_visible_page
from mqcluster.cluster.leader.room import Room
from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.cluster.state.commands import once
from mqcluster.cluster.state.commands_recurring import AddSchedule, RemoveSchedule
from mqcluster.cluster.state.recurring import RecurringMessages, no_such_schedule
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.codec import checksum
from mqcluster.protocol.compression import is_compressed
from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.limits import check_body_size, check_name
from mqcluster.protocol.recurrence import MAX_SCHEDULES, check_scheduled_size
from mqcluster.protocol.recurrence_times import first_after
from mqcluster.protocol.requests import schedules as requests
from mqcluster.protocol.requests.base import Rows
from mqcluster.protocol.requests.schedules import ListedSchedule, ScheduleRemoved
from mqcluster.protocol.unpacking import check_payload
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.leadership import Proposals

_SCHEDULES_PER_PAGE = 128


class RecurringHandlers:
    """Adds, removes and lists recurring messages."""

    def __init__(
        self, proposals: Proposals, time: GroupTime, recurring: RecurringMessages, room: Room, max_body_bytes: int
    ) -> None:
        self._proposals = proposals
        self._time = time
        self._recurring = recurring
        self._room = room
        self._max_body_bytes = max_body_bytes

    @handles(requests.AddSchedule)
    async def add(self, request: requests.AddSchedule, exchange: Exchange) -> ListedSchedule:
        check_name("topic", request.topic)
        checked_topic = self._checked_topic(request.name, exchange)
        self._check_message(exchange.blob, request.columns_bytes)
        if not checked_topic:
            self._room.check()
        quota = exchange.user.quota
        command = AddSchedule(
            request.name,
            request.topic,
            request.recurrence,
            request.columns_bytes,
            bytes(exchange.blob),
            first_ms=first_after(request.recurrence, self._time.earliest_ms()),
            sent_until_ms=request.sent_until_ms,
            checked_topic=checked_topic,
            most_schedules=MAX_SCHEDULES,
            user=exchange.user.name,
            bytes_per_s=request.recurrence.most_bytes_per_s(len(exchange.blob)),
            send_rate=None if quota is None else quota.send_rate,
        )
        await self._proposals.execute(once(request.token, command))
        if self._recurring.topic_of(request.name) == request.topic:
            return self._describe(request.name)
        # Someone has removed or replaced it already.
        return ListedSchedule(
            request.name, request.topic, request.recurrence, request.columns_bytes, command.payload, None, None, 0
        )

    def _check_message(self, payload: memoryview, columns_bytes: int) -> None:
        check_scheduled_size(len(payload))
        if is_compressed(payload, columns_bytes):
            raise ProtocolError("a recurring message is compressed")
        (body,), columns = check_payload(payload, 1, columns_bytes, checksum(payload))
        if columns.dues or columns.shard_keys:
            raise ProtocolError("a recurring message has a due time or a shard key")
        check_body_size(len(body), self._max_body_bytes)

    @handles(requests.RemoveSchedule)
    async def remove(self, request: requests.RemoveSchedule, exchange: Exchange) -> ScheduleRemoved:
        command = RemoveSchedule(request.name, self._checked_topic(request.name, exchange))
        return ScheduleRemoved(await self._proposals.execute(once(request.token, command)))

    @handles(requests.LocateSchedule)
    async def locate(self, request: requests.LocateSchedule, exchange: Exchange) -> Rows[str]:
        topic = self._checked_topic(request.name, exchange)
        return Rows((topic,) if topic else ())

    def _checked_topic(self, name: str, exchange: Exchange) -> str:
        """Return the topic of the schedule with this name, or nothing. Refuse a user who may not change it."""
        check_name("schedule", name)
        topic = self._recurring.topic_of(name)
        if topic and not exchange.user.may(Right.ADMIN, topic):
            raise exchange.user.refusal(Right.ADMIN, f"the topic of schedule {name!r}")
        return topic

    @handles(requests.ListSchedules)
    async def list_schedules(self, request: requests.ListSchedules, exchange: Exchange) -> Rows[ListedSchedule]:
        async def page_after(name: str) -> list[str]:
            return list(islice(self._recurring.names_after(name), _SCHEDULES_PER_PAGE))

        def is_visible(name: str) -> bool:
            topic = self._recurring.topic_of(name)
            return bool(topic) and exchange.user.may(Right.CONSUME, topic)

        names = await first_visible_page(await page_after(request.after), page_after, is_visible)
        return Rows(tuple(map(self._describe, names)))

    def _describe(self, name: str) -> ListedSchedule:
        if (row := self._recurring.find(name)) is None:
            raise no_such_schedule(name)
        payload = self._recurring.payload_of(name)
        return ListedSchedule(
            name,
            self._recurring.topic_of(name),
            row.recurrence,
            payload.columns_bytes,
            payload.data,
            row.next_ms,
            row.last_ms or None,
            row.fired,
        )
