"""When a recurring message is due: at the times of a cron expression in a time zone, or at an interval.

Only clients and the leader call this. The log carries the resulting times, so brokers need not agree on time zones.
"""

import re
from collections.abc import Iterator
from datetime import UTC, tzinfo
from functools import lru_cache
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from mqcluster.protocol.delays import check_delay
from mqcluster.protocol.errors import InvalidRequest, LimitExceeded
from mqcluster.protocol.recurrence import SHORTEST_INTERVAL_MS, Recurrence, interval_too_short
from mqcluster.protocol.util.times import from_epoch_ms, to_epoch_ms

_LONGEST_CRON = 256
_CRON_EXAMPLE = "Write minute, hour, day, month and weekday, as in '0 3 * * *'."
# The capital keeps out the files that mean something else on each machine, such as `localtime`.
_ZONE_NAME = re.compile(r"[A-Z][\w+-]{1,30}(/[\w+-]{1,30}){0,2}", re.ASCII)


def first_after(recurrence: Recurrence, now_ms: int) -> int:
    """Return the first time of a schedule that is added now, or refuse a recurrence that is not valid."""
    if bool(recurrence.cron) == bool(recurrence.every_ms) or bool(recurrence.cron) != bool(recurrence.tz):
        raise InvalidRequest("a schedule needs either cron, with a time zone, or every. Give one of the two.")
    if recurrence.cron:
        _check_cron(recurrence.cron)
    elif recurrence.every_ms < SHORTEST_INTERVAL_MS:
        raise interval_too_short()
    check_delay("the interval", recurrence.every_ms)
    if (first_ms := next_after(recurrence, now_ms)) is None:
        raise InvalidRequest(f"{recurrence.cron!r} matches no time in the next 50 years. Check its day and month.")
    return first_ms


def next_after(recurrence: Recurrence, time_ms: int) -> int | None:
    """Return the time that follows one of its own times, or None if there is no other."""
    if recurrence.every_ms:
        return time_ms + recurrence.every_ms
    # In an hour that a clock change repeats, the library can start with a time that has passed.
    return next((each for each in _cron_times(recurrence, time_ms) if each > time_ms), None)


def last_by(recurrence: Recurrence, due_ms: int, now_ms: int) -> int:
    """Return the latest of its times from `due_ms`, which is one of them, up to `now_ms`."""
    if recurrence.every_ms:
        return now_ms - (now_ms - due_ms) % recurrence.every_ms
    earlier = (each for each in _cron_times(recurrence, now_ms + 1, reverse=True) if each <= now_ms)
    last_ms = max(due_ms, next(earlier, due_ms))
    # Going back from the second pass of a repeated hour misses the later times of its first.
    while (next_ms := next_after(recurrence, last_ms)) is not None and next_ms <= now_ms:
        last_ms = next_ms
    return last_ms


def _cron_times(recurrence: Recurrence, start_ms: int, *, reverse: bool = False) -> Iterator[int]:
    start = from_epoch_ms(start_ms).astimezone(_zone(recurrence.tz))
    return (to_epoch_ms("a time", moment) for moment in CronSim(recurrence.cron, start, reverse))


def _check_cron(cron: str) -> None:
    if len(cron) > _LONGEST_CRON:
        raise LimitExceeded(f"a cron expression is over the limit of {_LONGEST_CRON} characters. Use ranges.")
    if len(cron.split()) != 5:
        raise InvalidRequest(f"{cron!r:.60} does not have the five fields of a cron expression. {_CRON_EXAMPLE}")
    try:
        CronSim(cron, from_epoch_ms(0))
    except (CronSimError, AssertionError, ValueError) as error:  # the last two for such as '5#1/2'
        reason = str(error).lower() if isinstance(error, CronSimError) else "bad weekday"
        raise InvalidRequest(f"{cron!r:.60} is not a cron expression: {reason}. {_CRON_EXAMPLE}") from None


@lru_cache(maxsize=1024)
def _zone(name: str) -> tzinfo:
    if name == "UTC":
        return UTC
    try:
        if _ZONE_NAME.fullmatch(name):
            return ZoneInfo(name)
    except (ZoneInfoNotFoundError, IsADirectoryError, ValueError):
        pass
    raise InvalidRequest(f"there is no time zone {name!r:.60}. Give an IANA name with its capitals, as Europe/Berlin.")
