"""A record of how far the log was durable, which tells a torn write from a lost one.

It is written after each fsync of the log and synced only now and then. So it may be behind the log,
but is never ahead of it.
"""

from mqcluster.protocol.schema import UInt63, from_plain
from mqcluster.storage.disk import Disk
from mqcluster.storage.sealed import seal, unseal

WATERMARK_FILE = "watermark"
_SIZE_BYTES = 32

# All that the file holds: the address up to which the log was durable.
DurableEnd = UInt63


def read_watermark(disk: Disk) -> int | None:
    """Return the address up to which the log was durable, or None if the record is unreadable."""
    try:
        with disk.open(WATERMARK_FILE) as file:
            stored = unseal(file.read(0, _SIZE_BYTES))
    except FileNotFoundError:
        return None
    return None if stored is None else from_plain(stored, DurableEnd)


class Watermark:
    """The open watermark file."""

    def __init__(self, disk: Disk) -> None:
        self._file = disk.open(WATERMARK_FILE, writable=True)

    def set(self, end: DurableEnd) -> None:
        self._file.write(0, seal(end).ljust(_SIZE_BYTES, b"\0"))

    def sync(self) -> None:
        self._file.sync()

    def close(self) -> None:
        self._file.close()


def reset_watermark(disk: Disk, end: int) -> None:
    watermark = Watermark(disk)
    try:
        watermark.set(end)
        watermark.sync()
    finally:
        watermark.close()
    disk.sync()
