"""`send` and `send_batch` against one broker."""

from collections import Counter
from datetime import UTC, datetime, timedelta
from enum import StrEnum

import pytest
import trio
from support import lone_broker, read_all, read_bodies, take, until

import mqcluster
from mqcluster import Outgoing
from mqcluster.protocol.sharding import queue_for_key

KIB = 1024
MIB = 1024 * 1024
FULL_ATTRIBUTES = {"tag": "t" * KIB, "keys": ["k" * KIB], "properties": {"p": "v" * (30 * KIB - 1)}}


async def test_a_message_comes_back_as_it_was_sent(client):
    before = datetime.now(UTC) - timedelta(seconds=1)
    receipt = await client.send(
        "orders", "päid", tag="paid", keys=["o-42", "é"], shard_key="o-42", properties={"a": "1", "": ""}
    )
    (message,) = await read_all(client, "orders")
    assert (message.body, message.tag, message.keys) == ("päid".encode(), "paid", ["o-42", "é"])
    assert (message.shard_key, message.properties) == ("o-42", {"a": "1", "": ""})
    assert (message.attempt, message.due_at) == (1, None)
    assert before < message.stored_at < datetime.now(UTC) + timedelta(seconds=1)
    assert receipt == (message.id, "orders", "default", message.queue, 0, None, False)


async def test_every_kind_of_body_is_stored_as_bytes(client):
    for body in (b"", "", bytearray(b"a"), memoryview(b"b"), b"\xff\r\n\0"):
        await client.send("t", body, queue=0)
    messages = await read_all(client, "t")
    assert [message.body for message in messages] == [b"", b"", b"a", b"b", b"\xff\r\n\0"]
    assert (messages[0].tag, messages[0].keys, messages[0].shard_key, messages[0].properties) == (None, [], None, {})


async def test_an_enum_member_serves_as_text(client):
    name = StrEnum("Name", {"ORDERS": "orders"}).ORDERS
    await client.send(name, name, tag=name, keys=[name], shard_key=name, dedup_key=name, timeout=5)
    async with client.producer(timeout=5) as producer:
        await producer.put(name, name, tag=name, shard_key=name, properties={name: name})
    assert [(m.body, m.tag) for m in await read_all(client, name)] == [(b"orders", "orders")] * 2


async def test_tasks_that_send_together_each_get_their_own_receipt(client):
    receipts = {}

    async def send(number):
        options = [{}, {"tag": str(number)}, {"shard_key": str(number % 5)}, {"queue": 1}][number % 4]
        receipts[b"%d" % number] = await client.send(f"t{number % 3}", b"%d" % number, **options)

    async with trio.open_nursery() as nursery:
        for number in range(300):
            nursery.start_soon(send, number)
    messages = [message for topic in range(3) for message in await read_all(client, f"t{topic}")]
    assert len({message.id for message in messages}) == len(messages) == 300
    for message in messages:
        assert receipts[message.body][:5] == (message.id, message.topic, "default", message.queue, message.offset)
        assert message.tag == (message.body.decode() if int(message.body) % 4 == 1 else None)


async def test_the_queue_is_the_given_one_or_else_the_shard_keys_or_else_the_dedup_keys(client):
    await client.admin.create_topic("t", 1024)
    assert (await client.send("t", b"", queue=1023, shard_key="s", dedup_key="a")).queue == 1023
    assert (await client.send("t", b"", shard_key="s", dedup_key="b")).queue == queue_for_key("s", 1024)
    assert (await client.send("t", b"", dedup_key="c")).queue == queue_for_key("c", 1024)
    assert (await client.send_batch("t", [b""], shard_key="s"))[0].queue == queue_for_key("s", 1024)


async def test_unkeyed_sends_spread_over_the_queues(client):
    assert {(await client.send("few", b"")).queue for _ in range(4)} == {0, 1, 2, 3}
    assert {(await client.send_batch("batches", [b"", b""]))[0].queue for _ in range(4)} == {0, 1, 2, 3}
    async with client.producer() as producer:
        for _ in range(20_000):
            await producer.put("many", b"")
    assert all(3500 < end < 6500 for end in (await client.admin.topic("many")).end_offsets)


async def test_bad_arguments_are_refused_by_name_and_nothing_is_stored(client):
    await client.admin.create_topic("t")
    cases = [
        ({"topic": name}, "not a valid topic name") for name in ("", "a b", "a/b", "é", "t\n", "x" * 128, None, b"t")
    ]
    cases += [({"queue": queue}, "has no queue") for queue in (4, -1, "0", True, 1.0)]
    cases += [
        ({"body": 5}, "body must be bytes or str"),
        ({"body": "\ud800"}, "body is not valid Unicode"),
        ({"body": bytes(4 * MIB + 1)}, "4 MiB"),
        ({"body": "é" * (2 * MIB + 1)}, "4 MiB"),
        ({"tag": 5}, "tag must be str"),
        ({"keys": [5]}, "key must be str"),
        ({"keys": b"k"}, "keys must be a list"),
        ({"shard_key": 5}, "shard key must be str"),
        ({"shard_key": "s" * (KIB + 1)}, "shard key has 1,025 bytes"),
        ({"properties": {"a": 1}}, "value must be str"),
        ({"properties": ["a"]}, "properties must be a dict"),
        ({**FULL_ATTRIBUTES, "tag": "t" * (KIB + 1)}, "32 KiB"),
        ({"dedup_key": ""}, "dedup_key is empty"),
        ({"dedup_key": "d" * (KIB + 1)}, "deduplication key has 1,025 bytes"),
        ({"timeout": -1}, "timeout is negative"),
    ]
    for case, complaint in cases:
        options = {"topic": "t", "body": b"", **case}
        topic = options.pop("topic")
        body = options.pop("body")
        with pytest.raises(mqcluster.InvalidRequest, match=complaint):
            await client.send(topic, body, **options)
        with pytest.raises(mqcluster.InvalidRequest, match=complaint):
            await client.send_batch(topic, [b"fine", body], **options)
    assert [(topic.name, topic.messages) for topic in await client.admin.topics()] == [("t", 0)]
    assert (await client.send("t", b"")).offset == 0


async def test_a_message_at_every_limit_is_stored_also_when_delayed(client):
    topic = "aZ09._-%|".ljust(127, "x")
    body = bytes(range(256)) * (16 * KIB)
    options = {**FULL_ATTRIBUTES, "shard_key": "s" * KIB}
    await client.send(topic, body, dedup_key="d" * KIB, **options)
    await client.send(topic, body, delay=0.001, **options)
    async with client.producer() as producer:
        await producer.put(topic, body, delay=0.002, **options)
    async with client.subscribe(topic) as subscription:
        for message in await take(subscription, 3):
            assert message.body == body
            assert {name: getattr(message, name) for name in options} == options


async def test_32_kib_of_the_smallest_keys_are_stored(client):
    await client.send("t", b"", keys=["k"] * (32 * KIB))
    assert len((await read_all(client, "t"))[0].keys) == 32 * KIB


async def test_a_batch_lies_together_in_one_queue_whatever_else_is_sent(client):
    batches = []

    async def send_batch(number):
        batches.append(await client.send_batch("t", (f"{number}.{index}" for index in range(10)), queue=2))

    async with trio.open_nursery() as nursery:
        for number in range(10):
            nursery.start_soon(send_batch, number)
            nursery.start_soon(lambda: client.send("t", b"single", queue=2))
    messages = await read_all(client, "t")
    assert len(messages) == 110
    for receipts in batches:
        stored = messages[receipts[0].offset :][:10]
        assert [(m.id, m.offset) for m in stored] == [(r.id, r.offset) for r in receipts]
        assert [m.body for m in stored] == [b"%s.%d" % (stored[0].body[:1], index) for index in range(10)]


async def test_an_outgoing_replaces_the_attributes_that_it_gives(client):
    bodies = [b"a", Outgoing("b", tag="own"), Outgoing(b"c", keys=[], properties={"q": "2"})]
    await client.send_batch("t", bodies, tag="all", keys=["k"], properties={"p": "1"}, shard_key="s")
    assert [(m.body, m.tag, m.keys, m.properties, m.shard_key) for m in await read_all(client, "t")] == [
        (b"a", "all", ["k"], {"p": "1"}, "s"),
        (b"b", "own", ["k"], {"p": "1"}, "s"),
        (b"c", "all", [], {"q": "2"}, "s"),
    ]


async def test_a_batch_is_stored_up_to_its_limits_and_refused_whole_past_them(client):
    largest = [bytes(4 * MIB)] * 4
    longest = [b""] * 100_000
    for bodies in ([*largest, b"x"], [*longest, b""]):
        with pytest.raises(mqcluster.LimitExceeded, match="16 MiB and 100,000 messages"):
            await client.send_batch("t", bodies)
    for not_a_list in (b"body", "body", Outgoing(b""), 5):
        with pytest.raises(mqcluster.InvalidRequest, match="list of bodies"):
            await client.send_batch("t", not_a_list)
    assert await client.send_batch("t", []) == []
    await client.send_batch("t", largest)
    await client.send_batch("t", longest)
    assert Counter(map(len, await read_bodies(client, "t"))) == {4 * MIB: 4, 0: 100_000}


async def test_a_dedup_key_stores_once_for_each_topic(client):
    first = await client.send("t", b"first", dedup_key="k")
    assert await client.send("t", b"second", dedup_key="k") == first._replace(duplicate=True)
    async with client.producer() as producer:
        handles = [await producer.put("other", body, dedup_key="k") for body in (b"a", b"b")]
    assert [handle.result().duplicate for handle in handles] == [False, True]
    assert (await read_bodies(client, "t"), await read_bodies(client, "other")) == ([b"first"], [b"a"])


async def test_a_dedup_key_covers_a_whole_batch_and_is_refused_for_another_size(client):
    first = await client.send_batch("t", [b"a", b"b"], dedup_key="k")
    assert [r.id for r in await client.send_batch("t", [b"a", b"b"], dedup_key="k")] == [r.id for r in first]
    with pytest.raises(mqcluster.Conflict, match="its own key"):
        await client.send("t", b"c", dedup_key="k")
    assert await read_bodies(client, "t") == [b"a", b"b"]


async def test_a_dedup_key_is_free_again_after_its_window(tmp_path):
    async with lone_broker(tmp_path / "data", dedup_window=0.05) as broker:
        await broker.client.send("t", b"a", dedup_key="k")
        await trio.sleep(0.1)
        assert not (await broker.client.send("t", b"b", dedup_key="k")).duplicate


async def test_without_auto_creation_a_send_names_the_missing_topic(tmp_path):
    async with lone_broker(tmp_path / "data", auto_create_topics=False) as broker:
        with pytest.raises(mqcluster.NotFound, match="mqcluster topic create 'orders'"):
            await broker.client.send("orders", b"")
        await broker.client.admin.create_topic("orders")
        assert (await broker.client.send("orders", b"")).offset == 0


async def test_a_send_does_not_wait_out_the_round_trip_of_the_one_before(relayed):
    client, relay = relayed
    await client.send("t", b"first")
    relay.lose_requests = True
    async with trio.open_nursery() as nursery:
        for count in (1, 2):
            nursery.start_soon(client.send, "t", bytes(10_000))
            with trio.fail_after(3):  # which is before the client would give up the silent connection
                await until(lambda count=count: relay.lost_bytes > count * 10_000)
        relay.mend()
    assert (await client.admin.topic("t")).messages == 3
