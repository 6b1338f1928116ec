"""Batch payloads, and the hash that picks a queue."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mqcluster.protocol.batch import (
    make_attributes,
    pack_payload,
    to_attributes,
    to_columns,
    unpack_bodies,
    unpack_columns,
)
from mqcluster.protocol.codec import checksum
from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.sharding import queue_for_key
from mqcluster.protocol.unpacking import check_payload

text = st.text(max_size=5)
attributes = st.tuples(
    st.none() | text,
    st.none() | st.lists(text, max_size=3),
    st.none() | text,
    st.none() | st.dictionaries(text, text, max_size=3),
).map(lambda given: make_attributes(*given)[0])
batches = st.lists(st.tuples(st.binary(max_size=30), attributes), min_size=1, max_size=6)


def pack(messages):
    bodies, attributes = zip(*messages, strict=True)
    return pack_payload(bodies, to_columns(attributes))


def as_plain(attributes):
    return [(*row[:3], row[3] and dict(row[3])) for row in attributes]


@given(batches)
def test_a_payload_round_trips(messages):
    columns_bytes, data = pack(messages)
    bodies, columns = check_payload(memoryview(data), len(messages), columns_bytes, checksum(data))
    assert (bodies, columns) == (unpack_bodies(data, columns_bytes), unpack_columns(data, columns_bytes))
    assert list(zip(bodies, as_plain(to_attributes(columns, len(messages))), strict=True)) == messages


@given(batches, st.integers(0, 500), st.integers(1, 255))
def test_a_changed_payload_fails_its_checksum_and_if_that_is_redone_it_is_refused_or_readable(messages, place, mask):
    columns_bytes, data = pack(messages)
    changed = bytearray(data)
    changed[place % len(data)] ^= mask
    with pytest.raises(ProtocolError, match="checksum"):
        check_payload(memoryview(changed), len(messages), columns_bytes, checksum(data))
    with suppress(ProtocolError):
        bodies, columns = check_payload(memoryview(changed), len(messages), columns_bytes, checksum(bytes(changed)))
        assert [type(body) for body in bodies] == [bytes] * len(messages)
        for row in as_plain(to_attributes(columns, len(messages))):
            make_attributes(*row)


def test_the_shard_hash_never_changes():
    # The first is the check value of CRC-32C, and the next two are from RFC 3720, B.4.
    answers = {"123456789": 0xE3069283, "\0" * 32: 0x8A9136AA, "".join(map(chr, range(32))): 0x46DD794E, "": 0}
    for key, crc in answers.items():
        assert [queue_for_key(key, queues) for queues in (1, 4, 7, 1024)] == [0, crc % 4, crc % 7, crc % 1024]
    assert queue_for_key("é", 1024) == checksum(b"\xc3\xa9") % 1024
