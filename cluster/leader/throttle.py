"""Keeps readers of the cold log from slowing those who wait for each send.

While someone does, each connection reads old messages at a limited rate. That rate grows with the log's,
so a consumer that is behind still catches up.
"""

import math
from typing import NamedTuple

from mqcluster.cluster.server.connection_context import ConnectionContext
from mqcluster.protocol.limits import KIB, MIB
from mqcluster.protocol.util.clock import current_clock
from mqcluster.storage.log import CommitLog

# A send that is smaller than this is not part of a full pipeline, so its caller is probably waiting.
SMALL_SEND_BYTES = 64 * KIB
THROTTLED_REPLY_BYTES = 256 * KIB
_THROTTLED_FOR_S = 0.1  # after each small send
_COLD_BYTES = 64 * MIB  # behind the end of the log
_BASE_BYTES_PER_S = 48 * MIB
_SAMPLE_S = 0.5


class Throttle:
    """Decides which reads are throttled, and to what rate."""

    def __init__(self, log: CommitLog) -> None:
        self.small_send_at = -math.inf
        self._clock = current_clock()
        self._log = log
        self._sampled_at = self._clock.monotonic()
        self._sampled_end = log.applied.end
        self._log_bytes_per_s = 0.0

    @property
    def has_small_senders(self) -> bool:
        return self._clock.monotonic() < self.small_send_at + _THROTTLED_FOR_S

    def applies_at(self, address: int) -> bool:
        return self._log.applied.end - address > _COLD_BYTES and self.has_small_senders

    def bytes_per_s(self) -> float:
        now = self._clock.monotonic()
        if (elapsed_s := now - self._sampled_at) > _SAMPLE_S:
            self._log_bytes_per_s = (self._log.applied.end - self._sampled_end) / elapsed_s
            self._sampled_at = now
            self._sampled_end = self._log.applied.end
        return _BASE_BYTES_PER_S + 2 * self._log_bytes_per_s


class ReaderThrottle(NamedTuple):
    """The throttle, as it applies to one connection."""

    throttle: Throttle
    connection: ConnectionContext

    def applies_at(self, address: int) -> bool:
        return self.throttle.applies_at(address)

    def spend(self, size_bytes: int) -> None:
        """Put the connection's next read off by as long as these bytes take at the limited rate."""
        self.connection.reading.next_at = current_clock().monotonic() + size_bytes / self.throttle.bytes_per_s()
