"""Keeps a member's prefetch buffer filled, and measures how long it has been idle."""

import math
from collections.abc import Callable
from functools import partial

from mqcluster.client.consumer.prefetch import PrefetchBuffer
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.client.routing.calls import Call
from mqcluster.protocol.errors import Error
from mqcluster.protocol.groups import JoinInfo, is_retries, stream_of
from mqcluster.protocol.requests.members import Poll, PollReply, StreamCursor
from mqcluster.protocol.util.clock import current_clock

_POLL_S = 60.0
_SHORTEST_UNCOUNTED_POLL_S = 0.1


class Fetcher:
    """Polls for a member's queues, one long poll at a time.

    Idle time is the sum of the polls that came back empty, so an outage adds nothing to it.
    """

    def __init__(
        self,
        group: BrokerGroup,
        prefetched: PrefetchBuffer,
        join_info: JoinInfo,
        idle_s: float,
        on_fetched: Callable[[bool], None],  # told whether the reply has messages that failed before
        on_error: Callable[[Error], None],
    ) -> None:
        self._clock = current_clock()
        self._group = group
        self._prefetched = prefetched
        self._join_info = join_info
        self._on_fetched = on_fetched
        self._on_error = on_error
        self._poll: Call[PollReply] | None = None
        self._idle_s = max(idle_s, 0.001)
        self._idle_for_s = 0.0
        self._poll_counts_s = 0.0  # what the poll that is out adds to the idle time, if it comes back empty

    @property
    def is_idle(self) -> bool:
        return self._idle_for_s >= self._idle_s and not self._prefetched.is_retrying

    def restart_idle(self) -> None:
        if self._idle_for_s >= self._idle_s:  # the poll that is out is a long one
            self.cancel()
        self._idle_for_s = 0.0
        self._poll_counts_s = 0.0

    def cancel(self) -> None:
        if self._poll is not None:
            self._group.withdraw(self._poll)
            self._poll = None

    def advance(self, subscription_id: int, *, balanced: bool) -> None:
        """Poll if there is room. Until the group is `balanced`, more queues may come, so no time counts as idle."""
        prefetched = self._prefetched
        if prefetched.is_retrying:
            self.restart_idle()
        if self._poll is not None or (credit := prefetched.credit) <= 0:
            return
        wait_s = _POLL_S
        if balanced and self._idle_for_s < self._idle_s:
            wait_s = min(wait_s, self._idle_s - self._idle_for_s)
        if balanced and not prefetched.is_retrying:
            self._poll_counts_s = wait_s
        else:
            self._poll_counts_s = 0.0
            wait_s = max(wait_s, _SHORTEST_UNCOUNTED_POLL_S)
        cursors = [
            StreamCursor(stream_of(queue.number, retries=retries), queue.epoch, queue.next_offsets[retries])
            for queue in prefetched.queues.values()
            if queue.active
            for retries in (False, True)
        ]
        request = Poll(subscription_id, self._join_info.member_id, tuple(cursors), credit, float(wait_s))
        self._poll = Call(request, b"", math.inf, partial(self._on_reply, self._clock.monotonic()))
        self._group.submit(self._poll)

    def _on_reply(self, asked_at: float, reply: PollReply | Error, blob: memoryview) -> None:
        self._poll = None
        if isinstance(reply, Error):
            self._on_error(reply)
            return
        self._group.time.observe(asked_at, reply.began_ms, reply.ended_ms)
        if reply.cursors:
            self._idle_for_s = 0.0
        else:
            self._idle_for_s += self._poll_counts_s
        self._prefetched.add(self._group, self._join_info.topic, reply, blob)
        self._on_fetched(bool(reply.in_place) or any(is_retries(header.stream) for header in reply.batches))
