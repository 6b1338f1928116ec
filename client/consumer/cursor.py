"""Where a reader without a group is in one broker group's queues, and its long poll there."""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial

import trio

from mqcluster.client.message import ReceivedBatch, split_reply
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.calls import Call
from mqcluster.protocol.errors import Error, InvalidRequest
from mqcluster.protocol.groups import FilterSpec
from mqcluster.protocol.limits import check_queue
from mqcluster.protocol.requests.fetch import Fetch, FetchReply, QueueOffset, Seek, SeekReply

logger = logging.getLogger("mqcluster.client")

_POLL_S = 60.0

# What a poll came back with. None means that it brought nothing to read.
Fetched = list[ReceivedBatch] | Error | None


class Cursor:
    """The next offset of each of a topic's queues in one broker group. It has at most one request out."""

    def __init__(
        self,
        topic: str,
        queues: Collection[int] | None,
        filter_: FilterSpec,
        idle_s: float,
        on_reply: Callable[["Cursor", Fetched], None],
        group: BrokerGroup,
        start_ms: int | None,
        timeout_s: float,
    ) -> None:
        self.group = group
        self.has_start = False  # the broker has said at which offsets to start
        self.has_backlog = False  # another fetch would find something at once
        self.is_idle = False
        self._topic = topic
        self._chosen_queues = set(queues or ())  # empty for all of them
        self._filter = filter_
        self._on_reply = on_reply
        self._start_ms = start_ms
        self._timeout_s = timeout_s
        self._idle_s = idle_s
        self._idle_for_s = 0.0
        self._topic_id = 0  # until the topic exists
        self._queue_count = 0
        self._offsets: dict[int, int] = {}  # by queue; also of queues that have gone, and may come back
        self._call: Call[SeekReply] | Call[FetchReply] | None = None

    @property
    def topic_exists(self) -> bool:
        return self._topic_id != 0

    async def seek(self, start_ms: int | None, deadline: float) -> None:
        reply = await self.group.call(Seek(self._topic, start_ms), deadline=deadline)
        self._start_at(reply.topic_id, reply.offsets)

    def fetch(self) -> None:
        """Ask for messages, or first for where to start, unless a request is out already."""
        if self._call is not None:
            return
        wait_s = min(_POLL_S, self._timeout_s or _POLL_S)
        if not self.is_idle:  # once it is, it only waits for the other groups to be
            wait_s = min(wait_s, self._idle_s - self._idle_for_s)
        deadline = trio.current_time() + wait_s + self._timeout_s if self._timeout_s < math.inf else math.inf
        if self.has_start:
            self._call = Call(self._fetch_request(wait_s), b"", deadline, partial(self._on_answer, wait_s))
        else:
            self._call = Call(Seek(self._topic, self._start_ms), b"", deadline, partial(self._on_answer, wait_s))
        self.group.submit(self._call)

    def close(self) -> None:
        if self._call is not None:
            self.group.withdraw(self._call)

    def _fetch_request(self, wait_s: float) -> Fetch:
        queues = [queue for queue in self._chosen_queues or range(self._queue_count) if queue < self._queue_count]
        offsets = tuple([QueueOffset(queue, self._offsets.get(queue, 0)) for queue in queues])
        kind, text = self._filter
        return Fetch(self._topic, self._topic_id, self._queue_count, offsets, kind, text, wait_s)

    def _on_answer(self, waited_s: float, reply: SeekReply | FetchReply | Error, blob: memoryview) -> None:
        self._call = None
        self.has_backlog = False
        fetched: Fetched = None
        try:
            if isinstance(reply, Error):
                fetched = reply
            elif isinstance(reply, SeekReply):
                self._start_at(reply.topic_id, reply.offsets)
            else:
                fetched = self._read(reply, blob, waited_s)
        except InvalidRequest as error:  # the topic lacks a chosen queue
            fetched = error
        self._on_reply(self, fetched)

    def _read(self, reply: FetchReply, blob: memoryview, waited_s: float) -> list[ReceivedBatch] | None:
        self.has_backlog = reply.more
        if reply.topic_id != self._topic_id:  # it was created, deleted or replaced
            self._start_at(reply.topic_id, [0] * reply.queues)
            self._offsets.clear()  # its queues are read from their starts, which need not be at 0
            return None
        if reply.queues != self._queue_count:
            self._queue_count = reply.queues
            return None
        if not reply.cursors:
            # The broker itself waited this long, so the time was spent connected and caught up.
            self._idle_for_s += waited_s
            self.is_idle = self._idle_for_s >= self._idle_s
            return None
        self._restart_idle()
        self._warn_of_gaps(reply)
        self._offsets.update(reply.cursors)
        group = (self.group.id, self.group.name)
        parts = split_reply(reply.batches, blob)
        return [ReceivedBatch(group, self._topic, header, payload) for header, payload in parts]

    def _warn_of_gaps(self, reply: FetchReply) -> None:
        """A queue in which the reader has no offset yet is read from its start, wherever that is."""
        missed = sum(gap.messages for gap in reply.missed if gap.queue in self._offsets)
        if missed:
            logger.warning(
                "missed %s of the messages of %r in broker group %r, which were deleted before they were read. "
                "Retention waits only for consumer groups, so read with a group to get them all.",
                f"{missed:,}",
                self._topic,
                self.group.name,
            )

    def _start_at(self, topic_id: int, offsets: Sequence[int]) -> None:
        if topic_id:
            for queue in self._chosen_queues:
                check_queue(self._topic, queue, len(offsets))
        self.has_start = True
        self._restart_idle()
        self._topic_id = topic_id
        self._queue_count = len(offsets)
        self._offsets = dict(enumerate(offsets))

    def _restart_idle(self) -> None:
        self._idle_for_s = 0.0
        self.is_idle = False
