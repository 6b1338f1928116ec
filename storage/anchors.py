"""Finds, by address, the rows whose keys do not say where in the log their bytes lie.

An anchor may outlive its row. It goes with the part of the log that it points to.
"""

import struct
from typing import NamedTuple

from mqcluster.storage.state import Store

ADDRESS = struct.Struct(">Q")


class Anchor(NamedTuple):
    """Names the row that points to an address."""

    table: bytes
    key: bytes


class Anchors:
    """The table of anchors, by address."""

    def __init__(self, store: Store) -> None:
        self.rows = store.table(b"u", Anchor)

    def add(self, address: int, table: bytes, key: bytes) -> None:
        self.rows.put(ADDRESS.pack(address), Anchor(table, key))

    def drop(self, start: int, end: int) -> None:
        self.rows.clear(ADDRESS.pack(start), ADDRESS.pack(end))
