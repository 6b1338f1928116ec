"""A user's schedules together must fit in its send rate."""

import pytest
import trio
from support import lone_broker, until

import mqcluster

OVER_HALF = {"body": bytes(6000), "every": 10}  # of 1 KiB a second


@pytest.fixture
async def broker(tmp_path, operator):
    operator.add("shop", "--admin '*' --send-rate 1KiB")
    async with lone_broker(tmp_path / "broker", credentials=operator.server) as broker:
        await broker.client.admin.create_topic("t", 1)
        yield broker


@pytest.fixture
async def admin(broker, operator):
    async with operator.connect(broker, "shop") as client:
        yield client.admin


async def is_added(admin, name, topic="t", **schedule):
    try:
        await admin.add_schedule(name, topic, **(schedule or OVER_HALF))
    except mqcluster.LimitExceeded as refusal:
        assert "user quota shop --send-rate" in str(refusal)
        return False
    return True


async def test_schedules_are_added_up_even_if_they_come_at_once(admin):
    assert not await is_added(admin, "fast", body=bytes(8000), every=0.1)
    async with trio.open_nursery() as nursery:
        for number in range(4):
            nursery.start_soon(is_added, admin, f"s{number}")
    assert len(await admin.schedules()) == 1


async def test_a_cron_expression_counts_as_once_a_minute(admin):
    added = [await is_added(admin, f"s{number}", body=bytes(8000), cron="0 3 * * *") for number in range(8)]
    assert added == [True] * 7 + [False]


async def test_a_schedule_counts_until_it_is_replaced_or_removed_or_its_topic_is_deleted(broker, admin):
    assert await is_added(admin, "first")
    assert await is_added(admin, "first")
    assert not await is_added(admin, "first", body=bytes(6000), every=1)
    assert not await is_added(admin, "second")
    assert await is_added(broker.client.admin, "first")  # it is another user's now
    assert await is_added(admin, "second")
    assert not await is_added(admin, "first")
    await admin.remove_schedule("second")
    assert await is_added(admin, "third", "other")
    await admin.delete_topic("other")
    await until(lambda: is_added(admin, "fourth"))


async def test_a_user_who_gets_a_rate_later_keeps_its_schedules_and_adds_no_more(broker, operator):
    operator.run("user quota shop --send-rate unlimited")
    await until(lambda: broker._broker.access.user("shop").quota is None)
    async with operator.connect(broker, "shop") as client:
        assert await is_added(client.admin, "first")
        assert await is_added(client.admin, "second")
    operator.run("user quota shop --send-rate 1KiB")
    await until(lambda: broker._broker.access.user("shop").quota)
    async with operator.connect(broker, "shop") as client:
        assert await is_added(client.admin, "second")
        assert not await is_added(client.admin, "third", body=b"", every=3600)
