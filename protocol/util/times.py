"""Times and durations: milliseconds on the wire, `datetime` and `timedelta` for programs."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.util.durations import parse_levels_ms

Duration = timedelta | float

DEFAULT_TIMEOUT_S = 30.0  # of a client's calls

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MS = timedelta(milliseconds=1)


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


def to_delays_ms(name: str, delays: str | Sequence[Duration]) -> tuple[int, ...]:
    """Read a list of delays, given as durations or as text."""
    if isinstance(delays, str):
        return parse_levels_ms(delays)
    return tuple(round(to_seconds(name, delay) * 1000) for delay in delays)


def format_time(moment: datetime) -> str:
    """Format a time that is in UTC as ISO 8601, to the millisecond."""
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
