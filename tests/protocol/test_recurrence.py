"""The times of recurring messages, at clock changes too."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from mqcluster.protocol.recurrence import Recurrence
from mqcluster.protocol.recurrence_times import first_after, last_by, next_after
from mqcluster.protocol.util.times import from_epoch_ms, to_epoch_ms

BERLIN = "Europe/Berlin"


def ms(text):
    return to_epoch_ms("the time", datetime.fromisoformat(text))


def times(cron, start, count):
    recurrence = Recurrence(cron, BERLIN)
    found = [first_after(recurrence, ms(start))]
    while len(found) < count:
        found.append(next_after(recurrence, found[-1]))
    return [from_epoch_ms(each).astimezone(ZoneInfo(BERLIN)).strftime("%d %H:%M%z")[:-2] for each in found]


@pytest.mark.parametrize(
    ("cron", "start", "expected"),
    [
        ("30 2 * * *", "2030-03-30T12:00+01", ["31 03:00+02", "01 02:30+02"]),
        ("15,45 2 * * *", "2030-03-30T12:00+01", ["31 03:00+02", "01 02:15+02"]),
        ("30 2 * * *", "2030-10-26T12:00+02", ["27 02:30+02", "28 02:30+01"]),
        ("30 2 * * *", "2030-10-27T02:15+01", ["28 02:30+01"]),
        ("30 * * * *", "2030-10-27T02:00+02", ["27 02:30+02", "27 02:30+01", "27 03:30+01"]),
        ("30 * * * *", "2030-03-31T01:00+01", ["31 01:30+01", "31 03:30+02"]),
    ],
)
def test_a_fixed_time_comes_once_and_a_wildcard_follows_the_clock(cron, start, expected):
    assert times(cron, start, len(expected)) == expected


@pytest.mark.parametrize("cron", ["30 2 * * *", "0,20 2,3 * * *", "*/20 * * * *", "0 3 * * *"])
@pytest.mark.parametrize("start", ["2030-03-30T00:00Z", "2030-10-26T00:00Z"])
def test_the_last_time_after_an_outage_is_the_one_that_going_forward_finds(cron, start):
    recurrence = Recurrence(cron, BERLIN)
    first_ms = last_ms = first_after(recurrence, ms(start))
    for now_ms in range(first_ms, first_ms + 30 * 3_600_000, 600_000):
        while (next_ms := next_after(recurrence, last_ms)) <= now_ms:
            last_ms = next_ms
        assert last_by(recurrence, first_ms, now_ms) == last_ms, from_epoch_ms(now_ms)
