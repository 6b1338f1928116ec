"""Whether a leader's large records should stay in the page cache."""

import math

from mqcluster.protocol.limits import KIB
from mqcluster.protocol.util.clock import current_clock

# A reader that has caught up reads within moments of a write. So one that has read nothing for this long has gone.
_WANTED_FOR_S = 10.0
# Python's work on each of many smaller messages costs far more than their pages do.
_LARGE_MESSAGE_BYTES = KIB // 2
_TELLING_BATCH_BYTES = 16 * KIB  # a smaller batch says nothing of what fills the log


class PageCachePolicy:
    """Finding and filling a page for each one written takes a leader longer than the write itself.

    So it writes large messages past the page cache while nobody reads. A reader that comes later gets them from the
    disk, and what is written from then on from the cache.
    """

    def __init__(self) -> None:
        self._clock = current_clock()
        self._wanted_until = -math.inf
        self._messages_are_large = False

    def note_read(self) -> None:
        self._wanted_until = self._clock.monotonic() + _WANTED_FOR_S

    def note_batch(self, messages: int, size_bytes: int) -> None:
        if size_bytes >= _TELLING_BATCH_BYTES:
            self._messages_are_large = size_bytes >= messages * _LARGE_MESSAGE_BYTES

    def wants_cache(self) -> bool:
        return not self._messages_are_large or self._clock.monotonic() < self._wanted_until
