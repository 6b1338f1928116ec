"""Waiting for many sockets in one task.

To wake a task for each socket that has something to read costs more than to handle a small frame. So the sockets of an
event loop share one epoll object, and one task calls a function for each that is ready. Where there is no epoll, each
socket's own task waits for it, and calls that function.
"""

import select
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import trio
from trio.lowlevel import RunVar, wait_readable

# Reads from a socket, which may have nothing after all. It returns whether to be called again.
OnReadable = Callable[[], bool]

# Thousands of sockets may close together, and trio runs every task that is ready before it looks at any socket again.
_WOKEN_AT_ONCE = 64


class _Reader:
    """A task that has left its socket to the poller."""

    def __init__(self, on_readable: OnReadable) -> None:
        self.on_readable = on_readable
        self.context = trio.lowlevel.current_task().context  # which has its clock
        self.ended = trio.Event()
        self.error: BaseException | None = None


class _Poller:
    """The epoll object of one event loop, and the readers of the sockets in it."""

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._readers: dict[int, _Reader] = {}  # by file descriptor
        self._to_wake: deque[_Reader] = deque()  # those that have ended, oldest first
        trio.lowlevel.spawn_system_task(self._run, name="mqcluster poller")

    async def call_while_readable(self, fd: int, on_readable: OnReadable) -> None:
        self._epoll.register(fd, select.EPOLLIN)
        reader = self._readers[fd] = _Reader(on_readable)
        try:
            await reader.ended.wait()
        finally:
            self._unregister(fd, reader)
            if reader.error is not None:  # also over a cancellation, which must not hide it
                raise reader.error

    def notify_closing(self, fd: int) -> None:
        if (reader := self._readers.get(fd)) is not None:
            self._unregister(fd, reader)
            reader.ended.set()

    def _unregister(self, fd: int, reader: _Reader) -> None:
        """A reader that has ended already must not touch the descriptor, which may be another socket's by now."""
        if self._readers.get(fd) is reader:
            del self._readers[fd]
            if not self._epoll.closed:
                self._epoll.unregister(fd)

    async def _run(self) -> None:
        with self._epoll:
            while True:
                if self._to_wake:
                    await trio.lowlevel.checkpoint()
                else:
                    await wait_readable(self._epoll)
                for fd, _ in self._epoll.poll(0, len(self._readers) + 1):
                    self._call(fd)
                if self._to_wake:
                    self._wake_some()

    def _wake_some(self) -> None:
        for _ in range(min(len(self._to_wake), _WOKEN_AT_ONCE)):
            self._to_wake.popleft().ended.set()

    def _call(self, fd: int) -> None:
        if (reader := self._readers.get(fd)) is None:  # an earlier call of this round has closed it
            return
        try:
            if reader.context.run(reader.on_readable):
                return
        except BaseException as error:  # noqa: BLE001 - raised again in the reader's own task
            reader.error = error
        self._unregister(fd, reader)
        self._to_wake.append(reader)


_POLLER: RunVar[_Poller | None] = RunVar("mqcluster poller", default=None)


async def call_while_readable(sock: socket.socket, on_readable: OnReadable) -> None:
    """Call `on_readable` whenever the socket has something to read, and raise what it raises.

    Return once it returns False, or after `notify_closing`.
    """
    if (poller := _POLLER.get()) is None and hasattr(select, "epoll"):
        with suppress(OSError):  # no descriptor is free
            poller = _Poller()
            _POLLER.set(poller)
    if poller is None:
        await call_in_own_task(sock, on_readable)
    else:
        await poller.call_while_readable(sock.fileno(), on_readable)


async def call_in_own_task(sock: socket.socket, on_readable: OnReadable) -> None:
    """Do as `call_while_readable`, without the poller."""
    while sock.fileno() >= 0:
        try:
            await wait_readable(sock)
        except trio.ClosedResourceError:
            return
        if not on_readable():
            return


def notify_closing(sock: socket.socket) -> None:
    """End every wait for a socket. Call it before closing one."""
    trio.lowlevel.notify_closing(sock)
    if (poller := _POLLER.get()) is not None:
        poller.notify_closing(sock.fileno())
