"""The admin calls for recurring messages, and for listing delayed ones."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from operator import attrgetter
from typing import NamedTuple

from mqcluster.client.admin.base import on_all
from mqcluster.client.admin.topics import TopicAdmin
from mqcluster.client.message import Message, ReceivedBatch, split_reply
from mqcluster.client.producer.records import Body, make_record
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.protocol.batch import Payload, pack_payload, to_attributes, to_columns, unpack_bodies, unpack_columns
from mqcluster.protocol.errors import InvalidRequest, NotFound
from mqcluster.protocol.ids import parse_id
from mqcluster.protocol.limits import check_name, text_size
from mqcluster.protocol.recurrence import Recurrence, check_scheduled_size, interval_too_short
from mqcluster.protocol.recurrence_times import first_after
from mqcluster.protocol.requests.fetch import DeliveredBatch
from mqcluster.protocol.requests.schedules import (
    MAX_DELAYED_PER_PAGE,
    AddSchedule,
    DelayedMessage,
    ListDelayed,
    ListedSchedule,
    ListSchedules,
    LocateSchedule,
    RemoveSchedule,
)
from mqcluster.protocol.sharding import queue_for_key
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.times import Duration, from_epoch_ms, to_epoch_ms, to_seconds

_AFTER_EVERY_ID = 2**63 - 1


class ScheduleInfo(NamedTuple):
    """A recurring message. It has either `cron` and `tz`, or `every`."""

    name: str
    topic: str
    body: bytes
    tag: str | None
    keys: list[str]
    properties: dict[str, str]
    cron: str | None
    tz: str | None
    every: timedelta | None
    next_at: datetime | None
    last_at: datetime | None  # the last of its times that was sent
    fired: int  # how many were sent
    broker_group: str  # whose leader sends it


class _WaitingBatch(ReceivedBatch):
    """The batch that holds one delayed message."""

    def offset_of(self, position: int) -> int:
        return -1  # it gets one when it is released


class ScheduleAdmin(TopicAdmin):
    """The part of `Admin` for messages that are yet to come."""

    async def add_schedule(
        self,
        name: str,
        topic: str,
        body: Body,
        *,
        cron: str | None = None,
        tz: str | None = None,
        every: Duration | None = None,
        tag: str | None = None,
        keys: Sequence[str] | None = None,
        properties: Mapping[str, str] | None = None,
    ) -> ScheduleInfo:
        """Have a message sent at the times of `cron`, in the zone `tz` or else in UTC, or at the interval `every`.

        It replaces the schedule with this name, if there is one. With the same times, that keeps its next time.
        """
        check_name("schedule", name)
        recurrence = _read_recurrence(cron, tz, every)
        payload = _pack_message(body, tag, keys, properties)
        holders = await self._schedule_holders(name)
        home = await self._choose_home(name, topic, holders)
        # It is taken from any other broker group first, so that two never send it.
        sent_until_ms = await self._remove_from([group for group in holders if group is not home], name)
        request = AddSchedule(name, topic, recurrence, payload.columns_bytes, sent_until_ms)
        added = await home.call(request, deadline=self._deadline(), blob=payload.data)
        if len(self._cluster.groups) > 1:  # of two calls that raced with different topics, one must prevail
            await self._remove_from((await self._schedule_holders(name))[1:], name)
        return read_schedule(home, added)

    async def remove_schedule(self, name: str) -> None:
        """Stop a recurring message. Those that it has sent stay in their queue."""
        check_name("schedule", name)
        groups = await self._groups_with_missing()
        await on_all(groups, lambda group: self._call(group, RemoveSchedule(name)), writes=True)

    async def schedules(self) -> list[ScheduleInfo]:
        """List the recurring messages, by name."""

        async def ask(group: BrokerGroup) -> list[ScheduleInfo]:
            rows = await self._pages(group, ListSchedules, "", attrgetter("name"))
            return [read_schedule(group, row) for row in rows]

        listings = await on_all(await self._groups(), ask)
        return sorted((info for listing in listings for info in listing), key=attrgetter("name"))

    async def _schedule_holders(self, name: str) -> list[BrokerGroup]:
        """Return the broker groups that have a schedule of this name, in order of their names. All must answer."""
        groups = sorted(await self._groups_with_missing(), key=attrgetter("name"))
        replies = await on_all(groups, lambda group: self._call(group, LocateSchedule(name)))
        return [group for group, reply in zip(groups, replies, strict=True) if reply.rows]

    async def _choose_home(self, name: str, topic: str, holders: list[BrokerGroup]) -> BrokerGroup:
        """A schedule stays where it is for as long as its topic is written there. The topic is created if it is new."""
        try:
            _, layout = await self._existing(topic)
        except NotFound:
            await self.create_topic(topic)
            _, layout = await self._existing(topic)
        written = layout.written_groups()
        by_name = self._cluster.group(written[queue_for_key(name, len(written))])
        return next((group for group in holders if group.name in written), by_name)

    async def _remove_from(self, groups: list[BrokerGroup], name: str) -> int:
        """Return the last time that any of them has sent."""
        last_ms = 0
        for group in groups:
            with suppress(NotFound):
                last_ms = max(last_ms, (await self._call(group, RemoveSchedule(name))).last_ms)
        return last_ms

    async def delayed_messages(
        self, topic: str | None = None, *, limit: int = 100, after: Message | tuple[datetime, str] | None = None
    ) -> list[Message]:
        """List the first `limit` messages that wait for their due time, in one topic or in all, soonest first.

        For the next page, give the last of them as `after`, or its `due_at` and `id`.
        """
        if type(limit) is not int or limit < 1:
            raise InvalidRequest(f"limit must be a whole number from 1 up, not {limit!r:.40}.")
        last_due_at, last_id = (after.due_at, after.id) if isinstance(after, Message) else after or (None, "")
        last_due_ms = 0 if after is None else to_epoch_ms("the due time in after", last_due_at)
        last_group = None if after is None else await self._cluster.group_of(last_id, self._deadline())

        async def ask(group: BrokerGroup) -> list[Message]:
            """Messages with one due time are ordered by their broker groups' names."""
            if group is last_group:
                after_id = parse_id(group.id, last_id)
            else:
                after_id = _AFTER_EVERY_ID if last_group is not None and group.name < last_group.name else 0
            return await self._delayed_in(group, topic, last_due_ms, after_id, limit)

        groups = await self._groups() if topic is None else self._holders(*await self._existing(topic))
        listings = await on_all(groups, ask)
        return sorted((message for listing in listings for message in listing), key=attrgetter("due_at"))[:limit]

    async def _delayed_in(
        self, group: BrokerGroup, topic: str | None, due_ms: int, after_id: int, limit: int
    ) -> list[Message]:
        messages: list[Message] = []
        while len(messages) < limit:
            request = ListDelayed(topic, due_ms, after_id, min(limit - len(messages), MAX_DELAYED_PER_PAGE))
            page, blob = await self._call_in_full(group, request)
            if not page.rows:
                break
            messages += [read_delayed(group, row, payload) for row, payload in split_reply(page.rows, blob)]
            due_ms = page.rows[-1].due_ms
            after_id = page.rows[-1].position
        return messages


def _read_recurrence(cron: str | None, tz: str | None, every: Duration | None) -> Recurrence:
    if (cron is None) == (every is None):
        raise InvalidRequest("a schedule needs either cron or every. Give one of the two.")
    if cron is not None:
        tz = "UTC" if tz is None else tz
        text_size("cron", cron)
        text_size("tz", tz)
        recurrence = Recurrence(" ".join(cron.split()), tz)
    elif tz is not None:
        raise InvalidRequest("an interval has no time zone. Leave out tz, or use cron.")
    else:
        recurrence = Recurrence(every_ms=round(to_seconds("every", every) * 1000))
        if not recurrence.every_ms:
            raise interval_too_short()
    first_after(recurrence, current_clock().wall_ms())  # so that a mistake creates no topic
    return recurrence


def _pack_message(
    body: Body, tag: str | None, keys: Sequence[str] | None, properties: Mapping[str, str] | None
) -> Payload:
    checked_body, attributes, *_ = make_record(body, tag, keys, None, {"properties": properties})
    payload = pack_payload([checked_body], to_columns([attributes]))
    check_scheduled_size(len(payload.data))
    return payload


def read_schedule(group: BrokerGroup, row: ListedSchedule) -> ScheduleInfo:
    (body,) = unpack_bodies(row.payload, row.columns_bytes)
    ((tag, keys, _, properties),) = to_attributes(unpack_columns(row.payload, row.columns_bytes), 1)
    cron, tz, every_ms = row.recurrence
    return ScheduleInfo(
        row.name,
        row.topic,
        body,
        tag,
        list(keys or ()),
        dict(properties or {}),
        cron or None,
        tz or None,
        every=timedelta(milliseconds=every_ms) if every_ms else None,
        next_at=None if row.next_ms is None else from_epoch_ms(row.next_ms),
        last_at=None if row.last_ms is None else from_epoch_ms(row.last_ms),
        fired=row.fired,
        broker_group=group.name,
    )


def read_delayed(group: BrokerGroup, row: DelayedMessage, payload: memoryview) -> Message:
    header = DeliveredBatch(
        stream=0,
        size_bytes=row.size_bytes,
        queue=row.queue,
        first_offset=0,
        messages=1,
        columns_bytes=row.columns_bytes,
        first_id=row.position,
        stored_ms=row.due_ms,  # when it will enter its queue
        due_ms=row.due_ms,
        offsets=None,
    )
    (message,) = _WaitingBatch((group.id, group.name), row.topic, header, payload).messages()
    return message
