"""The schedule against a list of messages, through real entries."""

from dataclasses import dataclass

import pytest
from applying import Applier
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from mqcluster.cluster.state.commands import CreateTopic
from mqcluster.protocol import delays
from mqcluster.protocol.batch import NO_ATTRIBUTES
from mqcluster.protocol.errors import Conflict
from mqcluster.scheduler.leader import release
from mqcluster.scheduler.sorted_batches import read_due
from mqcluster.scheduler.state.commands import Cancel, Expire, SetLevels
from mqcluster.scheduler.state.format_constants import CANCEL_MEMORY_MS

QUEUES = 2
queues = st.integers(0, QUEUES - 1)
spans_ms = st.integers(0, 12)


@dataclass
class Timer:
    due_ms: int
    id: int
    queue: int
    lane: int
    body: bytes
    tag: str | None
    state: str = "waiting"


class ScheduleAgainstList(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.applier = Applier()
        self.patch = pytest.MonkeyPatch()
        self.applier.apply(CreateTopic("t", QUEUES))
        self.timers = {}
        self.most_batches = release.RELEASE_BATCHES
        self.looks_cancels_up = False  # as the leader does when there are many
        self.built = []  # releases, of which the last may not have been applied yet
        self.set_levels([3, 9, 1])

    def teardown(self):
        try:
            self.applier.now_ms += 10 * CANCEL_MEMORY_MS
            self.drain()
            assert not self.in_state("waiting")
        finally:
            self.patch.undo()
            self.applier.close()

    @property
    def schedule(self):
        return self.applier.machine.schedule

    def in_state(self, state):
        return [timer for timer in self.timers.values() if timer.state == state]

    def send(self, queue, rule, lane, dues_ms, tagged, values=None):
        bodies = [b"%d" % (len(self.timers) + index) for index in range(len(dues_ms))]
        tags = [body.decode() if tagged and index % 2 == 0 else None for index, body in enumerate(bodies)]
        attributes = [(tag, *NO_ATTRIBUTES[1:]) for tag in tags]
        outcome = self.applier.send_one("t", queue, bodies, attributes=attributes, rule=rule, dues=values)
        assert (outcome.offset, outcome.first_due_ms) == (None, min(dues_ms))
        for id_, (due_ms, body, tag) in enumerate(zip(dues_ms, bodies, tags, strict=True), outcome.first_id):
            self.timers[id_] = Timer(due_ms, id_, queue, lane, body, tag)

    @rule(levels_ms=st.lists(st.integers(1, 12), min_size=1, max_size=4))
    def set_levels(self, levels_ms):
        self.levels_ms = levels_ms
        self.applier.apply(SetLevels(levels_ms))

    @rule(queue=queues, level=st.integers(1, 5), count=st.integers(1, 3), tagged=st.booleans())
    def send_with_a_level(self, queue, level, count, tagged):
        lane = min(level, len(self.levels_ms))
        self.send(queue, (delays.LEVEL, level), lane, [self.applier.now_ms + self.levels_ms[lane - 1]] * count, tagged)

    @rule(queue=queues, span_ms=spans_ms, count=st.integers(1, 3), tagged=st.booleans())
    def send_for_one_time(self, queue, span_ms, count, tagged):
        now_ms = self.applier.now_ms
        self.send(queue, (delays.AT, now_ms + span_ms - 3), 0, [now_ms + max(0, span_ms - 3)] * count, tagged)

    @rule(queue=queues, delays_ms=st.lists(spans_ms, min_size=1, max_size=6), tagged=st.booleans())
    def send_with_distinct_delays(self, queue, delays_ms, tagged):
        self.send(queue, (delays.AFTER, None), 0, [self.applier.now_ms + ms for ms in delays_ms], tagged, delays_ms)

    @rule(span_ms=spans_ms | st.just(CANCEL_MEMORY_MS // 3))
    def pass_time(self, span_ms):
        self.applier.now_ms += span_ms
        self.applier.apply(Expire())

    @precondition(lambda self: self.timers)
    @rule(picks=st.lists(st.integers(0, 1000), min_size=1, max_size=3))
    def cancel(self, picks):
        for pick in picks:
            timer = list(self.timers.values())[-1 - pick % len(self.timers)]
            run = self.schedule.batch_of(timer.id)
            due_ms = 0 if run is None else read_due(self.applier.segments, run, timer.id)
            refusal = self.applier.apply(Cancel(timer.id, due_ms))
            if timer.state == "waiting":
                assert refusal is None
                timer.state = "cancelled"
            elif timer.state == "released":
                assert isinstance(refusal, Conflict)

    @rule(span_ms=spans_ms, most=st.sampled_from([1, 2, 400]), at_once=st.booleans(), looks_up=st.booleans())
    def build_a_release(self, span_ms, most, at_once, looks_up):
        self.looks_cancels_up = looks_up
        self.applier.now_ms += span_ms
        self.patch.setattr(release, "_RELEASE_MESSAGES", most)
        self.most_batches = most
        if self.build() and at_once:
            self.apply_a_release(0)

    @precondition(lambda self: self.timers)
    @rule(span_ms=spans_ms, pick=st.integers(0, 5))
    def cancel_while_a_release_is_under_way(self, span_ms, pick):
        self.applier.now_ms += span_ms
        if self.build():
            self.cancel([pick])
            self.apply_a_release(0)

    def build(self):
        plan = release.plan_release(self.schedule, self.applier.now_ms, self.most_batches)
        if self.looks_cancels_up:
            ids = release.ids_in_release(self.applier.segments, plan)
            plan = plan._replace(cancelled={id_ for id_ in ids if self.schedule.due_if_cancelled(id_)})
        if plan.delayed_batches:
            self.built.append(release.build_release(self.applier.segments, plan))
        return bool(plan.delayed_batches)

    @precondition(lambda self: self.built)
    @rule(age=st.sampled_from([0, 0, 1, 2]))
    def apply_a_release(self, age):
        command, blob = self.built[-1 - age % len(self.built)]
        self.applier.apply(command, blob=blob)
        self.check_queues()

    @rule()
    def drain(self):
        for _ in range(2 * len(self.timers) + 1):
            if self.build():
                self.apply_a_release(0)
        assert all(timer.due_ms > self.applier.now_ms for timer in self.in_state("waiting"))

    @rule(reopen=st.booleans())
    def checkpoint(self, reopen):
        self.applier.checkpoint(reopen=reopen)

    def check_queues(self):
        """What a release adds to a queue is the front of what waits for it, and is due."""
        for queue in range(QUEUES):
            released = sum(timer.queue == queue for timer in self.in_state("released"))
            waiting = sorted((t for t in self.in_state("waiting") if t.queue == queue), key=lambda t: (t.due_ms, t.id))
            arrived = self.applier.read("t", queue, released)
            assert len(arrived) <= len(waiting)
            for message, timer in zip(arrived, waiting, strict=False):
                assert message == (timer.id, timer.body, timer.tag, timer.due_ms)
                assert timer.due_ms <= self.applier.now_ms
                timer.state = "released"

    @invariant()
    def the_offset_table_agrees(self):
        lanes = {lane.level or 0: lane for lane in self.schedule.lanes()}
        assert lanes.keys() == {*range(len(self.levels_ms) + 1), *(timer.lane for timer in self.in_state("waiting"))}
        for number, lane in lanes.items():
            dues_ms = [timer.due_ms for timer in self.in_state("waiting") if timer.lane == number]
            assert lane.waiting == len(dues_ms)
            assert lane.released == sum(timer.lane == number for timer in self.in_state("released"))
            assert lane.delay_ms == dict(enumerate(self.levels_ms, 1)).get(number)
            # A cancelled message at the front of its batch still counts, until its time comes.
            assert lane.next_due_ms <= min(dues_ms) if dues_ms else lane.next_due_ms is None


TestScheduleAgainstList = ScheduleAgainstList.TestCase
TestScheduleAgainstList.settings = settings(max_examples=60, stateful_step_count=40)


@pytest.fixture
def model():
    model = ScheduleAgainstList()
    yield model
    model.teardown()


@pytest.mark.parametrize("pick", range(4))
def test_a_cancel_wins_against_a_release_that_was_built_before_it(model, pick):
    model.send_with_distinct_delays(0, [1, 2, 2, 3], tagged=True)
    model.cancel_while_a_release_is_under_way(2, pick)
    model.drain()
    model.the_offset_table_agrees()
    assert len(model.in_state("cancelled")) == 1


def test_a_cancel_is_remembered_for_as_long_as_its_batch_waits(model):
    model.send_for_one_time(0, 5 * CANCEL_MEMORY_MS, count=3, tagged=False)
    model.cancel([1])
    model.pass_time(2 * CANCEL_MEMORY_MS)
    model.pass_time(5 * CANCEL_MEMORY_MS)
    model.drain()
    assert [message.body for message in model.applier.read("t", 0)] == [b"0", b"2"]
