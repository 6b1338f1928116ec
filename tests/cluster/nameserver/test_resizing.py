"""Separate write and read counts."""

from functools import partial

import pytest
import trio
import trio.lowlevel
from support import read_all, take, until

import mqcluster
from mqcluster.cluster.state.commands import ShrinkTopic
from mqcluster.protocol.util.tasks import background


async def test_growing_and_shrinking_under_load_loses_nothing_and_fails_no_send(cluster, wide):
    await wide.admin.create_topic("t", 2)
    sent, handled, read, queues = [], [], [], set()

    async def produce(client):
        while True:
            async with client.producer() as producer:
                for _ in range(50):
                    with trio.CancelScope(shield=True):
                        sent.append(number := len(sent))
                        await producer.put("t", str(number), shard_key=str(number) if number % 2 else None)
                    await trio.lowlevel.checkpoint()

    async def read_alone(client):
        async with client.subscribe("t") as messages:
            async for message in messages:
                read.append(int(message.body))
                queues.add((message.broker_group, message.queue))

    async def shrunk():
        try:
            return await wide.admin.update_topic("t", read_queues=1)
        except (mqcluster.Conflict, mqcluster.UnknownOutcome):
            return False

    async with cluster.connect() as other, background() as readers:
        for _ in range(2):
            readers.start_soon(partial(other.consume, "t", lambda m: handled.append(int(m.body)), group="g"))
        readers.start_soon(read_alone, other)
        async with background() as writers:
            writers.start_soon(produce, other)
            for _ in range(2):
                queues.clear()
                await wide.admin.update_topic("t", 6)
                await until(lambda: len(queues) == 12)
                await wide.admin.update_topic("t", write_queues=1)
                so_far = len(sent) + 200
                await until(lambda so_far=so_far: set(read) >= set(range(so_far)))
                assert (await until(shrunk)).queues == 2
        await until(lambda: len(handled) >= len(sent) and len(read) >= len(sent))
    assert sorted(handled) == sorted(read) == sent


async def send_plain(client):
    await client.send("t", b"x", queue=3)


async def send_delayed(client):
    await client.send("t", b"x", queue=3, delay=3600)


async def leave_undecided(client):
    async with client.transaction("t", b"x", queue=3, producer_group="p") as txn:
        txn.defer()


async def leave_retrying(client):
    await client.admin.update_group("g", retry_delays="1h")
    await send_plain(client)
    async with client.subscribe("t", group="g") as messages:
        (await anext(messages)).retry()


@pytest.mark.parametrize(
    ("owe", "counts"),
    [
        (send_plain, "1 unread messages, and 0"),
        (send_delayed, "0 unread messages, and 1"),
        (leave_undecided, "0 unread messages, and 1"),
        (leave_retrying, "0 unread messages, and 1"),
    ],
)
async def test_the_read_count_cannot_be_lowered_over_what_is_owed(client, owe, counts):
    await owe(client)
    with pytest.raises(mqcluster.Conflict, match=counts):
        await client.admin.update_topic("t", 3)
    info = await client.admin.topic("t")
    assert (info.write_queues, info.queues) == (4, 4)


async def test_a_timer_that_comes_after_the_leaders_check_still_stops_the_shrinking(client, broker):
    await client.admin.create_topic("t")
    service = broker._broker.service
    checked_to = service.node.log.applied.end
    await send_delayed(client)
    await client.admin.update_topic("t", write_queues=3)
    with pytest.raises(mqcluster.Conflict, match="and 1 scheduled"):
        await service.node.execute(ShrinkTopic("t", 3, checked_to))


async def test_counts_that_would_hide_messages_are_refused(client):
    await client.admin.create_topic("t", write_queues=2, read_queues=4)
    with pytest.raises(mqcluster.InvalidRequest, match="no queue 2"):
        await client.send("t", b"x", queue=2)
    with pytest.raises(mqcluster.Conflict, match="Lower -w first"):
        await client.admin.update_topic("t", read_queues=1)
    with pytest.raises(mqcluster.InvalidRequest, match="5 queues would be written, but only 4 read"):
        await client.admin.update_topic("t", write_queues=5, read_queues=4)
    with pytest.raises(mqcluster.InvalidRequest, match="needs a queue that is written"):
        await client.admin.update_topic("t", write_queues=0)
    assert (await client.admin.update_topic("t", write_queues=5)).queues == 5


async def test_a_dead_letter_of_a_queue_that_has_gone_is_redriven_to_another(client):
    await client.admin.update_group("g", max_retries=0)
    await send_plain(client)
    async with client.subscribe("t", group="g") as messages:
        (await anext(messages)).retry()
        await messages.commit()
        await client.admin.update_topic("t", 2)
        assert await client.admin.redrive("g") == 1
        assert (await take(messages, 1))[0].body == b"x"


async def test_the_retries_of_a_queue_that_has_gone_do_not_count_as_lag(client):
    await client.admin.update_group("g", retry_delays=[0])
    await send_plain(client)
    async with client.subscribe("t", group="g") as messages:
        (await anext(messages)).retry()
        (await anext(messages)).ack()
    for queues in (2, 4, 1, 8):
        await client.admin.update_topic("t", queues)
        assert (await client.admin.group("g")).lag == 0


async def test_a_broker_group_is_drained_and_left(cluster, wide):
    await wide.send("t", b"x", broker_group="b")
    await wide.admin.update_topic("t", write_queues=0, broker_group="b")
    await wide.consume("t", lambda message: None, group="g", idle=0.1)
    await wide.admin.update_topic("t", read_queues=0, broker_group="b")
    assert [(s.broker_group, s.write_queues) for s in (await wide.admin.update_topic("t", 8)).shares] == [("a", 8)]
    await wide.admin.create_topic("only-a", broker_group="a")
    with pytest.raises(mqcluster.NotFound, match="not in broker group 'b'"):
        await wide.admin.update_topic("only-a", write_queues=0, broker_group="b")
    await cluster.stop("b")
    for key in "0123456789":
        await wide.send("t", key, shard_key=key)
    assert len(await read_all(wide, "t")) == 10
