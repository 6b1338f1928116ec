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
from mqcluster.protocol.limits import KIB, MAX_QUEUES, MIB, check_name, check_queue
from mqcluster.protocol.requests import Op

_COMMITS, _WAITS, _HAS_FILTER, _LITE = 1, 2, 4, 16

_FEWEST_AHEAD, _MOST_AHEAD = 512, 8192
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

MessageFilter = tuple[str, str] | None
# A pull's offset, filter and user, and the count of changes to layouts, which a topic's deletion raises.
Asked = tuple[int, MessageFilter, User, int]


class GroupQueue(NamedTuple):
    group: str
    topic: str
    queue: int


class Page(NamedTuple):
    start: int
    end: int
    next_offset: int
    batches: list[ReceivedBatch]


@dataclass
class _Cursor:
    """How far a connection has pulled in a queue, and what has been read beyond that."""

    asked: Asked | None = None  # the pull that `records` would answer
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
    native: NativeClient, place: GroupQueue, offset: int, message_filter: MessageFilter, count: int, wait_s: float = 0.0
) -> Page:
    group, until = native.group, trio.current_time() + wait_s + _LATE_S
    reply, blob = await group.call_in_full(Op.READ_QUEUE, *place, offset, message_filter, count, wait_s, deadline=until)
    batches = [ReceivedBatch((group.id, group.name), place.topic, *part) for part in split_reply(reply[3], blob)]
    return Page(reply[0], reply[1], reply[2], batches)


class Pulls:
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
        flags, registration = request.number("sysFlag"), channel.consumers.get(place.group)
        message_filter = registration.filters.get(place.topic) if registration else None
        if flags & _HAS_FILTER:
            message_filter = to_filter(request.fields.get("expressionType", ""), request.fields.get("subscription", ""))
        cursor, now = self._take(channel, place), trio.current_time()
        # A client gives its offset to a follower too, without the flag. This one may cross a later commit elsewhere.
        commits = flags & _COMMITS or (registration and registration.pushed and not registration.broadcast)
        if commits and now > cursor.committed_at + _COMMIT_PERIOD_S and (done := request.number("commitOffset", 0)) > 0:
            cursor.committed_at = now
            native.commits.add(*place, done, only_forward=True)
        asked = (request.natural("queueOffset"), message_filter, native.user, native.group.layouts)
        if cursor.records and cursor.asked == asked:
            self._answer(channel, native, request, cursor)
        else:
            wait_s = min(request.number("suspendTimeoutMillis", 0) / 1000, _LONGEST_WAIT_S) if flags & _WAITS else 0.0
            repeats = bool(flags & _LITE or (registration and registration.pushed))
            channel.spawn(partial(self._read, place, asked, max(wait_s, 0.0), repeats), native, request)
        self._keep(channel, place, cursor)

    async def _read(
        self,
        place: GroupQueue,
        asked: Asked,
        wait_s: float,
        repeats: bool,
        channel: ClientChannel,
        native: NativeClient,
        request: Request,
    ) -> None:
        offset, message_filter, *_ = asked
        await native.directory.gateways(native.group)
        cursor, now = self._take(channel, place), trio.current_time()
        if repeats and not self._suggested_broker(native)[1] and now > cursor.redirected_at + _REDIRECT_PERIOD_S:
            cursor.redirected_at, wait_s = now, 0.0
        self._keep(channel, place, cursor)
        page = await self._wait_for_page(native, place, offset, message_filter, 0.0 if self._leaving else wait_s)
        if channel.connection.congested and page.batches:  # it is not reading its answers
            page = page._replace(next_offset=offset, batches=[])
        cursor = self._take(channel, place)
        cursor.records = [record for b in page.batches for record in pack_records(b, channel.host, self._cluster_name)]
        cursor.offsets = [offset for batch in page.batches for offset in batch.positions]
        cursor.asked, cursor.page = asked, page._replace(batches=[])
        cursor.size_bytes = _CURSOR_BYTES + sum(map(len, cursor.records))
        self._answer(channel, native, request, cursor)
        self._keep(channel, place, cursor)

    async def _wait_for_page(
        self, native: NativeClient, place: GroupQueue, offset: int, message_filter: MessageFilter, wait_s: float
    ) -> Page:
        # The leader decodes all of a batch to give a part of it, so a page is as long as the memory allows.
        share = _READ_AHEAD_BYTES // (_TYPICAL_RECORD_BYTES * (len(self._cursors) or 1))
        count = min(max(share, _FEWEST_AHEAD), _MOST_AHEAD)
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
        assert cursor.asked is not None
        records, page, offset = cursor.records, cursor.page, cursor.asked[0]
        room_bytes = min(_ANSWER_BYTES, request.number("maxMsgBytes", 0) or _ANSWER_BYTES)
        wanted = records[: max(request.number("maxMsgNums", 1), 1)]
        taken = wanted[: max(bisect_right(list(accumulate(map(len, wanted))), room_bytes), 1)]
        del records[: len(taken)], cursor.offsets[: len(taken)]
        next_offset, body = cursor.offsets[0] if records else page.next_offset, b"".join(taken)
        cursor.asked, cursor.size_bytes = (next_offset, *cursor.asked[1:]), cursor.size_bytes - len(body)
        code: int = (
            ResponseCode.SUCCESS
            if taken
            else ResponseCode.PULL_NOT_FOUND
            if offset == page.end
            else ResponseCode.PULL_RETRY_IMMEDIATELY
        )
        code = code if page.start <= offset <= page.end else ResponseCode.PULL_OFFSET_MOVED
        fields = {"nextBeginOffset": next_offset, "minOffset": page.start, "maxOffset": page.end}
        channel.respond(request, fields | {"suggestWhichBrokerId": self._suggested_broker(native)[0]}, body, code)

    def _take(self, channel: ClientChannel, place: GroupQueue) -> _Cursor:
        if (cursor := self._cursors.pop((channel, place), None)) is None:
            return _Cursor()
        self._size_bytes -= cursor.size_bytes
        return cursor

    def _keep(self, channel: ClientChannel, place: GroupQueue, cursor: _Cursor) -> None:
        self._cursors[channel, place] = cursor
        self._size_bytes += cursor.size_bytes
        while self._size_bytes > _READ_AHEAD_BYTES:
            self._take(*next(iter(self._cursors)))

    def forget(self, channel: ClientChannel) -> None:
        for key in [key for key in self._cursors if key[0] is channel]:
            self._take(*key)

    def _suggested_broker(self, native: NativeClient) -> tuple[int, bool]:
        """Return the broker id to pull from next, and whether that is this gateway.

        A client whose pull fails waits 3 s, and tries the same address. So it is kept at a follower, where it does
        not notice the leader's death.
        """
        followers = native.directory.known(native.group)[1:]
        own = [gateway.id for gateway in followers if gateway.broker == native.server]
        others = [gateway.id for gateway in followers if gateway.broker != native.server]
        if own and not self._leaving:
            return own[0], True
        return (others[0], False) if others else (0, not own)
