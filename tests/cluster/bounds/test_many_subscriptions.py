"""Resizing and deleting a topic cost the same however many groups read it, and mean the same as before."""

from contextlib import closing, contextmanager
from random import Random
from unittest.mock import patch

import pytest
from applying import Applier

from mqcluster.cluster.state.commands import BeginShrink, CreateTopic, DeleteTopic, ShrinkTopic
from mqcluster.cluster.state.commands_groups import (
    AdoptSettings,
    FailedMessage,
    FailMessages,
    JoinGroup,
    MessageCopy,
    QueueOffset,
    Redrive,
    RedrivenLetter,
    ResetGroup,
    SetOffsets,
    Starts,
    StreamAck,
    UpdateGroup,
)
from mqcluster.cluster.state.queue_owners import AcknowledgeAsOwner, AssignQueues, QueueMove
from mqcluster.protocol.errors import Conflict
from mqcluster.protocol.groups import EVERYTHING, Failure, stream_of
from mqcluster.protocol.requests.shared_settings import SettingsPage, SharedSubscription
from mqcluster.scheduler.state.commands import Expire
from mqcluster.scheduler.state.format_constants import SUBSCRIPTIONS_PER_SWEEP

COPY = MessageCopy(1, 0, 1, 0)


class Topic:
    """Topic `t`, which is written in one queue. With `rewrites`, it is resized as 0.1.0 did it."""

    def __init__(self, applier, rewrites=False):
        self.applier = applier
        self.apply = applier.apply
        self.rewrites = rewrites
        self.apply(CreateTopic("t", 1))

    @property
    def groups(self):
        return self.applier.machine.consumer_groups

    @property
    def row(self):
        return self.applier.machine.topics.get("t")

    def subscription(self, group):
        return self.groups.subscriptions.find(group, "t", "")

    def join(self, group, start_ms=None):
        self.apply(JoinGroup(group, "t", "", EVERYTHING, start_ms))
        self.apply(UpdateGroup(group, 0, None, None, None))

    def resize(self, queues, meanwhile=lambda: None):
        if queues >= self.row.queues:
            return self.apply(CreateTopic("t", queues, by_restarts=not self.rewrites))
        begun_at = 0 if self.rewrites else self.apply(BeginShrink("t", queues))
        meanwhile()
        return self.apply(ShrinkTopic("t", queues, 0, begun_at))

    def own(self, group, queue):
        """Give the queue to the member `m`, and return its epoch."""
        subscription = self.subscription(group)
        epoch = self.groups.offsets.ownership(subscription, queue).epoch
        self.apply(AssignQueues(subscription.id, [QueueMove(queue, epoch, "m")]))
        return epoch + 1

    def drain(self, group, queue):
        epoch = self.own(group, queue)
        subscription = self.subscription(group)
        for stream in (stream_of(queue, retries=False), stream_of(queue, retries=True)):
            if end := self.applier.machine.queues.end(*subscription.place(stream)):
                assert (
                    self.apply(AcknowledgeAsOwner(subscription.id, "m", [StreamAck(stream, epoch, (0, end))], (), ()))
                    == ()
                )

    def bury(self, group, queue):
        offset = self.applier.send_one("t", queue, [b"x"]).offset
        failure = Failure(stream_of(queue, retries=False), self.own(group, queue), offset, 1, False, "")
        self.apply(FailMessages(self.subscription(group).id, "m", False, [FailedMessage(failure, COPY)]), b"x")

    def redrive(self, group, queue):
        self.apply(Redrive(self.subscription(group).id, [RedrivenLetter(queue, COPY)]), b"x")

    def seen_by(self, group):
        subscription = self.subscription(group)
        queues = [
            (
                self.groups.unread(subscription, queue),
                self.groups.offsets.ownership(subscription, queue).owner,
                self.applier.machine.rocketmq_groups.offset(subscription, queue),
            )
            for queue in range(subscription.queues)
        ]
        return queues, self.groups.retries_ever(subscription)


@pytest.fixture
def topic():
    with closing(Applier()) as applier:
        yield Topic(applier)


@contextmanager
def rows_written(topic):
    store = topic.applier.store
    with patch.object(store, "put", wraps=store.put) as put:
        yield put.call_args_list


def test_resizing_writes_no_row_for_each_group(topic):
    for number in range(200):
        topic.join(f"g{number}")
    with rows_written(topic) as rows:
        topic.resize(64)
        topic.resize(4)
    assert len(rows) < 2 * 64 + 10
    topic.resize(64)
    topic.applier.send_one("t", 63, [b"x"])
    topic.applier.checkpoint(reopen=True)
    assert {topic.seen_by(f"g{number}")[0][63] for number in range(200)} == {(1, "", 0)}


@pytest.mark.parametrize("seed", range(4))
def test_groups_see_the_same_as_if_each_had_been_rewritten(seed):
    def play(topic, rewrites):
        random = Random(seed)
        groups = ["g0"]
        topic.join("g0")
        for _ in range(120):
            topic.rewrites = rewrites()
            group = random.choice(groups)
            queue = random.randrange(topic.row.queues)
            match random.choice(["join", "send", "send", "drain", "retry", "reset", "resize", "resize"]):
                case "join":
                    groups.append(f"g{len(groups)}")
                    topic.join(groups[-1], random.choice([0, None]))
                case "send":
                    topic.applier.send_one("t", queue, [b"x"] * 3)
                case "drain":
                    topic.drain(group, queue)
                case "retry":
                    topic.bury(group, queue)
                    topic.redrive(group, queue)
                case "reset":
                    topic.apply(ResetGroup(group, "t", random.choice([0, None])))
                case "resize":
                    queues = random.randint(1, 5)
                    for going in range(queues, topic.row.queues):
                        for each in groups:
                            topic.drain(each, going)
                    assert not isinstance(topic.resize(queues), Conflict)
            yield [topic.seen_by(each) for each in groups]

    mixer = Random(seed)
    stories = []
    for rewrites in (lambda: True, lambda: False, lambda: mixer.random() < 0.5):
        with closing(Applier()) as applier:
            stories.append(list(play(Topic(applier), rewrites)))
    assert stories[0] == stories[1] == stories[2]


def test_the_owner_of_a_queue_that_went_and_came_back_is_fenced(topic):
    topic.resize(2)
    topic.join("g")
    epoch = topic.own("g", 1)
    topic.resize(1)
    topic.resize(2)
    topic.applier.send_one("t", 1, [b"x"])
    stale = AcknowledgeAsOwner(topic.subscription("g").id, "m", [StreamAck(2, epoch, (0, 1))], (), ())
    assert topic.apply(stale) == (1,)


@pytest.mark.parametrize(
    "meanwhile",
    [
        lambda topic: topic.applier.send_one("t", 1, [b"x"]),
        lambda topic: topic.join("late", start_ms=0),
        lambda topic: topic.apply(ResetGroup("g", "t", 0)),
        lambda topic: topic.apply(SetOffsets("g", "t", [QueueOffset(1, 0)], only_forward=False)),
        lambda topic: topic.redrive("g", 1),
    ],
    ids=["send", "join", "reset", "commit", "redrive"],
)
def test_a_message_that_becomes_owed_during_the_check_stops_the_shrinking(topic, meanwhile):
    topic.resize(2)
    topic.join("g")
    topic.bury("g", 1)
    assert "Try again" in str(topic.resize(1, lambda: meanwhile(topic)))
    assert topic.row.queues == 2


def test_a_deleted_topics_subscriptions_are_gone_at_once_and_their_rows_in_steps(topic):
    count = 3 * SUBSCRIPTIONS_PER_SWEEP + 5
    last = f"g{count - 1}"
    for number in range(count):
        topic.join(f"g{number}")
    topic.bury(last, 0)
    old_topic_id = topic.row.id
    old_id = topic.subscription(last).id
    topic.apply(DeleteTopic("t", old_topic_id, in_steps=True))
    assert len(topic.groups.subscriptions.left_by(old_topic_id, None)) == count - SUBSCRIPTIONS_PER_SWEEP
    assert topic.groups.subscriptions.subscriptions_after(b"", None, count) == []
    assert not topic.groups.subscriptions.has_any(last)

    topic.applier.checkpoint(reopen=True)
    topic.apply(CreateTopic("t", 2))
    topic.join(last)
    for left in (SUBSCRIPTIONS_PER_SWEEP + 5, 5, 0):
        topic.apply(Expire())
        assert len(topic.groups.subscriptions.left_by(old_topic_id, None)) == left
    assert topic.subscription(last).queues == 2
    assert topic.groups.dead_letters.count(old_id) == 0


def test_a_start_that_the_leader_has_found_is_not_searched_for_again(topic):
    topic.resize(2)
    for queue in (0, 1, 0, 1):
        topic.applier.now_ms += 1
        topic.applier.send_one("t", queue, [b"x"])
    time_ms = topic.applier.now_ms - 1
    queues = topic.applier.machine.queues
    for group, starts, searches in [
        ("found", Starts(topic.row.id, (1, 1)), 0),
        ("grown", Starts(topic.row.id, (1,)), 1),
        ("replaced", Starts(topic.row.id + 1, (2, 2)), 2),
    ]:
        with patch.object(queues, "offset_at", wraps=queues.offset_at) as search:
            topic.apply(JoinGroup(group, "t", "", EVERYTHING, time_ms, starts=starts))
        assert search.call_count == searches
        assert topic.seen_by(group)[0] == [(1, "", 1), (1, "", 1)]


@pytest.mark.parametrize("has_started_later", [False, True])
def test_nor_is_a_start_that_is_adopted_from_another_broker_group(topic, has_started_later):
    for _ in range(3):
        topic.applier.now_ms += 1
        topic.applier.send_one("t", 0, [b"x"])
    now_ms = topic.applier.now_ms
    if has_started_later:
        topic.apply(JoinGroup("g", "t", "", EVERYTHING, None, stamp=now_ms + 1, is_provisional=True))
    page = SettingsPage(None, (), (SharedSubscription("g", "t", "", None, 0, now_ms - 1, now_ms - 1, True),))
    with patch.object(topic.applier.machine.queues, "offset_at") as search:
        topic.apply(AdoptSettings(page, [Starts(topic.row.id, (1,))]))
    assert not search.called
    assert topic.groups.unread(topic.subscription("g"), 0) == 2
