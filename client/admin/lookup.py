"""The admin calls that find messages, and tell what became of them."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from datetime import datetime
from typing import NamedTuple

import trio

from mqcluster.client.admin.base import on_all
from mqcluster.client.admin.topics import TopicAdmin
from mqcluster.client.message import Message, ReceivedBatch
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.protocol.codec import decode
from mqcluster.protocol.errors import InvalidRequest, LimitExceeded, NotFound, Unavailable
from mqcluster.protocol.limits import KIB, MAX_ATTRIBUTE_BYTES, MIB, text_size
from mqcluster.protocol.requests.fetch import DeliveredBatch
from mqcluster.protocol.requests.lookups import FindMessages, ShowMessage, TracedMessage
from mqcluster.protocol.schema import from_plain
from mqcluster.protocol.traces import GroupTrace, Page
from mqcluster.protocol.util.times import from_epoch_ms, to_epoch_ms

_NO_LIMIT = 2**62

LOG_END = (2**62, 2**62)  # the cursor from which a search goes backwards


class GroupProgress(NamedTuple):
    """How far a group, or a broadcast member, has got with one message."""

    group: str
    broadcast: str | None
    state: str  # unread, filtered out, in flight, acknowledged, retrying, dead or purged
    failures: int  # the number of the last attempt that failed
    error: str | None
    failed_at: datetime | None
    retry_at: datetime | None
    member: str | None  # that has it in flight
    rejected: bool = False  # it is dead by `message.reject`, and not for lack of retries


class MessageStory(NamedTuple):
    """A message, and what became of it."""

    message: Message  # its `offset` is -1 until it is stored
    state: str  # undecided, parked, rolled back, scheduled, cancelled or stored
    sent_at: datetime
    producer_group: str | None
    groups: tuple[GroupProgress, ...]  # of a stored message


class _Search:
    """One broker group's part of a search."""

    def __init__(self, group: BrokerGroup) -> None:
        self.group = group
        self.cursor: tuple[int, int] | None = (0, 0)
        self.traces: list[MessageStory] = []
        self.seen: set[int] = set()


class LookupAdmin(TopicAdmin):
    """The part of `Admin` that finds messages."""

    async def show_message(self, message_id: str) -> MessageStory:
        """Return the message with this id, and what became of it."""
        text_size("a message id", message_id)
        group = await self._cluster.group_of(message_id, self._deadline())
        _, rows = await self._look_up(group, ShowMessage(message_id))
        if not rows:
            raise NotFound(
                f"there is no message {message_id.strip().lower()}. Check the id; "
                "or else retention has removed the message, or its topic was deleted."
            )
        return read_trace(group, rows[0])

    async def find_messages(
        self, topic: str, key: str, *, since: datetime | None = None, limit: int | None = None
    ) -> list[MessageStory]:
        """List the messages that have `key` as a key or as their shard key, oldest first.

        `since` leaves out those whose `stored_at` is earlier. `message_pages` gives them a page at a time.
        """
        async with aclosing(self.message_pages(topic, key, since=since, limit=limit)) as pages:
            return [trace async for page in pages for trace in page]

    async def message_pages(
        self, topic: str, key: str, *, since: datetime | None = None, limit: int | None = None
    ) -> AsyncGenerator[list[MessageStory], None]:
        if text_size("a key", key) > MAX_ATTRIBUTE_BYTES:
            raise LimitExceeded(
                f"the key is over the limit of {MAX_ATTRIBUTE_BYTES // KIB} KiB, so no message has it. "
                "Give the key as it was sent."
            )
        if limit is not None and (type(limit) is not int or limit < 1):
            raise InvalidRequest(f"limit must be a whole number, 1 or more, not {limit!r:.40}.")
        since_ms = 0 if since is None else to_epoch_ms("since", since)
        left = min(limit or _NO_LIMIT, _NO_LIMIT)
        searches = {group: _Search(group) for group in self._holders(*await self._existing(topic))}

        async def refill(group: BrokerGroup) -> None:
            search = searches[group]
            while search.cursor is not None and not search.traces:
                try:
                    page, rows = await self._look_up(group, FindMessages(topic, key, since_ms, left, *search.cursor))
                except NotFound:  # this group has yet to make its queues, or the topic has just been deleted
                    search.cursor = None
                    return
                search.traces = [read_trace(group, row) for row in rows if row.trace.id not in search.seen]
                search.seen.update(row.trace.id for row in rows)
                search.cursor = page.cursor

        while left:
            await on_all(searches, refill)
            if not (page := _merge(list(searches.values()))[:left]):
                return
            left -= len(page)
            yield page

    async def _newest_first(
        self, group: BrokerGroup, topic: str, key: str, since_ms: int, page_messages: int
    ) -> AsyncGenerator[MessageStory, None]:
        """Yield one broker group's messages with a key, so that a caller who wants the last few need not see all."""
        cursor: tuple[int, int] | None = LOG_END
        seen: set[int] = set()
        while cursor is not None:
            request = FindMessages(topic, key, since_ms, page_messages, *cursor, backwards=True)
            page, rows = await self._look_up(group, request)
            for row in rows:
                if row.trace.id not in seen:
                    seen.add(row.trace.id)
                    yield read_trace(group, row)
            cursor = page.cursor

    async def _look_up(
        self, group: BrokerGroup, request: FindMessages | ShowMessage
    ) -> tuple[Page, tuple[TracedMessage, ...]]:
        """Ask again for as long as the leader's index is behind its log."""
        deadline = self._deadline()
        while True:
            page, blob = await self._call_in_full(group, request)
            if not page.unindexed_bytes:
                return page, from_plain(decode(blob), tuple[TracedMessage, ...])
            if trio.current_time() >= deadline:
                raise Unavailable(
                    f"the leader of broker group {group.name!r} is building its look-up index, and has "
                    f"{page.unindexed_bytes // MIB + 1:,} MiB of log to go. Try again later, or give a longer timeout."
                )


def _merge(searches: list[_Search]) -> list[MessageStory]:
    """Take the oldest traces, until a group that has more must be asked for them."""
    merged = []
    while waiting := [search for search in searches if search.traces]:
        oldest = min(waiting, key=lambda search: search.traces[0].sent_at)
        merged.append(oldest.traces.pop(0))
        if not oldest.traces and oldest.cursor is not None:
            break
    return merged


def read_trace(group: BrokerGroup, traced: TracedMessage) -> MessageStory:
    trace = traced.trace
    header = DeliveredBatch(
        stream=0,
        size_bytes=len(traced.payload),
        queue=trace.queue,
        first_offset=trace.offset,
        messages=1,
        columns_bytes=traced.columns_bytes,
        first_id=trace.id,
        stored_ms=trace.stored_ms,
        due_ms=trace.due_ms,
        offsets=None,
    )
    (message,) = ReceivedBatch((group.id, group.name), trace.topic, header, memoryview(traced.payload)).messages()
    groups = tuple(map(_read_progress, trace.groups))
    return MessageStory(message, trace.state, from_epoch_ms(trace.sent_ms), trace.producer_group, groups)


def _read_progress(trace: GroupTrace) -> GroupProgress:
    return GroupProgress(
        group=trace.group,
        broadcast=trace.broadcast or None,
        state=trace.state,
        failures=trace.failures,
        error=trace.error,
        failed_at=None if trace.failed_ms is None else from_epoch_ms(trace.failed_ms),
        retry_at=None if trace.retry_ms is None else from_epoch_ms(trace.retry_ms),
        member=trace.member,
        rejected=trace.rejected,
    )
