"""How a batch with many due times lies in the log, so that a release reads only the messages that are due.

First come the due times in sending order, for cancelling by id. Then come the messages in order of due
time, each with its own checksum.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from mqcluster.protocol.batch import NO_ATTRIBUTES, Attributes, Columns, to_attributes
from mqcluster.protocol.codec import Buffer, checksum, decode, encode
from mqcluster.protocol.limits import KIB
from mqcluster.protocol.schema import Struct
from mqcluster.scheduler.state.delays import DelayedBatch
from mqcluster.storage.queues import read_extents
from mqcluster.storage.records import LogDamaged
from mqcluster.storage.segments import Segments

DUE = struct.Struct("<q")
_HEADER = struct.Struct("<IIqI")  # crc of the rest, size with this header, due time, place in sending order
_AFTER_CRC = struct.Struct("<IqI")
_CRC = struct.Struct("<I")
_CBOR_PAIR = 0x82
_FIRST_READ_BYTES = 2 * KIB
_LONGEST_READ_BYTES = 128 * KIB


class SortedBatch(NamedTuple):
    """A batch in this layout, with what the schedule needs to know of it."""

    data: bytes
    dues_crc: int
    first_due_ms: int
    first_index: int


class SortedMessage(Struct):
    """One message of a sorted batch, as it is read back."""

    due_ms: int
    id: int
    cursor: int  # where it starts in the batch
    encoded: bytes  # the CBOR of its body, or of its body and attributes


def pack_sorted_batch(bodies: Sequence[bytes], columns: Columns, dues_ms: Sequence[int]) -> SortedBatch:
    count = len(bodies)
    dues = struct.pack(f"<{count}q", *dues_ms)
    order = sorted(range(count), key=dues_ms.__getitem__)
    plain = not any(columns[:4])
    # A large batch's bodies are decoded where they are read, which is slow in any order but their own.
    rows: list[Any] = list(bodies) if plain else list(zip(bodies, to_attributes(columns, count), strict=True))
    parts = [dues]
    for place in order:
        parts += _pack_message(dues_ms[place], place, encode(rows[place]))
    return SortedBatch(b"".join(parts), checksum(dues), dues_ms[order[0]], order[0])


def has_attributes(data: Buffer, count: int) -> bool:
    """Tell by a batch's first row, since they are all bodies or all pairs."""
    return data[count * DUE.size + _HEADER.size] == _CBOR_PAIR


def unpack_sorted_batch(data: Buffer, count: int) -> tuple[list[int], list[int], list[bytes], list[Attributes]]:
    """Return the places, due times, bodies and attributes in a batch whose record has been checked."""
    places = []
    dues_ms = []
    encoded = []
    start = count * DUE.size
    while start < len(data):
        _, size_bytes, due_ms, place = _HEADER.unpack_from(data, start)
        places.append(place)
        dues_ms.append(due_ms)
        encoded.append(data[start + _HEADER.size : start + size_bytes])
        start += size_bytes
    return places, dues_ms, *decode_rows(encoded)


def decode_rows(encoded: Iterable[Buffer]) -> tuple[list[bytes], list[Attributes]]:
    rows = decode(b"".join((b"\x9f", *encoded, b"\xff")))  # as one CBOR array of indefinite length
    bodies = [row if type(row) is bytes else row[0] for row in rows]
    return bodies, [NO_ATTRIBUTES if type(row) is bytes else row[1] for row in rows]


def _pack_message(due_ms: int, place: int, row: bytes) -> tuple[bytes, bytes]:
    rest = _AFTER_CRC.pack(_HEADER.size + len(row), due_ms, place) + row
    return _CRC.pack(checksum(rest)), rest


def _read_dues(segments: Segments, delayed: DelayedBatch) -> memoryview:
    return read_extents(segments, [delayed.extent._replace(size_bytes=delayed.messages * DUE.size)])[0]


def read_all_dues(segments: Segments, delayed: DelayedBatch) -> Sequence[int]:
    """Return the due times of a sorted batch in sending order, with those of the released messages."""
    return struct.unpack(f"<{delayed.messages}q", _read_dues(segments, delayed))


def rest_of_sorted_batch(segments: Segments, delayed: DelayedBatch) -> bytes:
    """Return a sorted batch without the messages that have been released."""
    parts = [bytes(_read_dues(segments, delayed))]
    for message in read_sorted_batch(segments, delayed):
        parts += _pack_message(message.due_ms, message.id - delayed.first_id, message.encoded)
    return b"".join(parts)


def read_due(segments: Segments, delayed: DelayedBatch, message_id: int) -> int:
    if delayed.cursor is None:
        return delayed.head_due_ms
    due_ms: int = DUE.unpack_from(_read_dues(segments, delayed), (message_id - delayed.first_id) * DUE.size)[0]
    return due_ms


def read_sorted_batch(segments: Segments, delayed: DelayedBatch) -> Iterator[SortedMessage]:
    """Yield the messages that have not been released."""
    assert delayed.cursor is not None
    cursor = delayed.cursor
    read_bytes = _FIRST_READ_BYTES
    while cursor < delayed.size_bytes:
        wanted_bytes = min(read_bytes, delayed.size_bytes - cursor)
        data = segments.read(delayed.address + cursor - delayed.dropped_bytes, wanted_bytes)
        if len(data) < max(wanted_bytes, _HEADER.size):
            raise LogDamaged(delayed.record_address)
        read_bytes = min(read_bytes * 4, _LONGEST_READ_BYTES)
        start = 0
        while start + _HEADER.size <= wanted_bytes:
            crc, size_bytes, due_ms, place = _HEADER.unpack_from(data, start)
            end = start + size_bytes
            if not _HEADER.size < size_bytes <= delayed.size_bytes - cursor:
                raise LogDamaged(delayed.record_address)
            if end > wanted_bytes:
                read_bytes = max(read_bytes, size_bytes)
                break
            if checksum(data[start + _CRC.size : end]) != crc:
                raise LogDamaged(delayed.record_address)
            yield SortedMessage(due_ms, delayed.first_id + place, cursor, data[start + _HEADER.size : end])
            start = end
            cursor = cursor + size_bytes
