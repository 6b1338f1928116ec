"""A lone reader's place in one broker group's queues, and its long poll there."""

import math
from collections.abc import Callable, Collection
from typing import Any

import trio

from mqcluster.client.message import ReceivedBatch, split_reply
from mqcluster.client.routing.broker_group import BrokerGroup, Call
from mqcluster.protocol.errors import Error, InvalidRequest
from mqcluster.protocol.limits import check_queue
from mqcluster.protocol.requests import Op

_POLL_S = 60.0


class Cursor:
    def __init__(
        self,
        topic: str,
        queues: Collection[int] | None,
        filter_: tuple[str, str],
        idle_s: float,
        on_reply: Callable[["Cursor", list[ReceivedBatch] | Error | None], None],
        group: BrokerGroup,
        start_ms: int | None,
        timeout_s: float,
    ) -> None:
        self.group = group
        self.more = self.is_idle = False
        self._topic, self._only, self._filter, self._on_reply = topic, set(queues or ()), filter_, on_reply
        self._idle_s, self._idle_for_s, self._timeout_s = idle_s, 0.0, timeout_s
        self._start_ms, self.placed = start_ms, False
        self._topic_id = self._queues = 0  # until the topic exists
        self._cursors: dict[int, int] = {}  # also of queues that have gone, and may come back
        self._call: Call | None = None

    @property
    def topic_exists(self) -> bool:
        return self._topic_id != 0

    async def seek(self, start_ms: int | None, deadline: float) -> None:
        self._place(*await self.group.call(Op.SEEK, self._topic, start_ms, deadline=deadline))

    def fetch(self) -> None:
        if self._call is not None:
            return
        wait_s = min(_POLL_S, self._timeout_s or _POLL_S)
        if not self.is_idle:  # once it is, it only waits for the other groups to be
            wait_s = min(wait_s, self._idle_s - self._idle_for_s)
        cursors = [(queue, self._cursors.get(queue, 0)) for queue in self._only or range(self._queues)]
        cursors = [cursor for cursor in cursors if cursor[0] < self._queues]
        head: tuple[Any, ...] = (Op.FETCH, self._topic, self._topic_id, self._queues, cursors, *self._filter, wait_s)
        if not self.placed:
            head = (Op.SEEK, self._topic, self._start_ms)
        deadline = trio.current_time() + wait_s + self._timeout_s if self._timeout_s < math.inf else math.inf
        self._call = Call(head, b"", deadline, self._answered, writes=False)
        self.group.submit(self._call)

    def close(self) -> None:
        if self._call is not None:
            self.group.withdraw(self._call)

    def _answered(self, result: Any, blob: memoryview) -> None:
        assert self._call is not None
        waited_s, self._call, self.more = self._call.head[-1], None, False
        try:
            if not isinstance(result, Error):
                result = self._read(result, blob, waited_s)
        except InvalidRequest as error:
            result = error
        self._on_reply(self, result)

    def _read(self, result: Any, blob: memoryview, waited_s: float) -> list[ReceivedBatch] | None:
        if not self.placed:
            self._place(*result)
            return None
        topic_id, queues, self.more, cursors, headers = result
        if topic_id != self._topic_id:
            self._place(topic_id, [0] * queues)
        elif queues != self._queues:
            self._queues = queues
        elif not cursors:
            # The broker itself waited this long, so the time was spent connected and caught up.
            self._idle_for_s += waited_s
            self.is_idle = self._idle_for_s >= self._idle_s
        else:
            self._idle_for_s, self.is_idle = 0.0, False
            self._cursors.update(cursors)
            group = (self.group.id, self.group.name)
            return [ReceivedBatch(group, self._topic, *part) for part in split_reply(headers, blob)]
        return None

    def _place(self, topic_id: int, offsets: list[int]) -> None:
        for queue in self._only if topic_id else ():
            check_queue(self._topic, queue, len(offsets))
        self.placed, self.is_idle, self._idle_for_s = True, False, 0.0
        self._topic_id, self._queues, self._cursors = topic_id, len(offsets), dict(enumerate(offsets))
