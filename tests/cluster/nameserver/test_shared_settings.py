"""Consumer groups and delay levels are in force in every broker group, with no command repeated there."""

from datetime import timedelta

import pytest
import trio
from support import take, until

import mqcluster
from mqcluster.cluster.leader.settings_sync import SettingsSync
from mqcluster.cluster.state.commands_groups import Enrol, SetOffsets
from mqcluster.protocol.requests.brokers import SetDelayLevels
from mqcluster.protocol.requests.groups import DeleteGroup
from mqcluster.protocol.requests.rocketmq import GetOffset, GroupOffset
from tests.cluster.nameserver.clusters import until_led


@pytest.fixture
def no_duty(monkeypatch):
    """Only what a request itself waits for is then in force."""

    async def idle(self):
        pass

    monkeypatch.setattr(SettingsSync, "keep_up", idle)


async def owed(client, **options):
    options = {"group": "g", "start": "latest", "idle": 0.2, **options}
    async with client.subscribe("t", **options) as messages:
        return sorted([int(message.body) async for message in messages])


async def add_group(cluster, client, name, *running):
    await cluster.start(name)
    await until_led(client, name, *running)


async def until_known(cluster, name, *others):
    async with cluster.connect(name) as client:
        await until(
            lambda: (
                {listing.name for listing in client._cluster.links[cluster.addresses[name]].directory} >= set(others)
            )
        )


async def extend_by_update(client):
    await client.admin.update_topic("t", 4, broker_group="c")


async def extend_by_create(client):
    await client.admin.create_topic("t", broker_group="c")


@pytest.mark.parametrize("extend", [extend_by_update, extend_by_create])
@pytest.mark.parametrize("broadcast", [None, "cache-1"])
async def test_a_stopped_group_gets_all_that_a_new_broker_group_takes(no_duty, cluster, wide, extend, broadcast):
    await wide.admin.create_topic("t")
    assert await owed(wide, broadcast=broadcast) == []
    await add_group(cluster, wide, "c", "a", "b")
    await extend(wide)
    assert len((await wide.admin.group("g")).feeds[0].queues) == 12  # so retention keeps them too
    receipts = [await wide.send("t", str(number), queue=number % 12) for number in range(40)]
    assert {receipt.broker_group for receipt in receipts} == {"a", "b", "c"}
    assert await owed(wide, broadcast=broadcast) == list(range(40))


async def test_filters_retry_settings_and_levels_come_with_the_topic(no_duty, cluster, wide):
    await wide.admin.create_topic("t")
    await wide.admin.update_group("g", max_retries=1, retry_delays="1ms", topic="t", tags="paid")
    await wide.admin.set_levels("7h")
    await add_group(cluster, wide, "c", "a", "b")
    await extend_by_update(wide)
    delayed = await wide.send("t", "0", broker_group="c", delay_level=1)
    await wide.send("t", "1", broker_group="c", tag="paid")
    async with wide.subscribe("t", group="g", tags="paid") as messages:
        for _ in range(2):
            (message,) = await take(messages, 1)
            message.retry()
    assert abs(delayed.due_at - message.stored_at - timedelta(hours=7)) < timedelta(minutes=1)
    assert [letter.message.attempt for letter in await wide.admin.dead_letters("g")] == [2]


async def test_a_member_with_the_filter_before_goes_on_in_a_new_broker_group(no_duty, cluster, wide):
    await wide.admin.create_topic("t")
    async with wide.subscribe("t", group="g", tags="old") as running:
        await wide.admin.update_group("g", topic="t", tags="new")
        await add_group(cluster, wide, "c", "a", "b")
        await extend_by_update(wide)
        await wide.send("t", "", broker_group="c", tag="new")
        assert (await take(running, 1))[0].broker_group == "c"


async def test_a_new_topic_has_the_levels_and_retry_settings_in_a_new_broker_group(no_duty, cluster, wide):
    await wide.admin.update_group("g", max_retries=0)
    await wide.admin.set_levels("7h")
    await add_group(cluster, wide, "c", "a", "b")
    delayed = await wide.send("t", "0", broker_group="c", delay_level=1)
    await wide.send("t", "1", broker_group="c")
    async with wide.subscribe("t", group="g") as messages:
        (message,) = await take(messages, 1)
        message.retry()
    assert delayed.due_at - message.stored_at > timedelta(hours=6)
    assert len(await wide.admin.dead_letters("g")) == 1


async def test_a_group_that_began_while_a_broker_group_was_down_starts_there_at_that_time(no_duty, cluster, wide):
    await wide.send("t", "0", broker_group="b")
    await cluster.stop("b")
    async with cluster.connect() as client, client.subscribe("t", group="g", start="latest"):
        pass
    await add_group(cluster, wide, "b", "a")
    await until_known(cluster, "b", "a")
    await wide.send("t", "1", broker_group="b")
    assert await owed(wide) == [1]


async def test_a_broker_group_that_was_down_takes_up_the_changes_that_it_missed(cluster, wide):
    await wide.admin.create_topic("t")
    await wide.admin.update_group("g", max_retries=1, retry_delays="5s", topic="t", tags="old")
    await wide.admin.set_levels("1h")
    await cluster.stop("b")
    async with cluster.connect(timeout=0.3) as hasty:
        with pytest.raises(mqcluster.UnknownOutcome):
            await hasty.admin.update_group("g", max_retries=2, topic="t", tags="new")
        with pytest.raises(mqcluster.UnknownOutcome):
            await hasty.admin.set_levels("2h")
    await add_group(cluster, wide, "b", "a")
    await until_known(cluster, "b", "a")

    async def caught_up():
        return [lane.delay_ms for lane in await wide.admin.schedule_status()] == [None, 7_200_000]

    await until(caught_up)
    machine = cluster.brokers["b"]._broker.service.machine
    await until(lambda: machine.consumer_groups.subscriptions.find("g", "t", "").filter == ("tags", "new"))
    assert machine.consumer_groups.subscriptions.settings("g") == (2, (5000,))


async def test_a_deleted_group_is_not_copied_back(cluster, wide):
    await wide.admin.create_topic("t")
    assert await owed(wide) == []
    await cluster.stop("b")
    async with cluster.connect("a") as client:
        group = client._cluster.group("a")
        await client.admin._call(group, DeleteGroup("g"))
    await add_group(cluster, wide, "b", "a")
    async with cluster.connect("b") as client:
        await client.admin._call(client._cluster.group("b"), SetDelayLevels((9,)))
    service = cluster.brokers["a"]._broker.service
    await until(lambda: service.machine.schedule.levels_ms == (9,))
    await service.leader.settings_sync.catch_up_with(["b"], "t")
    assert service.machine.consumer_groups.subscriptions.find_settings("g") is None


async def test_a_group_of_rocketmq_consumers_has_offsets_in_a_new_broker_group(no_duty, cluster, wide):
    await wide.admin.create_topic("t", broker_group="a")
    node = cluster.brokers["a"]._broker.service.node
    for topic in ("t", "%RETRY%g"):
        await node.execute(Enrol("g", topic, ("tags", "*")))
    await node.execute(SetOffsets("g", "t", ((0, 0),), False))
    await add_group(cluster, wide, "c", "a", "b")
    await extend_by_update(wide)
    await wide.send("t", "0", broker_group="c", queue=3)
    assert await wide.admin._call(wide._cluster.group("c"), GetOffset("g", "t", 3)) == GroupOffset(0, True)


async def test_many_groups_come_in_pages(no_duty, cluster, wide):
    await wide.admin.create_topic("t", 1, broker_group="a")
    async with trio.open_nursery() as nursery:
        for number in range(250):
            nursery.start_soon(lambda n=number: wide.admin.update_group(f"g{n}", max_retries=n, topic="t", tags="*"))
    await add_group(cluster, wide, "c", "a", "b")
    await extend_by_update(wide)
    feeds = cluster.brokers["c"]._broker.service.machine.consumer_groups.subscriptions
    assert all(feeds.find(f"g{n}", "t", "") and feeds.settings(f"g{n}").max_retries == n for n in range(250))


async def test_a_broker_group_that_cannot_learn_the_consumer_groups_does_not_get_the_topic(nothing, monkeypatch):
    monkeypatch.setattr("mqcluster.cluster.leader.settings_sync._REQUIRED_S", 0.1)
    await nothing.start("a", "c", namesrv=())
    async with nothing.connect("a", "c") as client:
        await until_led(client, "a", "c")
        await client.admin.create_topic("t", broker_group="a")
        with pytest.raises(mqcluster.Error, match="the same --namesrv"):
            await extend_by_update(client)
        assert [share.broker_group for share in (await client.admin.topic("t")).shares] == ["a"]


async def test_a_reset_that_misses_a_broker_group_of_the_topic_says_so(nothing):
    await nothing.start("a", "b", namesrv=())
    async with nothing.connect("a", "b") as client:
        await until_led(client, "a", "b")
        await client.admin.create_topic("t")
        assert await owed(client) == []
    async with nothing.connect("a", timeout=1) as client:
        with pytest.raises(mqcluster.UnknownOutcome, match="but not in b"):
            await client.admin.reset_group("g", "t", "earliest")
        with pytest.raises(mqcluster.UnknownOutcome, match="but not in b"):
            await client.admin.redrive("g")
        admin = client.admin

        async def fails(call, *arguments):
            with pytest.raises(mqcluster.Unavailable, match="'b'"):
                await call(*arguments)

        async with trio.open_nursery() as nursery:  # each would give a part as if it were the whole
            for call in ((admin.dead_letters, "g"), (admin.group, "g"), (admin.groups,)):
                nursery.start_soon(fails, *call)
            for call in (admin.transactions, admin.schedule_status):
                nursery.start_soon(fails, call)
        with pytest.raises(mqcluster.UnknownOutcome, match="but not in b"):
            await client.admin.delete_group("g")


async def test_a_topics_retention_follows_it_into_every_broker_group(no_duty, cluster, wide):
    def retentions(info):
        return [(share.usage.retention_ms, share.usage.retention_bytes) for share in info.shares]

    await wide.admin.create_topic("t", retention="forever", retention_size="1GiB")
    await add_group(cluster, wide, "c", "a", "b")
    await extend_by_update(wide)
    assert retentions(await wide.admin.topic("t")) == [(None, 2**30)] * 3
    assert retentions(await wide.admin.update_topic("t", retention=60)) == [(60_000, 2**30)] * 3
