"""The calls on files that Linux has and macOS lacks, each with what takes its place there."""

import os

from mqcluster.protocol.limits import MIB
from mqcluster.protocol.util.platforms import IS_MACOS, sync_file

HAS_DIRECT_WRITES = hasattr(os, "O_DIRECT")


def sync_data(fd: int) -> None:
    """Make a file's bytes and size durable."""
    if hasattr(os, "fdatasync") and not IS_MACOS:
        os.fdatasync(fd)
    else:
        sync_file(fd)


def allocate(fd: int, size_bytes: int) -> None:
    """Grow a file with zeros, which take their space now."""
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(fd, 0, size_bytes)
        return
    zeros = memoryview(bytes(MIB))
    end = os.fstat(fd).st_size
    while end < size_bytes:
        end += os.pwrite(fd, zeros[: size_bytes - end], end)


def uncache(fd: int, offset: int = 0, size_bytes: int = 0) -> None:
    """Advise the system to drop a range from the page cache, or by default the whole file."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(fd, offset, size_bytes, os.POSIX_FADV_DONTNEED)
