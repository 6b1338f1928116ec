"""Each checker, on small histories with known anomalies. One that flags a history must be the only one to."""

import pytest
from faultsuite.checkers.brokers import crashes, recovery
from faultsuite.history import FAILED, OK, UNKNOWN, Fault, History, Incident, Op, Placed
from faultsuite.values import body_of, value_of
from faultsuite.workloads import WORKLOADS


def send(values, offset=None, outcome=OK, *, kind="send", during=(0, 1), due_ms=None, duplicate_of=None, **details):
    """Values are single letters, and a message's id is its value."""
    placed = [
        Placed(
            value, "g/0", None if offset is None else offset + step, duplicate_of or value, due_ms, bool(duplicate_of)
        )
        for step, value in enumerate(values if outcome == OK else "")
    ]
    return Op("w", "sender", kind, list(values), details, *during, outcome, placed)


def put(value, offset=None, outcome=OK, shard_key="k"):
    return send(value, offset, outcome, kind="put", shard_key=shard_key)


def timer(value, due_ms, outcome=OK, *, not_before_ms=0, during=(0, 1)):
    return send(value, None, outcome, due_ms=due_ms, rule="delay", not_before_ms=not_before_ms, during=during)


def cancel(value, outcome):
    return Op("w", "canceller", "cancel", [value], outcome=outcome)


def read(values, *, kind="read", dues_ms=None, end=100):
    """A space is an offset that was skipped."""
    pairs = enumerate(zip(values, dues_ms or [None] * len(values), strict=True))
    placed = [Placed(value, "g/0", offset, value, due_ms) for offset, (value, due_ms) in pairs if value != " "]
    return Op("w", kind, kind, start=end, end=end, outcome=OK, placed=placed)


def final(values, *dues_ms, end_offset=None):
    end = Op("w", "suite", "end", details={"offsets": {"g/0": end_offset or len(values)}}, outcome=OK)
    return [read(values, kind="final-read", dues_ms=dues_ms), end]


REFUSED_READ = Op("w", "reader", "read", outcome=FAILED, error="InvalidRequest: topic 'w' has no offset 9")

QUEUE_HISTORIES = {
    "sound": ([send("a", 0), send("bc", 1), put("d", 3), read("ab"), *final("abcd")], []),
    "unknown sends may be stored or not": ([send("a", None, UNKNOWN), send("b", None, UNKNOWN), *final("b")], []),
    "overlapping sends in either order": ([send("a", 1), send("b", 0, during=(0.5, 2)), *final("ba")], []),
    "an unknown send that lands late": ([send("a", None, UNKNOWN), send("b", 0, during=(2, 3)), *final("ba")], []),
    "a repeated key": ([send("a", 0, dedup_key="k"), send("b", 0, dedup_key="k", duplicate_of="a"), *final("a")], []),
    "no final read proves no loss": ([send("a", 0)], []),
    "an acknowledged send is gone": ([send("a", 0), send("b", 1), *final("a")], ["lost"]),
    "another took its place": ([send("a", 0), send("b", 0), *final("b")], ["lost"]),
    "an uncommitted send was read": ([send("a", None, UNKNOWN), read("a"), *final("")], ["lost"]),
    "a repeat of another key": (
        [send("a", 0, dedup_key="k"), send("b", 0, dedup_key="other", duplicate_of="a"), *final("a")],
        ["lost"],
    ),
    "a retry stored twice": ([send("a", 1), *final("aa")], ["duplicated"]),
    "a key stored twice": ([send("a", 0, dedup_key="k"), send("b", 1, dedup_key="k"), *final("ab")], ["duplicated"]),
    "never sent": (final("a"), ["phantom"]),
    "refused but stored": ([send("a", None, FAILED), *final("a")], ["phantom"]),
    "against real time": ([send("a", 1), send("b", 0, during=(2, 3)), *final("ba")], ["reordered"]),
    "against a producer's order": ([put("a", 1), put("b", 0), *final("ba")], ["reordered"]),
    "keys have no common order": ([put("a", 1), put("b", 0, shard_key="other"), *final("ba")], []),
    "a hole in the log": ([send("a", 0), send("b", 2), *final("a b")], ["offset_gaps"]),
    "a reader skips": ([send("abc", 0), read("a c"), *final("abc")], ["offset_gaps"]),
    "a reader starts late": ([send("ab", 0), read(" b"), *final("ab")], ["offset_gaps"]),
    "the end is never read": ([send("a", 0), *final("a", end_offset=2)], ["offset_gaps"]),
    "offsets went back under a reader": ([REFUSED_READ, *final("")], ["offset_gaps"]),
    "half a batch": ([send("ab", None, UNKNOWN), *final("a")], ["partial"]),
    "a split batch": ([send("ab", None, UNKNOWN), send("c", 1), *final("acb")], ["partial"]),
    "a put outlives its predecessor": ([put("a", None, UNKNOWN), put("b", None, UNKNOWN), *final("b")], ["partial"]),
}

TIMER_HISTORIES = {
    "sound": ([timer("a", 9), timer("b", 5), *final("ba", 5, 9)], []),
    "cancelled in time": ([timer("a", 5), cancel("a", OK), *final("")], []),
    "cancelled too late": ([timer("a", 5), cancel("a", FAILED), *final("a", 5)], []),
    "unknown cancels go either way": (
        [timer("a", 5), timer("b", 5), cancel("a", UNKNOWN), cancel("b", UNKNOWN), *final("a", 5)],
        [],
    ),
    "never released": ([timer("a", 5), *final("")], ["lost"]),
    "a refused cancel took effect": ([timer("a", 5), cancel("a", FAILED), *final("")], ["lost"]),
    "its due time moved": ([timer("a", 5), *final("a", 6)], ["lost"]),
    "a release was undone": ([timer("a", 5, UNKNOWN), read("a", dues_ms=[5]), *final("")], ["lost"]),
    "released twice": ([timer("a", 5), *final("aa", 5, 5)], ["duplicated"]),
    "refused but released": ([timer("a", 5, FAILED), *final("a", 5)], ["phantom"]),
    "read before it is due": ([timer("a", 5000), read("a", dues_ms=[5000], end=4.99), *final("a", 5000)], ["early"]),
    "due before it was asked to be": ([timer("a", 5000, not_before_ms=5010), *final("a", 5000)], ["early"]),
    "out of due order": ([timer("a", 9), timer("b", 5), *final("ab", 9, 5)], ["due_order"]),
    "a tie out of sending order": ([timer("a", 5), timer("b", 5, during=(2, 3)), *final("ba", 5, 5)], ["due_order"]),
    "cancelled and released": ([timer("a", 5), cancel("a", OK), *final("a", 5)], ["cancelled"]),
}


def find(values, *states, asked="k", offsets=None, at=5, **details):
    """By default they are stored, from offset 0 on."""
    placed = [Placed(value, "g/0", offset, value) for value, offset in zip(values, offsets or range(9), strict=False)]
    details |= {"asked": asked, "states": states or ["stored"] * len(values)}
    return Op("w", "finder", "find" if asked == "k" else "show", [], details, at, at, OK, placed)


def keyed(value, offset=None, outcome=OK, **options):
    return send(value, offset, outcome, keys=["k"], **options)


AB = [keyed("a", 0), keyed("b", 1), *final("ab")]
WAITING = keyed("a", due_ms=5, rule="delay", not_before_ms=0)
CANCEL = Op("w", "canceller", "cancel", ["a"], {}, 2, 3, OK)

LOOK_UP_HISTORIES = {
    "sound": ("queue", [*AB, find("ab"), find("a", asked="a")], []),
    "asked before the receipts": ("queue", [*AB, find("", at=0.5)], []),
    "truncated by retention": ("queue", [*AB, find("b", offsets=[1], kept_from={"g/0": 1})], []),
    "waiting, and then cancelled": (
        "timers",
        [WAITING, find("a", "scheduled", at=2), CANCEL, find("a", "cancelled")],
        [],
    ),
    "missing by key": ("queue", [*AB, find("a")], ["not_found"]),
    "missing by id": ("queue", [*AB, find("", asked="a")], ["not_found"]),
    "missing though kept": ("queue", [*AB, find("", kept_from={"g/0": 1})], ["not_found"]),
    "cancelled, and missing": ("timers", [WAITING, CANCEL, find("")], ["not_found"]),
    "cancelled, and compacted": ("timers", [WAITING, CANCEL, find("", may_be_compacted=True)], []),
    "waiting, and compacted": ("timers", [WAITING, find("", may_be_compacted=True)], ["not_found"]),
    "listed twice": ("queue", [*AB, find("abb", offsets=[0, 1, 1])], ["found_wrongly"]),
    "never sent": ("queue", [find("a")], ["found_wrongly"]),
    "refused": ("queue", [keyed("a", None, FAILED), find("a")], ["found_wrongly"]),
    "of another key": ("queue", [send("a", 0), find("a")], ["found_wrongly"]),
    "at another offset": ("queue", [*AB, find("ba")], ["misplaced"]),
    "stored, but not in the log": ("queue", [keyed("a", None, UNKNOWN), find("a"), *final("")], ["misplaced"]),
    "stored though cancelled": ("timers", [WAITING, CANCEL, find("a")], ["misplaced"]),
    "waiting after it was read": (
        "timers",
        [WAITING, read("a", dues_ms=[5], end=2), find("a", "scheduled")],
        ["misplaced"],
    ),
    "stored though rolled back": (
        "bank",
        [keyed("a"), Op("w", "", "rollback", ["a"], {}, 2, 3, OK), find("a")],
        ["misplaced"],
    ),
}


def delayed(value, outcome=OK, not_before_ms=0, queue="g/0"):
    op = send(value, None, outcome, rule="DELAY", not_before_ms=not_before_ms, queue=queue, id=value)
    op.placed = []
    return op


def event(kind, value, outcome=OK, offset=0):
    return Op("w", "puller", kind, [value], outcome=outcome, details={"offsets": [offset]})


PULLED = [send("a", 0), read("a"), *final("a")]

GATEWAY_HISTORIES = {
    "sound": ([delayed("a"), send("b", 0, during=(2, 3)), read("ba"), *final("ba")], []),
    "put off by a wrong clock": ([delayed("a"), event("audit", "a"), *final("")], []),
    "an unknown send lands last": ([delayed("a", UNKNOWN), *final("a")], []),
    "retried": ([*PULLED, event("send-back", "a"), event("retried", "a")], []),
    "never released": ([delayed("a"), *final("")], ["released"]),
    "released elsewhere": ([delayed("a", queue="g/1"), read("a"), *final("a")], ["released"]),
    "released early": ([delayed("a", not_before_ms=5000), read("a", end=4.99), *final("a")], ["released"]),
    "released twice": ([delayed("a"), read("aa"), *final("aa")], ["duplicated"]),
    "not pulled": ([send("a", 0), *final("a")], ["never_pulled"]),
    "sent again": ([*PULLED, send("a", 0, kind="resend")], []),
    "a repeat is acknowledged and not stored": ([*PULLED, send("b", 0, kind="resend")], ["resent"]),
    "a retry is lost": ([*PULLED, event("send-back", "a")], ["sent_back"]),
    "a retry is pulled again": ([*PULLED, event("send-back", "a"), *[event("retried", "a")] * 2], []),
    "a retry is stored twice": (
        [*PULLED, *[event("send-back", "a")] * 2, *(event("retried", "a", offset=offset) for offset in (0, 1))],
        ["sent_back"],
    ),
    "a refused retry comes": ([*PULLED, event("send-back", "a", FAILED), event("retried", "a")], ["sent_back"]),
}


def flagged_by(workload, ops):
    return [checker.__name__ for checker in WORKLOADS[workload].checkers if list(checker(ops))]


@pytest.mark.parametrize(("ops", "checkers"), QUEUE_HISTORIES.values(), ids=QUEUE_HISTORIES)
def test_queue_history(ops, checkers):
    assert flagged_by("queue", ops) == checkers


@pytest.mark.parametrize(("ops", "checkers"), TIMER_HISTORIES.values(), ids=TIMER_HISTORIES)
def test_timer_history(ops, checkers):
    assert flagged_by("timers", ops) == checkers


@pytest.mark.parametrize(("workload", "ops", "checkers"), LOOK_UP_HISTORIES.values(), ids=LOOK_UP_HISTORIES)
def test_look_up_history(workload, ops, checkers):
    assert flagged_by(workload, ops) == checkers


@pytest.mark.parametrize(("ops", "checkers"), GATEWAY_HISTORIES.values(), ids=GATEWAY_HISTORIES)
def test_gateway_history(ops, checkers):
    assert flagged_by("rocketmq", ops) == checkers


def test_any_change_to_a_body_gives_a_value_that_was_never_sent():
    value = next(value for value in map(str, range(100)) if len(body_of(value)) > 10)
    body = body_of(value)
    assert value_of(body) == value
    for changed in (body[:-1], body + b"~", body[:-1] + b"!", b"\xff" + body[1:]):
        assert value_of(changed) != value


def test_slow_and_missing_recoveries_are_flagged():
    history = History(faults=[Fault("pause", 0, healed=1, recovered=3), Fault("wipe", 5, healed=6, recovered=16)])
    assert list(recovery(history, limit_s=10)) == []
    assert ["wipe" in violation for violation in recovery(history, limit_s=5)] == [True]
    history.incidents.append(Incident("recovery", "waited for a leader"))
    assert list(recovery(history, limit_s=10)) == ["waited for a leader"]


def test_exits_and_tracebacks_are_flagged():
    assert list(crashes(History(), {"a.log": "WARNING cannot reach b"})) == []
    history = History(incidents=[Incident("crashes", "a exited")])
    logs = {"b.log": "Traceback (most recent call last):", "c.log": "Error: a bug in mqcluster: KeyError()"}
    logs["d.log"] = "ERROR the release failed (1 so far); the rest of the server goes on"
    logs["e.log"] = "ERROR state mismatch: the state of a differs from that of b and c"
    assert [violation[0] for violation in crashes(history, logs)] == ["a", "b", "c", "d", "e"]
