"""Creating and locking a data directory."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mqcluster.protocol.errors import BrokerFailed
from mqcluster.storage.disk import Disk


@contextmanager
def lock_directory(path: Path) -> Iterator[Disk]:
    """Hold `path` for this broker alone, creating it if it is new."""
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not (path / "lock").exists():
            _sync_parents(path)
        fd = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise BrokerFailed(
            f"cannot write to the data directory {path}: {error.strerror}. "
            "Make it a writable directory, or choose another with --data-dir."
        ) from None
    try:
        try:
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.pread(fd, 20, 0).decode(errors="replace").strip()
            raise BrokerFailed(
                f"the data directory {path} is locked by another broker (process {holder}). "
                "Stop it, or choose another directory with --data-dir."
            ) from None
        os.pwrite(fd, f"{os.getpid():<20}".encode(), 0)
        yield Disk(path)
    finally:
        os.close(fd)


def _sync_parents(path: Path) -> None:
    """Sync every folder in which this start, or an earlier one whose sync failed, may have made a part of `path`."""
    for folder in path.resolve().parents:
        if folder.stat().st_dev != path.stat().st_dev or not os.access(folder, os.R_OK | os.W_OK):
            return
        Disk(folder).sync()
