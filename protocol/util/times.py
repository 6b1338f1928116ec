"""Times and durations: milliseconds on the wire, `datetime` and `timedelta` for programs."""

import math
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from mqcluster.protocol.errors import InvalidRequest

Duration = timedelta | float

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MS = timedelta(milliseconds=1)
_UNITS_MS = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_PART = r"([0-9]{1,15}(?:\.[0-9]{1,9})?)(ms|s|m|h|d)"


def to_seconds(name: str, duration: object) -> float:
    """Read the argument `name`, a `timedelta` or seconds."""
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or seconds != seconds:
        raise InvalidRequest(f"{name} must be a timedelta or a number of seconds, not {duration!r:.60}.")
    if seconds < 0:
        raise InvalidRequest(f"{name} is negative ({seconds!r:.40} s). Give zero or more.")
    return min(seconds, 1e15) * 1.0


def to_epoch_ms(name: str, time: object) -> int:
    """Read the argument `name`, a `datetime` (local, if it is naive). It is rounded up."""
    if not isinstance(time, datetime):
        raise InvalidRequest(f"{name} must be a datetime, not {time!r:.60}.")
    moment = in_local_zone(name, time) if time.utcoffset() is None else time
    return max(0, -((_EPOCH - moment) // _MS))


def in_local_zone(name: str, time: datetime) -> datetime:
    """Give a naive time the local offset. It is refused if a clock change makes it mean no moment, or two.

    A `fold` of 1 is never a default, so it does tell which of two is meant.
    """
    try:
        # By PEP 495, a fold of 0 takes the offset from before a clock change, and 1 the offset from after it.
        by_old_offset = time.replace(fold=0).timestamp()
        by_new_offset = time.replace(fold=1).timestamp()
        is_skipped = by_old_offset > by_new_offset
        if by_old_offset == by_new_offset or (time.fold and not is_skipped):
            return time.astimezone()
        moments = [datetime.fromtimestamp(seconds, UTC) for seconds in sorted((by_old_offset, by_new_offset))]
    except (OverflowError, ValueError):
        raise InvalidRequest(f"{name} is out of range: {time}. Give it a time zone.") from None
    choices = " or ".join(moment.astimezone().isoformat() for moment in moments)
    raise InvalidRequest(
        f"{name} is {time.isoformat()}, a local time that a clock change {'skips' if is_skipped else 'repeats'}. "
        f"Give it with an offset, such as {choices}."
    )


def from_epoch_ms(epoch_ms: int) -> datetime:
    return _EPOCH + epoch_ms * _MS


def parse_duration_ms(text: str) -> int:
    """Read `500ms`, `90s`, `1h30m` or `2d`."""
    lowered = text.strip().lower()
    if lowered.startswith("-"):
        raise InvalidRequest(f"the duration {text!r:.60} is negative. Give zero or more.")
    if lowered != "0" and not re.fullmatch(f"(?:{_PART})+", lowered):
        raise InvalidRequest(f"{text!r:.60} is not a duration. Write it like 500ms, 90s, 1h30m or 2d.")
    parts = re.findall(_PART, lowered)
    return math.ceil(round(sum(float(number) * _UNITS_MS[unit] for number, unit in parts), 3))


def parse_levels_ms(text: str) -> tuple[int, ...]:
    """Read a list of delay levels, such as `1s 5s 2d`."""
    return tuple(map(parse_duration_ms, text.replace(",", " ").split()))


def to_delays_ms(name: str, delays: str | Sequence[Duration]) -> tuple[int, ...]:
    """Read a list of delays, given as durations or as text."""
    if isinstance(delays, str):
        return parse_levels_ms(delays)
    return tuple(round(to_seconds(name, delay) * 1000) for delay in delays)


def format_duration_ms(duration_ms: int) -> str:
    text = ""
    for unit, unit_ms in _UNITS_MS.items():
        count, duration_ms = divmod(duration_ms, unit_ms)
        text += f"{count}{unit}" if count else ""
    return text or "0s"
