"""Frames: two lengths, a CBOR array (the head), and raw bytes (the blob).

Message payloads and log records travel in the blob, so a broker moves them without encoding them again.
"""

import mmap
import struct
from collections import deque
from collections.abc import Iterable
from typing import Any

from mqcluster.protocol.codec import Buffer, decode, encode
from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.limits import KIB, MAX_REQUEST_BYTES, MIB
from mqcluster.protocol.util.buffers import HUGE_BYTES, huge_buffer

WIRE_VERSION = 2
MAX_HEAD_BYTES = 2 * MIB
MAX_FRAME_BYTES = MAX_REQUEST_BYTES + 6 * MIB
MAX_HANDSHAKE_BYTES = 16 * KIB

_MAGIC = b"MQCL"
_PREAMBLE = struct.Struct("<4sI")
_LENGTHS = struct.Struct("<II")
PREAMBLE = _PREAMBLE.pack(_MAGIC, WIRE_VERSION)

Frame = tuple[tuple[Any, ...], memoryview]


def frame_prefix(head: tuple[Any, ...], blob_bytes: int) -> bytes:
    """Return all of a frame but its blob."""
    encoded = encode(head)
    return _LENGTHS.pack(len(encoded), blob_bytes) + encoded


class Decoder:
    """The part of a frame that has arrived, in any protocol that a `Connection` carries."""

    def __init__(self) -> None:
        self.missing_bytes = 0
        self._pieces: list[bytes] = []

    @property
    def inside_frame(self) -> bool:
        return bool(self._pieces)

    def feed_inside(self, pieces: Iterable[bytes]) -> None:
        """Take pieces that together have less than `missing_bytes`. If `pieces` raises, what it gave is kept."""
        before = len(self._pieces)
        try:
            self._pieces += pieces
        finally:
            self.missing_bytes -= sum(map(len, self._pieces[before:]))


class FrameDecoder(Decoder):
    """Turns one direction of a connection into frames. It holds only bytes that have arrived."""

    def __init__(self) -> None:
        super().__init__()
        self.frames: deque[Frame] = deque()
        self.limit_bytes = MAX_HANDSHAKE_BYTES
        self._greeted = False  # the preamble has come; it is as long as a frame's two lengths
        self._frame_bytes = 0  # the size of the unfinished frame, as far as it is known
        self._huge: mmap.mmap | None = None  # the start of a huge frame. `_pieces` come after it

    @property
    def inside_frame(self) -> bool:
        return bool(self._pieces) or self._huge is not None

    def feed(self, data: bytes) -> None:
        """Take the next bytes, and add the frames that they complete to `frames`."""
        if self._huge is not None:
            self._feed_huge(self._huge, data)
            return
        if self._pieces:
            self._pieces.append(data)
            self.missing_bytes -= len(data)
            if self.missing_bytes > 0:
                # Only once much has come, so that a frame which is merely announced takes no huge page.
                if self._frame_bytes >= HUGE_BYTES and self._frame_bytes - self.missing_bytes >= MIB:
                    self._huge = huge_buffer(self._frame_bytes)
                return
            data = b"".join(self._pieces)
            self._pieces = []
        self._split(data)

    def _feed_huge(self, huge: mmap.mmap, data: bytes) -> None:
        """Copy a huge frame into place as it comes. Joining it at the end would take twice the memory."""
        inside = data[: self.missing_bytes]
        for piece in (*self._pieces, inside):
            huge.write(piece)
        self._pieces = []
        self.missing_bytes -= len(inside)
        if not self.missing_bytes:
            self._huge = None
            self._split(memoryview(huge)[: huge.tell()].toreadonly())
            self._split(data[len(inside) :])

    def _split(self, data: Buffer) -> None:
        """Take bytes that begin where a frame does."""
        view = memoryview(data)
        start = 0
        size = len(data)
        while True:
            end = start + _LENGTHS.size
            if end > size:
                break
            if self._greeted:
                head_bytes, blob_bytes = _LENGTHS.unpack_from(data, start)
                if head_bytes > MAX_HEAD_BYTES or head_bytes + blob_bytes > self.limit_bytes:
                    raise self._oversized(head_bytes, blob_bytes)
                head_end = end + head_bytes
                end = head_end + blob_bytes
                if end > size:
                    break
                head = decode(data[start + _LENGTHS.size : head_end])
                if type(head) is not tuple:
                    raise ProtocolError("a frame's head is not a CBOR array")
                self.frames.append((head, view[head_end:end]))
            else:
                self._check_preamble(bytes(data))
            start = end
        self.missing_bytes = 0
        if start < size:
            self._pieces.append(bytes(data[start:]))
            self.missing_bytes = end - size
            self._frame_bytes = end - start

    def _oversized(self, head_bytes: int, blob_bytes: int) -> ProtocolError:
        return ProtocolError(
            f"a frame of {head_bytes + blob_bytes:,} bytes ({head_bytes:,} in its head) is over the limit of "
            f"{self.limit_bytes:,} ({min(self.limit_bytes, MAX_HEAD_BYTES):,} in its head). Send less at a time."
        )

    def _check_preamble(self, data: bytes) -> None:
        magic, version = _PREAMBLE.unpack_from(data)
        if magic != _MAGIC:
            raise ProtocolError(
                f"the other side does not speak mqcluster's protocol: it began with {data[:8]!r}. Check the address."
            )
        if version != WIRE_VERSION:
            release = " (mqcluster 0.1.0)" if version == 1 else ""
            raise ProtocolError(
                f"the other side speaks protocol version {version}{release}, and this one {WIRE_VERSION}. "
                "Upgrade the older one, by the steps in the changelog."
            )
        self._greeted = True
