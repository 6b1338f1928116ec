"""Producer sequences and deduplication keys, through real entries."""

from contextlib import closing

import pytest
from applying import DEDUP_MS, Applier
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from mqcluster.cluster.state.commands import CreateTopic, OpenProducer
from mqcluster.cluster.state.send_results import BatchRefusal
from mqcluster.protocol.batch import Outcome
from mqcluster.protocol.errors import OutOfSequence, ProducerExpired
from mqcluster.protocol.limits import MAX_SENDS_IN_FLIGHT, PRODUCER_MEMORY_MS
from mqcluster.scheduler.state.commands import Expire


class SequencesAgainstModel(RuleBasedStateMachine):
    """One producer whose requests are lost, repeated and reordered at will."""

    @initialize(chained=st.booleans())
    def open(self, chained):
        self.applier.apply(CreateTopic("t", 1))
        self.producer_id, self.chained = self.applier.apply(OpenProducer()), chained
        self.used_ms, self.forgotten = self.applier.now_ms, False

    def __init__(self):
        super().__init__()
        self.applier = Applier()
        self.results, self.bodies = {}, []
        self.last = self.floor = 0
        self.broken = False

    def teardown(self):
        self.applier.close()

    @rule(step=st.sampled_from([1, 1, 1, 1, 0, -1, -2, -4, 2, 3]), window=st.integers(0, 4), flaw=st.integers(0, 9))
    def send(self, step, window, flaw):
        sequence, flawed = max(1, self.last + step), flaw == 9
        floor = max(1, sequence - window)
        bodies = [b"%d.%d" % (sequence, part) for part in range(2)]
        batches = [self.applier.batch("t", 0, bodies[:1]), self.applier.batch("t", int(flawed), bodies[1:])]
        result = self.applier.send(self.producer_id, sequence, floor, batches, chained=self.chained)
        if self.forgotten:
            assert isinstance(result, ProducerExpired)
        elif sequence <= self.last:
            if sequence < self.floor and isinstance(result, ProducerExpired):
                return
            assert result == self.results[sequence]
        elif sequence > self.last + 1 and sequence > floor:
            assert isinstance(result, OutOfSequence)
        else:
            self.broken |= flawed and self.chained
            taken = 0 if self.broken else 1 if flawed else 2
            assert [Outcome(*packed).offset - len(self.bodies) for packed in result[:taken]] == list(range(taken))
            assert [type(each) for each in result[taken:]] == [BatchRefusal] * (2 - taken)
            self.bodies += bodies[:taken]
            self.results[sequence], self.last, self.floor = result, sequence, max(floor, self.floor)
            self.used_ms = self.applier.now_ms

    @rule(span_ms=st.sampled_from([1, 1, PRODUCER_MEMORY_MS // 3, PRODUCER_MEMORY_MS // 2]))
    def pass_time(self, span_ms):
        self.applier.now_ms += span_ms
        self.applier.apply(Expire())
        self.forgotten |= self.applier.now_ms - self.used_ms > PRODUCER_MEMORY_MS

    @rule()
    def restart(self):
        self.applier.checkpoint(reopen=True)

    @invariant()
    def each_request_is_stored_once(self):
        assert [message.body for message in self.applier.read("t", 0)] == self.bodies


TestSequencesAgainstModel = SequencesAgainstModel.TestCase
TestSequencesAgainstModel.settings = settings(max_examples=50, stateful_step_count=30)


@pytest.fixture
def applier():
    with closing(Applier()) as applier:
        applier.apply(CreateTopic("t", 1))
        yield applier


def test_a_whole_window_is_remembered_and_no_more_is_taken(applier):
    producer_id, batches = applier.apply(OpenProducer()), [applier.batch("t", 0, [b""])]
    window = range(1, MAX_SENDS_IN_FLIGHT + 1)
    results = [applier.send(producer_id, sequence, 1, batches) for sequence in window]
    assert [applier.send(producer_id, sequence, 1, batches) for sequence in window] == results
    assert isinstance(applier.send(producer_id, MAX_SENDS_IN_FLIGHT + 1, 1, batches), OutOfSequence)
    assert len(applier.read("t", 0)) == MAX_SENDS_IN_FLIGHT


def test_a_dedup_key_holds_to_the_end_of_its_window_and_a_new_use_gets_a_whole_one(applier):
    duplicates = []
    for span_ms, sweep in [(0, True), (DEDUP_MS, True), (1, False), (DEDUP_MS, True), (1, True)]:
        applier.now_ms += span_ms
        if sweep:
            applier.apply(Expire())
        duplicates.append(applier.send_one("t", 0, [b""], dedup_key="k").duplicate)
    assert duplicates == [False, True, False, True, False]


def test_producers_and_keys_leave_no_rows_behind(applier):
    def count_rows():
        return sum(1 for _ in applier.store.scan(b"", b"\xff"))

    applier.send_one("t", 0, [b""])
    before = count_rows()
    for number in range(400):
        applier.send_one("t", 0, [b""], dedup_key=str(number))
    applier.now_ms += PRODUCER_MEMORY_MS + 1
    while applier.machine.expiry.is_due(applier.now_ms):
        applier.apply(Expire())
    assert count_rows() <= before + 400  # the queue's index has a row for each batch
