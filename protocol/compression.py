"""A batch's bodies as one Zstandard frame that states their size.

A frame's first byte never starts a CBOR array, so it tells the two apart. The library is imported on first use.
"""

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import LimitExceeded, ProtocolError
from mqcluster.protocol.limits import MAX_REQUEST_BYTES, MIB

_MAGIC = b"\x28\xb5\x2f\xfd"
_LONGEST_HEADER_BYTES = 18
_LEVEL = 1
_LEAST_BYTES = 256
# Every reader pays to expand a frame, so one that saves less than this is not used.
_LEAST_SAVING = 0.1


def compress(data: bytes) -> bytes:
    """Return a frame, or `data` itself if that is nearly as small."""
    if len(data) < _LEAST_BYTES:
        return data
    import zstandard

    frame = zstandard.compress(data, _LEVEL)
    return frame if len(frame) <= len(data) * (1 - _LEAST_SAVING) else data


def is_compressed(data: Buffer, start: int = 0) -> bool:
    return data[start : start + len(_MAGIC)] == _MAGIC


def expanded_size(data: Buffer, start: int = 0) -> int:
    """Return the size of `data` once a frame at `start`, if there is one, is expanded. It reads only the header."""
    if not is_compressed(data, start):
        return len(data)
    import zstandard

    try:
        size_bytes = zstandard.get_frame_parameters(data[start : start + _LONGEST_HEADER_BYTES]).content_size
    except zstandard.ZstdError as error:
        raise _malformed(error) from None
    if size_bytes in (0, zstandard.CONTENTSIZE_UNKNOWN):
        raise _malformed("it does not state its size")
    return start + size_bytes


def check_expanded_size(size_bytes: int) -> None:
    if size_bytes > MAX_REQUEST_BYTES:
        raise LimitExceeded(
            f"compressed batches would expand to {size_bytes:,} bytes, over the limit of "
            f"{MAX_REQUEST_BYTES // MIB} MiB. Send less at a time."
        )


def expand(data: Buffer) -> Buffer:
    """Undo `compress`, and ignore any padding. The library writes no more than the size that the frame states."""
    if not is_compressed(data):
        return data
    import zstandard

    check_expanded_size(expanded_size(data))
    try:
        return zstandard.ZstdDecompressor().decompress(data)
    except zstandard.ZstdError as error:
        raise _malformed(error) from None


def _malformed(why: object) -> ProtocolError:
    return ProtocolError(f"a compressed batch is malformed: {why}")
