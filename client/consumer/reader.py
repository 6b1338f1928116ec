"""Reading a topic without a group, from every broker group, one reply ahead of the reader."""

import math
from collections import deque
from collections.abc import AsyncGenerator, Collection, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

import trio

from mqcluster.client.consumer.cursor import Cursor, Fetched
from mqcluster.client.consumer.subscription import Subscription
from mqcluster.client.message import Message, ReceivedBatch, Unread
from mqcluster.client.routing.cluster import Cluster, on_each
from mqcluster.client.routing.scope import ReadScope
from mqcluster.protocol.errors import Error
from mqcluster.protocol.groups import FilterSpec
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import Signal

_PREFETCHED_REPLIES = 2


class _Reply(NamedTuple):
    """Batches that were fetched and are not being read yet, and the cursor that fetched them."""

    cursor: Cursor
    batches: list[ReceivedBatch]


class Reader(Subscription):
    """What `subscribe` gives without a group. The brokers remember nothing of it."""

    def __init__(
        self,
        cluster: Cluster,
        topic: str,
        queues: Collection[int] | None,
        filter_: FilterSpec,
        idle_s: float,
        timeout_s: float,
    ) -> None:
        self._cluster = cluster
        self._scope = ReadScope(cluster, topic)
        self._new_cursor = partial(Cursor, topic, queues, filter_, idle_s, self._on_fetched)
        self._timeout_s = timeout_s
        self._cursors: dict[str, Cursor] = {}  # by broker group
        self._start_ms: int | None = 0
        self._replies: deque[_Reply] = deque()
        self._batches: Iterator[ReceivedBatch] = iter(())  # the rest of the reply that is being read
        self._current: tuple[ReceivedBatch, Unread] | None = None  # the batch that is being read
        self._error: Error | None = None
        self._ended = False
        self._arrived = Signal()

    @property
    def topic_exists(self) -> bool:
        return any(
            cursor.topic_exists if cursor.has_start else self._scope.holds(cursor.group)
            for cursor in self._cursors.values()
        )

    async def seek(self, start_ms: int | None, deadline: float) -> None:
        """Find the start in each broker group that has a leader. The others are read when they can be."""
        await self._scope.survey(deadline)
        self._start_ms = current_clock().wall_ms() if start_ms is None else start_ms
        self._add_cursors()
        groups = [cursor.group for cursor in self._cursors.values()]
        awaited = [group for group in groups if group.leader] or groups
        results = await on_each(awaited, lambda group: self._cursors[group.name].seek(start_ms, deadline))
        for error in filter(None, results.values()):
            raise error

    def _add_cursors(self) -> None:
        for name, group in self._cluster.groups.items():
            if name not in self._cursors:
                timeout_s = self._timeout_s if self._scope.expects(group) else math.inf
                self._cursors[name] = self._new_cursor(group, self._start_ms, timeout_s)

    async def _iterate(self) -> AsyncGenerator[Message, None]:
        message: Message
        while self._current is not None or await self._next_batch():
            assert self._current is not None
            current = self._current
            batch, unread = current
            for message, message.slot, message.body in unread:
                message.batch = batch
                yield message
            if self._current is current:  # `receive` may have moved on meanwhile
                self._current = None

    async def _receive(self, limit: int) -> list[Message]:
        messages: list[Message] = []
        message: Message
        while self._current is not None or self._take_batch() or (not messages and await self._next_batch()):
            assert self._current is not None
            batch, unread = self._current
            for message, message.slot, message.body in islice(unread, max(limit, 1) - len(messages)):
                message.batch = batch
                messages.append(message)
            if messages and len(messages) >= limit:
                break
            self._current = None
        return messages

    async def _available(self, wanted: int) -> Iterable[Message]:
        first = await self._receive(1)
        return chain(first, self._rest_of_reply())

    def _rest_of_reply(self) -> Iterator[Message]:
        message: Message
        while self._current is not None or self._take_batch():
            assert self._current is not None
            batch, unread = self._current
            for message, message.slot, message.body in unread:
                message.batch = batch
                yield message
            self._current = None

    async def receive_batches(self) -> list[ReceivedBatch]:
        """Return a whole reply unopened. Use no other way of reading with it."""
        while not (batches := list(self._batches)) and await self._next_reply():
            pass
        return batches

    async def commit(self) -> None:
        """Without a group there is nothing to commit."""

    async def aclose(self) -> None:
        self._ended = True
        for cursor in self._cursors.values():
            cursor.close()
        self._arrived.fire()
        await super().aclose()

    def _take_batch(self) -> bool:
        """Go on to the reply's next batch, if it has one."""
        if (batch := next(self._batches, None)) is None:
            return False
        self._current = batch, batch.open()
        return True

    async def _next_batch(self) -> bool:
        while not self._take_batch():
            if not await self._next_reply():
                return False
        return True

    async def _next_reply(self) -> bool:
        """Wait for a reply, and start reading it. False means that the reader is idle or closed."""
        await trio.lowlevel.checkpoint()
        while not self._replies:
            if self._error is not None:
                error, self._error = self._error, None
                raise error
            if self._ended or self._is_idle():
                self._ended = True
                return False
            self._fetch_from_all()
            with self._cluster.watching(self._arrived.fire):
                await self._arrived.wait()
        cursor, batches = self._replies.popleft()
        self._batches = iter(batches)
        self._prefetch(cursor)
        return True

    def _is_idle(self) -> bool:
        cursors = self._cursors.values()
        # A broker group without the topic does not count, since it may be down without harm.
        needed = [cursor for cursor in cursors if cursor.topic_exists or self._scope.expects(cursor.group)]
        return all(cursor.is_idle for cursor in needed or cursors)

    def _prefetch(self, cursor: Cursor) -> None:
        """Fetch ahead while there is a backlog. All broker groups are asked, so that one cannot starve the others."""
        if cursor.has_backlog and len(self._replies) < _PREFETCHED_REPLIES and not self._ended:
            self._fetch_from_all()

    def _fetch_from_all(self) -> None:
        self._add_cursors()
        for cursor in self._cursors.values():
            cursor.fetch()

    def _on_fetched(self, cursor: Cursor, result: Fetched) -> None:
        self._arrived.fire()
        if isinstance(result, Error):
            self._error = result
        elif result is not None:
            self._replies.append(_Reply(cursor, result))
            self._prefetch(cursor)
