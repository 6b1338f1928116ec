"""A snapshot of a broker group's data: the stream that fills a new broker, and the backup file that holds it.

A snapshot is a run of parts: one HEAD, the state store's leaves, the log's records up to the store's checkpoint, and
END. On the wire each is a reply to one request, whose result is a `PartHeader`. Over a slow link, some or all of a
part's data comes ahead of that reply, in pieces that the caller confirms.
"""

import struct
from collections.abc import AsyncGenerator, Iterator
from typing import BinaryIO, Final, NamedTuple

import trio

from mqcluster.protocol.codec import Buffer, checksum
from mqcluster.protocol.errors import ConnectionLost, Damaged, InvalidRequest, ProtocolError
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.net.connection import Connection
from mqcluster.protocol.requests.replication import ConfirmPiece, PartHeader
from mqcluster.protocol.schema import from_plain

HEAD: Final = 1  # CBOR: the log start, and the checkpoint's (index, term, end)
STATE: Final = 2  # CBOR: sealed leaves
LOG: Final = 3  # whole records
END: Final = 4
PIECE: Final = 255  # only on the wire

BACKUP_VERSION = 2  # format 1 has the same parts, with fewer tables and commands in them
_MAGIC = b"MQCLBACK"
_PREAMBLE = struct.Struct("<8sI")
_PART = struct.Struct("<IIB")  # checksum, size, kind
_MAX_PART_BYTES = 32 * MIB


class Part(NamedTuple):
    """One part of a snapshot."""

    kind: int
    crc: int
    data: memoryview


def chained(previous_crc: int, kind: int, data: Buffer) -> int:
    """Each part's checksum covers all that came before, so none can be left out, repeated or swapped."""
    return checksum(data, checksum(bytes([kind]), previous_crc))


async def receive_parts(connection: Connection, patience_s: float) -> AsyncGenerator[Part, None]:
    """Yield each part, END included."""
    kind = crc = 0
    while kind != END:
        header, data = await _next_part(connection, patience_s)
        kind = header.kind
        crc = chained(crc, kind, data)
        if crc != header.crc:
            raise ProtocolError("a part of the copy does not match its checksum")
        yield Part(kind, crc, data)


async def _next_part(connection: Connection, patience_s: float) -> tuple[PartHeader, memoryview]:
    ahead = bytearray()
    while len(ahead) <= _MAX_PART_BYTES:
        result, data = await _next_reply(connection, patience_s)
        header = from_plain(result, PartHeader)
        if header.kind != PIECE:
            return header, memoryview(b"".join((ahead, data))) if ahead else data
        ahead += data
        connection.send_request(0, ConfirmPiece())
    raise ProtocolError("a part of the copy is too long")


async def _next_reply(connection: Connection, patience_s: float) -> tuple[object, memoryview]:
    """A part may take any time over a slow link, while more of it keeps coming."""
    while True:
        missing_bytes = connection.decoder.missing_bytes
        with trio.move_on_after(patience_s):
            return await connection.reply()
        if connection.decoder.missing_bytes == missing_bytes:
            raise ConnectionLost(f"nothing came for {patience_s:g} s")


def write_preamble(file: BinaryIO) -> None:
    file.write(_PREAMBLE.pack(_MAGIC, BACKUP_VERSION))


def write_part(file: BinaryIO, kind: int, crc: int, data: Buffer) -> None:
    file.write(_PART.pack(crc, len(data), kind))
    file.write(data)


def read_backup(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield the kind and data of each part of a backup file. It is sound only if that ends without an error."""
    file.seek(0)
    preamble = file.read(_PREAMBLE.size)
    if len(preamble) < _PREAMBLE.size or not preamble.startswith(_MAGIC):
        raise InvalidRequest(f"{file.name} is not a backup. Give a file that `mqcluster backup` wrote.")
    _, version = _PREAMBLE.unpack(preamble)
    if not 1 <= version <= BACKUP_VERSION:
        raise InvalidRequest(
            f"{file.name} has backup format {version}, and this release reads up to {BACKUP_VERSION}. "
            "Upgrade mqcluster."
        )
    kind = crc = 0
    while kind != END:
        start = file.tell()
        claimed, size_bytes, kind = _PART.unpack(_read_exactly(file, _PART.size))
        data = _read_exactly(file, min(size_bytes, _MAX_PART_BYTES))
        if (crc := chained(crc, kind, data)) != claimed:
            raise _unusable(file, f"is damaged in the part at byte {start:,}")
        yield kind, data
    if file.read(1):
        raise _unusable(file, "is damaged: something follows its end")


def _read_exactly(file: BinaryIO, size_bytes: int) -> bytes:
    data = file.read(size_bytes)
    if len(data) < size_bytes:
        raise _unusable(file, f"is cut off or damaged: it ends too soon, at byte {file.tell():,}")
    return data


def _unusable(file: BinaryIO, what: str) -> Damaged:
    return Damaged(f"the backup {file.name} {what}. Copy it again, or use another.")
