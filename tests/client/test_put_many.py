"""`put_many`, which queues many bare bodies at once."""

import pytest

import mqcluster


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
