"""The only way from the commit log to the file system, so that tests can put a faulty disk in its place."""

import errno
import mmap
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Self

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.limits import KIB, MIB
from mqcluster.protocol.util.buffers import huge_page
from mqcluster.protocol.util.platforms import sync_folder
from mqcluster.storage import system_calls

# A smaller write costs less through the page cache than by a trip of its own to the device.
DIRECT_BYTES = 256 * KIB
_REWRITE_BYTES = MIB
_STAT_BLOCK_BYTES = 512


class NoSpace(OSError):
    """A file could not be allocated. Unlike a failed write or sync it has lost nothing, so it may be tried again."""


def _write_all(fd: int, offset: int, data: Buffer) -> None:
    written = os.pwrite(fd, data, offset)
    while written < len(data):
        written += os.pwrite(fd, memoryview(data)[written:], offset + written)


class DirectWriter:
    """Writes with O_DIRECT, which spares the kernel finding, zeroing and filling a page for each one written."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._fd: int | None = None
        self._refused = not system_calls.HAS_DIRECT_WRITES
        # From scattered pages a write reaches the device in hundreds of pieces, which can halve a virtual disk's rate.
        self._staging = huge_page()

    def write_pages(self, offset: int, data: memoryview) -> int:
        """Write the whole pages of `data`, and return their size: less, if the file system does not allow it."""
        done_bytes = 0
        end = len(data) - len(data) % mmap.PAGESIZE
        try:
            while done_bytes < end and not self._refused:
                if self._fd is None:
                    self._fd = os.open(self._path, os.O_WRONLY | os.O_DIRECT)
                piece = self._staging[: end - done_bytes]
                piece[:] = data[done_bytes : done_bytes + len(piece)]
                done_bytes += os.pwrite(self._fd, piece, offset + done_bytes)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._refused = True
        return done_bytes

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)


class File:
    """One open file, which is read and written by offset."""

    def __init__(self, path: str, *, writable: bool) -> None:
        self.path = path
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY, 0o600)
        self._direct: DirectWriter | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def read(self, offset: int, size_bytes: int) -> bytes:
        """Read `size_bytes`, or fewer where the file ends."""
        return os.pread(self._fd, size_bytes, offset)

    def write(self, offset: int, data: Buffer, *, cached: bool = True) -> None:
        """With `cached=False`, the whole pages of a large write go past the page cache. They still need a `sync`."""
        if not cached and len(data) >= DIRECT_BYTES:
            self._direct = self._direct or DirectWriter(self.path)
            view = memoryview(data)
            head_bytes = -offset % mmap.PAGESIZE  # up to the first page boundary
            done_bytes = head_bytes + self._direct.write_pages(offset + head_bytes, view[head_bytes:])
            _write_all(self._fd, offset, view[:head_bytes])
            offset += done_bytes
            data = view[done_bytes:]
        _write_all(self._fd, offset, data)

    def sync(self) -> None:
        system_calls.sync_data(self._fd)

    def rewrite(self, offset: int, end: int) -> None:
        """Write the pages of a range again as they read now, so that the next `sync` covers them.

        It goes past the page cache, so nothing rests on what the file system remembers of a page whose write failed.
        """
        size_bytes = self.size()
        self._direct = self._direct or DirectWriter(self.path)
        for start in range(offset - offset % mmap.PAGESIZE, min(end, size_bytes), _REWRITE_BYTES):
            wanted_bytes = min(_REWRITE_BYTES, end - start)
            try:
                data = self.read(start, wanted_bytes + -wanted_bytes % mmap.PAGESIZE)
            except OSError as error:
                if error.errno != errno.EIO:
                    raise
                continue  # whoever reads it next finds the damage
            pages = data + bytes(-len(data) % mmap.PAGESIZE)
            if self._direct.write_pages(start, memoryview(pages)) < len(pages):
                # O_DIRECT is refused. Dropping the pages first comes nearest to it.
                system_calls.uncache(self._fd, start, len(pages))
                _write_all(self._fd, start, data)
        if self.size() > size_bytes:  # the last page was filled up with zeros
            os.ftruncate(self._fd, size_bytes)

    def allocate(self, size_bytes: int) -> None:
        """Grow the file with zeros, reserving their space."""
        try:
            system_calls.allocate(self._fd, size_bytes)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise NoSpace(error.errno, error.strerror) from None
            raise

    def punch(self, offset: int, size_bytes: int) -> bool:
        """Free the whole pages of a range, which then read as zeros. Return False if the file system cannot."""
        start = offset + -offset % mmap.PAGESIZE
        end = offset + size_bytes - (offset + size_bytes) % mmap.PAGESIZE
        return start >= end or system_calls.punch_hole(self._fd, start, end - start)

    def allocated_bytes(self) -> int:
        return os.fstat(self._fd).st_blocks * _STAT_BLOCK_BYTES

    def uncache(self) -> None:
        """Drop the pages that are on disk from the page cache, and start to write out the others."""
        system_calls.uncache(self._fd)

    def truncate(self, size_bytes: int) -> None:
        os.ftruncate(self._fd, size_bytes)

    def size(self) -> int:
        return os.fstat(self._fd).st_size

    def close(self) -> None:
        if self._direct is not None:
            self._direct.close()
        os.close(self._fd)


class Disk:
    """The files of one data directory, by name."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def open(self, name: str, *, writable: bool = False) -> File:
        """Open a file. A writable one is created if it is missing; otherwise that is FileNotFoundError."""
        return File(f"{self.path}/{name}", writable=writable)

    def names(self) -> list[str]:
        return sorted(os.listdir(self.path))

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.remove(self.path / name)

    def rename(self, name: str, new_name: str) -> None:
        os.rename(self.path / name, self.path / new_name)

    def sync(self) -> None:
        """Make the creation, renaming and removal of files durable."""
        sync_folder(self.path)

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.path).free
