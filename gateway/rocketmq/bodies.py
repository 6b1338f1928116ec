"""The bodies that producers send: compressed ones, and batches. Both are stored plain, for any consumer to read."""

import struct
import zlib
from collections.abc import Iterator

from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.limits import check_body_size

COMPRESSED = 1  # a bit of a send's sysFlag

# Compression types, in bits 8 to 10 of sysFlag. Any other is zlib.
_LZ4 = 1
_ZSTANDARD = 2

_ENTRY = struct.Struct(">I8xiI")  # its size, the program's flag, the body's size
_PROPERTIES = struct.Struct(">H")


def expand(body: bytes, system_flags: int, limit_bytes: int) -> bytes:
    """Decompress a body. Stop as soon as the limit is passed, however much more the body would give."""
    method = (system_flags >> 8) & 0b111
    expanded = {_LZ4: _lz4, _ZSTANDARD: _zstandard}.get(method, _zlib)(body, limit_bytes + 1)
    if expanded is None:
        raise InvalidRequest("the body is marked as compressed, but is damaged or cut off. Send it again.")
    check_body_size(len(expanded), limit_bytes)
    return expanded


def _zlib(body: bytes, max_bytes: int) -> bytes | None:
    stream = zlib.decompressobj()
    try:
        expanded = stream.decompress(body, max_bytes)
    except zlib.error:
        return None
    return expanded if stream.eof or len(expanded) == max_bytes else None


def _lz4(body: bytes, max_bytes: int) -> bytes | None:
    import lz4.frame

    stream = lz4.frame.LZ4FrameDecompressor()
    try:
        expanded: bytes = stream.decompress(body, max_bytes)
    except RuntimeError:
        return None
    return expanded if stream.eof or len(expanded) == max_bytes else None


def _zstandard(body: bytes, max_bytes: int) -> bytes | None:
    import zstandard

    try:
        # Only the first way of reading can stop at a size, and only the second tells whether the frame was whole.
        if len(expanded := zstandard.ZstdDecompressor().stream_reader(body).read(max_bytes)) == max_bytes:
            return expanded
        stream = zstandard.ZstdDecompressor().decompressobj()
        expanded = stream.decompress(body)
    except zstandard.ZstdError:
        return None
    return expanded if stream.eof else None


def split_batch(data: bytes) -> Iterator[tuple[int, bytes, str]]:
    """Yield each message's flag, body and properties."""
    start = 0
    while True:
        try:
            _, flag, body_bytes = _ENTRY.unpack_from(data, start)
            body_end = start + _ENTRY.size + body_bytes
            end = body_end + _PROPERTIES.size + _PROPERTIES.unpack_from(data, body_end)[0]
            properties = data[body_end + _PROPERTIES.size : end].decode()
        except (struct.error, UnicodeDecodeError):
            break
        if end > len(data):
            break
        yield flag, data[body_end - body_bytes : body_end], properties
        if (start := end) == len(data):
            return
    raise InvalidRequest(f"the batch is malformed at byte {start:,}, so none of it was stored.")
