"""The group's time now, for the parts of a broker that only need to read it."""

import time

from mqcluster.replication.clock import GroupClock


class GroupTime:
    """Reads a `GroupClock` at the present moment. The true time lies between `earliest_ms` and `latest_ms`."""

    def __init__(self, clock: GroupClock) -> None:
        self._clock = clock

    def earliest_ms(self) -> int:
        """Return a time that a majority's clocks have reached. Things fall due and expire by it."""
        return self._clock.earliest_ms(time.monotonic())

    def latest_ms(self) -> int:
        """Return a time that a majority's clocks have not passed. Delays are counted from it."""
        return self._clock.latest_ms(time.monotonic())

    def seconds_until(self, time_ms: float) -> float:
        """Return how long it is until `earliest_ms` reaches a time."""
        return self._clock.seconds_until(time_ms, time.monotonic())

    def real_ms(self, time_ms: int) -> int:
        """Undo a test's move of the clock, for deadlines that a caller waits out in real time."""
        return time_ms - round(self._clock.lead_s * 1000)
