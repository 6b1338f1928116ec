"""The checkers of topics that are extended to a new broker group, on small histories with known anomalies."""

import pytest
from faultsuite.checkers.extend import RETRY_SETTINGS, WANTED_TAG
from faultsuite.history import OK, UNKNOWN, Op, Placed
from faultsuite.workloads.extend import ExtendWorkload


def event(kind, at=0, outcome=OK, due_ms=None, **details):
    return [Op("w", "topic", kind, ["x"], details, at, at, outcome, [Placed("x", "new/0", 0, "x", due_ms)])]


def sent(tag=WANTED_TAG, **details):
    return event("send", tag=tag, **details)


def got(at, attempt=1):
    return event("deliver", at, attempt=attempt)


def failed(at, attempt=1):
    return got(at, attempt) + event("retry", at, attempt=attempt)


def shown(**changes):
    return event("show", **RETRY_SETTINGS | {"filter": WANTED_TAG} | changes)


DRAINED = event("drained", 99)

HISTORIES = {
    "sound": (sent() + shown() + failed(1) + failed(2.3, 2) + DRAINED, []),
    "skipped": (sent() + DRAINED, ["skipped"]),
    "not drained": (sent(), []),
    "a doubtful send": (sent(outcome=UNKNOWN) + DRAINED, []),
    "filtered out": (sent("other") + DRAINED, []),
    "outside the filter": (sent("other") + got(1) + DRAINED, ["filter_in_force"]),
    "no filter there": (shown(filter=None), ["filter_in_force"]),
    "no limit there": (shown(max_retries=None), ["retries_in_force"]),
    "other delays there": (shown(retry_delays_ms=[1000, 5000]), ["retries_in_force"]),
    "retried after the default delay": (sent() + failed(1) + got(2.01, 2), ["retries_in_force"]),
    "retried past the limit": (sent() + failed(1) + failed(3, 2) + got(9, 3), ["retries_in_force"]),
    "the level that was set": (sent("other", delay_level=1, due_ms=2000), []),
    "the default level": (sent("other", delay_level=1, due_ms=1000), ["levels_in_force"]),
}


@pytest.mark.parametrize(("ops", "checkers"), HISTORIES.values(), ids=HISTORIES)
def test_history(ops, checkers):
    assert [checker.__name__ for checker in ExtendWorkload.checkers if list(checker(ops))] == checkers
