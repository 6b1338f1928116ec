"""How fast counters grow, from one count of them all to the next."""

import math

# A rate is measured over at least the first of these times, and at most the second.
_SHORTEST_S = 0.9
_LONGEST_S = 120.0


class Rates:
    """The rates of topics and subscriptions, by id. Counts that come close together share their rates."""

    def __init__(self) -> None:
        self.since = -math.inf  # the start of the time that the rates are averages over
        self._measured_at = -math.inf
        self._values: dict[int, int] = {}
        self._rates: dict[int, float] = {}
        self._began_at = -math.inf
        self._new_values: dict[int, int] = {}
        self._new_rates: dict[int, float] = {}

    @property
    def _elapsed_s(self) -> float:
        return self._began_at - self._measured_at

    def begin_count(self, now: float) -> None:
        self._began_at = now
        self._new_values = {}
        self._new_rates = {}

    def of(self, counter_id: int, value: int, most_if_new: int) -> float | None:
        """A counter that the last count did not meet has grown from zero, though by no more than `most_if_new`."""
        if self._elapsed_s < _SHORTEST_S:
            return self._rates.get(counter_id)
        self._new_values[counter_id] = value
        if self._elapsed_s > _LONGEST_S:
            return None
        before = self._values.get(counter_id, max(0, value - most_if_new))
        self._new_rates[counter_id] = max(0, value - before) / self._elapsed_s
        return self._new_rates[counter_id]

    def growth_of(self, counter_id: int, value: int) -> int:
        """Return how much a counter has grown since the rates were last measured."""
        self._new_values[counter_id] = value
        return value - self._values.get(counter_id, 0)

    def end_count(self) -> None:
        """Forget the counters that this count did not meet."""
        if self._elapsed_s >= _SHORTEST_S:
            self.since = self._measured_at
            self._measured_at = self._began_at
            self._values = self._new_values
            self._rates = self._new_rates
