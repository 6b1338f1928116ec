"""Each refusal names its cause, stores nothing, and leaves the connection working."""

import random
import struct

import pytest
import trio
from support import PATIENCE_S, failing, read_bodies

from mqcluster.gateway.rocketmq_grpc import http2, sends
from mqcluster.gateway.rocketmq_grpc.codes import Code
from mqcluster.gateway.rocketmq_grpc.handlers import _METHODS
from mqcluster.gateway.rocketmq_grpc.shapes import from_ms, shapes
from mqcluster.protocol.net.address import split_address
from tests.gateway.rocketmq_grpc.grpc_client import framed, grpc_at, outgoing


def sending(*arguments, **system):
    return framed(shapes.SendMessageRequest(messages=[outgoing(*arguments, **system)]))


REFUSED = [
    ("SendMessage", framed(b"\xff\xff"), "not a well-formed SendMessageRequest"),
    ("SendMessage", framed(b"12345")[:-1], "ended before its request was whole"),
    ("SendMessage", b"\x01" + framed(b"")[1:], "compression is not supported"),
    ("SendMessage", framed(b""), "1 to 1,024 messages"),
    ("SendMessage", sending("t", bytes(4 * 2**20 + 1)), "4 MiB"),
    ("SendMessage", sending("no spaces", b""), "topic"),
    ("SendMessage", sending("t", b"", message_id="a\x02b"), "printable"),
    ("SendMessage", sending("t", b"", {"mqcluster.outbox": "x"}), "mqcluster's own"),
    ("SendMessage", sending("t", b"", keys=[""] * 100_000), "limited"),
    ("SendMessage", sending("t", b"", delivery_timestamp=from_ms(2**62)), "10 years"),
    ("SendMessage", sending("t", b"", message_type=5), "not supported"),
    ("ReceiveMessage", framed(shapes.ReceiveMessageRequest(batch_size=10**6)), "1 to 1,024 messages"),
    ("RecallMessage", framed(shapes.RecallMessageRequest(recall_handle="junk")), "junk"),
    ("AckMessage", framed(shapes.AckMessageRequest(entries=[shapes.AckMessageEntry()])), "no longer has"),
    ("PullMessage", framed(b""), "not supported"),
]


async def test_bad_requests_are_refused_by_name(broker, remote):
    for method, data, cause in REFUSED:
        stream = remote.open(method)
        await stream.write(data, end=True)
        status = (await stream.read(shapes.StatusResponse)).status
        assert status.code != Code.OK and cause in status.message, (method, cause, status)
    assert (await remote.send("t", b"good")).status.code == Code.OK
    assert await read_bodies(broker.client, "t") == [b"good"]


async def test_a_call_that_the_gateway_lacks_gets_the_protocols_own_code(remote):
    assert (await remote.call("QueryOffset")).status.code == Code.NOT_IMPLEMENTED


@pytest.mark.parametrize("method", ["SendMessage", "AckMessage", "Telemetry"])
async def test_an_oversized_request_is_refused_by_its_first_five_bytes(remote, method):
    stream = remote.open(method)
    await stream.write(struct.pack(">BI", 0, 2**31))
    assert "the limit is" in (await stream.read(shapes.StatusResponse)).status.message


async def test_unfinished_requests_hold_a_bounded_amount_and_give_it_back(remote, monkeypatch):
    monkeypatch.setattr(http2, "MAX_OPEN_BYTES", 100_000)
    streams = [remote.open("SendMessage") for _ in range(2)]
    for stream in streams:
        await stream.write(framed(bytes(2**20))[:80_000])
    assert "of calls open" in (await streams[1].read(shapes.StatusResponse)).status.message
    await streams[0].cancel()
    await remote.call("Heartbeat")
    assert (await remote.send("t", bytes(80_000))).status.code == Code.OK


async def test_no_mangled_request_meets_a_bug(remote):
    """The fixture `no_hidden_bugs` is the judge."""
    rng = random.Random(0)
    sound = [data[5:] for _, data, _ in REFUSED if len(data) < 1000] + [sending("t", b"x", {"a": "b"}, tag="t")[5:]]
    for _ in range(400):
        data = bytearray(rng.choice(sound))
        for _ in range(rng.randint(0, 2) if data else 0):
            data[rng.randrange(len(data))] = rng.randrange(256)
        method = rng.choice([name.decode() for name in _METHODS if name != b"Telemetry"])
        assert (await remote.call(method, bytes(data))).status.code != Code.INTERNAL_SERVER_ERROR


@pytest.mark.parametrize(("first", "cause"), [(b"GET / HTTP/1.1\r\n\r\n", "HTTP/2"), (b"\x16\x03\x01", "Turn TLS off")])
async def test_another_protocol_is_logged_and_cut_off(broker, address, caplog, first, cause):
    with trio.fail_after(PATIENCE_S), pytest.raises(trio.BrokenResourceError):
        async with await trio.open_tcp_stream(*split_address(address)) as stream:
            await stream.send_all(first)
            while await stream.receive_some():
                pass
    assert cause in caplog.text
    async with grpc_at(address) as remote:
        assert (await remote.call("Heartbeat")).status.code == Code.OK


@pytest.mark.plants_bugs
async def test_a_bug_ends_only_its_call(remote):
    with failing(sends, "send_arguments", times=1):
        assert (await remote.send("t", b"")).status.code == Code.INTERNAL_SERVER_ERROR
        assert (await remote.send("t", b"")).status.code == Code.OK
