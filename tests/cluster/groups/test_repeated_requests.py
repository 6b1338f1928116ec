"""An operator's request takes effect once, though the client repeats it when its answer is lost."""

from contextlib import asynccontextmanager

import pytest
import trio
from support import embedded_group, find_leader, read_all, take, until, until_all_follow

import mqcluster
from mqcluster.protocol.requests.brokers import SetDelayLevels
from mqcluster.protocol.requests.groups import (
    DeleteGroup,
    PurgeDeadLetters,
    RedriveDeadLetters,
    RemoveMember,
    ResetGroup,
    UpdateGroup,
)
from mqcluster.protocol.requests.topics import ShrinkTopic
from mqcluster.protocol.schema import tag_of
from tests.cluster.groups.members import feed, fill, owed, until_feed


@pytest.fixture
async def operator(broker):
    async with mqcluster.connect(broker.address) as client:
        yield client


@asynccontextmanager
async def repeated(operator, declaration, request):
    """Make a request and lose its answer. After the block the client repeats it. The list then has its result."""
    (group,) = await operator._cluster.find_groups(trio.current_time() + 30)
    lost, results, answered = trio.Event(), [], group.answered

    def lose_the_answer(link, call_id, result, blob):
        call = group._calls.get(call_id)
        if call is not None and call.head[0] == tag_of(declaration) and call.writes and not lost.is_set():
            lost.set()
        else:
            answered(link, call_id, result, blob)

    async def run():
        results.append(await request())

    group.answered = lose_the_answer
    async with trio.open_nursery() as nursery:
        nursery.start_soon(run)
        await lost.wait()
        yield results
        group.leader.connection.close("the test cut it")


async def bury(client, count):
    await client.admin.update_group("g", max_retries=0)
    async with client.subscribe("t", group="g") as subscription:
        for message in await take(subscription, count):
            message.retry("no")


@pytest.mark.parametrize("one", [False, True])
async def test_a_repeated_redrive_leaves_the_letters_that_died_since(client, operator, one):
    receipts = await fill(client, 3)
    await bury(client, 3)
    count, message_id = (1, receipts[1].id) if one else (3, None)
    async with repeated(operator, RedriveDeadLetters, lambda: operator.admin.redrive("g", message_id)) as results:
        await client.send("t", "3")
        await bury(client, count + 1)
    assert results == [count]
    assert (await feed(client)).dead_letters == 4
    assert await owed(client) == []
    assert await client.admin.redrive("g") == 4


async def test_a_repeated_purge_leaves_the_letters_that_died_since(client, operator):
    await fill(client, 3)
    await bury(client, 3)
    async with repeated(operator, PurgeDeadLetters, lambda: operator.admin.purge("g")) as results:
        await client.send("t", "3")
        await bury(client, 1)
    assert results == [3]
    assert [letter.message.body for letter in await client.admin.dead_letters("g")] == [b"3"]


async def test_a_repeated_reset_skips_nothing_that_was_sent_since(client, operator):
    await fill(client, 3)
    assert await owed(client) == [0, 1, 2]
    async with repeated(operator, ResetGroup, lambda: operator.admin.reset_group("g", "t", "latest")):
        await client.send("t", "3")
    assert await owed(client) == [3]


async def test_a_repeated_deletion_leaves_a_new_group_of_that_name(client, operator):
    await fill(client, 1)
    await bury(client, 1)
    async with repeated(operator, DeleteGroup, lambda: operator.admin.delete_group("g")):
        await bury(client, 1)
    assert (await feed(client)).dead_letters == 1


async def test_a_repeated_removal_leaves_a_new_member_of_that_name(client, operator):
    await fill(client, 1)
    await read_all(client, "t", group="g", broadcast="m")
    async with repeated(operator, RemoveMember, lambda: operator.admin.remove_member("g", "m")):
        await read_all(client, "t", group="g", broadcast="m")
    assert (await feed(client)).broadcast == "m"


async def test_repeated_settings_do_not_undo_later_ones(client, operator):
    async with repeated(operator, UpdateGroup, lambda: operator.admin.update_group("g", max_retries=1)):
        await client.admin.update_group("g", max_retries=2)
    async with repeated(operator, SetDelayLevels, lambda: operator.admin.set_levels("1s")):
        await client.admin.set_levels("2s")
    assert (await client.admin.group("g")).max_retries == 2
    assert [lane.delay_ms for lane in await client.admin.schedule_status()] == [None, 2000]


async def test_a_repeated_shrinking_does_not_undo_later_growth(client, operator):
    await client.admin.create_topic("t", write_queues=1, read_queues=4)
    async with repeated(operator, ShrinkTopic, lambda: operator.admin.update_topic("t", read_queues=2)):
        await client.admin.update_topic("t", read_queues=8)
    assert (await client.admin.topic("t")).queues == 8


async def test_a_redrive_goes_on_under_the_next_leader_and_counts_the_work_of_both(tmp_path):
    count, handled = 4000, []

    def refuse(message):
        handled.append(int(message.body))
        message.retry("no")

    async def hand_over_once_begun(client, group):
        leader = await find_leader(client)
        service = group.brokers[leader]._broker.service
        (feed_row,) = service.machine.consumer_groups.subscriptions.of_group("g")
        while service.machine.consumer_groups.dead_letters.count(feed_row.id) == count:
            await service.node.progressed.wait()
        await client.admin.transfer(next(address for address in group.addresses if address != leader))

    async with embedded_group(tmp_path / "group") as group, mqcluster.connect(group.addresses) as client:
        await fill(client, count)
        await bury(client, count)
        await until_all_follow(client)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(lambda: client.consume("t", refuse, group="g"))
            nursery.start_soon(hand_over_once_begun, client, group)
            assert await client.admin.redrive("g") == count
            await until(lambda: len(handled) >= count)
            await until_feed(client, lambda info: info.dead_letters == count)
            nursery.cancel_scope.cancel()
    assert sorted(handled) == list(range(count))
