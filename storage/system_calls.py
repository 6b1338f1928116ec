"""The calls on files that Linux has and macOS lacks, each with what takes its place there."""

import ctypes
import errno
import os
import sys
from functools import cache
from typing import Any

from mqcluster.protocol.limits import MIB
from mqcluster.protocol.util.platforms import IS_MACOS, sync_file

HAS_DIRECT_WRITES = hasattr(os, "O_DIRECT")
_FALLOC_FL_KEEP_SIZE = 1
_FALLOC_FL_PUNCH_HOLE = 2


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


def punch_hole(fd: int, offset: int, size_bytes: int) -> bool:
    """Free a range of a file, and keep the file's size. Return False where that cannot be done."""
    if sys.platform != "linux":
        return False
    if _fallocate()(fd, _FALLOC_FL_PUNCH_HOLE | _FALLOC_FL_KEEP_SIZE, offset, size_bytes) == 0:
        return True
    if (number := ctypes.get_errno()) in (errno.EOPNOTSUPP, errno.ENOSYS):
        return False
    raise OSError(number, os.strerror(number))


@cache
def _fallocate() -> Any:
    """Python has only `posix_fallocate`, which takes no mode. musl's offsets always have 64 bits."""
    libc = ctypes.CDLL(None, use_errno=True)
    function = getattr(libc, "fallocate64", None) or libc.fallocate
    function.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)
    return function


def uncache(fd: int, offset: int = 0, size_bytes: int = 0) -> None:
    """Advise the system to drop a range from the page cache, or by default the whole file."""
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(fd, offset, size_bytes, os.POSIX_FADV_DONTNEED)
