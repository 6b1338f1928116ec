"""CBOR and CRC32C, as the wire and the disk use them."""

from collections.abc import Iterable, Iterator
from io import BytesIO
from itertools import repeat
from typing import Any, NoReturn

import cbor2
from google_crc32c import extend

from mqcluster.protocol.errors import ProtocolError

Buffer = bytes | bytearray | memoryview

encode = cbor2.dumps


class _NoTags(dict[int, Any]):
    """Refuses every semantic tag. The protocol uses none, and some are costly to decode."""

    def __missing__(self, tag: int) -> NoReturn:
        raise cbor2.CBORDecodeError(f"tag {tag} is not allowed")


_NO_TAGS = _NoTags()
_MAX_DEPTH = 12


def decode(data: Buffer) -> Any:
    """Decode plain CBOR. Arrays come back as tuples, so decoded values can be shared."""
    try:
        # cbor2 reads a copy of a memoryview in half the time that it takes over the view.
        return cbor2.loads(bytes(data), immutable=True, max_depth=_MAX_DEPTH, semantic_decoders=_NO_TAGS)
    except cbor2.CBORDecodeError as error:
        raise ProtocolError(f"malformed CBOR: {error}") from None


def decode_prefix(data: bytes) -> tuple[Any, int] | None:
    """Decode the value that `data` starts with, and return it with its size. Return None if `data` ends too soon."""
    stream = BytesIO(data)
    try:
        value = cbor2.CBORDecoder(stream, max_depth=_MAX_DEPTH, semantic_decoders=_NO_TAGS).decode(immutable=True)
    except cbor2.CBORDecodeEOF:
        return None
    except cbor2.CBORDecodeError as error:
        raise ProtocolError(f"malformed CBOR: {error}") from None
    return value, stream.tell()


def checksum(data: Buffer, salt: int = 0) -> int:
    crc: int = extend(salt, data)
    return crc


def checksums(pieces: Iterable[Buffer]) -> Iterator[int]:
    return map(extend, repeat(0), pieces)
