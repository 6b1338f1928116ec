"""The log's bytes: one stream, split into preallocated files of equal size. Records may span files."""

import errno
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.limits import MIB
from mqcluster.storage.disk import Disk, File
from mqcluster.storage.records import Entry, LogDamaged, parse_entries, record_size

SEGMENT_BYTES = 64 * MIB
SPARE_FILE = "spare"  # a freed segment, wiped to zeros
FRESH_FILE = "fresh"  # a new segment that is allocated ahead. It is of use once it has its full size
_NAME = re.compile(r"[0-9a-f]{16}\.log")


class FileSpan(NamedTuple):
    """The part of a range of the log that lies in one file."""

    file_start: int  # the address of the file's first byte
    offset: int  # in the file
    size_bytes: int


class Records(NamedTuple):
    """Whole records that follow each other in the log, and have passed their checksums."""

    entries: list[Entry]
    data: memoryview


class Segments:
    """The log's files, read and written by address. Any thread may read, and one at a time may write."""

    def __init__(self, disk: Disk, segment_bytes: int = SEGMENT_BYTES) -> None:
        self.disk = disk
        self.segment_bytes = segment_bytes
        self._file: File | None = None
        self._file_start = -1
        self._unsynced = False

    def starts(self) -> list[int]:
        """Return the address at which each file starts, in order."""
        return [int(name[:16], 16) for name in self.disk.names() if _NAME.fullmatch(name)]

    def is_whole(self, address: int) -> bool:
        """Tell whether the file that holds `address` is there, at its full size."""
        try:
            with self.disk.open(segment_name(address - address % self.segment_bytes)) as file:
                return file.size() >= self.segment_bytes
        except FileNotFoundError:
            return False

    def allocated_bytes(self, start: int) -> int:
        """Return how much of the disk the file that starts at an address takes."""
        try:
            with self.disk.open(segment_name(start)) as file:
                return min(file.allocated_bytes(), self.segment_bytes)
        except FileNotFoundError:
            return 0

    def read(self, address: int, size_bytes: int) -> bytes:
        """Read unchecked bytes: fewer than asked where a file is missing, short or unreadable."""
        pieces = []
        for start, offset, length in self.spans(address, size_bytes):
            try:
                with self.disk.open(segment_name(start)) as file:
                    pieces.append(file.read(offset, length))
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.EIO):
                    raise
                break
            if len(pieces[-1]) < length:
                break
        return b"".join(pieces)

    def read_entries(self, address: int, end: int, about_bytes: int) -> Records:
        """Read and check whole records from `address`: at least one, and none past `end`."""
        data = self.read(address, min(about_bytes, end - address))
        if len(data) < record_size(data) <= end - address:
            data = self.read(address, record_size(data))
        entries = list(parse_entries(data, address))
        if not entries:
            raise LogDamaged(address)
        return Records(entries, memoryview(data)[: entries[-1].end - address])

    def scan(self, address: int, end: int) -> Iterator[Entry]:
        while address < end:
            entries, _ = self.read_entries(address, end, MIB)
            yield from entries
            address = entries[-1].end

    def ready_bytes(self) -> int:
        """Return how much of the next segment is allocated already."""
        return max(self._size_of(SPARE_FILE), self._size_of(FRESH_FILE))

    def spare_bytes(self) -> int:
        """Return all the space that is allocated for segments to come."""
        return self._size_of(SPARE_FILE) + self._size_of(FRESH_FILE)

    def _size_of(self, name: str) -> int:
        """It is asked many times a second, so it does not list the folder."""
        try:
            with self.disk.open(name) as file:
                return file.size()
        except FileNotFoundError:
            return 0

    def needs_new_file(self, address: int, size_bytes: int) -> bool:
        return (address - 1) // self.segment_bytes != (address + size_bytes - 1) // self.segment_bytes

    def write(self, address: int, data: Buffer, *, cached: bool = True) -> None:
        offset = address - self._file_start
        if self._file is not None and 0 <= offset <= self.segment_bytes - len(data):
            self._file.write(offset, data, cached=cached)
            self._unsynced = True
            return
        view = memoryview(data)
        for start, offset, length in self.spans(address, len(view)):
            self._open(start).write(offset, view[:length], cached=cached)
            self._unsynced = True
            view = view[length:]

    def sync(self) -> None:
        if self._file is not None and self._unsynced:
            self._file.sync()
            self._unsynced = False

    def sync_range(self, address: int, end: int) -> None:
        """Sync what an earlier process wrote. What it failed to sync needs `rewriting` first."""
        for span in self.spans(address, end - address):
            self._open(span.file_start).sync()
        self.disk.sync()

    def uncache(self, address: int, end: int) -> None:
        for span in self.spans(address, end - address):
            with self.disk.open(segment_name(span.file_start)) as file:
                file.uncache()

    def erase_from(self, address: int) -> None:
        """Durably turn everything from `address` on into zeros."""
        self.close()
        for start in reversed(self.starts()):
            if start >= address:
                self.disk.remove(segment_name(start))
        self.disk.sync()
        if offset := address % self.segment_bytes:
            file = self._open(address - offset)
            file.truncate(offset)
            file.allocate(self.segment_bytes)
            file.sync()

    def close(self) -> None:
        file = self._file
        self._file = None
        if file is not None:
            file.close()

    def _open(self, start: int) -> File:
        if self._file is None or start != self._file_start:
            self.sync()
            self.close()
            self._take_spare(start)
            self._file = self.disk.open(segment_name(start), writable=True)
            self._file_start = start
            if self._file.size() < self.segment_bytes:
                self._file.allocate(self.segment_bytes)
                self._file.sync()
                self.disk.sync()
        return self._file

    def _take_spare(self, start: int) -> None:
        """Rename the spare, or else the fresh file, to be the file at `start`, unless there is such a file."""
        with suppress(FileNotFoundError):
            self.disk.open(segment_name(start)).close()
            return
        for name in (SPARE_FILE, FRESH_FILE):
            if self._size_of(name) == self.segment_bytes:
                self.disk.rename(name, segment_name(start))
                self.disk.sync()
                return

    def spans(self, address: int, size_bytes: int) -> Iterator[FileSpan]:
        """Split a range of the log among the files that it touches."""
        end = address + size_bytes
        while address < end:
            offset = address % self.segment_bytes
            length = min(end - address, self.segment_bytes - offset)
            yield FileSpan(address - offset, offset, length)
            address += length


def segment_name(start: int) -> str:
    return f"{start:016x}.log"
