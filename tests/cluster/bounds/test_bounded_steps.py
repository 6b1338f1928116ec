"""How much the leader does for consumer groups and schedules before it lets another task run."""

from collections import Counter
from functools import partial

import pytest
import trio
from support import take, until

import mqcluster
from mqcluster.cluster.leader.room import Room
from mqcluster.cluster.leader.sharing.lease_table import LeaseTable
from mqcluster.cluster.leader.sharing.share import Share
from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.state.recurring import NextTime, RecurringMessages
from mqcluster.protocol.limits import MAX_BATCH_MESSAGES
from mqcluster.protocol.util import ranges


class Steps(trio.abc.Instrument):
    """Counts the calls of some functions in each step of a task."""

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        self.step = 0
        self.calls = Counter()  # by step

    def before_task_step(self, task):
        self.step += 1

    def count(self, owner, name):
        function = getattr(owner, name)

        def counting(*args, **kw):
            self.calls[self.step] += 1
            return function(*args, **kw)

        self.monkeypatch.setattr(owner, name, counting)

    @property
    def most(self):
        return max(self.calls.values())


@pytest.fixture
async def steps(monkeypatch):
    """Every time slice is over at once, so the counts do not depend on the machine."""
    monkeypatch.setattr(TimeSlices, "is_over", True)
    steps = Steps(monkeypatch)
    trio.lowlevel.add_instrument(steps)
    yield steps
    trio.lowlevel.remove_instrument(steps)


async def test_an_ordered_group_passes_over_a_filtered_backlog_a_batch_at_a_time(broker, client, monkeypatch):
    await client.admin.create_topic("t", 1)
    async with mqcluster.connect(broker.address, compress=True) as compressing:
        for _ in range(3):
            await compressing.send_batch("t", [b"other"] * MAX_BATCH_MESSAGES)
    await client.send("t", b"wanted", tag="b")
    run_lengths, add_keys = [], LeaseTable.add_keys

    def noting(table, stream, start, keys):
        run_lengths.append(len(keys))
        add_keys(table, stream, start, keys)

    monkeypatch.setattr(LeaseTable, "add_keys", noting)
    steps = Steps(monkeypatch)
    steps.count(ranges, "add_range")
    async with client.subscribe("t", group="g", tags="b", ordered=True) as messages:
        assert (await take(messages, 1))[0].body == b"wanted"
    assert max(run_lengths) <= MAX_BATCH_MESSAGES and steps.calls.total() < 1000


async def test_a_members_leases_are_looked_at_one_by_one(client, steps):
    await client.admin.create_topic("t", 1)
    async with client.subscribe("t", group="g") as messages:
        for number in range(40):
            await client.send("t", b"job")
            (message,) = await take(messages, 1)
            if number % 2:
                message.ack()
        await messages.commit()
        steps.count(Share, "still_held")
        await until(lambda: steps.calls.total() >= 20)
    assert steps.most == 1


def test_giving_back_every_other_message_takes_no_step_for_each(monkeypatch):
    table = LeaseTable()
    table.lease("member", 0, (0, 20_000))
    steps = Steps(monkeypatch)
    steps.count(ranges, "bisect_left")
    table.release("member", 0, tuple(range(1, 20_001)))
    assert steps.most < 10
    assert list(table.held_by("member")[0]) == list(range(20_000))


async def test_the_groups_of_a_resized_topic_follow_it_one_by_one(client, steps, nursery):
    await client.admin.create_topic("t", 1)
    await client.send("t", b"before")
    handled = []
    for number in range(5):
        nursery.start_soon(partial(client.consume, "t", handled.append, group=f"g{number}"))
    await until(lambda: len(handled) == 5)
    steps.count(Share, "follow")
    await client.admin.update_topic("t", 2)
    await client.send("t", b"after", queue=1)
    await until(lambda: len(handled) == 10)
    assert (steps.calls.total(), steps.most) == (5, 1)


async def test_schedules_that_wait_for_room_are_passed_over_in_slices(client, steps, monkeypatch):
    refusal = Room.refusal
    await client.admin.create_topic("full")
    await client.admin.create_topic("other")
    for number in range(20):
        await client.admin.add_schedule(f"s{number}", "full", b"", every=0.1)
    monkeypatch.setattr(Room, "refusal", lambda room, topic, **kw: topic == "full" or refusal(room, topic, **kw))
    steps.count(RecurringMessages, "due_at")
    monkeypatch.setattr(NextTime, "__hash__", tuple.__hash__)
    steps.count(NextTime, "__hash__")
    await client.admin.add_schedule("last", "other", b"tick", every=0.1)
    async with client.subscribe("other") as messages:
        await take(messages, 3)
    assert steps.calls.total() > 40 and steps.most < 5


@pytest.mark.parametrize("group", [None, "g"])
async def test_a_batch_with_megabytes_of_attributes_is_delivered_in_parts(client, group):
    tags = [f"{number:030000}" for number in range(200)]
    await client.send_batch("t", [mqcluster.Outgoing(b"", tag=tag) for tag in tags])
    async with client.subscribe("t", group=group) as subscription:
        messages = await take(subscription, len(tags))
    assert [message.tag for message in messages] == tags
    assert max(message.batch.count for message in messages) < 75
