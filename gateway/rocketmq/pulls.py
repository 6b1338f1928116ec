"""Pulls. Clients take 32 messages at a time, so the gateway reads ahead, and answers most pulls from memory."""

import math
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import trio

from mqcluster.client.message import ReceivedBatch, split_reply
from mqcluster.cluster.auth.users import User
from mqcluster.gateway.rocketmq.channel import ClientChannel
from mqcluster.gateway.rocketmq.codes import ResponseCode
from mqcluster.gateway.rocketmq.frames import Request
from mqcluster.gateway.rocketmq.message_ext import pack_records
from mqcluster.gateway.rocketmq.native_client import NativeClient
from mqcluster.gateway.rocketmq.selectors import to_filter
from mqcluster.protocol.errors import Unavailable
from mqcluster.protocol.groups import FilterSpec
from mqcluster.protocol.limits import KIB, MAX_QUEUES, MIB, check_name, check_queue
from mqcluster.protocol.requests.rocketmq import ReadQueue

# The bits of a pull's sysFlag (RocketMQ's `PullSysFlag`).
_FLAG_COMMIT_OFFSET = 1
_FLAG_SUSPEND = 2
_FLAG_SUBSCRIPTION = 4
_FLAG_LITE_PULL = 16

_MIN_PAGE_MESSAGES = 512
_MAX_PAGE_MESSAGES = 8192
_TYPICAL_RECORD_BYTES = 512
_READ_AHEAD_BYTES = 16 * MIB  # for all connections
_CURSOR_BYTES = 2 * KIB
_ANSWER_BYTES = 256 * KIB
_LONGEST_WAIT_S = 30.0
# How long past its wait a pull may take for a failover. A client that gets no answer pauses for 3 s.
_LATE_S = 5.0
_COMMIT_PERIOD_S = 1.0
_REDIRECT_PERIOD_S = 10.0
_HAND_OVER_S = 0.3


class _PullKey(NamedTuple):
    """All that decides a pull's answer. What was read ahead serves only a pull with the same key."""

    offset: int
    filter: FilterSpec | None  # None: the group's
    user: User
    layout_changes: int  # it rises when a topic is deleted


class _Suggestion(NamedTuple):
    """The broker that a consumer should pull from next."""

    broker_id: int
    is_this_gateway: bool


class GroupQueue(NamedTuple):
    """A queue, and the consumer group that reads it."""

    group: str
    topic: str
    queue: int


class Page(NamedTuple):
    """Batches that were read from a queue, with the queue's first offset, its end, and where to read on."""

    start: int
    end: int
    next_offset: int
    batches: list[ReceivedBatch]


@dataclass
class _Cursor:
    """How far a connection has pulled in a queue, and what has been read beyond that."""

    key: _PullKey | None = None  # the pull that `records` would answer
    records: list[bytes] = field(default_factory=list)
    offsets: list[int] = field(default_factory=list)
    page: Page = field(default_factory=lambda: Page(0, 0, 0, []))
    size_bytes: int = _CURSOR_BYTES
    committed_at: float = -math.inf
    redirected_at: float = -math.inf


def read_group_queue(request: Request) -> GroupQueue:
    place = GroupQueue(request.text("consumerGroup"), request.text("topic"), request.natural("queueId"))
    check_name("group", place.group)
    check_name("topic", place.topic)
    check_queue(place.topic, place.queue, MAX_QUEUES)
    return place


async def read_page(
    native: NativeClient,
    place: GroupQueue,
    offset: int,
    message_filter: FilterSpec | None,
    count: int,
    wait_s: float = 0.0,
) -> Page:
    group = native.group
    request = ReadQueue(place.group, place.topic, place.queue, offset, message_filter, count, wait_s)
    reply, blob = await group.call_in_full(request, deadline=trio.current_time() + wait_s + _LATE_S)
    batches = [
        ReceivedBatch((group.id, group.name), place.topic, header, payload)
        for header, payload in split_reply(reply.batches, blob)
    ]
    return Page(reply.start_offset, reply.end_offset, reply.next_offset, batches)


class Pulls:
    """Answers the pulls of every connection, from a shared cache of what has been read ahead."""

    def __init__(self, cluster_name: str) -> None:
        self._cluster_name = cluster_name
        self._cursors: dict[tuple[ClientChannel, GroupQueue], _Cursor] = {}  # the longest unused first
        self._size_bytes = 0
        self._waits: set[trio.CancelScope] = set()
        self._leaving = False

    def end_waits(self) -> None:
        """Answer the long polls now, which tells their clients where to pull from next."""
        for scope in self._waits:
            scope.cancel()

    async def hand_over(self) -> None:
        """Before a stop, send the consumers to another gateway."""
        self._leaving = True
        if self._cursors:
            self.end_waits()
            await trio.sleep(_HAND_OVER_S)

    async def pull(self, channel: ClientChannel, native: NativeClient, request: Request) -> None:
        place = read_group_queue(request)
        flags = request.number("sysFlag")
        registration = channel.consumers.get(place.group)
        is_pushed = registration is not None and registration.pushed
        is_broadcast = registration is not None and registration.broadcast
        message_filter = registration.filters.get(place.topic) if registration else None
        if flags & _FLAG_SUBSCRIPTION:
            message_filter = to_filter(request.fields.get("expressionType", ""), request.fields.get("subscription", ""))
        cursor = self._take(channel, place)
        # A push consumer also gives its offset when it pulls from a follower, but then without the flag.
        if flags & _FLAG_COMMIT_OFFSET or (is_pushed and not is_broadcast):
            _commit_if_due(native, request, place, cursor)
        key = _PullKey(request.natural("queueOffset"), message_filter, native.user, native.group.layouts)
        if cursor.records and cursor.key == key:
            self._answer(channel, native, request, cursor)
        else:
            will_pull_again = is_pushed or bool(flags & _FLAG_LITE_PULL)
            channel.spawn(partial(self._read, place, key, _wait_s(request, flags), will_pull_again), native, request)
        self._keep(channel, place, cursor)

    async def _read(
        self,
        place: GroupQueue,
        key: _PullKey,
        wait_s: float,
        will_pull_again: bool,
        channel: ClientChannel,
        native: NativeClient,
        request: Request,
    ) -> None:
        """Fetch a page from the leader, answer the pull from its start, and keep the rest."""
        await native.directory.gateways(native.group)
        cursor = self._take(channel, place)
        now = trio.current_time()
        belongs_elsewhere = will_pull_again and not self._suggested_broker(native).is_this_gateway
        if belongs_elsewhere and now > cursor.redirected_at + _REDIRECT_PERIOD_S:
            cursor.redirected_at = now
            wait_s = 0.0  # the answer tells it where to go
        self._keep(channel, place, cursor)
        page = await self._wait_for_page(native, place, key.offset, key.filter, 0.0 if self._leaving else wait_s)
        if channel.connection.congested and page.batches:  # it is not reading its answers
            page = page._replace(next_offset=key.offset, batches=[])
        cursor = self._take(channel, place)
        cursor.records = []
        cursor.offsets = []
        for batch in page.batches:
            cursor.records += pack_records(batch, channel.host, self._cluster_name)
            cursor.offsets += batch.positions
        cursor.key = key
        cursor.page = page._replace(batches=[])
        cursor.size_bytes = _CURSOR_BYTES + sum(map(len, cursor.records))
        self._answer(channel, native, request, cursor)
        self._keep(channel, place, cursor)

    async def _wait_for_page(
        self, native: NativeClient, place: GroupQueue, offset: int, message_filter: FilterSpec | None, wait_s: float
    ) -> Page:
        # The leader decodes all of a batch to give a part of it, so a page is as long as the memory allows.
        share = _READ_AHEAD_BYTES // (_TYPICAL_RECORD_BYTES * (len(self._cursors) or 1))
        count = min(max(share, _MIN_PAGE_MESSAGES), _MAX_PAGE_MESSAGES)
        if not wait_s:
            return await read_page(native, place, offset, message_filter, count)
        with suppress(Unavailable), trio.CancelScope() as scope:
            self._waits.add(scope)
            try:
                return await read_page(native, place, offset, message_filter, count, wait_s)
            finally:
                self._waits.remove(scope)
        return Page(0, offset, offset, [])

    def _answer(self, channel: ClientChannel, native: NativeClient, request: Request, cursor: _Cursor) -> None:
        """Answer a pull from the cursor's records, and move the cursor past those that were sent."""
        key = cursor.key
        assert key is not None
        page = cursor.page
        room_bytes = min(_ANSWER_BYTES, request.number("maxMsgBytes", 0) or _ANSWER_BYTES)
        wanted = cursor.records[: max(request.number("maxMsgNums", 1), 1)]
        fitting = bisect_right(list(accumulate(map(len, wanted))), room_bytes)
        taken = wanted[: max(fitting, 1)]
        body = b"".join(taken)
        del cursor.records[: len(taken)]
        del cursor.offsets[: len(taken)]
        next_offset = cursor.offsets[0] if cursor.records else page.next_offset
        cursor.key = _PullKey(next_offset, key.filter, key.user, key.layout_changes)
        cursor.size_bytes -= len(body)
        fields = {
            "nextBeginOffset": next_offset,
            "minOffset": page.start,
            "maxOffset": page.end,
            "suggestWhichBrokerId": self._suggested_broker(native).broker_id,
        }
        channel.respond(request, fields, body, _pull_status(page, key.offset, has_messages=bool(taken)))

    def _take(self, channel: ClientChannel, place: GroupQueue) -> _Cursor:
        """Take a cursor out of the cache to change it, or make a new one. `_keep` puts it back."""
        if (cursor := self._cursors.pop((channel, place), None)) is None:
            return _Cursor()
        self._size_bytes -= cursor.size_bytes
        return cursor

    def _keep(self, channel: ClientChannel, place: GroupQueue, cursor: _Cursor) -> None:
        """Cache a cursor, and drop the least recently used ones if they take too much memory."""
        self._cursors[channel, place] = cursor
        self._size_bytes += cursor.size_bytes
        while self._size_bytes > _READ_AHEAD_BYTES:
            self._take(*next(iter(self._cursors)))

    def forget(self, channel: ClientChannel) -> None:
        for place in [place for owner, place in self._cursors if owner is channel]:
            self._take(channel, place)

    def _suggested_broker(self, native: NativeClient) -> _Suggestion:
        """Choose the broker that the consumer pulls from next.

        A client whose pull fails waits 3 s, and tries the same address. So it is kept at a follower, where it does
        not notice the leader's death.
        """
        followers = native.directory.known(native.group)[1:]
        own = [gateway.id for gateway in followers if gateway.broker == native.server]
        others = [gateway.id for gateway in followers if gateway.broker != native.server]
        if own and not self._leaving:
            return _Suggestion(own[0], is_this_gateway=True)
        if others:
            return _Suggestion(others[0], is_this_gateway=False)
        return _Suggestion(0, is_this_gateway=not own)


def _commit_if_due(native: NativeClient, request: Request, place: GroupQueue, cursor: _Cursor) -> None:
    """Commit the offset that a pull carries. It only moves forward, since it may cross a later commit elsewhere."""
    now = trio.current_time()
    if now > cursor.committed_at + _COMMIT_PERIOD_S and (offset := request.number("commitOffset", 0)) > 0:
        cursor.committed_at = now
        native.commits.add(place.group, place.topic, place.queue, offset, only_forward=True)


def _wait_s(request: Request, flags: int) -> float:
    if not flags & _FLAG_SUSPEND:
        return 0.0
    return min(max(request.number("suspendTimeoutMillis", 0) / 1000, 0.0), _LONGEST_WAIT_S)


def _pull_status(page: Page, offset: int, *, has_messages: bool) -> int:
    if not page.start <= offset <= page.end:
        return ResponseCode.PULL_OFFSET_MOVED
    if has_messages:
        return ResponseCode.SUCCESS
    if offset == page.end:
        return ResponseCode.PULL_NOT_FOUND
    return ResponseCode.PULL_RETRY_IMMEDIATELY
