"""A framed TCP connection on trio.

Sending is a plain call that writes straight to the socket. Only what the socket will not take
is queued for a task, and senders check `congested` to keep that queue bounded.

There are two ways to read. `receive` returns the next frame. `handle_frames` has a function called as frames come,
which wakes no task.
"""

import math
import os
import socket
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

import trio
from trio.lowlevel import wait_writable

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import ConnectionLost, Error
from mqcluster.protocol.limits import KIB, MIB
from mqcluster.protocol.net.address import split_address
from mqcluster.protocol.net.frames import PREAMBLE, Frame, FrameDecoder, frame_prefix
from mqcluster.protocol.net.poller import OnReadable, call_in_own_task, call_while_readable, notify_closing
from mqcluster.protocol.net.tcp_state import host_answers
from mqcluster.protocol.replies import read_reply_head
from mqcluster.protocol.requests.base import ReplyT, Request
from mqcluster.protocol.schema import to_plain
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import Signal, background

STALL_TIMEOUT_S = 30.0
# A socket takes a little more long before it counts as writable. So it is tried this often, to see when that ends.
_STALL_CHECKS = 30
_CONGESTED_BYTES = 2 * MIB
_READ_BYTES = 64 * KIB
MAX_READ_BYTES = MIB
_COPY_BELOW_BYTES = 32 * KIB
HEARTBEAT = ()  # the head of a frame that only shows a caller that its connection works

_Wait = Callable[[socket.socket, OnReadable], Awaitable[None]]


class Connection:
    """One TCP connection, over which either side sends frames."""

    def __init__(self, sock: socket.socket) -> None:
        self.decoder = FrameDecoder()
        self.closed = False
        self.feature_level = 0  # the other side's, from the handshake
        self.abnormal = False  # it was closed over a cut-off frame or a stalled reader
        self.dialled_address = ""  # on the server's side, from the handshake
        self.bulk_moved_at = -math.inf  # when a part of a long frame last came, or the other side took some backlog
        # Shared by a server's clients. Thousands can go at once, and clearing up after them must not stop all else.
        self.closing_turns: trio.Semaphore | None = None
        # What `heartbeats.py` goes by.
        self.reading = False  # a task is waiting for the next frame
        self.takes_heartbeats = False  # `next_frame` counts them, and does not return them
        self.heartbeats = 0
        self.missed_checks = 0  # how many in a row have found no new heartbeat
        self.is_spare: Callable[[], bool] = lambda: False  # while nothing depends on it, it is not worth a ping
        self.acknowledged_bytes = 0  # how many had arrived when this side last sent a heartbeat
        self.on_silence: Callable[[], None] = lambda: None  # called before it is closed for lack of heartbeats
        self.on_confirmation: Callable[[], None] = lambda: None  # the caller has a piece of a paced answer
        self._clock = current_clock()
        self._received_bytes = 0
        self._sock = sock
        self._backlog: deque[memoryview] = deque()
        self._backlog_bytes = 0
        self._changed = Signal()
        self._why_closed = "the connection was closed"
        self._why_ended: str | None = None  # set once a read has met the end, while it waits for its turn to be closed
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        except OSError as error:
            self.close(_describe(error))

    @property
    def congested(self) -> bool:
        return self._backlog_bytes > _CONGESTED_BYTES

    def host_answers(self) -> bool:
        """Tell whether the other host takes what is sent to it, even if the program there does not."""
        return not self.closed and host_answers(self._sock)

    def arrived_bytes(self) -> int:
        """Count all that has come so far. It grows while a large frame is on its way."""
        return self._received_bytes

    def send(self, head: tuple[Any, ...], blob: Buffer = b"") -> None:
        """Send a frame. It never raises or blocks: `receive` reports a broken connection."""
        prefix = frame_prefix(head, len(blob))
        if len(blob) < _COPY_BELOW_BYTES:
            self.write(prefix + blob)
        else:
            self._write_pair(prefix, blob)

    def _write_pair(self, prefix: bytes, blob: Buffer) -> None:
        self.write(prefix)
        self.write(blob)

    def write(self, data: Buffer) -> None:
        if self.closed:
            return
        sent = 0 if self._backlog else self._try_send(data)
        if sent < len(data) and not self.closed:
            self._backlog.append(memoryview(data)[sent:])
            self._backlog_bytes += len(data) - sent
            self._changed.fire()

    def next_frame(self) -> Frame | None:
        """Take the next of the frames that have come, if there is one."""
        frames = self.decoder.frames
        while frames:
            frame = frames.popleft()
            if not (self.takes_heartbeats and frame[0] == HEARTBEAT):
                return frame
            self.heartbeats += 1
        return None

    async def receive(self) -> Frame:
        while (frame := self.next_frame()) is None:
            await self._read_while(lambda: not self.decoder.frames, call_in_own_task)
        return frame

    async def handle_frames(self, handle: Callable[[], bool], *, in_own_task: bool = False) -> None:
        """Call `handle` now and whenever more has come, until it returns False. Raise what it raises.

        It takes what it wants with `next_frame`. It may be called from another task, while this one waits. A
        connection that is read `in_own_task` never waits behind a crowd of others.
        """
        if handle():
            await self._read_while(handle, call_in_own_task if in_own_task else call_while_readable)

    async def _read_while(self, wants_more: Callable[[], bool], wait: _Wait) -> None:
        """Read until `wants_more` says no, or raise `ConnectionLost` if the connection ends first."""
        satisfied = False

        def on_readable() -> bool:
            nonlocal satisfied
            if self._read() == _READ_BYTES and self.decoder.missing_bytes:
                self._read()  # that was the start of a long frame, and the rest has probably come too
            satisfied = not wants_more()
            return not satisfied and self._why_ended is None

        if not self.closed and self._why_ended is None:
            self.reading = True
            try:
                await wait(self._sock, on_readable)
            finally:
                self.reading = False
        if satisfied:
            return
        if self._why_ended is not None:
            await self._close_in_turn(self._why_ended)
        raise ConnectionLost(self._why_closed)

    def _read(self) -> int:
        """Take what has come, and return how many bytes that is."""
        try:
            data = self._sock.recv(self._read_size())
        except BlockingIOError:
            return 0
        except OSError as error:
            self._why_ended = _describe(error)
            return 0
        if data:
            self._received_bytes += len(data)
            self._take(data)
            if self.decoder.missing_bytes:
                self.bulk_moved_at = self._clock.monotonic()
        elif self.decoder.inside_frame:
            self.abnormal = True
            self._why_ended = "it closed in the middle of a frame, which was dropped"
        else:
            self._why_ended = "the other side closed the connection"
        return len(data)

    async def _close_in_turn(self, why: str) -> None:
        if self.closing_turns is not None:
            async with self.closing_turns:  # which lets the other tasks run while it is held
                pass
        self.close(why)

    def _read_size(self) -> int:
        return min(self.decoder.missing_bytes, MAX_READ_BYTES) or _READ_BYTES

    def _take(self, data: bytes) -> None:
        self.decoder.feed(data)

    def send_request(self, request_id: int, request: Request[Any], blob: Buffer = b"") -> None:
        """Send a request, or refuse it if the server is too old to know it."""
        request.check_supported("the server", self.feature_level)
        self.send((request_id, *to_plain(request)), blob)

    async def ask(self, request: Request[ReplyT]) -> ReplyT:
        """Make one request and wait for its reply, on a connection that carries nothing else."""
        self.send_request(1, request)
        result, _ = await self.reply()
        return request.read_reply(result)

    async def reply(self) -> tuple[Any, memoryview]:
        """Wait for the next reply. Return its result, unchecked, and its blob, or raise its error."""
        head, blob = await self.receive()
        _, result = read_reply_head(head)
        if isinstance(result, Error):
            raise result
        return result, blob

    async def wait_for_room(self) -> None:
        while self.congested:
            await self._changed.wait()

    def close(self, why: str) -> None:
        if not self.closed:
            self.closed = True
            self._why_closed = why
            self._backlog.clear()
            self._backlog_bytes = 0
            self._changed.fire()
            notify_closing(self._sock)
            self._sock.close()

    def hold_open(self) -> socket.socket:
        """Return a second handle on the socket. The other side sees no `close` until that is closed too."""
        return self._sock.dup()

    def disown(self) -> None:
        """In a forked child: let go of the socket, or the other side would not see the parent close it."""
        self._sock.close()

    def _try_send(self, data: Buffer) -> int:
        try:
            return self._sock.send(data)
        except BlockingIOError:
            return 0
        except OSError as error:
            self.close(_describe(error))
            return 0

    async def drain_backlog(self) -> None:
        """Write what the socket would not take at once, until the connection closes or its reader stalls."""
        stalled_checks = 0
        while not self.closed:
            if not self._backlog:
                await self._changed.wait()
                continue
            heartbeats_before = self.heartbeats
            try:
                with trio.move_on_after(STALL_TIMEOUT_S / _STALL_CHECKS) as waiting:
                    await wait_writable(self._sock)
            except trio.ClosedResourceError:
                return
            backlog_before = self._backlog_bytes
            while self._backlog and (sent := self._try_send(self._backlog[0])):
                self._backlog_bytes -= sent
                self.bulk_moved_at = self._clock.monotonic()
                if rest := self._backlog.popleft()[sent:]:
                    self._backlog.appendleft(rest)
                    break
            # A slow reader has made some room by now, and a server that holds a sender back sends heartbeats.
            alive = self._backlog_bytes < backlog_before or self.heartbeats > heartbeats_before
            stalled_checks = 0 if alive else stalled_checks + waiting.cancelled_caught
            if stalled_checks >= _STALL_CHECKS:
                self.abnormal = True
                self.close(f"the other side read nothing for {STALL_TIMEOUT_S:g} s, so it was cut off")
            self._changed.fire()


def _describe(error: BaseException) -> str:
    cause = error.__cause__ or error
    while isinstance(cause, BaseExceptionGroup):
        cause = cause.exceptions[0]
    if isinstance(cause, socket.gaierror):
        return str(cause.strerror).lower()
    return os.strerror(cause.errno).lower() if isinstance(cause, OSError) and cause.errno else str(cause)


@asynccontextmanager
async def open_connection(connection: Connection) -> AsyncIterator[Connection]:
    """Run a new connection, and close it at the end."""
    try:
        connection.write(PREAMBLE)
        async with background() as nursery:
            nursery.start_soon(connection.drain_backlog)
            yield connection
    finally:
        connection.close("the connection was closed")


async def dial(address: str) -> socket.socket:
    try:
        stream = await trio.open_tcp_stream(*split_address(address))
    except OSError as error:
        raise ConnectionLost(_describe(error)) from None
    sock = socket.socket(fileno=stream.socket.detach())
    # Dialling a free local port can pick that same port as its source, and TCP then connects it to itself.
    try:
        if sock.getsockname() != sock.getpeername():
            return sock
    except OSError:
        pass
    sock.close()
    raise ConnectionLost("connection refused")
