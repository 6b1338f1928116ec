"""Keeps a member's window filled, with one long poll at a time, and measures how long it has been idle."""

import math
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from mqcluster.client.consumer.prefetch import PrefetchBuffer
from mqcluster.client.routing.broker_group import BrokerGroup, Call
from mqcluster.protocol.errors import Error
from mqcluster.protocol.groups import JoinInfo, is_retries, stream_of
from mqcluster.protocol.requests import Op

_POLL_S = 60.0
_SHORTEST_RETRYING_POLL_S = 0.1


class Fetcher:
    def __init__(
        self,
        group: BrokerGroup,
        prefetched: PrefetchBuffer,
        join_info: JoinInfo,
        idle_s: float,
        on_reply: Callable[[bool], None],  # told whether the reply has messages that failed before
        on_error: Callable[[Error], None],
    ) -> None:
        self._group, self._prefetched, self._join_info = group, prefetched, join_info
        self._on_reply, self._on_error = on_reply, on_error
        self._poll: Call | None = None
        # Idleness is the sum of the polls that came back empty, so an outage adds nothing to it.
        self._idle_s, self._idle_for_s = max(idle_s, 0.001), 0.0
        self._poll_counts_s = 0.0

    @property
    def is_idle(self) -> bool:
        return self._idle_for_s >= self._idle_s and not self._prefetched.is_retrying

    def restart_idle(self) -> None:
        if self._idle_for_s >= self._idle_s:  # the poll that is out is a long one
            self.cancel()
        self._idle_for_s = self._poll_counts_s = 0.0

    def cancel(self) -> None:
        if self._poll is not None:
            self._group.withdraw(self._poll)
            self._poll = None

    def advance(self, subscription_id: int, *, settled: bool) -> None:
        """Poll if there is room. Until the sharing is `settled`, more queues may come, so nothing counts as idle."""
        prefetched = self._prefetched
        if prefetched.is_retrying:
            self.restart_idle()
        if self._poll is not None or (credit := prefetched.credit) <= 0:
            return
        cursors = [
            (stream_of(owned_queue.queue, retries=retries), owned_queue.epoch, owned_queue.cursors[retries])
            for owned_queue in prefetched.queues.values()
            if owned_queue.active
            for retries in (False, True)
        ]
        counting = settled and self._idle_for_s < self._idle_s
        wait_s = self._poll_counts_s = min(_POLL_S, self._idle_s - self._idle_for_s) if counting else _POLL_S
        if prefetched.is_retrying or not settled:
            wait_s, self._poll_counts_s = max(wait_s, _SHORTEST_RETRYING_POLL_S), 0.0
        head = (Op.POLL, subscription_id, self._join_info.member_id, cursors, credit, float(wait_s))
        self._poll = Call(head, b"", math.inf, partial(self._fetched, monotonic()), writes=False)
        self._group.submit(self._poll)

    def _fetched(self, asked_at: float, result: Any, blob: memoryview) -> None:
        self._poll = None
        if isinstance(result, Error):
            self._on_error(result)
            return
        _, cursors, headers, in_place, began_ms, ended_ms = result
        self._group.time.observe(asked_at, began_ms, ended_ms)
        self._idle_for_s = 0.0 if cursors else self._idle_for_s + self._poll_counts_s
        self._prefetched.add(
            (self._group.id, self._group.name), self._join_info.topic, cursors, headers, in_place, blob
        )
        self._on_reply(bool(in_place) or any(is_retries(header[0]) for header in headers))
