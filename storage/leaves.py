"""The state store's file: sorted rows in SQLite, packed into checksummed leaves.

SQLite has no checksums, and a checksum on each row cannot show that a row has gone missing. So each leaf
states the range of keys that it covers, and the ranges tile all keys. A look-up that ends at a sound leaf
covering its key has a true answer, also when that answer is "no such row".
"""

import sqlite3
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from mqcluster.protocol.errors import BrokerFailed, Damaged
from mqcluster.protocol.limits import KIB
from mqcluster.storage.disk import Disk
from mqcluster.storage.sealed import seal, unseal

STATE_FILE = "state.db"
WAL_FILE = f"{STATE_FILE}-wal"
END_KEY = b"\xff"  # above every key

# Under the most that SQLite keeps inside a 16 KiB page for one row; more would spill to overflow pages.
_LEAF_BYTES = 3900
_PAGE_BYTES = 16 * KIB
_TELLING_ROWS = 16  # a leaf with fewer says too little about the size of the rows that join it
# One statement for many leaves: the writer thread must win back the interpreter lock after each.
_LEAVES_PER_STATEMENT = 256
_NOT_DAMAGE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_BUSY)


class StateFull(BrokerFailed):
    """The state store's file could not grow. Nothing is lost, so the write may be tried again."""


class Leaf(NamedTuple):
    """All the rows whose keys are from `low` up to, but not including, `high`."""

    low: bytes
    high: bytes
    keys: Sequence[bytes]
    values: Sequence[Any]


class _SealedLeaf(NamedTuple):
    """A leaf with its checksum, as one row of SQLite's table."""

    low: bytes
    sealed: bytes


def remove_state(disk: Disk) -> None:
    for suffix in ("-wal", "-shm", ""):
        disk.remove(STATE_FILE + suffix)
    disk.sync()


class Leaves:
    """One connection to the file, for one thread at a time."""

    def __init__(self, path: Path, *, create: bool = False) -> None:
        self._path = path
        self._write_failed = False
        if create:
            path.touch(mode=0o600)
        elif not path.exists():
            raise Damaged("the state store is missing")
        with self._errors():
            self._db = sqlite3.connect(path, timeout=1.0, isolation_level=None, check_same_thread=False)
        try:
            with self._errors():
                # Only macOS heeds `fullfsync`.
                self._db.executescript("PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA cell_size_check = ON")
                # Wipe old versions of leaves. Their checksums are sound, so a damaged pointer must not find one.
                self._db.execute("PRAGMA secure_delete = ON")
                # SQLite ignores a failed sync in a checkpoint of its own, and the next one would empty the WAL.
                self._db.execute("PRAGMA wal_autocheckpoint = 0")
                if create:
                    self._db.executescript(
                        f"PRAGMA page_size = {_PAGE_BYTES}; PRAGMA journal_mode = WAL;"
                        "CREATE TABLE leaves (low BLOB PRIMARY KEY, leaf BLOB) WITHOUT ROWID"
                    )
                    self._insert([_SealedLeaf(b"", seal((b"", END_KEY, (), ())))])
        except BrokerFailed:
            self._db.close()
            raise

    def close(self) -> None:
        """After a failed write the WAL stays, for `rewriting`. Close the connection that writes last."""
        with ExitStack() as stack:
            if self._write_failed:
                # The last connection to close tries the checkpoint again and removes the WAL, unless it is read-only.
                with suppress(sqlite3.Error):
                    last = sqlite3.connect(f"{self._path.absolute().as_uri()}?mode=ro", uri=True)
                    stack.callback(last.close)
                    last.execute("PRAGMA schema_version").fetchall()
            self._db.close()

    def find(self, key: bytes) -> Leaf:
        """Return the leaf that covers `key`."""
        leaf, _ = self._find(key)
        return leaf

    def sealed_from(self, key: bytes, about_bytes: int) -> tuple[list[bytes], bytes]:
        """Check and return leaves as stored, from the one that covers `key`; and the key after them."""
        found = []
        while key != END_KEY and about_bytes > 0:
            leaf, sealed = self._find(key)
            found.append(sealed)
            key = leaf.high
            about_bytes -= len(sealed)
        return found, key

    def freeze(self) -> None:
        """Keep reading the present checkpoint, whatever is written later."""
        with self._errors():
            self._db.execute("BEGIN")
        self.find(b"")

    def copy_in(self, sealed_leaves: Iterable[bytes]) -> None:
        """Add leaves from another replica's `sealed_from` to a new file."""
        with self._transaction():
            self._insert([_SealedLeaf(self._unseal(sealed).low, sealed) for sealed in sealed_leaves])

    def write(self, cleared: Mapping[bytes, bytes], keys: Sequence[bytes], rows: Mapping[bytes, Any]) -> None:
        """In one durable transaction, clear ranges and then set rows. `keys` is sorted; None deletes."""
        with self._transaction():
            for low, high in cleared.items():
                self._clear(low, high)
            changed: list[_SealedLeaf] = []
            start = 0
            while start < len(keys):
                leaf, sealed = self._find(keys[start])
                row_bytes = len(sealed) // len(leaf.keys) if len(leaf.keys) >= _TELLING_ROWS else 0
                stop = bisect_left(keys, leaf.high, start)
                merged = dict(zip(leaf.keys, leaf.values, strict=True))
                for key in keys[start:stop]:
                    if (value := rows[key]) is None:
                        merged.pop(key, None)
                    else:
                        merged[key] = value
                start = stop
                order = sorted(merged)
                leaf = Leaf(leaf.low, leaf.high, order, list(map(merged.__getitem__, order)))
                changed += _split(leaf, row_bytes * len(order))
                if not order or len(changed) >= _LEAVES_PER_STATEMENT:
                    self._insert(changed)
                    changed = []
                    self._drop_if_empty(leaf)
            self._insert(changed)

    def _clear(self, low: bytes, high: bytes) -> None:
        first = self.find(low)
        last = self.find(high)
        before = bisect_left(first.keys, low)
        after = bisect_left(last.keys, high)
        keys = [*first.keys[:before], *last.keys[after:]]
        leaf = Leaf(first.low, last.high, keys, [*first.values[:before], *last.values[after:]])
        self._db.execute("DELETE FROM leaves WHERE low > ? AND low <= ?", (first.low, last.low))
        self._insert(_split(leaf))
        self._drop_if_empty(leaf)

    def _drop_if_empty(self, leaf: Leaf) -> None:
        """Give an empty leaf's range to the next one."""
        if not leaf.keys and leaf.high != END_KEY:
            following = self.find(leaf.high)
            self._db.execute("DELETE FROM leaves WHERE low = ?", (leaf.high,))
            self._insert(_split(following._replace(low=leaf.low)))

    def _insert(self, rows: Sequence[_SealedLeaf]) -> None:
        for start in range(0, len(rows), _LEAVES_PER_STATEMENT):
            some = rows[start : start + _LEAVES_PER_STATEMENT]
            # A few fixed sizes, padded with repeats, keep SQLite's statement cache small.
            count = 1 << (len(some) - 1).bit_length()
            padding = [some[-1]] * (count - len(some))
            values = list(chain(*some, *padding))
            self._db.execute("INSERT OR REPLACE INTO leaves VALUES " + ",".join(["(?,?)"] * count), values)

    def _find(self, key: bytes) -> tuple[Leaf, bytes]:
        try:
            query = "SELECT leaf FROM leaves WHERE low <= ? ORDER BY low DESC LIMIT 1"
            rows = self._db.execute(query, (key,)).fetchall()
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise self._translate(error) from error
        sealed = rows[0][0] if rows else b""
        leaf = self._unseal(sealed)
        if not leaf.low <= key < leaf.high:
            raise Damaged("the state store is damaged: some of its rows are missing")
        return leaf, sealed

    def _unseal(self, sealed: object) -> Leaf:
        fields = unseal(sealed) if isinstance(sealed, bytes) else None
        match fields:
            case None:
                raise Damaged("the state store is damaged: some of its rows fail their checksum")
            case (bytes(low), bytes(high), tuple(keys), tuple(values)) if len(keys) == len(values):
                return Leaf(low, high, keys, values)
        raise Damaged("the state store is damaged: some of its rows are malformed")

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        self._write_failed = True  # until it has ended well
        with self._errors():
            self._db.execute("BEGIN IMMEDIATE")
            with self._db:
                yield
            # Emptying the write-ahead log means that damage to it cannot mix two checkpoints.
            self._db.execute("PRAGMA busy_timeout = 20")
            self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchall()
            self._db.execute("PRAGMA busy_timeout = 1000")
        self._write_failed = False

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, UnicodeDecodeError) as error:  # the latter: a damaged name in SQLite's message
            raise self._translate(error) from error

    def _translate(self, error: Exception) -> BrokerFailed:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in _NOT_DAMAGE:
            kind = StateFull if code == sqlite3.SQLITE_FULL else BrokerFailed
            return kind(f"cannot use {self._path}: {error}. Check the disk, and start the broker again.")
        return Damaged(f"the state store is damaged: {error}")


def _split(leaf: Leaf, size_bytes: int = 0) -> list[_SealedLeaf]:
    """Seal a leaf, as several if it has grown too large. An estimate of its size may spare sealing it whole first."""
    count = len(leaf.keys)
    if size_bytes <= _LEAF_BYTES or count < 2:
        sealed = seal(tuple(leaf))
        size_bytes = len(sealed)
        if size_bytes <= _LEAF_BYTES or count < 2:
            return [_SealedLeaf(leaf.low, sealed)]
    piece_count = size_bytes * 5 // (_LEAF_BYTES * 4) + 1  # so that each is at most four fifths full
    step = max(1, count // piece_count)
    pieces = []
    for start in range(0, count, step):
        stop = start + step
        low = leaf.keys[start] if start else leaf.low
        high = leaf.keys[stop] if stop < count else leaf.high
        pieces += _split(Leaf(low, high, leaf.keys[start:stop], leaf.values[start:stop]))
    return pieces
