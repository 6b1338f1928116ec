"""Making one page from the broker groups' own lists. The next page goes on from a position in each of them."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

from mqcluster.client.admin.base import AdminBase
from mqcluster.client.admin.figures import Listing
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.summary import ROWS_PER_PAGE

Row = TypeVar("Row")
Position = TypeVar("Position")

# A page ends early once this much has been read for it, since it passes through a broker's memory.
_MAX_READ_BYTES = 16 * MIB
_MAX_REQUESTS = 40


class Chunk(NamedTuple, Generic[Row, Position]):
    """What one request gave."""

    rows: list[tuple[Row, Position]]  # each with the position from which the list goes on after it
    then: Position | None  # where the next request starts, unless the list has ended
    size_bytes: int


class _Merge(Generic[Row, Position]):
    """The broker groups' lists, as far as they have been read for one page."""

    def __init__(
        self,
        read: Callable[[BrokerGroup, Position], Awaitable[Chunk[Row, Position]]],
        positions: Mapping[str, Position],
    ) -> None:
        self.positions = dict(positions)  # after the rows that have been taken
        self._read = read
        self._unread: dict[str, Position | None] = dict(positions)
        self._waiting: dict[str, deque[tuple[Row, Position]]] = {name: deque() for name in positions}
        self._read_bytes = 0
        self._requests = 0

    @property
    def has_read_enough(self) -> bool:
        return self._read_bytes > _MAX_READ_BYTES or self._requests > _MAX_REQUESTS + len(self.positions)

    def to_refill(self) -> list[str]:
        return [name for name, rows in self._waiting.items() if not rows and self._unread[name] is not None]

    async def refill(self, group: BrokerGroup) -> None:
        position = self._unread[group.name]
        assert position is not None
        chunk = await self._read(group, position)
        self._waiting[group.name].extend(chunk.rows)
        self._unread[group.name] = chunk.then
        if not chunk.rows and chunk.then is not None:
            self.positions[group.name] = chunk.then
        self._read_bytes += chunk.size_bytes
        self._requests += 1

    def pass_over(self, names: Iterable[str]) -> None:
        """Ask these broker groups for nothing more on this page."""
        self._unread.update(dict.fromkeys(names))

    def first(self, order: Callable[[Row], Any]) -> str | None:
        """Name the broker group whose row comes next."""
        names = [name for name, rows in self._waiting.items() if rows]
        return min(names, key=lambda name: order(self._waiting[name][0][0]), default=None)

    def take(self, name: str) -> Row:
        row, self.positions[name] = self._waiting[name].popleft()
        return row


class MergingAdmin(AdminBase):
    """The part of `Admin` on which the dashboard's lists are built."""

    async def _merged_page(
        self,
        read: Callable[[BrokerGroup, Position], Awaitable[Chunk[Row, Position]]],
        after: Mapping[str, Position],
        first: Position,
        order: Callable[[Row], Any],
    ) -> Listing[Row, Mapping[str, Position]]:
        merge = _Merge(read, {group.name: after.get(group.name, first) for group in await self._groups()})
        rows: list[Row] = []
        silent: dict[str, str] = {}
        while True:
            while names := merge.to_refill():
                if merge.has_read_enough:
                    return Listing(rows, merge.positions, silent)
                answered, newly_silent = await self._on_available(map(self._cluster.group, names), merge.refill)
                merge.pass_over(set(names) - set(answered))
                silent |= newly_silent
            if (name := merge.first(order)) is None:
                return Listing(rows, None, silent)
            if len(rows) == ROWS_PER_PAGE:
                return Listing(rows, merge.positions, silent)
            rows.append(merge.take(name))
