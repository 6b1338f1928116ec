"""Bulk data on the standard streams. A thread moves it, so a stall holds up neither the connections nor Ctrl-C."""

import os
import select
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio

from mqcluster.protocol.errors import Error
from mqcluster.protocol.util.tasks import background

_WRITES_BEHIND = 8


async def write_stdout(data: bytes) -> None:
    await write_to(sys.stdout.fileno(), data)


@asynccontextmanager
async def writing_behind() -> AsyncIterator[Callable[[bytes], Awaitable[None]]]:
    """Give a way to write to stdout that waits only when it is far behind. The end of the block waits for the last."""
    sink, source = trio.open_memory_channel[bytes](_WRITES_BEHIND)
    failure = None

    async def write_all() -> None:
        async for data in source:
            # Going back to the thread for each would leave a slow file idle in between.
            waiting = [source.receive_nowait() for _ in range(source.statistics().current_buffer_used)]
            await trio.to_thread.run_sync(_write_each, [data, *waiting], abandon_on_cancel=True)
        written.set()

    written = trio.Event()
    async with background() as nursery:
        nursery.start_soon(write_all)
        try:
            with sink:
                yield sink.send
        except Error as error:  # what was read before it is still printed
            failure = error
        await written.wait()
    if failure is not None:
        raise failure


async def write_to(fd: int, data: bytes) -> None:
    """Return once all of `data` has left this process."""
    await trio.to_thread.run_sync(_write_all, fd, memoryview(data), abandon_on_cancel=True)


async def read_stdin(limit_bytes: int, *, one_line: bool = False) -> bytes:
    def read() -> bytes:
        # An abandoned thread that held the lock of `sys.stdin` would abort the interpreter's exit.
        with open(sys.stdin.fileno(), "rb", closefd=False) as file:
            return file.readline(limit_bytes) if one_line else file.read(limit_bytes)

    return await trio.to_thread.run_sync(read, abandon_on_cancel=True)


def stdout_is_closed() -> bool:
    """Where the system cannot tell, as on Windows, it counts as open."""
    if not hasattr(select, "poll"):
        return False
    poller = select.poll()
    poller.register(sys.stdout, 0)
    return bool(poller.poll(0))


def _write_each(pieces: list[bytes]) -> None:
    for piece in pieces:
        _write_all(sys.stdout.fileno(), memoryview(piece))


def _write_all(fd: int, data: memoryview) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:  # another process that shares the pipe made it non-blocking
            select.select([], [fd], [])
