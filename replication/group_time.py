"""The group's time now, for the parts of a broker that only need to read it."""

from mqcluster.protocol.util.clock import current_clock
from mqcluster.replication.clock import GroupClock


class GroupTime:
    """Reads a `GroupClock` at the present moment. The true time lies between `earliest_ms` and `latest_ms`."""

    def __init__(self, group_clock: GroupClock) -> None:
        self.lead_s = 0.0  # how far `mqcluster.testing` has moved it on. No request or setting can
        self._clock = current_clock()
        self._group_clock = group_clock

    def earliest_ms(self) -> int:
        """Return a time that a majority's clocks have reached. Things fall due and expire by it."""
        return self._group_clock.earliest_ms(self._clock.monotonic() + self.lead_s)

    def latest_ms(self) -> int:
        """Return a time that a majority's clocks have not passed. Delays are counted from it."""
        return self._group_clock.latest_ms(self._clock.monotonic() + self.lead_s)

    def seconds_until(self, time_ms: float) -> float:
        """Return how long it is until `earliest_ms` reaches a time."""
        return self._group_clock.seconds_until(time_ms, self._clock.monotonic() + self.lead_s)

    def real_ms(self, time_ms: int) -> int:
        """Undo a test's move of the clock, for deadlines that a caller waits out in real time."""
        return time_ms - round(self.lead_s * 1000)
