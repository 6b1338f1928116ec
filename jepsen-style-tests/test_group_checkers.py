"""The checkers of consumer groups, on small histories with known anomalies."""

from dataclasses import replace

import pytest
from faultsuite.history import OK, UNKNOWN, Op, Placed
from faultsuite.workloads.groups import OrderedWorkload, RetryWorkload

VALUES = "xyz"  # at offsets 0, 1 and 2 of one queue


def placed(value, queue="g/0"):
    return Placed(value, queue, VALUES.index(value), value)


def topic(values, *, tags="aaa", keys="kkk", not_due=0):
    rows = list(zip(values, tags, keys, strict=False))
    sends = [Op("w", "s", "send", [v], {"tag": t, "shard_key": k}, 0, 0, OK, [placed(v)]) for v, t, k in rows]
    final = Op("w", "r", "final-read", outcome=OK, placed=list(map(placed, values)))
    return [*sends, final, Op("w", "suite", "audit", details={"not_due": not_due}), Op("w", "suite", "end")]


def event(kind, value, at, attempt=1, by="A", outcome=OK, *, took=0.01, queue="g/0", **details):
    defaults = {"attempt": attempt, "position": attempt, "lease": 1, "killer": False, "in_place": False}
    return Op("w", by, kind, [value], defaults | details, at, at + took, outcome, [placed(value, queue)])


def got(value, at, *more, **details):
    return [event("deliver", value, at, *more, **details)]


def acked(value, at, attempt=1, by="A", outcome=OK, *, after=0.02, kind="ack", **details):
    return [*got(value, at, attempt, by, **details), event(kind, value, at + after, attempt, by, outcome, **details)]


def failed(*what, **details):
    return acked(*what, kind="retry", **details)


def cut_off(start, end):
    return [Op("w", "suite", "cut-off", start=start, end=end, outcome=OK)]


def dead(value, attempt=3, **details):
    return [event("dead-letter", value, 99, attempt, **details)]


X = topic("x")
XY = topic("xy")
THRICE = failed("x", 1) + failed("x", 2, 2) + failed("x", 3, 3)
HELD_TWICE = acked("x", 1, outcome=UNKNOWN, after=9) + acked("x", 5, by="B")

RETRY_HISTORIES = {
    "sound": (XY + failed("x", 1) + acked("y", 2) + acked("x", 3, 2, "B"), []),
    "skipped": (XY + acked("y", 1), ["skipped"]),
    "delivered and never handled": (X + got("x", 1), ["skipped"]),
    "filtered out": (topic("xy", tags=["ab", "b"]) + acked("y", 1), []),
    "outside the filter": (topic("x", tags=["ab"]) + acked("x", 1), ["unwanted"]),
    "not in the topic": (X + acked("x", 1) + acked("y", 2), ["unwanted"]),
    "again after a doubtful ack": (X + acked("x", 1, outcome=UNKNOWN) + acked("x", 2, by="B"), []),
    "again after a committed ack": (X + acked("x", 1) + got("x", 2, 1, "B"), ["redelivered"]),
    "recorded late by a paused member": (X + got("x", 0.5, 1, "B", took=9) + acked("x", 1), []),
    "again after a committed retry": (X + failed("x", 1) + got("x", 2) + acked("x", 3, 2), ["redelivered"]),
    "members share a queue": (topic("xyz") + acked("x", 1, after=9) + acked("y", 2, by="B") + acked("z", 3), []),
    "two holders": (X + HELD_TWICE, ["one_holder"]),
    "a holder was cut off": (X + HELD_TWICE + cut_off(2, 3), []),
    "cut off at another time": (X + HELD_TWICE + cut_off(11, 12), ["one_holder"]),
    "a former holder is not told": (
        X + acked("x", 1, after=9) + acked("x", 5, by="B") + cut_off(2, 3),
        ["one_holder", "retried_once"],
    ),
    "a holder died": (X + got("x", 1) + acked("x", 2, by="B"), []),
    "a retry is lost": (X + failed("x", 1), ["skipped"]),
    "a retry is not due": (topic("x", not_due=1) + failed("x", 1), []),
    "two copies": (X + failed("x", 1) + got("x", 2, 2, position=7) + acked("x", 3, 2), ["retried_once"]),
    "two outcomes": (X + acked("x", 1, after=1) + failed("x", 1.5, lease=2), ["one_holder", "retried_once"]),
    "a retry without a failure": (X + got("x", 1) + acked("x", 2, 2), ["retried_once"]),
    "a retry after a worker's death": (X + got("x", 1) + acked("x", 2, 2, "B", killer=True), []),
    "early": (X + failed("x", 1) + acked("x", 1.08, 2), ["retried_early"]),
    "dead": (X + THRICE + dead("x"), []),
    "dead of killing workers": (X + dead("x", killer=True), []),
    "dead twice": (X + THRICE + dead("x") + dead("x"), ["dead_letters"]),
    "dead too soon": (X + failed("x", 1) + dead("x", 1), ["dead_letters"]),
    "dead without failing": (X + dead("x"), ["dead_letters"]),
    "dead and acknowledged": (X + acked("x", 1) + dead("x", killer=True), ["dead_letters"]),
    "past the limit": (X + THRICE + acked("x", 4, 4), ["dead_letters"]),
}


def sent_backwards(kind):
    """`y` is sent before `x`. Only a producer's puts overlap."""
    x, y, *rest = XY
    return [replace(y, kind=kind, start=-2, end=0 if kind == "put" else -1), replace(x, kind=kind), *rest]


MOVED = [
    replace(op, placed=[placed(each.value, "g/1" if each.value == "y" else "g/0") for each in op.placed]) for op in XY
]
GOES_BACK = acked("x", 1, outcome=UNKNOWN) + acked("y", 2, outcome=UNKNOWN, after=5) + acked("x", 3, by="B")

ORDERED_HISTORIES = {
    "sound": (XY + failed("x", 1) + acked("x", 2, 2, in_place=True) + acked("y", 3), []),
    "other keys flow": (topic("xy", keys="kl") + failed("x", 1) + acked("y", 2) + acked("x", 3, 2), []),
    "a dead letter frees its key": (XY + THRICE + acked("y", 4) + dead("x"), []),
    "a new holder goes back": (
        XY + acked("x", 1, outcome=UNKNOWN) + got("y", 2) + acked("x", 3, by="B") + acked("y", 4, by="B"),
        [],
    ),
    "a new holder retries at once": (X + failed("x", 1) + acked("x", 1.05, 2, "B", in_place=True), []),
    "early in place": (X + failed("x", 1) + acked("x", 1.05, 2, in_place=True), ["retried_early"]),
    "out of order across members": (XY + acked("y", 1) + acked("x", 2, by="B"), ["key_order"]),
    "two at a time": (XY + acked("x", 1, after=2) + acked("y", 2, by="B"), ["key_order", "one_key_holder"]),
    "a failure is overtaken": (XY + failed("x", 1) + acked("y", 2) + acked("x", 3, 2), ["key_order"]),
    "a key goes back while it is held": (XY + GOES_BACK, ["one_key_holder"]),
    "its holder was cut off": (XY + GOES_BACK + cut_off(2.5, 2.6), []),
    "in order across queues": (MOVED + acked("x", 1) + acked("y", 2, queue="g/1"), []),
    "out of order across queues": (MOVED + acked("y", 1, queue="g/1") + acked("x", 2), ["key_order"]),
    "stored out of order": (sent_backwards("send") + acked("x", 1) + acked("y", 2), ["key_stored_in_order"]),
    "put out of order": (sent_backwards("put") + acked("x", 1) + acked("y", 2), ["key_stored_in_order"]),
}


def flagged_by(workload, ops):
    in_order = sorted(ops, key=lambda op: op.start)
    return [checker.__name__ for checker in workload.checkers if list(checker(in_order))]


@pytest.mark.parametrize(("ops", "checkers"), RETRY_HISTORIES.values(), ids=RETRY_HISTORIES)
def test_retry_history(ops, checkers):
    assert flagged_by(RetryWorkload, ops) == checkers


@pytest.mark.parametrize(("ops", "checkers"), ORDERED_HISTORIES.values(), ids=ORDERED_HISTORIES)
def test_ordered_history(ops, checkers):
    assert flagged_by(OrderedWorkload, ops) == checkers
