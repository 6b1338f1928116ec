"""Compressed batches, from the producer to the disk and to each kind of reader."""

import json
import os

import pytest
import trio
from support import PATIENCE_S, read_all, take

import mqcluster
from mqcluster.protocol.auth.credentials import load_credentials
from mqcluster.protocol.codec import encode
from mqcluster.protocol.compression import compress, expand
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.requests.fetch import Fetch, QueueOffset, Seek

MIB = 1024 * 1024
ORDERS = [
    json.dumps({"order": number, "state": "paid", "note": "leave at the door " * 9}).encode() for number in range(2000)
]


def log_bytes(broker):
    return broker._broker.service.node.log.applied.end


async def test_the_log_holds_less_and_readers_get_the_same(broker):
    async with mqcluster.connect(broker.address, compress=True) as client, client.producer() as producer:
        for number, body in enumerate(ORDERS):
            await producer.put("t", body, tag="odd" if number % 2 else "even", queue=0)
    assert log_bytes(broker) < sum(map(len, ORDERS)) / 5
    assert [message.body for message in await read_all(broker.client, "t")] == ORDERS
    async with broker.client.subscribe("t", tags="odd") as messages:
        assert [message.body for message in await take(messages, 1000)] == ORDERS[1::2]


async def test_ids_stay_distinct_however_well_a_batch_shrinks(broker):
    async with mqcluster.connect(broker.address, compress=True) as client:
        receipts = [receipt for _ in range(3) for receipt in await client.send_batch("t", [b"x" * 100] * 1000)]
    assert len({receipt.id for receipt in receipts}) == 3000
    assert {message.id for message in await read_all(broker.client, "t")} == {receipt.id for receipt in receipts}


async def test_one_message_of_a_compressed_batch_is_retried(broker):
    await broker.client.admin.update_group("g", retry_delays=[0.01])
    async with mqcluster.connect(broker.address, compress=True) as client:
        await client.send_batch("t", ORDERS[:50])
        async with client.subscribe("t", group="g") as messages:
            for number, message in enumerate(await take(messages, 50)):
                message.retry() if number == 7 else message.ack()
            (again,) = await take(messages, 1)
    assert (again.body, again.attempt) == (ORDERS[7], 2)


async def test_a_compressing_client_can_still_delay_and_commit(broker):
    body = b"".join(ORDERS[:10])
    async with mqcluster.connect(broker.address, compress=True) as client:
        await client.send("t", body, delay=0.01)
        async with client.transaction("t", body, producer_group="p"):
            pass
        async with client.subscribe("t") as messages:
            assert [message.body for message in await take(messages, 2)] == [body, body]


async def test_a_reply_is_bounded_by_what_it_expands_to(broker):
    async with mqcluster.connect(broker.address, compress=True) as client:
        for _ in range(20):
            await client.send("t", bytes(MIB // 2), queue=0)
        assert len(await read_all(client, "t")) == 20
    with trio.fail_after(PATIENCE_S):
        async with connect_to(broker.address, load_credentials()) as (connection, _):
            topic_id = (await connection.ask(Seek("t", None))).topic_id
            reply = await connection.ask(Fetch("t", topic_id, 4, (QueueOffset(0, 0),), "tags", "*", 1.0))
    assert reply.more and len(reply.batches) == 2


async def test_a_member_prefetches_by_what_its_messages_expand_to(broker):
    async with mqcluster.connect(broker.address, compress=True) as client:
        for _ in range(40):
            await client.send("t", bytes(4 * MIB), queue=0)
        async with client.subscribe("t", group="g", idle=0.3) as messages:
            held = []
            with trio.move_on_after(1):
                async for message in messages:
                    held.append(message)
    assert len(held) < 40


@pytest.mark.parametrize(
    "data", [b"", encode([b"a" * 200]), encode([os.urandom(9000)])], ids=["empty", "small", "random"]
)
def test_what_would_gain_little_stays_as_it_is(data):
    assert compress(data) is data and expand(data) is data
