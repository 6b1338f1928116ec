"""The payload of an entry of commands: the group's time, then each command with its blob."""

import struct
from collections.abc import Iterator
from typing import Any, Final, NamedTuple

from mqcluster.protocol.codec import Buffer, decode, encode
from mqcluster.storage.queues import Extent
from mqcluster.storage.records import HEADER, Entry

_TIMES = struct.Struct("<qq")
_LENGTHS = struct.Struct("<II")


class Command:
    """The kinds of command. They are stored in the log, so a number is never reused."""

    OPEN_PRODUCER: Final = 1
    SEND: Final = 2
    CREATE_TOPIC: Final = 3
    EXPIRE: Final = 4
    RELEASE: Final = 5
    CANCEL: Final = 6
    SET_LEVELS: Final = 7
    JOIN: Final = 8
    ASSIGN: Final = 9
    ACKNOWLEDGE: Final = 10
    FAIL: Final = 11
    UPDATE_GROUP: Final = 12
    RESET_GROUP: Final = 13
    REDRIVE: Final = 14
    PURGE: Final = 15
    DELETE_GROUP: Final = 16
    DELETE_TOPIC: Final = 17
    DECIDE: Final = 18
    NOTE_ABSENCE: Final = 19
    ONCE: Final = 21
    BEGIN_REDRIVE: Final = 22
    ADOPT: Final = 23
    SKIP: Final = 30
    TRIM: Final = 31
    MOVE: Final = 32
    CUT: Final = 33
    BARRIER: Final = 34
    GIVE_UP: Final = 35
    REPORT_LEVELS: Final = 40
    USE_FEATURE_LEVEL: Final = 41
    SHRINK_TOPIC: Final = 20
    ENROL: Final = 60
    SET_OFFSETS: Final = 61
    LOCK: Final = 62
    SEND_BACK: Final = 63
    REDRIVE_TO_TOPIC: Final = 64
    MARK_PULLED: Final = 65


class Context(NamedTuple):
    """All that a command may know besides the state: when it was proposed, and where its blob lies."""

    earliest_ms: int
    latest_ms: int
    record_address: int
    blob_address: int

    def extent(self, offset: int, size_bytes: int, crc: int) -> Extent:
        return Extent(self.blob_address + offset, size_bytes, crc, self.record_address)


def pack_times(earliest_ms: int, latest_ms: int) -> bytes:
    return _TIMES.pack(earliest_ms, latest_ms)


def pack_command(command: tuple[Any, ...], blob: Buffer) -> tuple[bytes, Buffer]:
    head = encode(command)
    return _LENGTHS.pack(len(head), len(blob)) + head, blob


def unpack_commands(entry: Entry) -> Iterator[tuple[Context, tuple[Any, ...]]]:
    assert entry.record is not None
    record, address = entry.record, entry.address
    earliest_ms, latest_ms = _TIMES.unpack_from(record, HEADER.size)
    start = HEADER.size + _TIMES.size
    while start < len(record):
        head_bytes, blob_bytes = _LENGTHS.unpack_from(record, start)
        start += _LENGTHS.size + head_bytes
        yield Context(earliest_ms, latest_ms, address, address + start), decode(record[start - head_bytes : start])
        start += blob_bytes
