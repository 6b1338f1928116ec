"""Long CBOR arrays, decoded a chunk at a time.

The decoder keeps every other thread waiting until it returns, and the largest batch would take it most of a second.
A chunk takes about a millisecond.
"""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby
from typing import Any, NamedTuple, overload

import trio

from mqcluster.protocol.codec import decode, decode_prefix, encode
from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.limits import KIB

_CHUNK_BYTES = 32 * KIB
_WINDOW_BYTES = 2 * _CHUNK_BYTES  # the most that is decoded at once, unless one item is larger
_FIRST_CHUNK_ITEMS = 64
_MOST_CHUNK_ITEMS = 4096

# An array's first byte is this plus its length, or plus a code for how many bytes the length follows in.
_ARRAY = 0x80
_LONGEST_SHORT_ARRAY = 23
_LENGTH_BYTES = {24: 1, 25: 2, 26: 4, 27: 8}


class Chunks(NamedTuple):
    """Where an array's chunks start. Each list ends with where one more would."""

    first_indexes: list[int]
    first_bytes: list[int]


class ArrayHead(NamedTuple):
    """What the first bytes of an array say."""

    items: int
    end: int  # where its first item starts


def read_array_head(data: memoryview, start: int) -> ArrayHead:
    code = data[start] - _ARRAY if start < len(data) else -1
    if 0 <= code <= _LONGEST_SHORT_ARRAY:
        return ArrayHead(code, start + 1)
    if code not in _LENGTH_BYTES:
        raise ProtocolError("a batch lacks an array that states its length")
    end = start + 1 + _LENGTH_BYTES[code]
    return ArrayHead(int.from_bytes(data[start + 1 : end]), end)


def array_head(items: int) -> bytes:
    """CBOR writes an array's length as it writes a number, but for the first three bits."""
    number = encode(items)
    return bytes([_ARRAY + number[0]]) + number[1:]


def find_chunks(data: memoryview, start: int, inspect: Callable[[tuple[Any, ...]], None]) -> Chunks:
    """Decode the array at `start`, and pass each chunk's items to `inspect`."""
    items, position = read_array_head(data, start)
    chunks = Chunks([0], [position])
    count = _FIRST_CHUNK_ITEMS
    window_bytes = _WINDOW_BYTES
    while left := items - chunks.first_indexes[-1]:
        _let_other_threads_run()
        count = min(count, left)
        head = array_head(count)
        if (decoded := decode_prefix(head + data[position : position + window_bytes])) is not None:
            values, used_bytes = decoded
            inspect(values)
            position += used_bytes - len(head)
            chunks.first_indexes.append(chunks.first_indexes[-1] + count)
            chunks.first_bytes.append(position)
            count = max(1, min(count * _CHUNK_BYTES // used_bytes, _MOST_CHUNK_ITEMS))
            window_bytes = _WINDOW_BYTES
        elif position + window_bytes >= len(data):
            raise ProtocolError("malformed CBOR: an array is cut short")
        elif count > 1:
            count = max(1, count // 4)
        else:
            window_bytes *= 4
    return chunks


class ChunkedArray(Sequence[Any]):
    """An array that is decoded where it is read. A slice of it decodes nothing either. Threads may share one."""

    def __init__(self, data: memoryview, chunks: Chunks, indexes: range | None = None) -> None:
        self._data = data
        self._chunks = chunks
        self._indexes = range(chunks.first_indexes[-1]) if indexes is None else indexes
        self._last_read: tuple[int, tuple[Any, ...]] = (-1, ())  # a chunk's number, and its items

    def __len__(self) -> int:
        return len(self._indexes)

    @overload
    def __getitem__(self, index: int) -> Any: ...
    @overload
    def __getitem__(self, index: slice) -> "ChunkedArray": ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            assert index.step is None
            return ChunkedArray(self._data, self._chunks, self._indexes[index])
        index = self._indexes[index]
        number = self._chunk_of(index)
        return self._items(number)[index - self._chunks.first_indexes[number]]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._parts())

    def encode_selection(self, indexes: Sequence[int]) -> bytes:
        """Return the CBOR of an array of some of the items. A chunk that is taken whole is only copied."""
        parts: list[bytes | memoryview] = [array_head(len(indexes))]
        for number, run in groupby(map(self._indexes.__getitem__, indexes), self._chunk_of):
            wanted = list(run)
            first, end = self._chunks.first_indexes[number : number + 2]
            if len(wanted) == end - first and wanted == list(range(first, end)):
                _let_other_threads_run()
                parts.append(self._bytes(number))
            else:
                items = self._items(number)
                parts.append(encode([items[index - first] for index in wanted])[len(array_head(len(wanted))) :])
        return b"".join(parts)

    def _parts(self) -> Iterable[tuple[Any, ...]]:
        start = self._indexes.start
        while start < self._indexes.stop:
            number = self._chunk_of(start)
            first, end = self._chunks.first_indexes[number : number + 2]
            yield self._items(number)[start - first : self._indexes.stop - first]
            start = end

    def _chunk_of(self, index: int) -> int:
        return bisect_right(self._chunks.first_indexes, index) - 1

    def _bytes(self, number: int) -> memoryview:
        start, end = self._chunks.first_bytes[number : number + 2]
        return self._data[start:end]

    def _items(self, number: int) -> tuple[Any, ...]:
        last_number, items = self._last_read
        if last_number != number:
            _let_other_threads_run()
            first, end = self._chunks.first_indexes[number : number + 2]
            items = decode(array_head(end - first) + self._bytes(number))
            self._last_read = (number, items)
        return items


def _let_other_threads_run() -> None:
    """Or a worker thread would make the event loop wait 5 ms for the interpreter after each of its system calls."""
    if not trio.lowlevel.in_trio_run():
        time.sleep(0)
