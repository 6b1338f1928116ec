"""Carries delayed messages, open transactions and dead letters forward in the log, so that they do not hold it.

Only a row's place changes. Its key stays, and with it the ids, the cancels and the order of release.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.limits import MIB
from mqcluster.replication.commands import Command, Context
from mqcluster.scheduler.state.delays import DelayedBatch
from mqcluster.scheduler.state.sorted_batches import rest_of_run
from mqcluster.storage.anchors import ADDRESS, Anchors
from mqcluster.storage.queues import Extent, read_extents
from mqcluster.storage.segments import Segments
from mqcluster.storage.state import Store

_PAGE_ROWS = 256
_PAGE_BYTES = MIB


class Stored(Protocol):
    @property
    def extent(self) -> Extent: ...


class RelocatableTable(Protocol):
    """A table whose rows point into the log."""

    def owed(self, key: bytes) -> Stored | None:
        """Return the row, if its bytes are still needed."""

    def relocate(self, key: bytes, extent: Extent) -> None:
        """Point the row at a copy."""

    def give_up(self, key: bytes, now_ms: int) -> None:
        """Do without the row's bytes, which are lost."""


class OwedRow(NamedTuple):
    table: bytes
    key: bytes
    row: Stored


class Relocation:
    def __init__(
        self, store: Store, by_id: dict[bytes, RelocatableTable], anchored: dict[bytes, RelocatableTable]
    ) -> None:
        """Until a row of a table in `by_id` is first moved, its key is an address in its bytes."""
        self.last_move = -1  # the address of the newest MOVE that was applied since it was opened
        self._keepers, self._anchors = by_id | anchored, Anchors(store)
        self._indexes = [*((store.table(table), table) for table in by_id), (self._anchors.rows, None)]

    def pages(self, log_start: int, address: int) -> Iterator[list[OwedRow]]:
        """Yield what is owed between two addresses. The state may change between pages, and some are empty."""
        for index, table in self._indexes:
            low: bytes | None = ADDRESS.pack(log_start)
            while low is not None:
                rows, low = index.scan(low, ADDRESS.pack(address)), None
                page: list[OwedRow] = []
                size_bytes = 0
                for count, (index_key, anchor) in enumerate(rows):
                    name, key = anchor if table is None else (table, index_key)
                    row = self._keepers[name].owed(key)
                    due = row is not None and row.extent.address < address
                    size_bytes += row.extent.size_bytes if row is not None and due else 0
                    if count == _PAGE_ROWS or (page and size_bytes > _PAGE_BYTES):
                        low = index_key
                        break
                    if row is not None and due:
                        page.append(OwedRow(name, key, row))
                yield page

    def move(self, context: Context, items: Any) -> None:
        """Each item names the address that it was copied from, so a stale or repeated one does nothing."""
        start, self.last_move = 0, context.record_address
        for table, key, from_address, size_bytes in items:
            keeper = self._keepers[table]
            if (row := keeper.owed(key)) is not None and row.extent.address == from_address:
                extent = context.extent(start, size_bytes, row.extent.crc)
                keeper.relocate(key, extent)
                self._anchors.add(extent.address, table, key)
            start += size_bytes

    def give_up(self, context: Context, table: bytes, key: bytes) -> None:
        """Only `recover` proposes it."""
        self._keepers[table].give_up(key, context.latest_ms)


def build_move(segments: Segments, page: list[OwedRow]) -> tuple[tuple[Any, ...], bytes]:
    """Read and check the bytes, and return the command with its blob. It blocks, and does not touch the state."""
    copies = [_copy(segments, cargo.row) for cargo in page]
    items = [(table, key, row.extent.address, len(copy)) for (table, key, row), copy in zip(page, copies, strict=True)]
    return (Command.MOVE, items), b"".join(copies)


def _copy(segments: Segments, row: Stored) -> Buffer:
    if isinstance(row, DelayedBatch) and row.cursor is not None:
        return rest_of_run(segments, row)
    return read_extents(segments, [row.extent])[0]
