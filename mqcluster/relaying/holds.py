"""A relay's memory of the rows that were refused, and of those that must wait behind them.

Nothing here is stored. Rows are always judged in order of id, so a relay that forgets a row only finds it out again.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mqcluster.protocol.util.clock import current_clock
from mqcluster.relaying.rows import Row, ordering_key


class Refusal(NamedTuple):
    """Why a row was refused, and when to try it again."""

    topic: str
    cause: str
    ordering_key: str | None
    retry_at: float


class Holds:
    """The rows that a relay passes over. A refused row holds back the later ones with its ordering key."""

    def __init__(self, retry_s: float) -> None:
        self._clock = current_clock()
        self._retry_s = retry_s
        self._refused: dict[int, Refusal] = {}  # by row id
        self._waiting: dict[int, str] = {}  # by row id, the ordering key that it waits for
        self._first_refused: dict[str, int] = {}  # by ordering key, the lowest id that was refused

    def __len__(self) -> int:
        return len(self._refused) + len(self._waiting)

    def choose(self, row_ids: Sequence[int]) -> list[int]:
        """Given the table's lowest ids in order, return those that are worth reading in this round.

        Only one refused row is among them, so that no number of those crowds the others out.
        """
        self._refused = {row_id: self._refused[row_id] for row_id in row_ids if row_id in self._refused}
        self._first_refused = {}
        for row_id, refusal in self._refused.items():
            if refusal.ordering_key is not None:
                self._first_refused.setdefault(refusal.ordering_key, row_id)
        self._waiting = {
            row_id: self._waiting[row_id] for row_id in row_ids if self._is_behind(row_id, self._waiting.get(row_id))
        }
        retry_id = self._longest_due()
        return [
            row_id
            for row_id in row_ids
            if row_id == retry_id or not (row_id in self._refused or row_id in self._waiting)
        ]

    def must_wait(self, row: Row) -> bool:
        """Tell whether the row is behind a refused one, and if so remember it."""
        key = ordering_key(row) if self._first_refused else None
        if key is None or not self._is_behind(row.id, key):
            return False
        self._refused.pop(row.id, None)
        self._waiting[row.id] = key
        return True

    def refused(self, row: Row, cause: str) -> bool:
        """Hold the row back. Return whether it is newly refused, or for a new cause."""
        earlier = self._refused.get(row.id)
        key = ordering_key(row)
        self._refused[row.id] = Refusal(row.topic, cause, key, self._clock.monotonic() + self._retry_s)
        if key is not None:
            self._first_refused[key] = min(row.id, self._first_refused.get(key, row.id))
        return earlier is None or earlier.cause != cause

    def sent(self, row: Row) -> bool:
        """Return whether the row had been refused. If so, those that were refused for the same cause are let go."""
        if (cured := self._refused.get(row.id)) is None:
            return False
        self._refused = {
            row_id: refusal
            for row_id, refusal in self._refused.items()
            if refusal.topic != cured.topic or refusal.cause != cured.cause
        }
        return True

    def _is_behind(self, row_id: int, key: str | None) -> bool:
        return key is not None and self._first_refused.get(key, math.inf) < row_id

    def _longest_due(self) -> int | None:
        now = self._clock.monotonic()
        due = [row_id for row_id, refusal in self._refused.items() if refusal.retry_at <= now]
        return min(due, key=lambda row_id: self._refused[row_id].retry_at, default=None)
