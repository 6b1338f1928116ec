from functools import partial

import pytest
import trio
from support import lone_broker, read_bodies

import mqcluster
from mqcluster.protocol.errors import LimitExceeded, RequestFailed
from mqcluster.protocol.util.tasks import background

LIMIT = 2048
NAMED = r"2,049 bytes is over the limit of 2,048 \(--max-body-size\)"


@pytest.fixture
async def client(tmp_path):
    async with lone_broker(tmp_path / "broker", max_body_bytes="2KiB") as broker:
        await broker.client.send("t", b"first")
        yield broker.client


async def in_transaction(client, body):
    async with client.transaction("t", body, producer_group="p"):
        pass


async def pipelined(client, body):
    async with client.producer() as producer:
        await producer.put("t", body)


KINDS = {
    "plain": lambda client, body: client.send("t", body, tag="a", properties={"padding": "x" * LIMIT}),
    "delayed": lambda client, body: client.send("t", body, delay=0.001),
    "batch": lambda client, body: client.send_batch("t", [bytes(LIMIT), body]),
    "transaction": in_transaction,
    "pipelined": pipelined,
}


@pytest.mark.parametrize("send", KINDS.values(), ids=KINDS)
@pytest.mark.parametrize("client_knows", [True, False])
async def test_every_kind_of_message_has_the_limit(client, send, client_knows, monkeypatch):
    if not client_knows:
        monkeypatch.setattr("mqcluster.client.producer.sender.check_body_size", lambda *_: None)
    with pytest.raises(LimitExceeded, match=NAMED):
        await send(client, bytes(LIMIT + 1))
    assert await read_bodies(client, "t") == [b"first"]
    await send(client, bytes(LIMIT))


@pytest.mark.parametrize("shard_key", [None, "k"])
async def test_a_large_body_does_not_fail_the_sends_that_travel_with_it(client, shard_key):
    send = partial(client.send, "t", shard_key=shard_key)

    async def send_large():
        with pytest.raises(LimitExceeded):
            await send(bytes(LIMIT + 1))

    async with trio.open_nursery() as nursery:
        for number in range(20):
            nursery.start_soon(send_large) if number % 5 == 2 else nursery.start_soon(send, b"small")
    assert (await read_bodies(client, "t")).count(b"small") == 16


@pytest.mark.parametrize("labels", [{"tag": "a"}, {"keys": ["k"]}, {"shard_key": "k"}], ids=str)
async def test_a_large_put_with_attributes_is_refused_alone(client, labels):
    async with client.producer() as producer:
        await producer.put("t", b"before", **labels)
        with pytest.raises(LimitExceeded, match=NAMED):
            await producer.put("t", bytes(LIMIT + 1), **labels)
        await producer.put("t", b"after", **labels)
    assert sorted(await read_bodies(client, "t")) == [b"after", b"before", b"first"]


async def test_requests_and_replies_have_the_limit(client):
    async with background() as nursery:
        nursery.start_soon(lambda: client.respond("ask", lambda message: message.body + b"!", group="g"))
        assert len(await client.request("ask", bytes(LIMIT - 1))) == LIMIT
        with pytest.raises(RequestFailed, match=NAMED):
            await client.request("ask", bytes(LIMIT))
        with pytest.raises(LimitExceeded, match=NAMED):
            await client.request("ask", bytes(LIMIT + 1))


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ({"max_body_bytes": "5MiB"}, "send a reference"),
        ({"max_body_bytes": None}, "must be a number of bytes"),
        ({"retention": 0}, "retention of zero"),
        ({"retention_bytes": 0}, "leave it out"),
        ({"delete_hours": [24]}, "0 to 23"),
        ({"delay_levels": "0s"}, "1ms or more"),
        ({"cluster_name": "a b"}, "not a valid cluster name"),
    ],
)
async def test_embed_refuses_a_bad_setting_before_it_touches_the_disk(tmp_path, setting, said):
    with pytest.raises(mqcluster.Error, match=said):
        async with mqcluster.embed(tmp_path / "data", listen="127.0.0.1:0", **setting):
            pass
    assert not (tmp_path / "data").exists()
