"""docs/internals/formats.md is enough to read the data. The reader here follows that page, and imports no mqcluster."""

import io
import json
import sqlite3
import struct
from contextlib import closing
from typing import NamedTuple

import cbor2
import google_crc32c
import pytest
import zstandard
from released.opening import HERE, unpack

SEGMENT_BYTES = 64 * 2**20
RECORD_HEADER = struct.Struct("<IIQQB")
COMMANDS_KIND = 4
SORTED_HEADER = struct.Struct("<IIqI")
EXPECTED = json.loads((HERE / "expected.json").read_text())


class Data(NamedTuple):
    """The rows of a state store, and the log from its start on."""

    rows: dict
    log_start: int
    log: bytes

    def read(self, address, size_bytes):
        start = address - self.log_start
        return self.log[start : start + size_bytes]

    def table(self, prefix):
        return {key.removeprefix(prefix): row for key, row in sorted(self.rows.items()) if key.startswith(prefix)}

    def message_id(self, position):
        group_id = cbor2.loads(self.rows[b"mroster"][1])[0]
        return f"{group_id[:8]}{position:016x}"


def checksum(data, salt=0):
    return google_crc32c.extend(salt, data)


def unseal(sealed):
    crc, length = struct.unpack_from("<II", sealed)
    data = sealed[8 : 8 + length]
    assert checksum(data, length) == crc
    return cbor2.loads(data)


def rows_of(sealed_leaves):
    rows = {}
    covered_to = b""
    for low, high, keys, values in map(unseal, sealed_leaves):
        assert low == covered_to
        covered_to = high
        rows.update(zip(keys, values, strict=True))
    assert covered_to == b"\xff"
    return rows


def read_directory(path):
    with closing(sqlite3.connect(path / "state.db")) as database:
        rows = rows_of(leaf for (leaf,) in database.execute("SELECT leaf FROM leaves ORDER BY low"))
    log_start = rows.get(b"\0front", 0)
    first_segment = log_start - log_start % SEGMENT_BYTES
    checkpoint_end = rows[b"\0applied"][2]
    names = [f"{address:016x}.log" for address in range(first_segment, checkpoint_end, SEGMENT_BYTES)]
    segments = b"".join((path / name).read_bytes() for name in names)
    return Data(rows, log_start, segments[log_start - first_segment : checkpoint_end - first_segment])


def read_backup(path):
    file = io.BytesIO(path.read_bytes())
    assert file.read(12) == b"MQCLBACK" + struct.pack("<I", 1)
    parts = {1: [], 2: [], 3: [], 4: []}
    previous_crc = 0
    while header := file.read(9):
        crc, size_bytes, kind = struct.unpack("<IIB", header)
        data = file.read(size_bytes)
        assert checksum(bytes([kind]) + data, previous_crc) == crc
        previous_crc = crc
        parts[kind].append(data)
    log_start, _checkpoint = cbor2.loads(parts[1][0])
    return Data(rows_of(leaf for part in parts[2] for leaf in cbor2.loads(part)), log_start, b"".join(parts[3]))


def commands_in(data):
    address = data.log_start
    while address < data.log_start + len(data.log):
        crc, size_bytes, _index, _term, kind = RECORD_HEADER.unpack(data.read(address, RECORD_HEADER.size))
        record = data.read(address, size_bytes)
        assert checksum(record[4:], address >> 32 ^ address & 0xFFFFFFFF) == crc
        payload = io.BytesIO(record[RECORD_HEADER.size + 16 :])  # after the two times
        while kind == COMMANDS_KIND and (lengths := payload.read(8)):
            command_bytes, blob_bytes = struct.unpack("<II", lengths)
            yield cbor2.loads(payload.read(command_bytes))
            payload.read(blob_bytes)
        address += size_bytes


def messages_in_queue(data, topic, queue):
    """Yield each message's id, tag and body."""
    topic_id = data.table(b"t")[topic.encode()][0]
    for row in data.table(b"q" + struct.pack(">IH", topic_id, queue)).values():
        address, size_bytes, crc, _record_address, count, columns_bytes, first_id, *_ = row
        batch = data.read(address, size_bytes)
        assert checksum(batch) == crc
        tags, _keys, _shard_keys, _properties, _dues, ids, _origins = (
            cbor2.loads(batch[:columns_bytes]) if columns_bytes else [None] * 7
        )
        bodies = batch[columns_bytes:]
        if bodies.startswith(bytes.fromhex("28b52ffd")):
            bodies = zstandard.ZstdDecompressor().decompress(bodies)
        positions = ids or range(first_id, first_id + count)
        yield from zip(map(data.message_id, positions), tags or [None] * count, cbor2.loads(bodies), strict=True)


def waiting_in_sorted_batches(data):
    """Yield the id and the content of each message that has not been released."""
    for row in data.table(b"r").values():
        first_id = row[3]
        cursor, address, size_bytes, _crc, _record_address, dropped_bytes = row[10:16]
        while cursor is not None and cursor < size_bytes:
            start = address + cursor - dropped_bytes
            crc, message_bytes, _due_ms, index = SORTED_HEADER.unpack(data.read(start, SORTED_HEADER.size))
            message = data.read(start, message_bytes)
            assert checksum(message[4:]) == crc
            yield data.message_id(first_id + index), cbor2.loads(message[SORTED_HEADER.size :])
            cursor += message_bytes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    unpack("data.tar.xz", folder)
    return folder


@pytest.fixture(scope="module", params=["directory", "backup"])
def data(request, folder):
    return read_backup(folder / "group.backup") if request.param == "backup" else read_directory(folder / "broker-3")


@pytest.mark.parametrize("topic", ["orders", "timers", "payments"])
def test_a_topic_has_the_messages_that_a_client_read(data, topic):
    expected = EXPECTED["contents"]["topics"][topic]
    queues = range(len(expected["end_offsets"]))
    found = [message for queue in queues for message in messages_in_queue(data, topic, queue)]
    wanted = [(message["id"], message["tag"], message["body"].encode("latin-1")) for message in expected["messages"]]
    assert wanted and sorted(found) == sorted(wanted)


def test_a_relocated_sorted_batch_has_the_messages_that_wait(data):
    waiting = dict(waiting_in_sorted_batches(data))
    assert EXPECTED["ids"]["run, released"] not in waiting
    content = waiting[EXPECTED["ids"]["run, next"]]
    assert (content if isinstance(content, bytes) else content[0]) == b"run, next"


def test_the_log_has_every_command_of_its_version(data):
    assert len({command[0] for command in commands_in(data)}) == 34


def test_the_identity_and_the_watermark(folder):
    data = read_directory(folder / "broker-3")
    file = (folder / "broker-3" / "identity").read_bytes()
    data_format, identity = unseal(file)
    assert unseal(file[8192:]) == [data_format, identity]
    _member_id, standing, group_id, *_ = identity
    assert (data_format, standing, group_id[:8]) == (1, 3, EXPECTED["ids"]["cut 1"][:8])
    assert unseal((folder / "broker-3" / "watermark").read_bytes()) == data.log_start + len(data.log)
