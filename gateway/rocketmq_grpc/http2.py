"""gRPC's calls on one HTTP/2 connection. The library h2 keeps the protocol's state, and this moves its bytes."""

import struct
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import cast

import trio
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error
from h2.settings import SettingCodes
from hpack import Decoder, HeaderTuple, OversizedHeaderListError

from mqcluster.gateway.rocketmq.acceptor import TLS_START
from mqcluster.gateway.rocketmq_grpc.codes import TooManyRequests
from mqcluster.protocol.errors import InvalidRequest, LimitExceeded, ProtocolError
from mqcluster.protocol.limits import KIB, MIB
from mqcluster.protocol.net.connection import Connection
from mqcluster.protocol.util.tasks import Signal

MAX_OPEN_CALLS = 1024
MAX_OPEN_BYTES = 64 * MIB
# Room beyond that for the calls that are not sends, so that acknowledgements pass the sends that wait for a quota.
RESERVED_BYTES = 8 * MIB
MAX_HEADER_BYTES = 16 * KIB
MAX_STRANGER_BYTES = 64 * KIB

_PREFIX = struct.Struct(">BI")  # of each message: whether it is compressed, and its size
_WINDOW_BYTES = 8 * MIB
_SLICE_BYTES = 16 * KIB  # about a hundred requests, after which other tasks get a turn
_RESPONSE_HEADERS = ((b":status", b"200"), (b"content-type", b"application/grpc"))
_TRAILERS = ((b"grpc-status", b"0"),)  # RocketMQ reports failures in its own messages


class Chunks:
    """In a `Connection`, it takes the place of the frame decoder, and keeps the bytes as they come."""

    inside_frame = False
    missing_bytes = 0

    def __init__(self) -> None:
        self.frames: deque[bytes] = deque()

    def feed(self, data: bytes) -> None:
        self.frames.extend(data[start : start + _SLICE_BYTES] for start in range(0, len(data), _SLICE_BYTES))


class _HeaderDecoder(Decoder):
    """It checks a block's size first. The library decodes up to 1 MiB before it does, which would stall the broker."""

    def decode(self, data: bytes, raw: bool = False) -> Iterable[HeaderTuple]:
        if len(data) > MAX_HEADER_BYTES:
            raise OversizedHeaderListError(f"the limit is {MAX_HEADER_BYTES:,} bytes, even when it is compressed")
        return super().decode(data, raw)


class Call:
    """One stream: the messages that a client sends on it, and those that it gets back."""

    def __init__(self, session: "Http2Session", stream_id: int, headers: Mapping[bytes, bytes]) -> None:
        self.headers = headers
        self.stream_id = stream_id
        self.scope = trio.CancelScope()  # is cancelled if the client gives up
        self.max_message_bytes = 0
        self.is_send = False
        self.held_bytes = 0  # what has come and is unread, or is still being worked on
        self.client_has_ended = False
        self._session = session
        self._unread = bytearray()
        self._refusal: InvalidRequest | None = None
        self._changed = Signal()
        self._sending = trio.StrictFIFOLock()
        self._has_received = False
        self._has_responded = False

    def add(self, data: bytes, has_room: bool) -> None:
        if self._refusal is not None or not data:
            return
        if has_room:
            self._unread += data
            self.held_bytes += len(data)
            self._check_next_message()
        else:
            self.refuse(
                TooManyRequests(f"this connection has {MAX_OPEN_BYTES // MIB} MiB of calls open. Try again later.")
            )
        self._changed.fire()

    def refuse(self, refusal: InvalidRequest) -> None:
        """Have `receive` raise this, and drop whatever else comes."""
        self._refusal = refusal
        self._unread.clear()

    def end_of_input(self) -> None:
        self.client_has_ended = True
        self._changed.fire()

    def _check_next_message(self) -> None:
        if len(self._unread) >= _PREFIX.size:
            is_compressed, size_bytes = _PREFIX.unpack_from(self._unread)
            if is_compressed:
                self.refuse(InvalidRequest("gRPC's compression is not supported. Turn it off in the client."))
            elif size_bytes > self.max_message_bytes:
                limit = f"{self.max_message_bytes:,}"
                self.refuse(LimitExceeded(f"the request has {size_bytes:,} bytes, and the limit is {limit}."))

    async def receive(self) -> bytes | None:
        """Return the client's next message, or None if it has sent its last."""
        self._session.release(self, self.held_bytes - len(self._unread))
        if self._has_received:  # a stream may have millions waiting
            await trio.lowlevel.checkpoint()
        self._has_received = True
        while True:
            self._check_next_message()
            if self._refusal is not None:
                raise self._refusal
            if len(self._unread) >= _PREFIX.size:
                end = _PREFIX.size + _PREFIX.unpack_from(self._unread)[1]
                if len(self._unread) >= end:
                    message = bytes(memoryview(self._unread)[_PREFIX.size : end])
                    del self._unread[:end]
                    return message
            if self.client_has_ended:
                return None
            await self._changed.wait()

    async def send(self, *messages: bytes) -> None:
        """Send on a stream that stays open. Several tasks may."""
        async with self._sending:
            await self._send(messages)

    async def finish(self, *messages: bytes) -> None:
        """Send the last messages, and end the call."""
        await self._send(messages)
        self._session.send_headers(self, _TRAILERS, end_stream=True)

    async def _send(self, messages: tuple[bytes, ...]) -> None:
        if not self._has_responded:
            self._has_responded = True
            self._session.send_headers(self, _RESPONSE_HEADERS, end_stream=False)
        await self._session.send_data(self, b"".join(_PREFIX.pack(0, len(each)) + each for each in messages))


class Http2Session:
    """Reads a connection, and gives each new call to `start`, which must see that `close` is called on it."""

    def __init__(self, connection: Connection, start: Callable[[Call], None]) -> None:
        self.heard_at = trio.current_time()
        self.is_stranger = True  # until one of its calls has been admitted
        self._received_bytes = 0
        self._connection = connection
        self._start = start
        self._calls: dict[int, Call] = {}
        self._held_bytes = 0
        self._window_opened = Signal()
        self._output_ready = Signal()
        self._has_output = False
        # Only the values that are looked up are ever used, so checking each header would be for nothing.
        self._h2 = H2Connection(
            H2Configuration(
                client_side=False,
                validate_inbound_headers=False,
                normalize_inbound_headers=False,
                validate_outbound_headers=False,
                normalize_outbound_headers=False,
            )
        )
        self._h2.decoder = _HeaderDecoder(MAX_HEADER_BYTES)

    async def run(self, nursery: trio.Nursery) -> None:
        """Raises `ConnectionLost` or `ProtocolError` at the end."""
        chunk = await self._next_chunk()
        if chunk.startswith(TLS_START):
            raise ProtocolError("it speaks TLS, and this broker has no --credentials. Turn TLS off in the client.")
        self._h2.initiate_connection()
        self._h2.update_settings(
            {SettingCodes.MAX_CONCURRENT_STREAMS: MAX_OPEN_CALLS, SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW_BYTES}
        )
        self._h2.increment_flow_control_window(_WINDOW_BYTES)
        nursery.start_soon(self._write_in_turns)
        while True:
            try:
                for event in self._h2.receive_data(chunk):
                    self._handle(event)
            except H2Error as error:
                raise ProtocolError(f"it does not follow HTTP/2: {error!s:.200}") from None
            finally:
                self._connection.write(self._h2.data_to_send())
            await self._connection.wait_for_room()
            await trio.lowlevel.checkpoint()
            chunk = await self._next_chunk()

    async def _next_chunk(self) -> bytes:
        chunk = cast(bytes, await self._connection.receive())
        self.heard_at = trio.current_time()
        self._received_bytes += len(chunk)
        if self.is_stranger and self._received_bytes > MAX_STRANGER_BYTES:
            raise ProtocolError(f"it sent {MAX_STRANGER_BYTES // KIB} KiB, and no call was admitted. Check its keys.")
        return chunk

    def _handle(self, event: events.Event) -> None:
        if isinstance(event, events.RequestReceived):
            if len(self._calls) >= 2 * MAX_OPEN_CALLS:  # h2 no longer counts those that were given up
                raise ProtocolError("it starts and gives up calls faster than they can be ended.")
            call = self._calls[event.stream_id] = Call(self, event.stream_id, dict(event.headers))
            self._start(call)
        elif isinstance(event, events.DataReceived):
            self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            if (receiver := self._calls.get(event.stream_id)) is not None:
                held_before = receiver.held_bytes
                limit_bytes = MAX_OPEN_BYTES if receiver.is_send else MAX_OPEN_BYTES + RESERVED_BYTES
                receiver.add(event.data, has_room=self._held_bytes < limit_bytes)
                self._held_bytes += receiver.held_bytes - held_before
        elif isinstance(event, events.StreamEnded) and event.stream_id in self._calls:
            self._calls[event.stream_id].end_of_input()
        elif isinstance(event, events.StreamReset) and event.stream_id in self._calls:
            self._calls[event.stream_id].scope.cancel()
        elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            self._window_opened.fire()

    def release(self, call: Call, size_bytes: int) -> None:
        call.held_bytes -= size_bytes
        self._held_bytes -= size_bytes

    def close(self, call: Call) -> None:
        del self._calls[call.stream_id]
        self.release(call, call.held_bytes)
        if not call.client_has_ended:
            with suppress(H2Error):
                self._h2.reset_stream(call.stream_id)
            self._write_soon()

    def send_headers(self, call: Call, headers: tuple[tuple[bytes, bytes], ...], *, end_stream: bool) -> None:
        if not call.scope.cancel_called:
            with suppress(H2Error):  # the connection is ending
                self._h2.send_headers(call.stream_id, headers, end_stream=end_stream)
            self._write_soon()

    async def send_data(self, call: Call, data: bytes) -> None:
        sent_bytes = 0
        with suppress(H2Error):  # the stream or the connection has ended
            while sent_bytes < len(data):
                await self._connection.wait_for_room()
                room_bytes = min(self._h2.local_flow_control_window(call.stream_id), self._h2.max_outbound_frame_size)
                if room_bytes <= 0:
                    await self._window_opened.wait()
                    continue
                self._h2.send_data(call.stream_id, data[sent_bytes : sent_bytes + room_bytes])
                self._write_soon()
                sent_bytes += room_bytes
                if sent_bytes < len(data):
                    await trio.lowlevel.checkpoint()

    def _write_soon(self) -> None:
        if not self._has_output:
            self._has_output = True
            self._output_ready.fire()

    async def _write_in_turns(self) -> None:
        """The answers that tasks make in one turn of the event loop share a system call."""
        while True:
            while not self._has_output:
                await self._output_ready.wait()
            self._has_output = False
            self._connection.write(self._h2.data_to_send())
