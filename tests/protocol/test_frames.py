"""Frames and CBOR, through bytes."""

import struct
from contextlib import suppress
from itertools import accumulate, pairwise
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mqcluster.protocol.codec import decode, encode
from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.net.frames import MAX_FRAME_BYTES, MAX_HEAD_BYTES, PREAMBLE, FrameDecoder, frame_prefix
from mqcluster.protocol.util.buffer_reserve import RESERVE
from mqcluster.protocol.util.buffers import HUGE_BYTES, join_buffers

scalars = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.text(max_size=8) | st.binary(max_size=8)
heads = st.lists(scalars | st.lists(scalars, max_size=3).map(tuple), max_size=4).map(tuple)
frame_lists = st.lists(st.tuples(heads, st.binary(max_size=40)), max_size=5)
cuts = st.lists(st.integers(1, 300))


def pack(head, blob):
    return frame_prefix(head, len(blob)) + blob


def stream_of(frames):
    return PREAMBLE + b"".join(pack(*frame) for frame in frames)


def feed(data, cuts=()):
    decoder = FrameDecoder()
    for start, stop in pairwise(sorted({0, len(data), *(cut for cut in cuts if cut < len(data))})):
        decoder.feed(data[start:stop])
    return decoder


@given(frame_lists, cuts | st.just(range(1000)))
def test_frames_arrive_whole_however_the_bytes_are_cut(frames, cuts):
    decoder = feed(stream_of(frames), cuts)
    assert list(decoder.frames) == frames
    assert not decoder.inside_frame


@pytest.mark.parametrize("piece_bytes", [16_384, 1_000_003])
@pytest.mark.parametrize("in_bulk", [False, True])
def test_huge_frames_arrive_whole_among_small_ones(piece_bytes, in_bulk):
    huge = Random(0).randbytes(HUGE_BYTES + 1)
    frames = [((1,), b"before"), ((2,), huge), ((3,), huge[::-1]), ((4,), b"after")]
    data = stream_of(frames)
    decoder = FrameDecoder()
    decoder.limit_bytes = MAX_FRAME_BYTES
    for number, start in enumerate(range(0, len(data), piece_bytes)):
        piece = data[start : start + piece_bytes]
        if in_bulk and number % 3 and len(piece) < decoder.missing_bytes:  # as TLS does
            decoder.feed_inside([piece])
        else:
            decoder.feed(piece)
        assert decoder.inside_frame == (start + piece_bytes < len(data))
    assert [(head, bytes(blob)) for head, blob in decoder.frames] == frames


@pytest.mark.parametrize("size_bytes", [0, HUGE_BYTES])
def test_joined_buffers_are_a_writable_copy(size_bytes):
    body = Random(0).randbytes(size_bytes)
    joined = join_buffers([b"a", memoryview(body), bytearray(b"z")])
    joined[:1] = b"b"
    assert bytes(joined) == b"b" + body + b"z"


@given(frame_lists, cuts, st.data())
def test_a_cut_off_stream_gives_only_its_whole_frames_and_is_noticed(frames, cuts, data):
    ends = list(accumulate((len(pack(*frame)) for frame in frames), initial=len(PREAMBLE)))
    size_bytes = data.draw(st.integers(1, ends[-1]))
    decoder = feed(stream_of(frames)[:size_bytes], cuts)
    assert list(decoder.frames) == frames[: sum(end <= size_bytes for end in ends[1:])]
    assert decoder.inside_frame == (size_bytes not in ends)


@given(frame_lists, cuts, st.integers(0, 200), st.binary(min_size=1, max_size=12))
def test_a_garbled_stream_gives_frames_or_a_protocol_error(frames, cuts, place, garbage):
    data = stream_of(frames)
    place %= len(data)
    with suppress(ProtocolError):
        decoder = feed(data[:place] + garbage + data[place + len(garbage) :], cuts)
        assert all(type(head) is tuple for head, _ in decoder.frames)


@pytest.mark.parametrize("tail", [b"", b"\0" * 9, b"\xff" * 9, b"\x7f\xff\xff\xff\xff\xff\xff\xff"])
def test_any_start_of_cbor_gives_a_value_or_a_protocol_error(tail):
    refused = 0
    for start in range(0, 65536, 3):
        try:
            decode(start.to_bytes(2) + tail)
        except ProtocolError:
            refused += 1
    assert refused > 1000


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(encode(2**64), id="bignum"),
        pytest.param(b"\xd8\x23\x61a", id="regular expression"),
        pytest.param(b"\xd8\x1c\x81\xd8\x1d\x00", id="cycle"),
        pytest.param(b"\xd9\xd9\xf7\x00", id="self-description"),
        pytest.param(b"\xd9\x12\x34\x00", id="unknown tag"),
        pytest.param(b"\x81" * 100_000 + b"\0", id="deep"),
        pytest.param(b"\x9b" + b"\x7f" * 8, id="endless array"),
        pytest.param(b"\x5b" + b"\x7f" * 8, id="endless bytes"),
        pytest.param(b"\x63\xed\xa0\x80", id="surrogate"),
    ],
)
def test_only_plain_cbor_is_decoded(data):
    with pytest.raises(ProtocolError, match="malformed CBOR"):
        decode(data)


@pytest.mark.parametrize(("head_bytes", "blob_bytes"), [(MAX_HEAD_BYTES + 1, 0), (1, MAX_FRAME_BYTES), (0, 2**32 - 1)])
def test_an_oversized_frame_is_refused_by_its_lengths_alone(head_bytes, blob_bytes):
    decoder = feed(PREAMBLE)
    decoder.limit_bytes = MAX_FRAME_BYTES
    with pytest.raises(ProtocolError, match="over the limit"):
        decoder.feed(struct.pack("<II", head_bytes, blob_bytes))


def test_the_wire_format_is_fixed():
    assert stream_of([((1, "a"), b"xy")]) == b"MQCL\2\0\0\0" + b"\4\0\0\0\2\0\0\0" + b"\x82\1\x61a" + b"xy"


@pytest.mark.parametrize("spare_bytes", [-1, 5000])
def test_a_reserve_of_another_size_changes_neither_a_frame_nor_a_join(spare_bytes):
    huge = Random(0).randbytes(HUGE_BYTES + 1)
    RESERVE.fill(len(huge) + spare_bytes)
    assert join_buffers([huge[:5], huge[5:]]) == huge
    decoder = FrameDecoder()
    decoder.limit_bytes = 2 * HUGE_BYTES
    stream = PREAMBLE + frame_prefix((1,), len(huge)) + huge
    if RESERVE.is_filling:
        RESERVE._thread.join()
    RESERVE.fill(len(huge) + spare_bytes)
    for start in range(0, len(stream), 2**20):
        decoder.feed(stream[start : start + 2**20])
    assert list(decoder.frames) == [((1,), huge)] and not decoder.inside_frame
