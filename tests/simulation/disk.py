"""A disk in memory that knows what has been synced, and a state file to go with it.

A sync fails as it does on Linux. The sectors that it did not write are *stranded*: they read back, and count as clean,
so no later sync writes them unless they are changed again. An eviction or a power cut takes them away.
"""

import errno
import os

from mqcluster.protocol.codec import decode, encode
from mqcluster.storage.leaves import END_KEY, Leaf

# Smaller than any real sector, so that small records tear too.
SECTOR_BYTES = 64


class Crash(BaseException):
    """The broker stopped in the middle of its disk work."""


def _sectors(offset, end):
    return range(offset - offset % SECTOR_BYTES, end, SECTOR_BYTES)


class MemoryFile:
    def __init__(self, disk):
        self.data = bytearray()
        self.synced = b""
        self.stranded = set()  # the offsets of sectors
        self._disk = disk

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def close(self):
        pass

    def size(self):
        return len(self.data)

    def read(self, offset, size_bytes):
        return bytes(self.data[offset : offset + size_bytes])

    def write(self, offset, data, cached=True):
        self.allocate(offset)
        self.data[offset : offset + len(data)] = data
        self.stranded.difference_update(_sectors(offset, offset + len(data)))

    def rewrite(self, offset, end):
        self.write(offset, self.data[offset:end])

    def allocate(self, size_bytes):
        self._disk.step()
        self.data += bytes(max(0, size_bytes - len(self.data)))

    def punch(self, offset, size_bytes):
        self._disk.step()
        self.data[offset : offset + size_bytes] = bytes(size_bytes)
        return True

    def allocated_bytes(self):
        return len(self.data)

    def truncate(self, size_bytes):
        self._disk.step()
        self.stranded.difference_update(_sectors(size_bytes, len(self.data)))
        del self.data[size_bytes:]

    def sync(self):
        self._disk.step()
        failed = self._disk.sync_fails()
        if failed:
            self.stranded.update(start for start in _sectors(0, len(self.data)) if self._disk.strands())
        self.synced = bytes(self._without(self.stranded))
        if failed:
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    def evict(self, sectors):
        """Drop some stranded sectors from the cache."""
        self.data = self._without(sectors)
        self.stranded.difference_update(sectors)

    def _without(self, sectors):
        """Return the file's bytes, with these sectors as the disk has them."""
        data = bytearray(self.data)
        for start in sectors:
            end = min(start + SECTOR_BYTES, len(data))
            data[start:end] = self.synced[start:end].ljust(end - start, b"\0")
        return data

    def lose_power(self, rng):
        """Keep either size, and either version of each sector that is not stranded."""
        self.evict(sorted(self.stranded))
        if self.data != self.synced:
            size_bytes = rng.choice((len(self.data), len(self.synced)))
            old, new = (bytes(version).ljust(size_bytes, b"\0") for version in (self.synced, self.data))
            kept = rng.choice((0, 0.5, 0.5, 1))
            sectors = (
                (new if rng.random() < kept else old)[start : start + SECTOR_BYTES]
                for start in range(0, size_bytes, SECTOR_BYTES)
            )
            self.synced = b"".join(sectors)[:size_bytes]
            self.data = bytearray(self.synced)


class MemoryLeaves:
    """The state store's file as one leaf. A write is atomic and durable, as SQLite's is."""

    def __init__(self, rows=()):
        self.rows = dict(rows)
        self.write({}, (), {})

    def close(self):
        pass

    def find(self, key):
        return self._leaf

    def write(self, cleared, keys, rows):
        for low, high in cleared.items():
            self.rows = {key: value for key, value in self.rows.items() if not low <= key < high}
        self.rows.update((key, decode(encode(rows[key]))) for key in keys)
        order = sorted(key for key, value in self.rows.items() if value is not None)
        self._leaf = Leaf(b"", END_KEY, order, [self.rows[key] for key in order])


class MemoryDisk:
    path = "memory"

    def __init__(self):
        self.files, self.synced_files = {}, {}
        self.leaves = MemoryLeaves()
        self.steps_left = None  # when set, the change after this many raises `Crash`
        self.syncs_left = None  # when set, the sync of a file after this many fails
        self.strands = lambda: True  # asked for each sector, when a sync fails

    def free_bytes(self):
        return 2**40

    def sync_fails(self):
        fails = self.syncs_left == 0
        self.syncs_left = self.syncs_left - 1 if self.syncs_left else None
        return fails

    def evict(self, rng):
        for file in self.files.values():
            file.evict([start for start in sorted(file.stranded) if rng.random() < 0.5])

    def step(self):
        if self.steps_left == 0:
            self.steps_left = None
            raise Crash
        if self.steps_left is not None:
            self.steps_left -= 1

    def open(self, name, *, writable=False):
        if name not in self.files:
            if not writable:
                raise FileNotFoundError(2, "No such file", name)
            self.step()
            self.files[name] = MemoryFile(self)
        return self.files[name]

    def names(self):
        return sorted(self.files)

    def remove(self, name):
        self.step()
        self.files.pop(name, None)

    def rename(self, name, new_name):
        file = self.open(name)
        self.step()
        self.files[new_name] = file
        del self.files[name]

    def sync(self):
        self.step()
        self.synced_files = dict(self.files)

    def lose_power(self, rng):
        names = sorted({*self.files, *self.synced_files})
        chosen = {name: rng.choice((self.files, self.synced_files)).get(name) for name in names}
        # A rename is atomic, so no file comes back under two names.
        self.files = {name: file for file, name in {file: name for name, file in chosen.items() if file}.items()}
        self.synced_files = dict(self.files)
        for file in self.files.values():
            file.lose_power(rng)

    def segment_at(self, address, segment_bytes):
        """Return the name of the log file that holds an address, and the offset in it."""
        offset = address % segment_bytes
        return f"{address - offset:016x}.log", offset

    def synced_log(self, address, end, segment_bytes):
        """Return the part of the log's bytes that no power cut can take."""
        pieces = []
        while address < end:
            name, offset = self.segment_at(address, segment_bytes)
            length = min(end - address, segment_bytes - offset)
            pieces.append(
                self.synced_files[name].synced[offset : offset + length] if name in self.synced_files else b""
            )
            address += length
        return b"".join(pieces)

    def flip_bit(self, address, segment_bytes, bit=0):
        name, offset = self.segment_at(address, segment_bytes)
        file = self.files[name]
        file.data[offset] ^= 1 << bit
        file.synced = bytes(file.data)

    def cut_file(self, address, segment_bytes):
        name, offset = self.segment_at(address, segment_bytes)
        file = self.files[name]
        del file.data[offset:]
        file.synced = bytes(file.data)
