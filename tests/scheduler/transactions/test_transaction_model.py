"""Transactions against a list of them, through the leader's own code and real entries."""

from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from applying import Applier
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec.structs import replace

from mqcluster.cluster.state.commands import CreateTopic, DeleteTopic, HalfRule, OpenProducer
from mqcluster.protocol.batch import Outcome
from mqcluster.protocol.requests.transactions import Verdict
from mqcluster.protocol.transactions import (
    COMMITTED,
    DECISION_MEMORY_MS,
    FORGOTTEN,
    PARKED,
    RESUME,
    ROLLED_BACK,
    UNDECIDED,
    UNKNOWN,
)
from mqcluster.scheduler.leader.back_check import BackCheck, CheckPolicy
from mqcluster.scheduler.state import transactions
from mqcluster.scheduler.state.commands import Expire
from mqcluster.scheduler.state.transactions import CheckScheduled
from mqcluster.storage.large_batches import LargeBatches

POLICY = CheckPolicy(first_ms=6, interval_ms=10, max_checks=2)
OPEN = (UNDECIDED, PARKED)
GROUPS = ("g", "g2")


class Proposal:
    """A command on its way to the log. The request that made it is suspended meanwhile."""

    def __init__(self, command, blob):
        self.command, self.blob = command, blob

    def __await__(self):
        return (yield self)


class Leader:
    """What `BackCheck` needs of a leader: its proposals, its log, its time and its timers."""

    execute = Proposal

    def __init__(self, applier):
        self.applier = applier
        self.large_batches = LargeBatches()
        self.log = SimpleNamespace(applied=SimpleNamespace(end=0))

    async def read(self, address, size_bytes, read, *arguments):
        return read(self.applier.segments, *arguments)

    def earliest_ms(self):
        return self.applier.now_ms

    latest_ms = earliest_ms

    def holding_back(self, dues_ms):
        return nullcontext()


def back_check_of(applier):
    leader = Leader(applier)
    back_check = BackCheck(leader, leader, leader, applier.machine.transactions, leader, POLICY)
    applier.effects.on(CheckScheduled, lambda effect: back_check.wake_by(effect.producer_group, effect.due_ms))
    return back_check


def advance(coroutine, value=None):
    """Run a request up to its next proposal, or to its result."""
    try:
        return coroutine.send(value)
    except StopIteration as stop:
        return stop.value


def store_halves(applier, topic, group, bodies):
    attributes = [(body.decode(), None, None, None) for body in bodies]
    header, payload = applier.batch(topic, 0, bodies, attributes=attributes)
    batch = replace(header, half=HalfRule(group, None, POLICY.first_ms)), payload
    (outcome,) = applier.send(applier.apply(OpenProducer()), 1, 1, [batch])
    return Outcome(*outcome).first_id


@dataclass
class Half:
    id: int
    row: int
    group: str
    body: bytes
    due_ms: int
    state: int = UNDECIDED
    checks: int = 0
    decided_ms: int = 0
    visible: bool = False


verdicts = st.lists(
    st.tuples(
        st.integers(0, 5),
        st.sampled_from([UNKNOWN, UNKNOWN, UNKNOWN, RESUME, COMMITTED, ROLLED_BACK]),
        st.sampled_from([0, 0, 0, 1]),  # how stale its count of checks is
    ),
    min_size=1,
    max_size=5,
)


class TransactionsAgainstList(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.applier = Applier()
        self.back_check = back_check_of(self.applier)
        self.applier.apply(CreateTopic("t", 1))
        self.halves = []
        self.requests = []  # (coroutine, its verdicts, its proposal)
        self.applied = []

    def teardown(self):
        for coroutine, _, _ in self.requests:
            coroutine.close()
        self.applier.close()

    def row_of(self, half):
        return [other for other in self.halves if other.row == half.row]

    @initialize()
    def begin_some(self):
        self.begin(3, "g")

    @rule(count=st.integers(1, 3), group=st.sampled_from(GROUPS))
    def begin(self, count, group):
        bodies = [b"m%d" % (len(self.halves) + index) for index in range(count)]
        first_id, due_ms = store_halves(self.applier, "t", group, bodies), self.applier.now_ms + POLICY.first_ms
        self.halves += [Half(first_id + index, first_id, group, body, due_ms) for index, body in enumerate(bodies)]

    @rule(span_ms=st.integers(1, 11))
    def wait(self, span_ms):
        self.applier.now_ms += span_ms

    @rule(choices=verdicts)
    def propose(self, choices):
        halves = [self.halves[-1 - index % len(self.halves)] for index, _, _ in choices]
        asked = [(h, what, max(0, h.checks - stale)) for h, (_, what, stale) in zip(halves, choices, strict=True)]
        coroutine = self.back_check.decide(tuple(Verdict(half.id, what, seen) for half, what, seen in asked))
        self.carry_on(coroutine, asked, None)

    @rule(choices=verdicts)
    def decide_at_once(self, choices):
        others = len(self.requests)
        self.propose(choices)
        while len(self.requests) > others:
            self.apply_proposal(others)

    @rule(span_ms=st.integers(1, 11), index=st.integers(0, 2), what=st.sampled_from([UNKNOWN, UNKNOWN, RESUME]))
    def answer_later(self, span_ms, index, what):
        self.wait(span_ms)
        self.decide_at_once([(index, what, 0)])

    def carry_on(self, coroutine, asked, result):
        step = advance(coroutine, result)
        if isinstance(step, Proposal):
            self.requests.append((coroutine, asked, step))
        else:
            for (half, what, _), state in zip(asked, step, strict=True):
                assert state == half.state or state in OPEN or (half.state == FORGOTTEN and state not in OPEN)
                assert what in (UNKNOWN, RESUME) or state not in OPEN

    @precondition(lambda self: self.requests)
    @rule(index=st.integers(0, 3))
    def apply_proposal(self, index):
        coroutine, asked, proposal = self.requests.pop(index % len(self.requests))
        self.applied.append((asked, proposal))
        self.carry_on(coroutine, asked, self.apply(asked, proposal))

    @precondition(lambda self: self.applied)
    @rule(index=st.integers(0, 9))
    def apply_an_old_proposal_again(self, index):
        self.apply(*self.applied[-1 - index % len(self.applied)])

    def apply(self, asked, proposal):
        for change in proposal.command.changes:
            last_id, commits = change.last_id, change.commits
            row = next(self.row_of(half) for half in self.halves if half.id == last_id)
            if all(row[place].state in OPEN for place in commits):  # or else its copy is stale, and nothing changes
                for half in row:
                    self.expect(half, [(what, seen) for other, what, seen in asked if other is half])
        return self.applier.apply(proposal.command, blob=proposal.blob)

    def expect(self, half, asked):
        whats, now_ms = [what for what, _ in asked], self.applier.now_ms
        if decisions := [what for what in whats if what in (COMMITTED, ROLLED_BACK)]:
            if half.state in OPEN:
                half.state, half.decided_ms, half.visible = decisions[0], now_ms, decisions[0] == COMMITTED
        elif RESUME in whats:
            if half.state == PARKED:
                half.state, half.checks, half.due_ms = UNDECIDED, 0, now_ms
        elif asked and half.state == UNDECIDED and asked[0][1] == half.checks:
            half.checks, half.due_ms = half.checks + 1, now_ms + POLICY.interval_ms
            half.state = PARKED if half.checks == POLICY.max_checks else UNDECIDED

    @precondition(lambda self: len(self.halves) > 6)
    @rule()
    def replace_the_topic(self):
        self.applier.apply(DeleteTopic("t", self.applier.machine.topics.get("t").id))
        self.applier.apply(CreateTopic("t", 1))
        for half in self.halves:
            half.visible = False
            self.expect(half, [(ROLLED_BACK, 0)])

    @rule(span_ms=st.sampled_from([DECISION_MEMORY_MS - 20, DECISION_MEMORY_MS, DECISION_MEMORY_MS + 1]))
    def expire(self, span_ms):
        self.applier.now_ms += span_ms
        self.applier.apply(Expire())
        old_ms = self.applier.now_ms - DECISION_MEMORY_MS
        for half in self.halves:
            if all(other.state not in OPEN and other.decided_ms < old_ms for other in self.row_of(half)):
                half.state = FORGOTTEN

    @rule(reopen=st.booleans())
    def checkpoint(self, reopen):
        reopen = reopen and not self.requests
        self.applier.checkpoint(reopen=reopen)
        if reopen:
            self.back_check = back_check_of(self.applier)

    @invariant()
    def visible_once_if_and_only_if_committed(self):
        expected = [(half.id, half.body, half.body.decode()) for half in self.halves if half.visible]
        assert sorted(message[:3] for message in self.applier.read("t", 0)) == expected

    @invariant()
    def states_and_counts_match(self):
        for half in self.halves:
            if (row := self.applier.machine.transactions.find(half.id)) is None:
                assert half.state == FORGOTTEN
            else:
                assert (row.states[half.id - half.row], row.checks[half.id - half.row]) == (half.state, half.checks)

    @invariant()
    def the_open_are_listed(self):
        rows, _ = advance(self.back_check.list_open(0, lambda topic: True))
        assert [row[3] for row in rows] == sorted({half.row for half in self.halves if half.state in OPEN})

    @invariant()
    def exactly_the_due_are_lent_and_to_one_producer(self):
        for group in GROUPS:
            rows, _ = advance(self.back_check.lease_due(group, lambda topic: True, "first"))
            assert advance(self.back_check.lease_due(group, lambda topic: True, "second"))[0] == []
            self.back_check.end_leases("first")
            lent = [row[3] + place for row in rows for place, state in enumerate(row[5]) if state in OPEN]
            undecided = [half for half in self.halves if (half.group, half.state) == (group, UNDECIDED)]
            assert sorted(lent) == [half.id for half in undecided if half.due_ms <= self.applier.now_ms]


TestTransactionsAgainstList = TransactionsAgainstList.TestCase
TestTransactionsAgainstList.settings = settings(max_examples=40, stateful_step_count=40)


@pytest.fixture
def applier():
    applier = Applier()
    yield applier
    applier.close()


def test_a_deleted_topic_loses_more_transactions_than_one_sweep_takes(applier, monkeypatch):
    monkeypatch.setattr(transactions, "ORPHANS_PER_SWEEP", 2)
    monkeypatch.setattr(transactions, "ORPHANS_PER_STEP", 2)
    gone, _ = (applier.apply(CreateTopic(name, 1)) for name in ("gone", "kept"))
    ids = [store_halves(applier, topic, "g", [b"m"]) for topic in ("gone", "kept") * 4]
    applier.apply(DeleteTopic("gone", gone.id))
    request = back_check_of(applier).decide((Verdict(ids[-2], COMMITTED, 0),))
    proposal = advance(request)
    assert advance(request, applier.apply(proposal.command, blob=proposal.blob)) == [ROLLED_BACK]
    for _ in ids:
        applier.now_ms += 1
        applier.apply(Expire())
    assert [halves.address for halves in applier.machine.transactions.open_from(0)] == ids[1::2]
    assert [halves.address for halves in applier.machine.transactions.by_next_check("g")] == ids[1::2]
