"""A client's estimate of the group's time, which the deadlines of requests are written in."""

from mqcluster.protocol.util.clock import current_clock


class GroupTime:
    """The difference between a broker group's time and this process's, learned from the replies to long polls."""

    def __init__(self) -> None:
        self._clock = current_clock()
        self._offset_ms: float | None = None  # from this process's monotonic time

    def observe(self, asked_at: float, began_ms: int, ended_ms: int) -> None:
        """Note the group's time at the start and the end of a long poll.

        An answer that was read late says little about the time, so the estimate moves only as far as it must.
        """
        lowest_ms = ended_ms - self._clock.monotonic() * 1000
        highest_ms = began_ms - asked_at * 1000
        self._offset_ms = max(lowest_ms, min(self._offset_ms or lowest_ms, highest_ms))

    def now_ms(self) -> float:
        assert self._offset_ms is not None
        return self._clock.monotonic() * 1000 + self._offset_ms
