"""`put_many`, which queues many messages at once."""

import pytest

import mqcluster
from mqcluster.protocol.sharding import queue_for_key
from tests.client.bridge.styles import in_each_style


async def test_every_body_is_stored_in_order_across_requests(client):
    await client.admin.create_topic("t", queues=1)
    bodies = [b"%d" % n * (n % 200) for n in range(20_000)]
    async with client.producer() as producer:
        assert await producer.put_many("t", []) is None
        bulk = await producer.put_many("t", bodies)
        mixed = await producer.put_many("t", [b"bytes", "text"])
    assert (bulk.result().offset, mixed.result().offset, producer.stored) == (19_999, 20_001, 20_002)
    async with client.subscribe("t", idle=0) as messages:
        assert [message.body async for message in messages] == [*bodies, b"bytes", b"text"]


async def test_a_body_over_the_limit_is_refused_after_those_before_it(client):
    async with client.producer() as producer:
        with pytest.raises(mqcluster.LimitExceeded):
            await producer.put_many("t", [b"a", b"b", bytes(4 * 2**20 + 1), b"c"])
    assert (await client.admin.topic("t")).messages == producer.stored == 2


@in_each_style
async def test_lists_give_each_message_its_attributes_queue_and_deduplication(api, mqcluster_broker):
    numbers = range(5000)
    bodies = [b"%d" % n for n in numbers]
    lists = {
        "tags": [None if n % 3 else f"täg{n % 5}" for n in numbers],
        "keys": [[f"k{n}"] * (20 if n == 2500 else n % 3) for n in numbers],
        "shard_keys": [None if n % 11 == 0 else f"s{n % 13}" for n in numbers],
        "dedup_keys": [None if n == 4500 else str(n % 4000) for n in numbers],
    }
    async with api.module.connect() as client:
        async with client.producer() as producer:
            await producer.put_many("t", bodies, **lists)
            last = await producer.put_many("t", ["a", "b", "c"], shard_keys=["s1", None, "s1"])
        assert (producer.stored, producer.duplicates) == (5003, 999)
        async with client.subscribe("t", idle=0) as reader:
            messages = [message async for message in reader]
    assert last.result().id == next(message.id for message in messages if message.body == b"c")
    found = {int(message.body): message for message in messages if message.body.isdigit()}
    assert sorted(found) == [*range(4000), 4500] and len(messages) == 4004
    for n, message in found.items():
        assert (message.tag, message.keys, message.shard_key) == tuple(lists[name][n] for name in list(lists)[:3])
        assert message.queue == queue_for_key(message.shard_key or str(n), 4)
    in_order = [n for n, message in found.items() if message.shard_key == "s1"]
    assert in_order == sorted(in_order)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("tags", "t", 0),
        ("tags", "t", "\ud800"),
        ("keys", ["k"], [None]),
        ("keys", ["k"], 5),
        ("shard_keys", "s", "é" * 513),
        ("dedup_keys", "d", ""),
    ],
)
async def test_a_wrong_value_is_refused_after_the_messages_before_it(client, name, good, bad):
    async with client.producer() as producer:
        with pytest.raises(mqcluster.InvalidRequest, match="2 values for 3 bodies"):
            await producer.put_many("t", [b"a", b"b", b"c"], **{name: [good, good]})
        with pytest.raises(mqcluster.InvalidRequest, match="must be a list"):
            await producer.put_many("t", [b"a"], **{name: "x"})
        with pytest.raises(mqcluster.InvalidRequest):
            await producer.put_many("t", [b"a", b"b", b"c"], **{name: [good, bad, good]})
    assert (await client.admin.topic("t")).messages == producer.stored == 1
