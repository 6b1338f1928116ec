"""The dashboard's lists of messages, a page at a time. Each page goes on from a position in every broker group."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

from mqcluster.client.admin.dead_letters import DeadLetter, read_dead_letters
from mqcluster.client.admin.figures import Listing
from mqcluster.client.admin.lookup import LookupAdmin, MessageStory, read_trace
from mqcluster.client.message import Message, ReceivedBatch, split_reply
from mqcluster.client.producer.transactions import TransactionInfo, read_half_batches
from mqcluster.client.routing.broker_group import BrokerGroup
from mqcluster.protocol.ids import parse_id
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.requests.groups import ListDeadLetters, SubscriptionChoice
from mqcluster.protocol.requests.lookups import FindMessages, ListNewest
from mqcluster.protocol.requests.transactions import ListTransactions
from mqcluster.protocol.summary import ROWS_PER_PAGE

Row = TypeVar("Row")
Position = tuple[int, int]  # the two numbers of a request's cursor. One that has a single number leaves the first 0
Positions = Mapping[str, Position]  # by broker group

_START = (0, 0)
_END = (2**62, 2**62)
# A page ends early once this much has been read for it, since it passes through a broker's memory.
_MAX_READ_BYTES = 16 * MIB
_MAX_REQUESTS = 40


class _Chunk(NamedTuple, Generic[Row]):
    """What one request gave."""

    rows: list[tuple[Row, Position]]  # each with the position from which the list goes on after it
    then: Position | None  # where the next request starts, unless the list has ended
    size_bytes: int


class _Merge(Generic[Row]):
    """The broker groups' lists, as far as they have been read for one page."""

    def __init__(self, read: Callable[[BrokerGroup, Position], Awaitable[_Chunk[Row]]], positions: Positions) -> None:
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

    def first(self, order: Callable[[Row], float]) -> str | None:
        """Name the broker group whose row comes next."""
        names = [name for name, rows in self._waiting.items() if rows]
        return min(names, key=lambda name: order(self._waiting[name][0][0]), default=None)

    def take(self, name: str) -> Row:
        row, self.positions[name] = self._waiting[name].popleft()
        return row


class BrowsingAdmin(LookupAdmin):
    """The part of `Admin` that pages through messages."""

    async def _newest_messages(self, topic: str, after: Positions) -> Listing[Message, Positions]:
        async def read(group: BrokerGroup, position: Position) -> _Chunk[Message]:
            page, blob = await self._call_in_full(group, ListNewest(topic, None if position == _END else position[1]))
            rows = []
            for (header, payload), address in zip(split_reply(page.batches, blob), page.addresses, strict=True):
                messages = list(ReceivedBatch((group.id, group.name), topic, header, payload).messages())
                rows += [(message, (0, address + message.slot)) for message in reversed(messages)]
            return _Chunk(rows, None if page.more_before is None else (0, page.more_before), len(blob))

        return await self._page(read, after, _END, lambda message: -message.stored_at.timestamp())

    async def _newest_with_key(self, topic: str, key: str, after: Positions) -> Listing[MessageStory, Positions]:
        async def read(group: BrokerGroup, position: Position) -> _Chunk[MessageStory]:
            request = FindMessages(topic, key, 0, ROWS_PER_PAGE + 1, *position, backwards=True)
            page, found = await self._look_up(group, request)
            rows = [(read_trace(group, each), (each.position, each.position)) for each in found]
            return _Chunk(rows, page.cursor, sum(len(each.payload) for each in found))

        return await self._page(read, after, _END, lambda trace: -trace.sent_at.timestamp())

    async def _dead_letters_after(
        self, name: str, only: SubscriptionChoice, after: Positions
    ) -> Listing[DeadLetter, Positions]:
        async def read(group: BrokerGroup, position: Position) -> _Chunk[DeadLetter]:
            page, blob = await self._call_in_full(group, ListDeadLetters(name, *position, only))
            positions = [(page.subscription_id, letter.id + 1) for letter in page.letters]
            rows = list(zip(read_dead_letters(group, page, blob), positions, strict=True))
            return _Chunk(rows, positions[-1] if rows else None, len(blob))

        return await self._page(read, after, _START, lambda letter: letter.died_at.timestamp())

    async def _transactions_after(self, state: str | None, after: Positions) -> Listing[TransactionInfo, Positions]:
        async def read(group: BrokerGroup, position: Position) -> _Chunk[TransactionInfo]:
            _, from_id = position
            reply, blob = await self._call_in_full(group, ListTransactions(from_id))
            rows = []
            for info in read_half_batches(group, reply.rows, blob):
                if state in (None, info.state) and (number := parse_id(group.id, info.id)) >= from_id:
                    rows.append((info, (0, number + 1)))
            then = (0, reply.rows[-1].first_id + len(reply.rows[-1].states)) if reply.rows else None
            return _Chunk(rows, then, len(blob))

        return await self._page(read, after, _START, lambda info: info.stored_at.timestamp())

    async def _page(
        self,
        read: Callable[[BrokerGroup, Position], Awaitable[_Chunk[Row]]],
        after: Positions,
        first: Position,
        order: Callable[[Row], float],
    ) -> Listing[Row, Positions]:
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
