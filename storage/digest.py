"""A digest of the state store's rows that is equal on all replicas at the same applied index.

It covers what the log decides, and nothing else: not how rows are packed into leaves, nor which are still in memory,
nor where the last checkpoint was. A row counts by its meaning, since versions may store one meaning in several ways.
"""

import hashlib
import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from mqcluster.protocol.codec import encode
from mqcluster.protocol.limits import KIB
from mqcluster.storage.leaves import END_KEY
from mqcluster.storage.state import APPLIED_KEY, Store, TooManyLeaves

# Replicas must end a slice at the same row, so these are part of the protocol between them.
SLICE_ROWS = 500
SLICE_BYTES = 32 * KIB
# Any row that has changed since the last checkpoint may be a deleted one, which a slice must read and pass over. While
# there are more such rows than this, it reads no more leaves than this.
_MOST_LEAVES = 128


class SliceDigest(NamedTuple):
    """The digest of some rows that follow each other."""

    digest: bytes
    next_key: bytes  # where the next slice starts, or `END_KEY` after the last


def digest_slice(store: Store, start_key: bytes) -> SliceDigest | None:
    """Digest the rows from a key on, up to the limits of a slice. Call it between entries.

    Return None if that would take too long before the next checkpoint.
    """
    store.forget_leaves()  # so that it reads what the file holds now
    limit = _MOST_LEAVES if store.rows_in_memory > _MOST_LEAVES else math.inf
    with suppress(TooManyLeaves), store.reading_at_most(limit):
        return _digest_rows(store, start_key)
    return None


def _digest_rows(store: Store, start_key: bytes) -> SliceDigest:
    digest = hashlib.sha256()
    rows = 0
    size_bytes = 0
    tables = _TablesByPrefix(store)
    for key, plain in store.scan(start_key, END_KEY):
        if key == APPLIED_KEY:
            continue
        if rows == SLICE_ROWS or size_bytes >= SLICE_BYTES:
            return SliceDigest(digest.digest(), key)
        encoded = encode((key, tables.canonical(key, plain)))
        digest.update(encoded)
        rows += 1
        size_bytes += len(encoded)
    return SliceDigest(digest.digest(), END_KEY)


class _TablesByPrefix:
    """Finds the table that a key belongs to, which is the one with the longest prefix."""

    def __init__(self, store: Store) -> None:
        self._by_first_byte: dict[bytes, dict[bytes, Callable[[Any], Any]]] = {}
        for prefix in sorted(store.tables, key=len, reverse=True):
            self._by_first_byte.setdefault(prefix[:1], {})[prefix] = store.tables[prefix].canonical_row

    def canonical(self, key: bytes, plain: Any) -> Any:
        for prefix, canonical_row in self._by_first_byte.get(key[:1], {}).items():
            if key.startswith(prefix):
                with suppress(TypeError, ValueError, LookupError):  # a row of the wrong shape counts as it is
                    return canonical_row(plain)
                break
        return plain
