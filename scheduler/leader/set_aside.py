"""Finds the delayed batch that makes a release fail, and keeps it from holding up the others."""

import math
from collections import OrderedDict
from collections.abc import Sequence

from mqcluster.scheduler.leader.release import RELEASE_BATCHES
from mqcluster.scheduler.state.delays import DelayedBatch

RETRY_S = 5.0


class SetAside:
    """The batches that cannot be released just now. A release that fails is halved until it has only one."""

    def __init__(self) -> None:
        self.most_batches = RELEASE_BATCHES  # in the next release
        self.retry_times: OrderedDict[int, float] = OrderedDict()  # by a batch's last id, the earliest first

    @property
    def next_retry_at(self) -> float:
        return next(iter(self.retry_times.values()), math.inf)

    def take_back(self, now: float) -> None:
        """Let those whose time has come be tried again, but not so many at once that they hold up the rest."""
        if self.next_retry_at <= now:
            self.retry_times.popitem(last=False)

    def note_success(self) -> None:
        self.most_batches = min(RELEASE_BATCHES, 2 * self.most_batches)

    def note_failure(self, batches: Sequence[DelayedBatch], now: float) -> DelayedBatch | None:
        """Return the batch to blame, once it is known."""
        self.most_batches = max(1, len(batches) // 2)
        if len(batches) > 1:
            return None
        self.retry_times[batches[0].last_id] = now + RETRY_S
        return batches[0]
