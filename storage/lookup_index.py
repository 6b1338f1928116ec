"""The files of the look-up index. Each tells, for one span of the log, which records hold a term.

A term is a 32-bit hash, so a table may name a record too many, but never one too few. Its entries are dealt into
buckets and never sorted, since a search reads just one bucket. Nothing here is synced: the checksums cover the
group and the span, and a file that fails them is made again from the log.
"""

import errno
import re
import struct
from array import array
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import accumulate
from typing import Final, NamedTuple

from mqcluster.protocol.codec import checksum
from mqcluster.storage.disk import Disk, File

# The families of terms. Each has its own buckets, so a search for an id reads none of the many keys.
KEYS: Final = 0
EVENTS: Final = 1

Term = tuple[int, int]  # (family, hash)

_VERSION = 2  # raise it whenever more is indexed, and every file is made again
_BUCKETS = 256
_ENTRY_BYTES = 8  # the hash, and then the record's distance from the start of the span
_WORD = struct.Struct("<I")
_ROW = struct.Struct("<III")  # where a bucket starts, its checksum, and where the next one starts
_HEAD_BYTES = (4 * _BUCKETS + 2) * _WORD.size
_DRAFT_FILE = "index.draft"
_NAME = re.compile(r"([0-9a-f]{16})-([0-9a-f]{16})\.index")


class Span(NamedTuple):
    """A range of addresses in the log."""

    start: int
    end: int

    @property
    def file_name(self) -> str:
        return f"{self.start:016x}-{self.end:016x}.index"


class TableDamaged(Exception):
    """An index file cannot be read, or fails its checksums."""

    def __init__(self, span: Span) -> None:
        super().__init__(f"the index file {span.file_name} is damaged")
        self.span = span


class Table:
    """A table in memory, which grows at its end."""

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self.entries = 0
        self.families: frozenset[int] = frozenset()
        self.buckets = [array("Q") for _ in range(2 * _BUCKETS)]

    def add(self, address: int, family: int, hashes: Collection[int]) -> None:
        buckets = self.buckets[family * _BUCKETS : (family + 1) * _BUCKETS]
        high = (address - self.start) << 32
        for value in hashes:
            buckets[value & 255].append(high + value)
        self.entries += len(hashes)
        self.families |= {family}

    def search(self, terms: Iterable[Term], within: Span, limit: int) -> list[tuple[Term, int]]:
        """Find the records that hold the terms. It may run on another thread, while the table grows."""
        return list(_search(lambda bucket: self.buckets[bucket].tobytes(), self.start, terms, within, limit))


class TableFiles:
    """The tables that have been saved in a data directory. Every method blocks, and may run on any thread."""

    def __init__(self, disk: Disk, group_id: str) -> None:
        self._disk = disk
        self._group_id = group_id

    def survey(self) -> dict[Span, frozenset[int] | None]:
        """Return, in order, the families that each file has terms of; or None, if it is damaged or of another group."""
        found: dict[Span, frozenset[int] | None] = {}
        for match in filter(None, map(_NAME.fullmatch, self._disk.names())):
            span = Span(int(match[1], 16), int(match[2], 16))
            found[span] = None
            with suppress(TableDamaged), self._opened(span) as (_, head):
                # Where each family's buckets start, and then where the last family's end.
                starts = [_WORD.unpack_from(head, 2 * family * _BUCKETS * _WORD.size) for family in range(3)]
                found[span] = frozenset(family for family in (KEYS, EVENTS) if starts[family] < starts[family + 1])
        return found

    def remove(self, spans: Iterable[Span]) -> None:
        for span in spans:
            self._disk.remove(span.file_name)

    def save(self, table: Table) -> Span:
        span = Span(table.start, table.end)
        self._write(table, span.file_name)
        return span

    def replace(self, table: Table) -> Span:
        """Like `save`, where a search may be reading a file of the same span."""
        span = Span(table.start, table.end)
        self._disk.remove(_DRAFT_FILE)
        self._write(table, _DRAFT_FILE)
        self._disk.rename(_DRAFT_FILE, span.file_name)
        return span

    def _write(self, table: Table, name: str) -> None:
        span = Span(table.start, table.end)
        buckets = [memoryview(bucket).cast("B") for bucket in table.buckets]
        *starts, size_bytes = accumulate(map(len, buckets), initial=_HEAD_BYTES)
        rows = [word for start, data in zip(starts, buckets, strict=True) for word in (start, checksum(data))]
        head = struct.pack(f"<{len(rows) + 1}I", *rows, size_bytes)
        try:
            with self._disk.open(name, writable=True) as file:
                file.allocate(size_bytes)
                file.write(0, b"".join([head, _WORD.pack(checksum(head, self._salt(span))), *buckets]))
        except OSError:
            self._disk.remove(name)
            raise

    def check(self, span: Span) -> None:
        """Read a whole file, and raise `TableDamaged` if it is not sound."""
        with self._opened(span) as (file, head):
            for number in range(2 * _BUCKETS):
                _read_bucket(span, file, head, number)

    def search(self, span: Span, terms: Iterable[Term], within: Span, limit: int) -> list[tuple[Term, int]]:
        with self._opened(span) as (file, head):
            return list(_search(partial(_read_bucket, span, file, head), span.start, terms, within, limit))

    def _salt(self, span: Span) -> int:
        return checksum(f"{_VERSION} {self._group_id} {span.file_name}".encode())

    @contextmanager
    def _opened(self, span: Span) -> Iterator[tuple[File, bytes]]:
        try:
            with self._disk.open(span.file_name) as file:
                head = file.read(0, _HEAD_BYTES)
                rows = head[: _HEAD_BYTES - _WORD.size]
                crc = head[_HEAD_BYTES - _WORD.size :]
                if crc != _WORD.pack(checksum(rows, self._salt(span))):
                    raise TableDamaged(span)
                yield file, head
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):  # which say nothing of the file
                raise
            raise TableDamaged(span) from None


def _read_bucket(span: Span, file: File, head: bytes, number: int) -> bytes:
    start, crc, end = _ROW.unpack_from(head, 2 * number * _WORD.size)
    data = file.read(start, end - start) if start < end else b""
    if len(data) != end - start or checksum(data) != crc:
        raise TableDamaged(span)
    return data


def _search(
    read_bucket: Callable[[int], bytes], start: int, terms: Iterable[Term], within: Span, limit: int
) -> Iterator[tuple[Term, int]]:
    """Yield for each term the addresses of its first `limit` records `within` a span, in rising order."""
    for term in terms:
        family, value = term
        if data := read_bucket(family * _BUCKETS + (value & 255)):
            entries = memoryview(data).cast("Q")
            wanted = _WORD.pack(value)
            left = limit
            place = bisect_left(entries, (within.start - start) << 32) * _ENTRY_BYTES
            stop = bisect_left(entries, (within.end - start) << 32) * _ENTRY_BYTES
            # `find` is far faster than a loop over the entries. A match that is not at an entry's start is skipped.
            while left and (place := data.find(wanted, place, stop)) >= 0:
                if place % _ENTRY_BYTES == 0:
                    yield term, start + (entries[place // _ENTRY_BYTES] >> 32)
                    left -= 1
                place += 1
