"""A topic's own retention, as programs and people give it."""

import math
import re
from typing import NamedTuple

from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.layouts import FOREVER_MS, Layout
from mqcluster.protocol.limits import KIB
from mqcluster.protocol.util.durations import format_duration_ms, parse_duration_ms
from mqcluster.protocol.util.sizes import Size, to_bytes
from mqcluster.protocol.util.times import Duration, to_seconds

FOREVER = "forever"
DEFAULT = "default"
NO_LIMIT = "none"
_LARGEST_BYTES = 2**62
_SMALLEST_BYTES = KIB  # less is surely a number whose unit was left out


class RetentionChange(NamedTuple):
    """New values for a layout's retention. None leaves one as it is."""

    retention_ms: int | None
    retention_bytes: int | None

    def applied_to(self, layout: Layout) -> Layout:
        return layout._replace(
            retention_ms=layout.retention_ms if self.retention_ms is None else self.retention_ms,
            retention_bytes=layout.retention_bytes if self.retention_bytes is None else self.retention_bytes,
        )


def read_retention(retention: Duration | str | None, retention_size: Size | None) -> RetentionChange:
    return RetentionChange(
        None if retention is None else to_retention_ms(retention),
        None if retention_size is None else to_retention_bytes(retention_size),
    )


def to_retention_ms(retention: Duration | str) -> int:
    """Read a duration, 'forever' or 'default'."""
    if retention == math.inf:
        return FOREVER_MS
    if not isinstance(retention, str):
        retention_ms = math.ceil(round(to_seconds("retention", retention) * 1000, 3))
    elif (word := retention.strip().lower()) in (FOREVER, DEFAULT):
        return FOREVER_MS if word == FOREVER else 0
    elif re.fullmatch("[0-9.]+M", retention.strip()):
        raise InvalidRequest(
            f"{retention!r:.60} could mean minutes or months. Write minutes as 6m, and months in days."
        )
    else:
        try:
            retention_ms = parse_duration_ms(retention)
        except InvalidRequest as error:
            raise InvalidRequest(f"{error} A topic's retention may also be {FOREVER} or {DEFAULT}.") from None
    if not retention_ms:
        raise InvalidRequest(
            f"a retention of zero would keep no message for a new group. Give a time, {FOREVER} or {DEFAULT}."
        )
    return min(retention_ms, FOREVER_MS)


def to_retention_bytes(retention_size: Size) -> int:
    """Read a size, or 'none'."""
    if isinstance(retention_size, str) and retention_size.strip().lower() in (NO_LIMIT, DEFAULT):
        return 0
    if (size_bytes := to_bytes("retention_size", retention_size)) < _SMALLEST_BYTES:
        raise InvalidRequest(
            f"a retention size of {size_bytes} bytes would keep almost nothing. Give 1KiB or more, such as 10GiB, "
            f"or {NO_LIMIT} for no limit."
        )
    return min(size_bytes, _LARGEST_BYTES)


def describe_retention(layout: Layout) -> str:
    time = {0: DEFAULT, FOREVER_MS: FOREVER}.get(layout.retention_ms) or format_duration_ms(layout.retention_ms)
    size = f"{layout.retention_bytes:,} bytes" if layout.retention_bytes else NO_LIMIT
    return f"retention {time} and retention size {size}"
