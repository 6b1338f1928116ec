"""How a broker reads a batch: checking a producer's, and taking messages out of a stored one.

A large batch is decoded in chunks (see `chunked_arrays`).
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import chain
from types import NoneType
from typing import Any, NamedTuple

from mqcluster.protocol.batch import (
    ITEM_BYTES,
    NO_COLUMNS,
    Column,
    Columns,
    Origin,
    Payload,
    unpack_bodies,
    unpack_columns,
)
from mqcluster.protocol.chunked_arrays import ChunkedArray, Chunks, array_head, find_chunks, read_array_head
from mqcluster.protocol.codec import Buffer, checksum, decode, encode
from mqcluster.protocol.compression import expand, expanded_size
from mqcluster.protocol.errors import LimitExceeded, ProtocolError
from mqcluster.protocol.limits import (
    KIB,
    MAX_ATTRIBUTE_BYTES,
    MAX_BATCH_MESSAGES,
    MIB,
)

# Decoding either of these takes a few milliseconds.
_LARGE_COLUMNS_BYTES = 128 * KIB
_LARGE_BYTES = 2 * MIB
_NULL = encode(None)
# An array of one byte string starts with one of these, and then has the string's length in so many bytes.
_LONE_BODY_LENGTH_BYTES = {b"\x81\x58": 1, b"\x81\x59": 2}


def is_large(size_bytes: int, columns_bytes: int) -> bool:
    """Tell whether a batch is decoded in chunks. That is work for a thread."""
    return columns_bytes > _LARGE_COLUMNS_BYTES or size_bytes > _LARGE_BYTES


class BatchChunks(NamedTuple):
    """Where the chunks of a large batch lie."""

    columns: list[Chunks | None]
    bodies: Chunks  # after they are expanded


# Called with a column's name and some of its values.
_Inspect = Callable[[str, Sequence[Any]], None]


def _find_column_chunks(packed: memoryview, inspect: _Inspect) -> list[Chunks | None]:
    found: list[Chunks | None] = [None] * len(NO_COLUMNS)
    if packed:
        count, start = read_array_head(packed, 0)
        if count != len(NO_COLUMNS):
            raise _malformed_columns()
        for number, name in enumerate(Columns._fields):
            if packed[start : start + len(_NULL)] == _NULL:
                start += len(_NULL)
            else:
                chunks = found[number] = find_chunks(packed, start, partial(inspect, name))
                start = chunks.first_bytes[-1]
    return found


def _chunked_columns(packed: memoryview, found: list[Chunks | None]) -> Columns:
    return Columns._make(None if chunks is None else ChunkedArray(packed, chunks) for chunks in found)


def _ignore(*_: object) -> None:
    pass


class Unpacked:
    """A stored batch, decoded so that some of its messages can be made into another.

    Unpacking a large one takes long, unless its `chunks` are given. After that, only what is read is decoded.
    """

    def __init__(self, payload: Buffer, columns_bytes: int, first_id: int, chunks: BatchChunks | None = None) -> None:
        self.payload = payload
        self.columns_bytes = columns_bytes
        self.chunks = chunks  # None unless it is large
        self._first_id = first_id
        if is_large(expanded_size(payload, columns_bytes), columns_bytes):
            packed = memoryview(payload)[:columns_bytes]
            bodies = memoryview(expand(memoryview(payload)[columns_bytes:]))
            self.chunks = chunks or BatchChunks(_find_column_chunks(packed, _ignore), find_chunks(bodies, 0, _ignore))
            self.columns = _chunked_columns(packed, self.chunks.columns)
            self.bodies = ChunkedArray(bodies, self.chunks.bodies)
        else:
            self.columns = unpack_columns(payload, columns_bytes)

    @cached_property
    def bodies(self) -> Sequence[bytes]:
        return unpack_bodies(self.payload, self.columns_bytes)

    def id_of(self, index: int) -> int:
        return self._first_id + index if self.columns.ids is None else self.columns.ids[index]

    def select(self, indexes: Sequence[int], origins: Sequence[Origin] | None = None) -> Payload:
        """Pack some of the messages as a batch of their own, in which they keep their ids."""
        encoded = self._encode_columns(indexes)
        if not self.columns.ids:
            encoded["ids"] = encode([self._first_id + index for index in indexes])
        if origins:
            encoded["origins"] = encode(origins)
        return self._pack(encoded, indexes)

    def reduce_to(self, indexes: Sequence[int]) -> Payload:
        """Pack some of a producer's messages as if it had sent only those."""
        return self._pack(self._encode_columns(indexes) if self.columns_bytes else {}, indexes)

    def _encode_columns(self, indexes: Sequence[int]) -> dict[str, bytes]:
        return {name: _encode_selection(column, indexes) for name, column in self.columns._asdict().items()}

    def _pack(self, columns: dict[str, bytes], indexes: Sequence[int]) -> Payload:
        packed = b"".join((array_head(len(columns)), *columns.values())) if columns else b""
        return Payload(len(packed), packed + _encode_selection(self.bodies, indexes))


def _encode_selection(column: Column, indexes: Sequence[int]) -> bytes:
    if type(column) is ChunkedArray:
        return column.encode_selection(indexes)
    return encode(list(map(column.__getitem__, indexes))) if column else _NULL


def check_payload(payload: Buffer, count: int, columns_bytes: int, crc: int) -> tuple[Sequence[bytes], Columns]:
    """Decode a producer's payload, refusing one that a consumer could not read.

    The per-message loops all run in C.
    """
    if checksum(payload) != crc:
        raise ProtocolError("a batch does not match its checksum")
    if count == 1 and not columns_bytes and (body := _lone_short_body(payload)) is not None:
        return (body,), NO_COLUMNS
    if not 0 < count <= MAX_BATCH_MESSAGES:
        raise LimitExceeded(
            f"a batch of {count:,} messages is outside the limit of 1 to {MAX_BATCH_MESSAGES:,}. Send several batches."
        )
    if len(payload) < count:
        raise ProtocolError("a batch has fewer bytes than messages, so their ids would be those of the next")
    if columns_bytes > count * (ITEM_BYTES + 2) * MAX_ATTRIBUTE_BYTES:
        raise LimitExceeded(
            f"tags, keys and properties are over the limit of {MAX_ATTRIBUTE_BYTES // KIB} KiB. "
            "Move large values into the body."
        )
    if columns_bytes > _LARGE_COLUMNS_BYTES:  # bodies alone are quick, however large
        bodies, columns = _check_in_chunks(memoryview(payload), columns_bytes)
    else:
        encoded_bodies = expand(payload[columns_bytes:])
        bodies = decode(encoded_bodies)
        _check_bodies(bodies)
        columns = _check_columns(decode(payload[:columns_bytes])) if columns_bytes else NO_COLUMNS
        if is_large(columns_bytes + len(encoded_bodies), columns_bytes):
            # It will be read in chunks, so each of its arrays must state its length.
            read_array_head(memoryview(encoded_bodies), 0)
            _find_column_chunks(memoryview(payload)[:columns_bytes], _ignore)
    if len(bodies) != count:
        raise ProtocolError(f"a batch's bodies are not {count} byte strings")
    if columns_bytes and any(column is not None and len(column) != count for column in columns):
        raise _malformed_columns()
    return bodies, columns


def _lone_short_body(payload: Buffer) -> bytes | None:
    """Read the commonest payload, an array of one byte string, without the cost of starting the decoder."""
    length_bytes = _LONE_BODY_LENGTH_BYTES.get(bytes(payload[:2]))
    if length_bytes is None:
        return None
    start = 2 + length_bytes
    return bytes(payload[start:]) if int.from_bytes(payload[2:start]) == len(payload) - start else None


def _check_in_chunks(payload: memoryview, columns_bytes: int) -> tuple[Sequence[bytes], Columns]:
    packed = payload[:columns_bytes]
    bodies = memoryview(expand(payload[columns_bytes:]))
    columns = _chunked_columns(packed, _find_column_chunks(packed, _check_column))
    return ChunkedArray(bodies, find_chunks(bodies, 0, _check_bodies)), columns


def _check_bodies(bodies: Any) -> None:
    if type(bodies) is not tuple or not _all_of(bodies, bytes):
        raise ProtocolError("a batch's bodies are not byte strings")


def _check_columns(raw: Any) -> Columns:
    if type(raw) is not tuple or len(raw) != len(NO_COLUMNS):
        raise _malformed_columns()
    for name, column in zip(Columns._fields, raw, strict=True):
        if column is not None:
            _check_column(name, column)
    return Columns(*raw)


def _check_column(name: str, values: Any) -> None:
    if type(values) is not tuple or not _is_well_formed(name, values):
        raise _malformed_columns()


def _malformed_columns() -> ProtocolError:
    return ProtocolError("a batch's attribute columns are malformed")


_FrozenMap = type(decode(encode({})))


def _all_of(values: Iterable[Any], *types: type) -> bool:
    return set(map(type, values)).issubset(types)


def _is_well_formed(name: str, values: tuple[Any, ...]) -> bool:
    match name:
        case "tags" | "shard_keys":
            return _all_of(values, str, NoneType)
        case "keys":
            return _all_of(values, tuple, NoneType) and _all_of(chain.from_iterable(filter(None, values)), str)
        case "properties":
            pairs = chain.from_iterable(each.items() for each in filter(None, values))
            return _all_of(values, _FrozenMap, NoneType) and _all_of(chain.from_iterable(pairs), str)
        case "dues":
            return _all_of(values, int)
    return False  # only a broker writes the others
