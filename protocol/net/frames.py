"""Frames: two lengths, a CBOR array (the head), and raw bytes (the blob).

Message payloads and log records travel in the blob, so a broker moves them without encoding them again.
"""

import struct
from collections import deque
from collections.abc import Iterable
from typing import Any

from mqcluster.protocol.codec import decode, encode
from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.limits import KIB, MAX_REQUEST_BYTES, MIB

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

    def feed(self, data: bytes) -> None:
        """Take the next bytes, and add the frames that they complete to `frames`."""
        if self._pieces:
            self._pieces.append(data)
            self.missing_bytes -= len(data)
            if self.missing_bytes > 0:
                return
            data = b"".join(self._pieces)
            self._pieces = []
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
                self._check_preamble(data)
            start = end
        self.missing_bytes = 0
        if start < size:
            self._pieces.append(data[start:])
            self.missing_bytes = end - size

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
