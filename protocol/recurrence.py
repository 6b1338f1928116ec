"""How a recurring message's times are written down, and the limits on such messages."""

import math
from typing import NamedTuple

from mqcluster.protocol.errors import LimitExceeded
from mqcluster.protocol.limits import KIB
from mqcluster.protocol.schema import UInt63

MAX_SCHEDULES = 10_000  # in one broker group
MAX_SCHEDULED_BYTES = 8 * KIB  # of one message as it is stored, since every broker keeps it in its state
SHORTEST_INTERVAL_MS = 100
_SHORTEST_CRON_INTERVAL_MS = 60_000


class Recurrence(NamedTuple):
    """Either `cron` and `tz` are set, or `every_ms` is."""

    cron: str = ""
    tz: str = ""
    every_ms: UInt63 = 0

    def most_bytes_per_s(self, size_bytes: int) -> int:
        """Return the highest rate at which it can send a message of this size, rounded up."""
        return math.ceil(size_bytes * 1000 / (self.every_ms or _SHORTEST_CRON_INTERVAL_MS))


def interval_too_short() -> LimitExceeded:
    return LimitExceeded(f"the interval is under the limit of {SHORTEST_INTERVAL_MS} ms. Give a longer one.")


def check_scheduled_size(size_bytes: int) -> None:
    if size_bytes > MAX_SCHEDULED_BYTES:
        raise LimitExceeded(
            f"a recurring message has {size_bytes:,} bytes, over the limit of {MAX_SCHEDULED_BYTES // KIB} KiB. "
            "Send a reference to the data instead."
        )
