"""Whatever a caller sends, or fails to read, it gets a clear error and the broker goes on with nothing lost."""

import math
import random
import struct
from contextlib import asynccontextmanager

import pytest
import trio
import zstandard
from samples import sample_fields
from support import PATIENCE_S, ask_with_blob, read_all, read_bodies, until

from mqcluster.cluster.server.session import MAX_OPEN_REQUESTS
from mqcluster.protocol.auth.credentials import load_credentials
from mqcluster.protocol.batch import NO_COLUMNS
from mqcluster.protocol.codec import checksum, encode
from mqcluster.protocol.errors import ConnectionLost, InvalidRequest, LimitExceeded, NotFound, ProtocolError
from mqcluster.protocol.net import connection as connections
from mqcluster.protocol.net.frames import PREAMBLE, FrameDecoder, frame_prefix
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.requests.brokers import ShowStatus
from mqcluster.protocol.requests.catalog import REQUESTS
from mqcluster.protocol.requests.fetch import Fetch, Seek
from mqcluster.protocol.requests.produce import OpenProducer, Send
from mqcluster.protocol.requests.replication import AddBroker, ReadLog
from mqcluster.protocol.requests.sessions import Abandon
from mqcluster.protocol.requests.topics import LocateTopic
from mqcluster.protocol.schema import tag_of, to_plain

MIB = 1024 * 1024
LARGEST = 2**63 - 1
WIDTH = len(NO_COLUMNS)


@pytest.fixture
async def broker(broker):
    """A broker that must still have its message, and take another, after each test."""
    await broker.client.send("kept", b"before", queue=0)
    yield broker
    await broker.client.send("kept", b"after", queue=0)
    assert await read_bodies(broker.client, "kept") == [b"before", b"after"]


@asynccontextmanager
async def session(broker):
    with trio.fail_after(PATIENCE_S):
        async with connect_to(broker.address, load_credentials()) as (connection, _):
            yield connection


def batch(bodies=(b"x",), columns=None, payload=None, **changes):
    packed = b"" if columns is None else encode(columns)
    payload = packed + encode(bodies) if payload is None else payload
    header = {"topic": "t", "queue": 0, "count": 1, "columns_bytes": len(packed), "size_bytes": len(payload)}
    return tuple({**header, "crc": checksum(payload), "dedup_key": None, "rule": None, **changes}.values()), payload


def column(position, value):
    return [[value] if index == position else None for index in range(WIDTH)]


def fetch(topic, topic_id, cursors, wait_s):
    return Fetch(topic, topic_id, 4 if topic_id else 0, cursors, "tags", "*", wait_s)


async def send(broker, header, payload):
    async with session(broker) as connection:
        producer_id = (await connection.ask(OpenProducer())).producer_id
        outcomes, _ = await ask_with_blob(connection, Send(producer_id, 1, 1, False, (header,)), payload)
        return outcomes.rows[0]


def frame_of(request_id, request, blob_bytes=0):
    return frame_prefix((request_id, *to_plain(request)), blob_bytes)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", "does not speak mqcluster's protocol"),
        (b"MQCL\1\0\0\0", "version 1 (mqcluster 0.1.0), and this one 2"),
        (b"MQCL\3\0\0\0", "version 3, and this one 2"),
        (PREAMBLE + struct.pack("<II", 10, MIB), "over the limit of 16,384"),
    ],
    ids=["garbage", "older", "newer", "oversized"],
)
async def test_a_bad_greeting_is_told_why_and_logged(broker, caplog, data, complaint):
    decoder = FrameDecoder()
    async with trio.SocketStream(trio.socket.from_stdlib_socket(await connections.dial(broker.address))) as stream:
        await stream.send_all(data)
        async for received in stream:
            decoder.feed(received)
    (((_, (kind, text), _), _),) = decoder.frames
    assert kind == "ProtocolError" and complaint in text and complaint in caplog.text


async def test_a_bad_frame_ends_its_connection_with_the_reason(broker):
    for data, complaint in [
        (struct.pack("<II", 4, 2**31), "over the limit"),
        (struct.pack("<II", 2, 0) + b"\x82\x1c", "malformed CBOR"),
        (struct.pack("<II", 1, 0) + b"\1", "not a CBOR array"),
        (frame_prefix((), 0), "must start with its id and its tag"),
        (frame_of(1, fetch("t", 0, (), 9.0)) * 2, "already in use"),
    ]:
        async with session(broker) as connection:
            connection.write(data)
            with pytest.raises(ProtocolError, match=complaint):
                await connection.reply()
            with pytest.raises(ConnectionLost):
                await connection.receive()


async def test_a_malformed_request_is_told_why_and_its_connection_goes_on(broker):
    async with session(broker) as connection:
        for fields, complaint in [
            ((9999,), "request 9999 is unknown"),
            ((tag_of(LocateTopic),), "LocateTopic is malformed: Expected `array` of at least length 2"),
            (to_plain(LocateTopic(b"t")), "LocateTopic is malformed: Expected `str`"),
            (to_plain(Seek("t", -1)), "Seek is malformed: Expected `int` >= 0"),
            (to_plain(Fetch("%RETRY%x", 2**32, 1, (), "tags", "*", 0.0)), "Fetch is malformed: Expected `int` <"),
        ]:
            connection.send((1, *fields))
            with pytest.raises(ProtocolError, match=complaint):
                await connection.reply()
        await connection.ask(ShowStatus())


async def test_a_send_that_is_cut_off_is_dropped_and_logged(broker, client, caplog):
    await client.admin.create_topic("t")
    header, payload = batch()
    async with session(broker) as connection:
        producer_id = (await connection.ask(OpenProducer())).producer_id
        connection.write(frame_of(2, Send(producer_id, 1, 1, False, (header,)), len(payload)) + payload[:-1])
    await until(lambda: "in the middle of a frame" in caplog.text)
    assert await read_all(client, "t") == []


async def test_a_malformed_batch_is_refused_and_poisons_no_queue(broker, client):
    await client.admin.create_topic("t")
    bad_values = [(0, 5), (0, b"t"), (1, "k"), (1, [5]), (2, 5), (3, ["a"]), (3, {"a": 1}), (3, {1: "a"})]
    bad_values += [(position, 1) for position in range(4, WIDTH)]
    bad_rules = [(), (0, 0), (0, None), (1, None), (1, -1), (1, 1.0), (3, 1), (1, LARGEST), (2, LARGEST), (1,)]
    for malformed in [
        *(batch(bodies) for bodies in ([], [b"", b""], ["text"], [None], [[b""]], b"x", {b"x": 1})),
        *(batch(columns=columns) for columns in ([], [None] * (WIDTH + 1), 5, [[]] * WIDTH, ["a", *NO_COLUMNS[1:]])),
        *(batch(columns=column(*bad)) for bad in bad_values),
        *(batch(rule=rule) for rule in bad_rules),
        *(batch(columns=column(4, due), rule=(1, None)) for due in (-1, None, 1.5, 2**64 - 1)),
        *(batch(columns=column(4, 1), rule=rule) for rule in ((0, 1), (1, 1))),
        *(batch(payload=payload) for payload in (b"", b"\x81\x45x", b"\x81\xc2\x41x")),
        batch([bytes(4 * MIB + 1)]),
        batch(columns=column(0, "t" * MIB)),
        batch([], count=0),
        batch(count=LARGEST),
        batch(crc=1),
        batch(size_bytes=LARGEST),
        batch(columns_bytes=1),
        batch(columns_bytes=LARGEST),
        batch(topic="no name"),
        batch(dedup_key="k" * 2000),
        (batch()[0], batch()[1] + b"\0"),
        (batch()[0][:-1], batch()[1]),
    ]:
        with pytest.raises((ProtocolError, InvalidRequest)):
            await send(broker, *malformed)
    assert isinstance((await send(broker, *batch(queue=LARGEST))).outcome(), InvalidRequest)
    assert isinstance((await send(broker, *batch(topic="absent"))).outcome(), NotFound)
    assert sum(lane.waiting for lane in await client.admin.schedule_status()) == 0
    await send(broker, *batch())
    assert await read_bodies(client, "t") == [b"x"]


async def test_a_compressed_batch_is_refused_if_it_is_malformed_or_expands_past_a_limit(broker, client):
    await client.admin.create_topic("t")
    plain = encode([bytes(4 * MIB)])
    frame = zstandard.compress(plain)
    stated = struct.pack("<I", len(plain))
    for payload, complaint in [
        (zstandard.compress(encode([bytes(4 * MIB + 1)])), "over the limit of 4 MiB"),
        (frame.replace(stated, struct.pack("<I", 2**32 - 1)), "would expand to 4,294,967,295 bytes"),
        (frame.replace(stated, struct.pack("<I", 1000)), "malformed"),
        (zstandard.ZstdCompressor(write_content_size=False).compress(plain), "does not state its size"),
        (frame[:5], "malformed"),
        (frame[:-1], "malformed"),
    ]:
        with pytest.raises((ProtocolError, LimitExceeded), match=complaint):
            await send(broker, *batch(payload=payload))
    with pytest.raises(ProtocolError, match="fewer bytes than messages"):
        await send(broker, *batch(payload=zstandard.compress(encode([b"x"] * 1000)), count=1000))
    with pytest.raises(ProtocolError, match="delayed or half batch is compressed"):
        await send(broker, *batch(payload=frame, rule=(0, 1)))
    async with session(broker) as connection:
        producer_id = (await connection.ask(OpenProducer())).producer_id
        connection.send_request(2, Send(producer_id, 1, 1, False, (batch(payload=frame)[0],) * 5), frame * 5)
        with pytest.raises(LimitExceeded, match="would expand"):
            await connection.reply()
    await send(broker, *batch(payload=frame))
    assert await read_bodies(client, "t") == [bytes(4 * MIB)]


async def test_unusual_but_sound_batches_can_be_released_and_read(broker, client):
    await client.admin.create_topic("t")
    for unusual in [
        batch(payload=b"\x9f\x5f\x41x\xff\xff", rule=(2, 0)),
        batch(columns=NO_COLUMNS, rule=(1, 0)),
        batch(columns=[[None], [[]], [""], [{}], [0], *NO_COLUMNS[5:]], rule=(2, None)),
        batch(dedup_key=""),
        batch(rule=(1, 0, "a field of a later version")),
    ]:
        await send(broker, *unusual)

    async def all_read():
        return [(m.body, m.keys, m.properties) for m in await read_all(client, "t")] == [(b"x", [], {})] * 5

    await until(all_read)


async def test_no_request_with_odd_arguments_stops_the_broker(broker, client):
    (status,) = await client.admin.status()
    # No text here is an address that a broker could dial.
    odd = {
        int: [0, 1, 2, 2**16, 2**32, LARGEST],
        str: ["", "t", "\0é", "x" * 5000, status.id, status.id[:8] + "7" + "f" * 15, status.id[:8] + "0" * 16],
        tuple: [(), (0,), (LARGEST,), (None, "a"), ((0, 0),), ((0, LARGEST),), ((LARGEST, 0),), (((),),), (1.0,)],
        float: [0.0, -1.0, math.nan, math.inf, 1e-9],
        bool: [False, True],
        type(None): [None],
    }
    await client.send("t", b"", queue=0)
    plausible = {Fetch: to_plain(fetch("t", 2, ((0, 0),), 0.0))[1:], ReadLog: (status.id, 0, LARGEST)}
    rng = random.Random(1)
    for tag, declaration in sorted(REQUESTS.items()):
        if declaration is AddBroker:
            continue
        usual = plausible.get(declaration) or sample_fields(declaration, "t")
        choices = [[*odd[type(value)], None] for value in usual]
        cases = [[*usual[:at], value, *usual[at + 1 :]] for at, values in enumerate(choices) for value in values]
        for fields in [*cases, *([*map(rng.choice, choices)] for _ in range(2 * len(usual) + 1))]:
            async with session(broker) as connection:
                connection.send((2, tag, *fields))
                connection.send_request(3, OpenProducer())  # it is answered after what the other has put in the log
                while (reply := (await connection.receive())[0])[0] != 3 and not (reply[0] == 0 and reply[1]):
                    pass
                assert reply[1] is None or reply[1][0] == "ProtocolError", (declaration, fields)


@pytest.mark.parametrize(("member_id", "address"), [("m", "no port"), ("m", ""), ("", "no port")])
async def test_a_member_with_a_malformed_address_is_not_admitted(broker, client, member_id, address):
    (status,) = await client.admin.status()
    async with session(broker) as connection:
        with pytest.raises((InvalidRequest, ProtocolError)):
            await connection.ask(AddBroker(status.id, member_id, address))
    assert len((await client.admin.status())[0].members) == 1


async def test_open_requests_are_bounded_and_an_abandoned_one_makes_room(broker):
    async with session(broker) as connection:
        for request_id in range(2, MAX_OPEN_REQUESTS + 2):
            connection.send_request(request_id, fetch("absent", 0, (), 60.0))
        with pytest.raises(LimitExceeded, match="4,096 requests open"):
            await connection.ask(ShowStatus())
        connection.send_request(0, Abandon(2))

        async def has_room():
            connection.send_request(1, ShowStatus())
            return (await connection.receive())[0][1] is None

        await until(has_room)


async def test_a_caller_that_reads_nothing_holds_little_memory_and_is_cut_off(broker, client, monkeypatch, caplog):
    await client.send("large", bytes(MIB), queue=0)
    written_bytes, write = [], connections.Connection.write

    def count_and_write(connection, data):
        written_bytes.append(0 if connection.closed else len(data))
        write(connection, data)

    monkeypatch.setattr(connections.Connection, "write", count_and_write)
    monkeypatch.setattr(connections, "STALL_TIMEOUT_S", 0.5)
    async with session(broker) as connection:
        topic_id = (await connection.ask(LocateTopic("large"))).topic_id
        for request_id in range(2, 200):
            connection.send_request(request_id, fetch("large", topic_id, ((0, 0),), 0.0))
        await until(lambda: sum(written_bytes) > 2 * MIB)
        assert (await client.send("other", b"")).offset == 0
        await until(lambda: "read nothing for 0.5 s" in caplog.text)
    assert sum(written_bytes) < 40 * MIB  # of 198 asked for; the sockets' buffers take most of it
    assert await read_bodies(client, "large") == [bytes(MIB)]
