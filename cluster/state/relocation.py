"""Carries delayed messages, open transactions and dead letters forward in the log, so that they do not hold it.

So it does with the few batches that are still in their queues in a part of the log that is mostly expired.

Only a row's place changes. Its key stays, and with it the ids, the cancels and the order of release.
"""

from collections.abc import Iterator
from itertools import chain, islice, takewhile
from typing import Any, NamedTuple, Protocol

from mqcluster.cluster.state.commands import GiveUp, Relocate
from mqcluster.cluster.state.dead_letters import LETTERS, DeadLetters
from mqcluster.protocol.limits import MIB
from mqcluster.scheduler.state.applying import applies
from mqcluster.scheduler.state.delays import DELAYED_BATCHES, DelayedBatch, Schedule
from mqcluster.scheduler.state.transactions import OPEN, Transactions
from mqcluster.storage.anchors import ADDRESS, Anchor, Anchors
from mqcluster.storage.command_framing import Context
from mqcluster.storage.effects import Effect, Effects
from mqcluster.storage.queues import QUEUED_BATCHES, Extent, Head, IndexedBatch, Queues, key_of_batch
from mqcluster.storage.state import Store, Table

_PAGE_ROWS = 64  # reading them takes about a time slice
_PAGE_BYTES = MIB
_SEARCH_LOOKS = 16  # what finding a place in a queue counts as, in rows


class Stored(Protocol):
    """A row that points into the log."""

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
    """A row whose bytes are still needed."""

    table: bytes
    key: bytes
    row: Stored


class RowsRelocated(Effect):
    """A `Relocate` command was applied."""

    record_address: int


class Relocation:
    """Finds the rows that hold the log back, and points them at copies."""

    def __init__(
        self,
        store: Store,
        queues: Queues,
        schedule: Schedule,
        transactions: Transactions,
        letters: DeadLetters,
        effects: Effects,
    ) -> None:
        self._effects = effects
        self._tables: dict[bytes, RelocatableTable] = {
            DELAYED_BATCHES: schedule,
            OPEN: transactions,
            LETTERS: letters,
            QUEUED_BATCHES: queues,
        }
        self._queues = queues
        self._anchors = Anchors(store)
        # Until a delayed or half batch is first moved, its key is an address in its bytes. Other rows have anchors.
        self._indexes: list[tuple[Table[Any], bytes | None]] = [
            (store.table(DELAYED_BATCHES, DelayedBatch), DELAYED_BATCHES),
            (store.table(OPEN, bool), OPEN),
            (self._anchors.rows, None),
        ]

    def pages(self, start: int, address: int) -> Iterator[list[OwedRow]]:
        """Yield what is owed between two addresses. The state may change between pages, and some are empty."""
        for index, table in self._indexes:
            low: bytes | None = ADDRESS.pack(start)
            while low is not None:
                page, low = self._page(index, table, low, address)
                yield page

    def pages_with_queues(self, start: int, address: int) -> Iterator[list[OwedRow]]:
        """Like `pages`, for a part of the log from which the queues may not have been trimmed."""
        return chain(self.pages(start, address), self._queued_pages(start, address))

    def _queued_pages(self, start: int, address: int) -> Iterator[list[OwedRow]]:
        """Yield the batches that entered their queues between two addresses, and still lie there."""
        page: list[OwedRow] = []
        size_bytes = 0
        for looks, owed in enumerate(self._queued(start, address), 1):
            if owed is not None:
                size_bytes += owed.row.extent.size_bytes
            if looks % _PAGE_ROWS == 0 or (page and size_bytes > _PAGE_BYTES):
                yield page
                page = []
                size_bytes = 0 if owed is None else owed.row.extent.size_bytes
            if owed is not None:
                page.append(owed)
        if page:
            yield page

    def _queued(self, start: int, address: int) -> Iterator[OwedRow | None]:
        """Yield each such batch, and None for other work. No scan is open at a yield."""
        head: Head | None = None
        while (head := next(self._queues.heads(address, head), None)) is not None:
            offset = self._queues.first_stored_from(head, start)
            yield from [None] * _SEARCH_LOOKS
            while batches := self._next_batches(head, offset, address):
                offset = batches[-1].offset + batches[-1].messages
                for batch in batches:
                    is_moved = batch.extent != batch.first_extent  # and then found by its anchor
                    yield None if is_moved else OwedRow(QUEUED_BATCHES, key_of_batch(head.topic_id, batch), batch)

    def _next_batches(self, head: Head, offset: int, address: int) -> list[IndexedBatch]:
        batches = islice(self._queues.batches(head.topic_id, head.queue, offset), _PAGE_ROWS)
        return list(takewhile(lambda batch: batch.first_extent.address < address, batches))

    def _page(
        self, index: Table[Any], table: bytes | None, low: bytes, address: int
    ) -> tuple[list[OwedRow], bytes | None]:
        """Return a page, and the key that the next one starts at."""
        page: list[OwedRow] = []
        size_bytes = 0
        for count, (index_key, value) in enumerate(index.scan(low, ADDRESS.pack(address))):
            if count == _PAGE_ROWS:
                return page, index_key
            anchor = value if table is None else Anchor(table, index_key)
            row = self._tables[anchor.table].owed(anchor.key)
            # A row that has been moved on lies after this key, and is found by its newer anchor.
            if row is not None and row.extent.address <= ADDRESS.unpack(index_key)[0]:
                size_bytes += row.extent.size_bytes
                if page and size_bytes > _PAGE_BYTES:
                    return page, index_key
                page.append(OwedRow(anchor.table, anchor.key, row))
        return page, None

    @applies
    def relocate(self, context: Context, command: Relocate) -> None:
        self._effects.append(RowsRelocated(context.record_address))
        start = 0
        for copied in command.rows:
            table = self._tables[copied.table]
            row = table.owed(copied.key)
            if row is not None and row.extent.address == copied.from_address:
                extent = context.extent(start, copied.size_bytes, row.extent.crc)
                table.relocate(copied.key, extent)
                self._anchors.add(extent.address, copied.table, copied.key)
            start += copied.size_bytes

    @applies
    def give_up(self, context: Context, command: GiveUp) -> None:
        self._tables[command.table].give_up(command.key, context.latest_ms)
