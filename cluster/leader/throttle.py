"""Keeps readers of the cold log from slowing those who wait for each send.

While someone does, each connection reads old messages at a limited rate. That rate grows with the log's,
so a consumer that is behind still catches up.
"""

import math
from time import monotonic
from typing import NamedTuple

from mqcluster.cluster.server.connection_context import ConnectionContext
from mqcluster.protocol.limits import KIB, MIB
from mqcluster.storage.log import CommitLog

# A send that is smaller than this is not part of a full pipeline, so its caller is probably waiting.
SMALL_SEND_BYTES = 64 * KIB
PACED_REPLY_BYTES = 256 * KIB
_ATTENDED_S = 0.1
_COLD_BYTES = 64 * MIB  # behind the end of the log
_PACED_BYTES_PER_S = 48 * MIB
_SAMPLE_S = 0.5


class Throttle:
    def __init__(self, log: CommitLog) -> None:
        self.small_send_at = -math.inf
        self._log = log
        self._sample, self._growth_bytes_per_s = (monotonic(), log.applied.end), 0.0

    def is_paced(self, address: int) -> bool:
        return self._log.applied.end - address > _COLD_BYTES and monotonic() < self.small_send_at + _ATTENDED_S

    def bytes_per_s(self) -> float:
        now, end = monotonic(), self._log.applied.end
        if (elapsed_s := now - self._sample[0]) > _SAMPLE_S:
            self._sample, self._growth_bytes_per_s = (now, end), (end - self._sample[1]) / elapsed_s
        return _PACED_BYTES_PER_S + 2 * self._growth_bytes_per_s


class ReaderThrottle(NamedTuple):
    """One connection's."""

    pacing: Throttle
    line: ConnectionContext

    def applies_at(self, address: int) -> bool:
        return self.pacing.is_paced(address)

    def spend(self, size_bytes: int) -> None:
        self.line.next_read_at = monotonic() + size_bytes / self.pacing.bytes_per_s()
