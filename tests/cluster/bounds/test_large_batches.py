"""A large batch is decoded a chunk at a time, and only once for all the readers that take a few messages of it."""

import threading
from functools import partial
from random import Random

import pytest
import trio
from support import read_bodies, until

import mqcluster
from mqcluster.protocol import chunked_arrays, unpacking
from mqcluster.protocol.batch import Columns, pack_payload, unpack_bodies, unpack_columns
from mqcluster.protocol.codec import checksum, encode
from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.limits import KIB
from mqcluster.protocol.requests.produce import BatchHeader, Half, OpenProducer, Send
from mqcluster.protocol.requests.transactions import DecideTransactions, Verdict
from mqcluster.protocol.transactions import COMMITTED
from mqcluster.protocol.unpacking import Unpacked, check_payload
from mqcluster.scheduler.sorted_batches import pack_sorted_batch

COUNT = 12_000


def sample(seed, count=2000):
    """Return bodies and columns whose items' sizes differ widely."""
    random = Random(seed)

    def text():
        return "é" * random.choice([0, 1, 30] * 200 + [15_000])

    bodies = [random.randbytes(random.choice([0, 10, 300] * 300 + [300 * KIB])) for _ in range(count)]
    keys = [random.choice([None, (text(), "k")]) for _ in range(count)]
    return bodies, Columns(None, keys, [str(index) for index in range(count)], [{"p": text() * 2} for _ in keys])


def check(bodies, columns, cut=0):
    columns_bytes, payload = pack_payload(bodies, columns)
    assert unpacking.is_large(len(payload), columns_bytes)
    payload = payload[: len(payload) - cut]
    return check_payload(payload, len(bodies), columns_bytes, checksum(payload))


@pytest.fixture
def decoded(monkeypatch):
    """The sizes of all that is decoded as a chunk."""
    sizes = []

    def counting(decode, data):
        sizes.append(len(data))
        return decode(data)

    for name in ("decode", "decode_prefix"):
        monkeypatch.setattr(chunked_arrays, name, partial(counting, getattr(chunked_arrays, name)))
    return sizes


@pytest.mark.parametrize("seed", range(3))
def test_a_selection_is_what_whole_decoding_gives(seed):
    bodies, columns = sample(seed)
    columns_bytes, payload = pack_payload(bodies, columns, compressed=seed == 0)
    unpacked = Unpacked(payload, columns_bytes, first_id=7)
    assert unpacked.chunks is not None
    assert list(unpacked.columns.keys[100:1500][5:]) == columns.keys[105:1500]
    for indexes in ([0], [1999], range(1, 2000), Random(seed).sample(range(2000), 50), range(1999, 1900, -1)):
        size, selected = unpacked.select(indexes)
        assert list(unpack_bodies(selected, size)) == [bodies[index] for index in indexes]
        got = unpack_columns(selected, size)
        assert (got.tags, list(got.ids)) == (None, [7 + index for index in indexes])
        for name in ("keys", "shard_keys", "properties"):
            assert list(getattr(got, name)) == [getattr(columns, name)[index] for index in indexes]


@pytest.mark.parametrize("name", ["tags", "keys", "shard_keys", "properties", "dues", "ids", "origins"])
def test_a_fault_in_the_last_message_is_found(name):
    bodies, columns = sample(0)
    good = getattr(columns, name) or [0 if name == "dues" else None] * len(bodies)
    with pytest.raises(ProtocolError, match="malformed"):
        check(bodies, columns._replace(**{name: [*good[:-1], 1.5]}))


def test_a_large_batch_must_be_whole():
    bodies, columns = sample(0)
    assert list(check(bodies, columns)[0]) == bodies
    with pytest.raises(ProtocolError, match="cut short"):
        check(bodies, columns, cut=1)
    with pytest.raises(ProtocolError, match="byte strings"):
        check([*bodies[:-1], "text"], columns)
    with pytest.raises(ProtocolError, match="malformed"):
        check(bodies, columns._replace(keys=columns.keys[1:]))


@pytest.mark.parametrize("items", [0, 23, 24, 255, 256, 65_536])
def test_an_arrays_head_is_as_cbor_writes_it(items):
    head = chunked_arrays.array_head(items)
    assert encode([0] * items) == head + bytes(items)
    assert chunked_arrays.read_array_head(memoryview(head), 0) == (items, len(head))


def messages():
    return [
        mqcluster.Outgoing(str(number), keys=[f"k{number}"], properties={"n": str(number), "pad": "x" * 40})
        for number in range(COUNT)
    ]


async def test_a_send_that_is_checked_on_a_thread_keeps_its_place(client, decoded):
    await client.admin.create_topic("t", 1)
    await client.send("t", "first")
    receipts = []

    async def send_large():
        receipts.extend(await client.send_batch("t", messages()))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(send_large)
        await until(lambda: decoded)
        last = await client.send("t", "last")
    assert (receipts[0].offset, last.offset) == (1, 1 + COUNT)
    assert max(decoded) < 65 * KIB
    (found,) = await client.admin.find_messages("t", "k11999")
    assert found.message.body == b"11999"


async def test_a_large_half_batch_is_taken_apart_on_a_thread(client, monkeypatch):
    await client.admin.create_topic("t", 1)
    bodies, columns = sample(0)
    columns_bytes, payload = pack_payload(bodies, columns)
    header = BatchHeader("t", 0, len(bodies), columns_bytes, len(payload), checksum(payload), None, Half("p", None))
    deadline = trio.current_time() + 30
    (brokers,) = await client._cluster.find_groups(deadline)
    producer = await brokers.call(OpenProducer(), deadline=deadline)
    send = Send(producer.producer_id, 1, 1, False, (header,))
    (stored,) = (await brokers.call(send, blob=payload, deadline=deadline)).rows
    selections = []
    select = Unpacked.select

    def watched(self, *arguments):
        selections.append((self.chunks is not None, threading.current_thread() is not threading.main_thread()))
        return select(self, *arguments)

    monkeypatch.setattr(Unpacked, "select", watched)
    await brokers.call(DecideTransactions((Verdict(stored.first_id + 1999, COMMITTED, 0),)), deadline=deadline)
    assert selections == [(True, True)]
    assert await read_bodies(client, "t") == bodies[-1:]


@pytest.mark.parametrize(("where", "wanted"), [(None, range(100)), ("n >= 11900", range(11_900, COUNT))])
async def test_a_reader_with_little_credit_has_little_decoded(client, decoded, where, wanted):
    await client.admin.create_topic("t", 1)
    await client.send_batch("t", messages())
    await client.admin.find_messages("t", "none")  # which waits for the index
    async with client.subscribe("t", group="g", start="earliest", prefetch=10, where=where) as subscription:
        numbers = []
        async for message in subscription:
            if not numbers:
                decoded.clear()
            numbers.append(int(message.properties["n"]))
            message.ack()
            if len(numbers) == len(wanted):
                break
    assert numbers == list(wanted)
    assert sum(decoded) < 500 * KIB  # the batch is nearly twice that


def test_checking_a_batch_without_attributes_takes_one_call_of_the_decoder(decoded):
    _, payload = pack_payload([bytes(100)] * 50_000, Columns())
    check_payload(payload, 50_000, 0, checksum(payload))
    assert not decoded


def test_sorting_a_batch_by_due_time_decodes_it_only_a_few_times(decoded):
    count = 15_000
    dues_ms = Random(0).sample(range(10**12, 10**12 + 10**6), count)
    bodies, columns = check([b"%d" % number for number in range(count)], Columns(dues=dues_ms))
    checking_bytes = sum(decoded)
    assert pack_sorted_batch(bodies, columns, dues_ms) == pack_sorted_batch(list(bodies), columns, dues_ms)
    assert sum(decoded) < 4 * checking_bytes


@pytest.mark.parametrize("array", ["bodies", "columns", "tags"])
def test_a_large_batch_that_could_not_be_read_in_chunks_is_refused(array):
    def encode_array(name, items):
        return (b"\x9f%b\xff" if name == array else chunked_arrays.array_head(len(items)) + b"%b") % b"".join(items)

    tags = encode_array("tags", [encode("tag")] * 3)
    columns = encode_array("columns", [tags, *[encode(None)] * (len(Columns._fields) - 1)])
    payload = columns + encode_array("bodies", [encode(bytes(1024 * KIB))] * 3)
    with pytest.raises(ProtocolError, match="states its length"):
        check_payload(payload, 3, len(columns), checksum(payload))
