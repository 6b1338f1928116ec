"""The checkers of redriving and purging, on small histories with known anomalies."""

import pytest
from faultsuite.history import FAILED, OK, UNKNOWN, Op
from faultsuite.workloads.redrive import RedriveWorkload


def event(kind, letters="", outcome=OK, **details):
    return [Op("w", "p", kind, list(letters), details, outcome=outcome)]


def came(letters, places):
    return event("redelivery", letters, places=list(places))


def listed(letters):
    return event("list", letters)


def redrive(count=2, outcome=OK):
    return listed("xy") + event("redrive", outcome=outcome, count=count)


def purge(count=2, outcome=OK):
    return listed("xy") + event("purge", outcome=outcome, count=count)


LATE = event("latecomers", "z")

HISTORIES = {
    "a sound redrive": (redrive() + came("xy", "01") + LATE + listed("xz"), []),
    "a sound purge": (purge() + LATE + listed("z"), []),
    "one copy comes twice": (redrive() + came("xyx", "010") + listed(""), []),
    "each request makes a copy": (redrive() + came("xy", "01") + redrive() + came("xxy", "023") + listed(""), []),
    "no listing follows": (redrive() + came("x", "0"), []),
    "redriven twice": (redrive() + came("xyx", "012") + listed("x"), ["acted_once"]),
    "passed over by a redrive": (redrive() + came("x", "0") + listed("y"), ["acted_once"]),
    "passed over by a purge": (purge() + listed("y"), ["acted_once"]),
    "a doubtful redrive does part": (redrive(None, UNKNOWN) + came("x", "0") + listed("y"), []),
    "a doubtful redrive does one twice": (redrive(None, UNKNOWN) + came("xx", "01") + listed("y"), ["acted_once"]),
    "a refused purge does nothing": (purge(None, FAILED) + listed("xy"), []),
    "a refused redrive does part": (redrive(None, FAILED) + came("x", "0") + listed("y"), ["acted_once"]),
    "a latecomer is redriven": (redrive() + LATE + came("xyz", "012") + listed("z"), ["acted_on_others"]),
    "a latecomer is purged": (purge() + LATE + listed(""), ["acted_on_others"]),
    "a latecomer is not stored": (purge() + event("latecomers", "z", FAILED) + listed(""), []),
    "a redrive counts its last part": (redrive(1) + came("xy", "01") + listed(""), ["miscounted"]),
    "a purge counts its repeat": (purge(0) + listed(""), ["miscounted"]),
}


@pytest.mark.parametrize(("ops", "checkers"), HISTORIES.values(), ids=HISTORIES)
def test_history(ops, checkers):
    assert [checker.__name__ for checker in RedriveWorkload.checkers if list(checker(ops))] == checkers
