"""Lets Raft's heartbeats go before requests, when there are so many requests that a heartbeat is late."""

import math

import trio

from mqcluster.protocol.util.clock import current_clock


class HeartbeatPriority:
    """Holds busy tasks back while the node's timer is overdue.

    Trio runs every task that is ready before it looks at timers. So thousands of requests could keep a leader from
    sending heartbeats, until its followers elect another.
    """

    def __init__(self) -> None:
        self._clock = current_clock()
        self.late_at = math.inf  # the monotonic time at which the next heartbeat is overdue. The node moves it on

    def is_late(self) -> bool:
        return self._clock.monotonic() > self.late_at

    async def yield_to_heartbeats(self) -> None:
        """Return at once, without letting other tasks run, unless a heartbeat is overdue."""
        while self.is_late():
            await trio.lowlevel.checkpoint()
