"""A disk in memory that knows what has been synced, and a state file to go with it."""

from mqcluster.protocol.codec import decode, encode
from mqcluster.storage.leaves import END_KEY, Leaf

# Smaller than any real sector, so that small records tear too.
SECTOR_BYTES = 64


class Crash(BaseException):
    """The broker stopped in the middle of its disk work."""


class MemoryFile:
    def __init__(self, disk):
        self.data = bytearray()
        self.synced = b""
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

    def allocate(self, size_bytes):
        self._disk.step()
        self.data += bytes(max(0, size_bytes - len(self.data)))

    def truncate(self, size_bytes):
        self._disk.step()
        del self.data[size_bytes:]

    def sync(self):
        self._disk.step()
        self.synced = bytes(self.data)

    def lose_power(self, rng):
        """Keep either size, and either version of each sector."""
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
