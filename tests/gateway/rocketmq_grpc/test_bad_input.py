"""Each refusal names its cause, stores nothing, and leaves the connection working."""

import random
import struct

import pytest
import trio
from support import PATIENCE_S, failing, read_bodies

from mqcluster.gateway.rocketmq_grpc import http2, sends, telemetry
from mqcluster.gateway.rocketmq_grpc.codes import Code, MessageType
from mqcluster.gateway.rocketmq_grpc.handlers import _METHODS
from mqcluster.gateway.rocketmq_grpc.shapes import from_ms, parse, shapes
from mqcluster.protocol.net.address import split_address
from tests.gateway.rocketmq_grpc.grpc_client import framed, grpc_at, named, outgoing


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


async def test_oversized_headers_are_refused_before_they_are_decoded(remote, caplog):
    await remote.call("Heartbeat")
    remote.open("Heartbeat", padding="x" * 20_000)
    await remote.flush()
    with trio.fail_after(PATIENCE_S):
        await remote.closed.wait()
    assert "even when it is compressed" in caplog.text


async def test_an_answer_does_not_repeat_a_requests_padding_for_each_message(remote):
    await remote.send("t", b"")
    unknown_field = shapes.Message(body=bytes(100_000)).SerializeToString()
    topic = shapes.Resource.FromString(named("t").SerializeToString() + unknown_field)
    request = shapes.ReceiveMessageRequest(
        group=named("g"), message_queue=shapes.MessageQueue(topic=topic), batch_size=1, auto_renew=True
    )
    stream = remote.open("ReceiveMessage")
    await stream.write(framed(request), end=True)
    await stream.read(shapes.ReceiveMessageResponse)
    assert (await stream.read(shapes.ReceiveMessageResponse)).message.topic == named("t")


async def test_other_tasks_run_between_the_commands_that_wait_on_a_stream(remote, monkeypatch):
    steps = []

    def parse_and_note(shape, data):
        steps.append("command")
        trio.lowlevel.spawn_system_task(note_other_task)
        return parse(shape, data)

    async def note_other_task():
        steps.append("other task")

    monkeypatch.setattr(telemetry, "parse", parse_and_note)
    stream = remote.open("Telemetry")
    await stream.write(framed(b"") * 100, end=True)
    await stream.read(shapes.TelemetryCommand)
    assert steps.count("command") == 100 and "other task" in steps[:3]


async def test_a_transaction_past_the_limit_on_topics_stores_nothing(broker, remote, monkeypatch):
    monkeypatch.setattr(telemetry, "MAX_PRODUCER_GROUPS", 1)
    await remote.start_telemetry("first")
    assert "can name 1 topics" in (await remote.send("t", b"", message_type=MessageType.TRANSACTION)).status.message
    assert await broker.client.admin.transactions() == []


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
