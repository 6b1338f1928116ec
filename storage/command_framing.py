"""The payload of a log entry that holds commands: the group's time, and then each command with its blob.

A command is only bytes here. The state machine says what they mean.
"""

import struct
from collections.abc import Iterator

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.schema import Struct
from mqcluster.storage.queues import Extent
from mqcluster.storage.records import HEADER, Entry
from mqcluster.storage.rows import build_row

_TIMES = struct.Struct("<qq")
_LENGTHS = struct.Struct("<II")
_ADDRESS = struct.Struct("<Q")


class Context(Struct):
    """All that a command may know besides the state: when it was proposed, and where its blob lies."""

    earliest_ms: int  # the group's time was between these two
    latest_ms: int
    record_address: int
    blob_address: int

    def extent(self, offset: int, size_bytes: int, crc: int) -> Extent:
        """Return the place in the log of a piece of the blob."""
        return build_row(Extent, (self.blob_address + offset, size_bytes, crc, self.record_address))


def pack_times(earliest_ms: int, latest_ms: int) -> bytes:
    return _TIMES.pack(earliest_ms, latest_ms)


def pack_command(command: bytes, blob: Buffer) -> tuple[bytes, Buffer]:
    return _LENGTHS.pack(len(command), len(blob)) + command, blob


def pack_applied_end(address: int) -> tuple[bytes, Buffer]:
    """Return a note of how far the leader had applied its log. It is an empty command, and the entry's last."""
    return pack_command(b"", _ADDRESS.pack(address))


def unpack_applied_end(entry: Entry) -> int | None:
    """Return the address in an entry's note, if it has one."""
    payload = entry.payload
    start = _TIMES.size
    while start < len(payload):
        command_bytes, blob_bytes = _LENGTHS.unpack_from(payload, start)
        start += _LENGTHS.size + command_bytes
        if not command_bytes:
            return int(_ADDRESS.unpack_from(payload, start)[0])
        start += blob_bytes
    return None


def unpack_commands(entry: Entry) -> Iterator[tuple[Context, Buffer]]:
    assert entry.record is not None
    record = entry.record
    address = entry.address
    earliest_ms, latest_ms = _TIMES.unpack_from(record, HEADER.size)
    start = HEADER.size + _TIMES.size
    while start < len(record):
        command_bytes, blob_bytes = _LENGTHS.unpack_from(record, start)
        if not command_bytes:  # the note of `pack_applied_end`
            return
        start += _LENGTHS.size + command_bytes
        yield Context(earliest_ms, latest_ms, address, address + start), record[start - command_bytes : start]
        start += blob_bytes
