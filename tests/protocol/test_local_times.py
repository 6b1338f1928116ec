"""Local times around the clock changes of Paris."""

import time
from datetime import UTC, datetime

import pytest

from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.util.times import from_epoch_ms, to_epoch_ms

SKIPPED = datetime(2030, 3, 31, 2, 30)
REPEATED = datetime(2030, 10, 27, 2, 30)


@pytest.fixture(autouse=True)
def in_paris():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize("fold", [0, 1])
def test_a_skipped_time_is_refused(fold):
    with pytest.raises(InvalidRequest, match=r"deliver_at .* skips.*T01:30:00\+01:00 or .*T03:30:00\+02:00"):
        to_epoch_ms("deliver_at", SKIPPED.replace(fold=fold))


def test_a_repeated_time_is_refused():
    with pytest.raises(InvalidRequest, match=r"since .* repeats.*T02:30:00\+02:00 or .*T02:30:00\+01:00"):
        to_epoch_ms("since", REPEATED)


@pytest.mark.parametrize(
    ("given", "in_utc"),
    [
        (datetime(2030, 3, 31, 1, 59, 59, 999_000), "00:59:59.999"),
        (datetime(2030, 3, 31, 3), "01:00"),
        (datetime(2030, 10, 27, 3), "02:00"),
        (REPEATED.replace(fold=1), "01:30"),
        (datetime.fromisoformat("2030-10-27T02:30+02:00"), "00:30"),
        (SKIPPED.replace(tzinfo=UTC), "02:30"),
    ],
)
def test_a_time_that_means_one_moment_is_taken(given, in_utc):
    assert from_epoch_ms(to_epoch_ms("start", given)) == datetime.fromisoformat(f"{given.date()}T{in_utc}Z")
