"""The checkers of recurring messages, on small histories with known anomalies."""

import pytest
from faultsuite.checkers import recurring
from faultsuite.history import FAILED, OK, Op, Placed

CHECKERS = (recurring.each_time_once, recurring.early, recurring.outdated)


def history(times_ms, values=None, *, read_at=9.0):
    def add(value, at, outcome=OK):
        return Op(
            "w", "operator", "add", [value], {"schedule": "s", "every_ms": 1000, "next_ms": 1000}, at, at, outcome
        )

    values = values or ["s-0" if time_ms < 1500 else "s-1" for time_ms in times_ms]
    placed = [Placed(value, "g/0", n, "", ms) for n, (value, ms) in enumerate(zip(values, times_ms, strict=True))]
    return [
        *(add("s-0", 0.0), add("s-1", 1.5), add("s-2", 1.6, FAILED)),
        Op("w", "suite", "healed", start=3.5),
        Op("w", "reader", "final-read", [], {}, read_at, read_at, OK, placed),
        Op("w", "suite", "end"),
    ]


@pytest.mark.parametrize(
    ("ops", "expected"),
    [
        (history([1000, 2000, 3000]), set()),
        (history([1000, 2000, 3000, 4000]), set()),
        (history([1000, 2000, 2000, 3000]), {"each_time_once"}),
        (history([2000, 3000]), {"each_time_once"}),
        (history([1000, 3000]), {"each_time_once"}),
        (history([1000, 2000]), {"each_time_once"}),
        (history([1000, 2000, 2500, 3000]), {"each_time_once"}),
        (history([1000, 2000, 3000], read_at=2.9), {"early"}),
        (history([1000, 2000, 3000], ["s-0", "s-0", "s-1"]), {"outdated"}),
        (history([1000, 2000, 3000], ["s-0", "s-1", "s-2"]), {"outdated"}),
    ],
)
def test_each_anomaly_is_flagged_by_its_own_checker(ops, expected):
    assert {checker.__name__ for checker in CHECKERS if list(checker(ops))} == expected
