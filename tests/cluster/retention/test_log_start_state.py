"""The state machine of retention, at times and in orders that the test sets."""

from collections import Counter
from contextlib import closing
from random import Random
from types import SimpleNamespace

import pytest
from applying import Applier
from msgspec.structs import replace

from mqcluster.cluster.leader.retention.expiry import Expiry
from mqcluster.cluster.leader.retention.relocation import build_relocation
from mqcluster.cluster.settings import Settings
from mqcluster.cluster.state.commands import (
    Barrier,
    CreateTopic,
    DeleteTopic,
    HalfRule,
    OpenProducer,
    QueueTrim,
    SkipFiltered,
    TrimChosenQueues,
    TrimQueues,
    TruncateLog,
)
from mqcluster.cluster.state.commands_groups import (
    DeleteGroup,
    FailMessages,
    JoinGroup,
    ResetGroup,
    UpdateGroup,
)
from mqcluster.cluster.state.dead_letters import DeadLetter
from mqcluster.cluster.state.queue_owners import AssignQueues
from mqcluster.protocol import delays
from mqcluster.protocol.codec import checksum
from mqcluster.protocol.groups import EVERYTHING, TAGS
from mqcluster.protocol.layouts import FOREVER_MS, Layout
from mqcluster.scheduler.leader.release import build_release, plan_release
from mqcluster.scheduler.sorted_batches import read_due
from mqcluster.scheduler.state.commands import Cancel, Expire
from mqcluster.scheduler.state.format_constants import TRIM_WORK
from mqcluster.storage.leaves import END_KEY, STATE_FILE
from mqcluster.storage.queues import Extent, read_extents

HOUR_MS = 3_600_000


@pytest.fixture
def applier():
    with closing(Applier()) as applier:
        create(applier, "t")
        yield applier


def create(applier, name):
    applier.apply(CreateTopic(name, 1))
    return applier.machine.topics.get(name).id


def end_of(applier):
    return applier._last.end


def moves(applier):
    pages = applier.machine.relocation.pages(applier.machine.log_start.address, end_of(applier))
    return [build_relocation(applier.segments, page) for page in pages if page]


def run(applier, built):
    command, blob = built
    applier.apply(command, blob=blob)


def cut(applier):
    """Cut all that there is, and overwrite it."""
    log_start, address = applier.machine.log_start.address, end_of(applier)
    for move in moves(applier):
        run(applier, move)
    while any(applier.machine.queues.heads(address)):
        assert applier.apply(TrimQueues(address))
    applier.apply(TruncateLog(address))
    applier.segments.write(log_start, bytes(address - log_start))


@pytest.mark.parametrize("seed", range(4))
def test_moved_timers_keep_their_ids_cancels_and_order_whatever_crosses_the_move(applier, seed):
    rng, waiting, released, stale = Random(seed), {}, {}, []
    for step in range(60):
        schedule = applier.machine.schedule
        dues = [rng.randrange(1, 300) for _ in range(rng.randint(1, 6))]
        bodies = [f"{step} {place}".encode() for place in range(len(dues))]
        rule = {"rule": (delays.AFTER, None), "dues": dues} if len(dues) > 2 else {"rule": (delays.AFTER, dues[0])}
        first_id = applier.send_one("t", 0, bodies, **rule).first_id
        for place, body in enumerate(bodies):
            waiting[first_id + place] = (applier.now_ms + dues[place * (len(dues) > 2)], first_id + place, body)
        applier.now_ms += 10
        stale += moves(applier)
        if pending := [key for key, (due_ms, *_) in waiting.items() if due_ms > applier.now_ms]:
            victim = rng.choice(pending)
            due_ms = read_due(applier.segments, schedule.batch_of(victim), victim)
            assert due_ms == waiting.pop(victim)[0]
            applier.apply(Cancel(victim, due_ms))
        release = build_release(applier.segments, plan_release(schedule, applier.now_ms))
        if rng.random() < 0.5:
            cut(applier)
        run(applier, release)
        released.update((message.id, message.body) for message in applier.read("t", 0))
        run(applier, stale.pop(-rng.randint(1, min(3, len(stale)))))
        if rng.random() < 0.2:
            applier.checkpoint(reopen=True)
    run(applier, build_release(applier.segments, plan_release(applier.machine.schedule, applier.now_ms + 300)))
    released.update((message.id, message.body) for message in applier.read("t", 0))
    assert list(released.items()) == [(message_id, body) for _, message_id, body in sorted(waiting.values())]
    assert applier.machine.queues.end(1, 0) == len(waiting)


def test_a_stale_move_does_not_replace_a_message_that_has_died_again(applier):
    letters = applier.machine.consumer_groups.dead_letters

    def bury(data):
        address = end_of(applier)
        applier.apply(Barrier(), blob=data)
        extent = Extent(end_of(applier) - len(data), len(data), checksum(data), address)
        letters.add(7, DeadLetter(1, extent, 0, 0, 0, "error"))

    bury(b"first death")
    (stale,) = moves(applier)
    bury(b"second death")
    run(applier, stale)
    assert read_extents(applier.segments, [next(letters.starting_at(7, 0)).extent]) == [b"second death"]


def test_a_move_leaves_out_the_released_part_of_a_batch(applier):
    applier.send_one("t", 0, [bytes(1000)] * 100, rule=(delays.AFTER, None), dues=[1] * 99 + [HOUR_MS])
    run(applier, build_release(applier.segments, plan_release(applier.machine.schedule, applier.now_ms + 1)))
    ((_, blob),) = moves(applier)
    assert len(blob) < 2000


@pytest.mark.parametrize("batches", [3, 40])
def test_a_group_that_appears_after_the_leader_looked_stops_the_trim(applier, batches):
    for _ in range(batches):
        applier.send_one("t", 0, [b"old"])
    address = end_of(applier)
    applier.send_one("t", 0, [b"new"])
    applier.apply(JoinGroup("g", "t", "", EVERYTHING, 0))
    assert applier.apply(TrimQueues(address)) is False
    assert len(applier.read("t", 0)) == batches + 1
    applier.apply(ResetGroup("g", "t", None))
    assert applier.apply(TrimQueues(address)) is True
    assert [message.body for message in applier.read("t", 0)] == [b"new"]
    assert applier.machine.queues.span(1, 0) == (batches, batches + 1)


@pytest.mark.parametrize("since", ["nothing", "reset", "filter"])
def test_a_skip_is_void_after_a_reset_or_a_new_filter(applier, since):
    applier.apply(JoinGroup("g", "t", "", (TAGS, "a"), 0))
    applier.send_one("t", 0, [b"untagged"])
    consuming = applier.machine.consumer_groups
    feed = consuming.subscriptions.find("g", "t", "")
    skip = SkipFiltered(feed.id, 0, consuming.offsets.ownership(feed, 0).epoch, feed.filter, 1)
    if since == "reset":
        applier.apply(ResetGroup("g", "t", 0))
    elif since == "filter":
        applier.apply(UpdateGroup("g", None, None, "t", EVERYTHING))
    applier.apply(skip)
    assert applier.apply(TrimQueues(end_of(applier))) == (since == "nothing")


def test_one_trim_takes_a_bounded_share_of_many_topics(applier):
    for number in range(3 * TRIM_WORK):
        create(applier, f"t{number}")
        applier.send_one(f"t{number}", 0, [b""])
    applier.apply(TrimQueues(end_of(applier)))
    assert len(list(applier.machine.queues.heads(end_of(applier)))) == 2 * TRIM_WORK


def with_many_readers(applier):
    """Store a message that 25 groups have passed."""
    applier.send_one("t", 0, [b"old"])
    for number in range(25):
        applier.apply(JoinGroup(f"g{number}", "t", "", EVERYTHING, None))


def trim_once(applier):
    (head,) = applier.machine.queues.heads(end_of(applier))
    return applier.apply(TrimChosenQueues([QueueTrim(head, 1, layout_version=1)], max_work=10))


def trim_in_steps(applier):
    """Trim as the leader does, and return the result of each command."""
    results = []
    while not any(results):
        results.append(trim_once(applier))
        applier.checkpoint(reopen=True)
    return results


def test_a_trim_is_void_once_the_topics_retention_has_changed(applier):
    applier.send_one("t", 0, [b"kept"])
    applier.apply(CreateTopic("t", None, Layout(2, (("", 1),), FOREVER_MS)))
    assert trim_once(applier) == (0,)
    assert len(applier.read("t", 0)) == 1


def test_one_trim_looks_at_a_bounded_share_of_a_queues_readers(applier):
    with_many_readers(applier)
    assert trim_in_steps(applier) == [(), (), (1,)]
    assert not applier.read("t", 0)


@pytest.mark.parametrize("change", ["first reset", "last reset", "owed again", "new group"])
def test_a_reader_that_goes_back_between_the_steps_of_a_trim_stops_it(applier, change):
    with_many_readers(applier)
    assert trim_once(applier) == ()
    group = {"last reset": "g24", "new group": "new"}.get(change, "g0")
    groups = applier.machine.consumer_groups
    if change == "new group":
        applier.apply(JoinGroup(group, "t", "", EVERYTHING, 0))
    elif change == "owed again":
        groups.offsets.owe_again(groups.subscriptions.find(group, "t", ""), 0, 0, 1)
    else:
        applier.apply(ResetGroup(group, "t", 0))
    assert trim_in_steps(applier) == [(), (0,)]
    assert [message.body for message in applier.read("t", 0)] == [b"old"]
    applier.apply(ResetGroup(group, "t", None))
    assert trim_in_steps(applier) == [(), (), (1,)]


async def expired_by(applier, earliest_ms, latest_ms):
    log = SimpleNamespace(applied=applier._last)
    time = SimpleNamespace(earliest_ms=lambda: earliest_ms, latest_ms=lambda: latest_ms)
    settings = Settings(None, "127.0.0.1:1", retention_s=3600)
    replica = SimpleNamespace(membership=SimpleNamespace(applied=SimpleNamespace(restored_ms=0)))
    node = SimpleNamespace(log=log, time=time, replica=replica)
    return await Expiry(node, applier.machine, None, None, None, None, settings)._address_by_age()


async def test_a_clock_that_is_ahead_neither_expires_messages_nor_keeps_them_for_ever(applier):
    now_ms = applier.now_ms
    assert await expired_by(applier, now_ms + HOUR_MS - 1, now_ms + 1000 * HOUR_MS) == 0
    applier.now_ms += 1000 * HOUR_MS
    wrong = end_of(applier)
    applier.send_one("t", 0, [b"under a wrong clock"])
    applier.now_ms = now_ms + HOUR_MS
    applier.send_one("t", 0, [b"an hour later"])
    assert await expired_by(applier, now_ms + 1.5 * HOUR_MS, 0) == wrong
    assert await expired_by(applier, now_ms + 2.5 * HOUR_MS, 0) == end_of(applier)


def test_no_table_grows_with_what_has_come_and_gone(applier):
    def churn(name):
        topic_id = create(applier, name)
        applier.apply(JoinGroup(name, name, "", EVERYTHING, 0))
        feed = applier.machine.consumer_groups.subscriptions.find(name, name, "")
        applier.apply(AssignQueues(feed.id, [(0, 1, "member")]))
        for topic in ("t", name):
            applier.send_one(topic, 0, [b"a", b"b"], dedup_key=name)
        for offset, attempt in enumerate((1, 100)):  # a retry, and a dead letter
            failure = ((0, 2, offset, attempt, False, "error"), (offset, 0, 1, 0))
            applier.apply(FailMessages(feed.id, "member", False, [failure]), blob=b"x")
        assert applier.machine.consumer_groups.dead_letters.count(feed.id) == 1
        timer = applier.send_one(name, 0, [b"a", b"b"], rule=(delays.AFTER, HOUR_MS))
        applier.apply(Cancel(timer.first_id, timer.first_due_ms))
        header, payload = applier.batch(name, 0, [b"half"])
        applier.send(applier.apply(OpenProducer()), 1, 1, [(replace(header, half=HalfRule(name, None, 0)), payload)])
        applier.apply(DeleteTopic(name, topic_id))
        applier.apply(DeleteGroup(name))

    rows, sizes = [], []
    for hour in range(8):
        for number in range(100):
            churn(f"{hour}-{number}")
        applier.checkpoint(reopen=False)
        applier.now_ms += 3 * HOUR_MS
        while applier.machine.expiry.is_due(applier.now_ms):
            applier.apply(Expire())
        cut(applier)
        applier.checkpoint(reopen=False)
        rows.append(Counter(key[:1] for key, _ in applier.store.scan(b"", END_KEY)))
        sizes.append((applier.segments.disk.path / STATE_FILE).stat().st_size)
    assert max(max(counts.values()) for counts in rows) <= 3, rows[-1]
    assert sizes[-1] <= sizes[2]
