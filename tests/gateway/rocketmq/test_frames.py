"""The decoders, on whatever bytes come."""

import struct
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mqcluster.gateway.rocketmq.bodies import expand, split_batch
from mqcluster.gateway.rocketmq.frames import MAX_FRAME_BYTES, MAX_HEADER_BYTES, RequestDecoder, pack_frame
from mqcluster.protocol.errors import InvalidRequest, ProtocolError
from tests.gateway.rocketmq.remoting import batch_of, binary_frame, frame, json_frame

FIELDS = st.dictionaries(st.text(max_size=6), st.text(max_size=12), max_size=4)
REQUESTS = st.tuples(st.integers(0, 2**15), st.integers(-(2**31), 2**31 - 1), FIELDS, st.binary(max_size=20))
PACKERS = st.sampled_from([json_frame, binary_frame])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


def decode(data, step=None):
    decoder, step = RequestDecoder(), step or len(data) or 1
    for start in range(0, len(data), step):
        decoder.feed(data[start : start + step])
    return [(request.code, request.opaque, request.fields, request.body) for request in decoder.frames]


def check_sound_or_refused(data, step=None):
    with suppress(ProtocolError):
        for code, opaque, fields, _ in decode(data, step):
            assert type(code) is int
            pack_frame(0, opaque, 1, True, {})  # it can be answered
            "".join(fields.values()).encode()


@given(st.lists(st.tuples(PACKERS, REQUESTS), max_size=3), st.integers(1, 60))
def test_frames_are_read_however_they_are_cut(frames, step):
    assert decode(b"".join(pack(*request) for pack, request in frames), step) == [request for _, request in frames]


@given(REQUESTS, st.booleans(), st.text(max_size=9))
def test_what_is_written_can_be_read(request, binary, remark):
    code, opaque, fields, body = request
    assert decode(pack_frame(code, opaque, 1, binary, fields, body, remark)) == [request]


@settings(max_examples=400)
@given(PACKERS, REQUESTS, st.lists(st.tuples(st.integers(0, 999), st.binary(max_size=2)), min_size=1, max_size=3))
def test_a_damaged_frame_is_refused_or_is_a_sound_request(pack, request, damage):
    data = bytearray(pack(*request))
    for place, replacement in damage:
        data[place % len(data) : place % len(data) + 1] = replacement
    check_sound_or_refused(bytes(data) * 2, 7)


@given(st.binary(max_size=60), st.integers(0, 2))
def test_any_header_is_refused_or_is_a_sound_request(header, form):
    check_sound_or_refused(frame(header, b"", form))


@given(JSON | st.just(10), JSON | st.just(1), JSON | st.dictionaries(st.text(max_size=1), JSON, max_size=2))
def test_json_of_the_wrong_types_is_refused_or_is_a_sound_request(code, opaque, fields):
    check_sound_or_refused(json_frame(code, opaque, fields))


@pytest.mark.parametrize(
    "data",
    [
        struct.pack(">II", MAX_FRAME_BYTES + 1, 2),
        struct.pack(">II", MAX_FRAME_BYTES, MAX_HEADER_BYTES + 1),
        struct.pack(">II", 0, 0),
        struct.pack(">II", 10, 7),
        b"GET / HTTP/1.1\r\n",
        frame(b"[" * 100_000),
        frame(b'{"code":' + b"9" * 10_000 + b"}"),
    ],
    ids=["frame", "header", "empty", "overlong-header", "http", "nested", "digits"],
)
def test_what_is_past_a_limit_is_refused_without_waiting_for_more(data):
    with pytest.raises(ProtocolError):
        decode(data)


@given(st.lists(st.binary(max_size=9), min_size=1, max_size=4), st.integers(1, 21))
def test_a_batch_is_read_whole_or_refused(bodies, cut):
    assert [body for _, body, _ in split_batch(batch_of(*bodies))] == bodies
    with pytest.raises(InvalidRequest, match="malformed"):
        list(split_batch(batch_of(*bodies)[:-cut]))


@given(st.sampled_from([b"", b"\x78\x9c", b"\x04\x22\x4d\x18", b"\x28\xb5\x2f\xfd"]), st.binary(), st.integers(0, 3))
def test_any_compressed_body_is_refused_or_within_the_limit(start, rest, method):
    with suppress(InvalidRequest):
        assert len(expand(start + rest, 1 | method << 8, 100)) <= 100
