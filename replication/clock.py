"""The group's time: the median of its members' wall clocks, so that one wrong clock changes nothing.

Each clock is known as bounds on its distance from this process's monotonic clock. A sample therefore
stays good while its member is down, and no step of a wall clock disturbs the others' samples.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

from mqcluster.replication.raft.membership import majority

_DRIFT = 0.0002  # how fast two monotonic clocks may part, in seconds a second
_WRONG_S = 0.1  # a clock that is this far from the group's time is wrong
_SILENT_S = 1.0  # how long the sample of a wrong clock is kept
_FORGET_S = 600.0  # how long any other is kept


class Sample(NamedTuple):
    """Bounds on how far a member's wall clock is ahead of this process's monotonic clock, in seconds."""

    low: float
    high: float
    taken_at: float


class GroupClock:
    """Keeps a sample of each member's clock, and gives the group's time as two bounds."""

    def __init__(self) -> None:
        self.known = False
        self._samples: dict[str, Sample] = {}
        self._low = self._high = 0.0

    def observe(self, member: str, wall: float, asked_at: float, now: float) -> None:
        """Note that a member read its clock as `wall` between two of our monotonic times."""
        low = wall - now
        high = wall - asked_at
        if (earlier := self._samples.get(member)) is not None:
            drift = (now - earlier.taken_at) * _DRIFT
            if earlier.low - drift <= high and low <= earlier.high + drift:
                low = max(low, earlier.low - drift)
                high = min(high, earlier.high + drift)
        self._samples[member] = Sample(low, high, now)

    def recompute(self, voters: Collection[str], now: float) -> None:
        """Work the group's time out again. Without a majority of samples, the last answer stands."""
        for member, sample in list(self._samples.items()):
            # A silent member's wrong clock may have been put right, and must not join another wrong one.
            wrong = sample.low > self._high + _WRONG_S or sample.high < self._low - _WRONG_S
            if now - sample.taken_at > (_SILENT_S if wrong else _FORGET_S):
                del self._samples[member]
        samples = [self._samples[voter] for voter in voters if voter in self._samples]
        needed = majority(len(voters))
        if len(samples) >= needed:
            low = sorted(sample.low for sample in samples)[-needed]
            high = sorted(sample.high for sample in samples)[needed - 1]
            self._low = low
            self._high = high
            self.known = True

    def earliest_ms(self, now: float) -> int:
        """A time that a majority's clocks have reached. Things fall due and expire by it."""
        return math.floor((now + self._low) * 1000)

    def latest_ms(self, now: float) -> int:
        """A time that a majority's clocks have not passed. Delays are counted from it."""
        return math.ceil((now + self._high) * 1000)

    def seconds_until(self, time_ms: float, now: float) -> float:
        return time_ms / 1000 - now - self._low

    def skew_ms(self, member: str) -> int | None:
        """Return how far a member's clock is certainly ahead of the group's time, or behind it, if that is known."""
        sample = self._samples.get(member)
        if sample is None or not self.known:
            return None
        return round((max(sample.low - self._high, 0) + min(sample.high - self._low, 0)) * 1000)
