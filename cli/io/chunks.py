"""Reading a file, a pipe or a terminal as its bytes arrive, without holding up the event loop."""

import gzip
import os
import select
import stat
from contextlib import suppress
from functools import partial
from io import BufferedIOBase
from typing import Any

import trio

from mqcluster.protocol.limits import KIB
from mqcluster.protocol.util.platforms import IS_WINDOWS

_CHUNK_BYTES = 512 * KIB


class Chunks:
    """A stream's bytes, a big chunk at a time."""

    def __init__(self, file: BufferedIOBase) -> None:
        self._file = file

    async def wait(self) -> None:
        """Wait until `read` will not block. Cancelling it loses nothing."""
        # Files are always ready, and cannot be given to the event loop.
        if IS_WINDOWS or select.select([self._file], [], [], 0)[0]:
            await trio.lowlevel.checkpoint()
        else:
            await trio.lowlevel.wait_readable(self._file.fileno())

    def read(self) -> bytes:
        """Return what has arrived, which is empty only at the end."""
        return self._file.read1(_CHUNK_BYTES)


class _ChunksFromThread(Chunks):
    """For a pipe or a terminal on Windows, which can wait only for sockets. A thread reads while `wait` waits."""

    _arrived: trio.Event | None = None  # None while no read has begun
    _outcome: Any

    async def wait(self) -> None:
        if self._arrived is None:
            self._arrived = trio.Event()
            deliver = partial(self._deliver, trio.lowlevel.current_trio_token(), self._arrived)
            # Past the file's buffer, since a thread that held the lock of `sys.stdin` would abort the exit.
            trio.lowlevel.start_thread_soon(partial(os.read, self._file.fileno(), _CHUNK_BYTES), deliver)
        await self._arrived.wait()

    def _deliver(self, token: trio.lowlevel.TrioToken, arrived: trio.Event, outcome: Any) -> None:
        self._outcome = outcome
        with suppress(trio.RunFinishedError):
            token.run_sync_soon(arrived.set)

    def read(self) -> bytes:
        self._arrived = None
        chunk: bytes = self._outcome.unwrap()
        return chunk


def chunks_of(file: BufferedIOBase) -> Chunks:
    if IS_WINDOWS and not isinstance(file, gzip.GzipFile) and not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
        return _ChunksFromThread(file)
    return Chunks(file)
