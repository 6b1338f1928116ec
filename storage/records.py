"""Log records. The same bytes, at the same address, are on every replica and on the wire."""

import struct
from collections.abc import Iterable, Iterator
from typing import Final, NamedTuple

from mqcluster.protocol.codec import Buffer, checksum
from mqcluster.protocol.errors import Damaged
from mqcluster.protocol.limits import MAX_REQUEST_BYTES, MIB
from mqcluster.protocol.schema import UInt63
from mqcluster.protocol.util.buffers import join_buffers

# The kinds of entry.
NO_OP: Final = 1
COMMANDS: Final = 4
MEMBERS: Final = 5

HEADER = struct.Struct("<IIQQB")  # crc, size of the whole record, index, term, kind
MAX_RECORD_BYTES = MAX_REQUEST_BYTES + 4 * MIB
_CRC = struct.Struct("<I")


class Mark(NamedTuple):
    """The place just after an entry. Checkpoints store it, and replicas send it to each other."""

    index: UInt63  # type: ignore[assignment]
    term: UInt63
    end: UInt63  # the address at which the next record starts


ORIGIN = Mark(0, 0, 0)


class Entry(NamedTuple):
    """A record and its place. The first three fields are in the order that pysyncobj reads."""

    record: Buffer | None  # None when it is only on disk
    index: int  # type: ignore[assignment]
    term: int
    address: int
    end: int
    kind: int

    @property
    def mark(self) -> Mark:
        return Mark(self.index, self.term, self.end)

    @property
    def payload(self) -> memoryview:
        assert self.record is not None
        return memoryview(self.record)[HEADER.size :]


class StoredConfiguration(NamedTuple):
    """A `MEMBERS` entry as the state store keeps it. `replication.raft.membership` declares its payload."""

    log_index: UInt63
    payload: bytes


class LogDamaged(Damaged):
    """The record at `address` is missing, or fails its checksum."""

    def __init__(self, address: int) -> None:
        super().__init__(f"the log is damaged in the record at byte {address:,}")
        self.address = address


def _salt(address: int) -> int:
    """A checksum starts from the record's address, so a record that is misplaced or left over never passes."""
    return (address ^ address >> 32) & 0xFFFFFFFF


def make_entry(address: int, index: int, term: int, kind: int, parts: Iterable[Buffer] = ()) -> Entry:
    record = join_buffers((bytes(HEADER.size), *parts))
    assert len(record) <= MAX_RECORD_BYTES
    HEADER.pack_into(record, 0, 0, len(record), index, term, kind)
    _CRC.pack_into(record, 0, checksum(memoryview(record)[_CRC.size :], _salt(address)))
    return Entry(record, index, term, address, address + len(record), kind)


def record_size(data: Buffer) -> int:
    """Return the size that the record at the start of `data` claims, or 0 if it cannot be one."""
    size_bytes: int = HEADER.unpack_from(data)[1] if len(data) >= HEADER.size else 0
    return size_bytes if HEADER.size <= size_bytes <= MAX_RECORD_BYTES else 0


def parse_entries(data: Buffer, address: int) -> Iterator[Entry]:
    """Yield the records that `data` starts with, up to the first that is incomplete or fails its checksum."""
    view = memoryview(data)
    while len(view) >= HEADER.size:
        crc, size_bytes, index, term, kind = HEADER.unpack_from(view)
        if not HEADER.size <= size_bytes <= len(view):
            return
        if checksum(view[_CRC.size : size_bytes], _salt(address)) != crc:
            return
        yield Entry(view[:size_bytes], index, term, address, address + size_bytes, kind)
        view = view[size_bytes:]
        address += size_bytes
