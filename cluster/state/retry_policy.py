"""When a failed message is retried, and which attempt is its last. Every replica must get the same answer."""

from typing import NamedTuple

from mqcluster.protocol.groups import Failure
from mqcluster.scheduler.state.format_constants import DEFAULT_MAX_RETRIES, DEFAULT_RETRY_DELAYS_MS


class RetryPolicy(NamedTuple):
    """How a consumer group retries."""

    max_retries: int | None = None  # None: 16, or no limit for an ordered consumer
    retry_delays_ms: tuple[int, ...] = DEFAULT_RETRY_DELAYS_MS

    def delay_ms(self, attempt: int) -> int:
        """Return the wait after an attempt has failed. The last delay repeats."""
        return self.retry_delays_ms[min(attempt, len(self.retry_delays_ms)) - 1]

    def retry_delay_ms(self, failure: Failure) -> int:
        return self.delay_ms(failure.attempt) if failure.delay_ms is None else failure.delay_ms

    def is_last(self, attempt: int, *, in_place: bool) -> bool:
        if self.max_retries is None:
            return not in_place and attempt > DEFAULT_MAX_RETRIES
        return attempt > self.max_retries
