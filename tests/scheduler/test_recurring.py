"""Recurring messages, through the client and real brokers."""

from datetime import timedelta

import pytest
import trio
from support import find_leader, read_all, take, until

import mqcluster
from mqcluster.protocol import recurrence_times

MINUTE = timedelta(minutes=1)


async def until_fired(client, count):
    async def has_fired():
        return (await client.admin.schedules())[0].fired >= count

    await until(has_fired)


async def due_times(client, topic="t"):
    return [message.due_at for message in await read_all(client, topic)]


async def test_a_cron_schedule_sends_its_message_at_its_zones_time(clock, client):
    info = await client.admin.add_schedule(
        "nightly", "t", "build", cron="0  3 * * *", tz="Asia/Kolkata", tag="x", keys=["k"], properties={"a": "1"}
    )
    assert (info.next_at.hour, info.next_at.minute, info.cron, info.last_at) == (21, 30, "0 3 * * *", None)
    assert await client.admin.schedules() == [info]
    clock.set_wall(info.next_at.timestamp())
    await until_fired(client, 1)
    (message,) = await read_all(client, "t")
    assert (message.body, message.tag, message.keys, message.properties) == (b"build", "x", ["k"], {"a": "1"})
    assert message.due_at == info.next_at <= message.stored_at
    assert await client.admin.schedules() == [
        info._replace(fired=1, last_at=info.next_at, next_at=info.next_at + timedelta(days=1))
    ]
    assert [story.message.id for story in await client.admin.find_messages("t", "k")] == [message.id]
    assert (await client.admin.show_message(message.id)).state == "stored"


async def test_adding_again_changes_it_and_keeps_its_next_time_unless_the_times_change(clock, client):
    first = await client.admin.add_schedule("s", "old", "one", every=60)
    clock.move_wall(30)
    second = await client.admin.add_schedule("s", "t", "two", every=MINUTE)
    assert await client.admin.schedules() == [second] == [first._replace(topic="t", body=b"two")]
    clock.move_wall(31)
    await until_fired(client, 1)
    assert (await due_times(client, "old"), await due_times(client)) == ([], [first.next_at])
    assert (await client.admin.add_schedule("s", "t", "", every=3600)).next_at > first.next_at + 59 * MINUTE
    await client.admin.remove_schedule("s")
    assert await client.admin.schedules() == []
    with pytest.raises(mqcluster.NotFound, match="no schedule 's'"):
        await client.admin.remove_schedule("s")


async def test_a_time_that_the_old_and_the_new_recurrence_share_is_sent_once(clock, client, monkeypatch):
    """The old one sends it just after the leader has worked out the first time of the new one."""
    first_at = (await client.admin.add_schedule("s", "t", "", cron="0 3 * * *")).next_at
    clock.set_wall(first_at.timestamp())
    await until_fired(client, 1)
    monkeypatch.setattr(
        "mqcluster.cluster.handlers.recurring.first_after", lambda *_: round(first_at.timestamp() * 1000)
    )
    await client.admin.add_schedule("s", "t", "", cron="0 * * * *")

    async def has_moved_on():
        return (await client.admin.schedules())[0].next_at > first_at

    await until(has_moved_on)
    assert await due_times(client) == [first_at]


@pytest.mark.parametrize(("minutes", "sent"), [(5, [0, 1, 2, 3, 4]), (600, [599])])
async def test_a_short_outage_loses_no_time_and_a_long_one_keeps_the_last(clock, client, minutes, sent):
    first_at = (await client.admin.add_schedule("s", "t", "", every=60)).next_at
    clock.move_wall(minutes * 60 + 1)
    await until_fired(client, len(sent))
    assert await due_times(client) == [first_at + number * MINUTE for number in sent]


async def test_a_schedule_that_is_behind_sends_many_times_in_one_entry(clock, broker, client):
    first_at = (await client.admin.add_schedule("s", "t", "", every=1)).next_at
    log = broker._broker.service.node.log
    entries_before = log.last.index
    clock.move_wall(200)
    await until_fired(client, 200)
    assert log.last.index - entries_before < 100
    assert (await due_times(client))[:200] == [first_at + timedelta(seconds=number) for number in range(200)]


async def test_each_time_is_sent_once_through_a_failover(group):
    async with mqcluster.connect(group.addresses) as client:
        first_at = (await client.admin.add_schedule("s", "t", "", every=0.1)).next_at
        async with client.subscribe("t") as subscription:
            messages = await take(subscription, 1)
            await group.stop(await find_leader(client), abruptly=True)
            messages += await take(subscription, 6)
    assert [each.due_at for each in messages] == [first_at + timedelta(milliseconds=100 * n) for n in range(7)]


async def test_a_deleted_topic_takes_its_schedules_along_and_frees_their_places(client, monkeypatch):
    monkeypatch.setattr("mqcluster.cluster.handlers.recurring.MAX_SCHEDULES", 3)
    monkeypatch.setattr("mqcluster.cluster.state.recurring.SCHEDULES_PER_SWEEP", 2)
    for name in "abca":
        await client.admin.add_schedule(name, "t", "", every=3600)
    with pytest.raises(mqcluster.LimitExceeded, match=r"limit of 3 schedules\. Remove"):
        await client.admin.add_schedule("d", "t", "", every=3600)
    await client.admin.delete_topic("t")
    await client.admin.create_topic("t")
    assert await client.admin.schedules() == []
    for name in "def":
        with trio.fail_after(30):
            while name not in [info.name for info in await client.admin.schedules()]:
                try:
                    await client.admin.add_schedule(name, "t", "", every=3600)
                except mqcluster.LimitExceeded:
                    await trio.sleep(0.05)


@pytest.mark.plants_bugs
async def test_a_zone_that_the_leader_lacks_holds_up_no_other_schedule(clock, client, monkeypatch):
    lost = await client.admin.add_schedule("a", "lost", "", cron="* * * * *", tz="Asia/Tokyo")
    await client.admin.add_schedule("b", "t", "", every=61)
    with monkeypatch.context() as patch:
        patch.setattr(recurrence_times, "_zone", lambda name: 1 / 0)
        clock.move_wall(62)
        await until(lambda: due_times(client))
        assert await due_times(client, "lost") == []
    clock.jump(5)
    await until_fired(client, 1)
    assert (await due_times(client, "lost"))[0] == lost.next_at


MISTAKES = [
    ({}, "either cron or every"),
    ({"cron": "* * * * *", "every": 1}, "either cron or every"),
    ({"every": 1, "tz": "UTC"}, "no time zone"),
    ({"every": 0}, "100 ms"),
    ({"every": 0.099}, "100 ms"),
    ({"every": timedelta(days=3654)}, "10 years"),
    ({"every": 1, "body": bytes(8192)}, "8 KiB"),
    ({"every": 1, "name": "a b"}, "schedule"),
    ({"cron": 5}, "cron"),
    ({"cron": "* * * * * *"}, "five fields"),
    ({"cron": "61 * * * *"}, "bad minute"),
    ({"cron": "0 0 * * 5L/2"}, "not a cron"),
    ({"cron": "0 0 30 2 *"}, "bad day-of-month"),
    ({"cron": "0 0 */20 * 1L"}, "matches no time"),
    *(({"cron": "0 3 * * *", "tz": tz}, "no time zone") for tz in ("Europe", "localtime", "../x", "Mars/Base")),
]


async def test_a_mistake_is_explained_and_creates_nothing(client):
    for options, complaint in MISTAKES:
        with pytest.raises(mqcluster.InvalidRequest, match=complaint):
            await client.admin.add_schedule(**{"name": "s", "topic": "t", "body": "", **options})
    assert await client.admin.topics() == []


def test_a_test_can_move_the_clock_to_a_schedules_time(mqcluster_broker):
    client = mqcluster_broker.client
    client.admin.add_schedule("nightly", "t", "", cron="0 3 * * *")
    client.send("later", "", delay=timedelta(days=2))
    mqcluster_broker.advance("1d")
    assert client.admin.topic("t").messages == len(client.admin.delayed_messages("later")) == 1
