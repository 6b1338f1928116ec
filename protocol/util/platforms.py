"""What differs between Linux, macOS and Windows for clients and brokers alike."""

import errno
import os
import sys
from pathlib import Path

from mqcluster.protocol.errors import Refused

IS_LINUX = sys.platform == "linux"
IS_MACOS = sys.platform == "darwin"
IS_WINDOWS = sys.platform == "win32"

# How a file system, such as a network share, says that it has no F_FULLFSYNC.
_UNSUPPORTED = (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY)


def refuse_on_windows(what: str) -> None:
    if IS_WINDOWS:
        raise Refused(f"{what} needs Linux or macOS. On Windows, run it in WSL or in a container.")


def sync_file(fd: int) -> None:
    """Make a file durable. On macOS `fsync` would leave it in the drive's cache."""
    if IS_MACOS:
        import fcntl  # which Windows lacks

        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)  # type: ignore[attr-defined,unused-ignore]
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    os.fsync(fd)


def sync_folder(path: Path) -> None:
    """Make the creation, renaming and removal of a folder's files durable. Windows cannot open a folder."""
    if not IS_WINDOWS:
        fd = os.open(path, os.O_RDONLY)
        try:
            sync_file(fd)
        finally:
            os.close(fd)
