"""The checker of stalled connections, on small histories with known anomalies."""

import pytest
from faultsuite.checkers.stalls import stalled
from faultsuite.history import OK, UNKNOWN, History, Op, Placed
from faultsuite.run import Plan
from faultsuite.summary import summarize

STALL = [Op("steady", "suite", "stall", [], {"limit_s": 10}, 100, 110, OK)]


def sent(value, start, end, by="sender", outcome=OK):
    return [Op("steady", by, "send", [value], {}, start, end, outcome)]


def got(kind, value, at):
    return [Op("steady", "consumer", kind, [], {}, at, at, OK, [Placed(value, "g/0", 0)])]


FED = STALL + sent("x", 101, 101.1, by="suite")
SENT = sent("y", 101, 106)
READ = got("read", "x", 107)
DELIVERED = got("deliver", "x", 108)

HISTORIES = {
    "sound": (FED + SENT + READ + DELIVERED, []),
    "no stall": (sent("x", 1, 50), []),
    "a send ends only after the heal": (FED + sent("y", 101, 110.1) + READ + DELIVERED, ["sender"]),
    "a send gives up": (FED + sent("y", 101, 106, outcome=UNKNOWN) + READ + DELIVERED, ["sender"]),
    "an earlier send ends": (FED + sent("y", 99.9, 100.1) + READ + DELIVERED, ["sender"]),
    "a reader never goes on": (FED + SENT + DELIVERED, ["reader"]),
    "a member goes on after the heal": (FED + SENT + READ + got("deliver", "x", 111), ["member"]),
    "a member has an earlier message": (sent("w", 99, 99.5) + FED + SENT + READ + got("deliver", "w", 101), ["member"]),
    "nobody goes on": (FED, ["sender", "reader", "member"]),
}


@pytest.mark.parametrize(("ops", "clients"), HISTORIES.values(), ids=HISTORIES)
def test_history(ops, clients):
    assert [violation.split()[1] for violation in stalled(ops)] == clients


def test_the_summary_gives_each_clients_pause(tmp_path):
    summary = summarize(Plan(tmp_path), History(FED + SENT + READ + DELIVERED), {})
    assert {client: times["max"] for client, times in summary.pause_s.items()} == {
        "sender": 6,
        "reader": 7,
        "member": 8,
    }
    assert "Median pause" in str(summary)
