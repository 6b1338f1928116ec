"""The requests that find messages, by key or by id."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from operator import attrgetter, itemgetter
from typing import NamedTuple

import trio

from mqcluster.cluster.leader.coordinator import Coordinator
from mqcluster.cluster.lookup.extract import Contents, Copy, hash_keys, may_hold, read_contents, read_mentions
from mqcluster.cluster.lookup.indexer import Index
from mqcluster.cluster.lookup.search import Case, Search
from mqcluster.cluster.lookup.trace import Tracer
from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.cluster.state.commands import Barrier, Send
from mqcluster.cluster.state.commands_groups import RedriveToTopic
from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.batch import pack_payload
from mqcluster.protocol.codec import encode
from mqcluster.protocol.ids import parse_id
from mqcluster.protocol.limits import MIB, check_name
from mqcluster.protocol.requests.lookups import FindMessages, ShowMessage, TracedMessage
from mqcluster.protocol.rocketmq_groups import DEAD_LETTER_PREFIX, RETRY_PREFIX
from mqcluster.protocol.traces import Page, Trace
from mqcluster.replication.heartbeat_priority import HeartbeatPriority
from mqcluster.replication.leadership import Proposals
from mqcluster.replication.log_reader import LogReader
from mqcluster.replication.segment_gc import SegmentCollector
from mqcluster.storage.log import CommitLog
from mqcluster.storage.lookup_index import KEYS, Span

PAGE_MESSAGES = 256
_PAGE_BYTES = MIB
_PAGE_RECORDS = 256
_PAGE_ROWS = 2048  # of its messages' groups
# How long a request waits for an index that is far behind, before it says so.
_INDEX_WAIT_S = 1.0


class Cursor(NamedTuple):
    """Where a page of a look-up starts."""

    address: int  # of a record in the log
    position: int  # in the order of sending, within that record


class _Match(NamedTuple):
    """A message of a record that has the key."""

    copy: Copy
    contents: Contents
    index_in_copy: int
    position: int  # in the order of sending


class LookupHandlers:
    """Searches the look-up index, and traces each message that it finds."""

    def __init__(
        self,
        proposals: Proposals,
        reader: LogReader,
        log: CommitLog,
        segment_gc: SegmentCollector,
        heartbeats: HeartbeatPriority,
        machine: Machine,
        index: Index,
        coordinator: Coordinator,
    ) -> None:
        self._proposals = proposals
        self._reader = reader
        self._log = log
        self._segment_gc = segment_gc
        self._heartbeats = heartbeats
        self._machine = machine
        self._index = index
        self._coordinator = coordinator

    @handles(FindMessages)
    async def find(self, request: FindMessages, exchange: Exchange) -> Page:
        """A message whose send has been truncated from the log may be on several pages."""
        topic = request.topic
        check_name("topic", topic)

        async def look_up(search: Search, log_start: int) -> tuple[Cursor | None, list[Trace]]:
            topic_id = self._machine.topics.get(topic).id
            subscriptions = self._machine.consumer_groups.subscriptions.subscriptions_after(
                b"", topic_id, _PAGE_ROWS // 2
            )
            most = max(1, min(request.limit, PAGE_MESSAGES, _PAGE_ROWS // (len(subscriptions) + 1)))
            start = max(log_start, self._machine.log_start.address_before(request.since_ms))
            if request.backwards:
                following = await self._collect_backwards(search, request, most, start)
            else:
                cursor = max(Cursor(start, 0), Cursor(request.from_address, request.from_position))
                following = await self._collect(search, request, most, start, cursor)
            traces = await self._trace(search, topic)
            if not request.backwards and not _holds_copies(topic):
                traces.sort(key=attrgetter("id"))  # relocation takes some messages past later ones that stay in place
            return following, [trace for trace in traces if trace.stored_ms >= request.since_ms]

        return await self._answer(exchange, look_up)

    @handles(ShowMessage)
    async def show(self, request: ShowMessage, exchange: Exchange) -> Page:
        message_id = parse_id(self._log.identity.group_id, request.message_id)

        async def look_up(search: Search, log_start: int) -> tuple[None, list[Trace]]:
            search.cases[message_id] = Case(message_id)
            traces = await self._trace(search, None)
            if traces and not exchange.user.may(Right.CONSUME, traces[0].topic):
                raise exchange.user.refusal(Right.CONSUME, "this message's topic")
            return None, traces

        return await self._answer(exchange, look_up)

    async def _answer(
        self, exchange: Exchange, look_up: Callable[[Search, int], Awaitable[tuple[Cursor | None, list[Trace]]]]
    ) -> Page:
        with trio.move_on_after(_INDEX_WAIT_S) as waiting:
            await self._index.cover(self._log.applied.end)
        if waiting.cancelled_caught:
            return Page(unindexed_bytes=max(1, self._log.applied.end - self._index.covered))
        async with exchange.connection.lookup_lock:
            gaps = self._machine.log_start.gaps
            with self._segment_gc.keeping(gaps):
                search = Search(self._reader, self._log, self._heartbeats, self._machine, self._index, gaps)
                cursor, traces = await look_up(search, gaps.log_start)
            # Once an entry commits in the same term, no other leader has acknowledged anything that this one lacked.
            await self._proposals.execute(Barrier())
            async with exchange.connection.reading:
                exchange.reply_blob = encode([_with_message(search, trace) for trace in traces])
        return Page(cursor=cursor)

    async def _collect(self, search: Search, request: FindMessages, most: int, start: int, at: Cursor) -> Cursor | None:
        """Open a case for each message from `at` on, until the page is full. Return where to go on, if anywhere."""
        address, position = at
        for _ in search.passes():
            end = self._log.applied.end
            (addresses,) = (
                await self._index.search(KEYS, hash_keys([request.key]), Span(address, end), _PAGE_RECORDS)
            ).values()
            for address in addresses:
                async with aclosing(self._matches(search, request, start, address, Span(position, end))) as matches:
                    async for match in matches:
                        if not await _add_if_room(search, match, most):
                            return Cursor(address, match.position)
            if len(addresses) == _PAGE_RECORDS:
                return Cursor(address + 1, 0)
            address = max(address, end)
        return None

    async def _collect_backwards(self, search: Search, request: FindMessages, most: int, start: int) -> Cursor | None:
        """The same, from the last message before the request's cursor."""
        (key_hash,) = hash_keys([request.key])
        records = Span(start, max(start, min(request.from_address, self._log.applied.end)))
        addresses, searched_from = await self._index.search_last(KEYS, key_hash, records, _PAGE_RECORDS)
        positions = Span(0, request.from_position)
        for address in reversed(addresses):
            async with aclosing(self._matches(search, request, start, address, positions)) as matches:
                async for match in matches:
                    if not await _add_if_room(search, match, most):
                        return Cursor(address + 1, match.position + 1)
        return None if searched_from == start else Cursor(searched_from, request.from_position)

    async def _matches(
        self, search: Search, request: FindMessages, start: int, address: int, positions: Span
    ) -> AsyncGenerator[_Match, None]:
        """Yield the messages of one record that have the key, in the request's direction."""
        if address in search.gaps:
            return
        text = request.key.encode()
        of_copies = _holds_copies(request.topic)
        entry = await search.read_entry(address)
        mentions = read_mentions(entry, self._machine)
        for copy in reversed(list(mentions)) if request.backwards else mentions:
            await search.slices.yield_if_over()
            if not (isinstance(copy, Copy) and self._may_be_of(copy, request.topic) and may_hold(entry, copy, text)):
                continue
            if copy.address + copy.messages <= positions.start or copy.address >= positions.end:
                continue
            contents = await read_contents(entry, copy)
            places = sorted(await _places(copy, contents, request.key), key=itemgetter(1), reverse=request.backwards)
            for index, place in places:
                # A later copy of a message whose send is searched too would only repeat it.
                send_is_searched = contents.ids[index] >= start and contents.ids[index] not in search.gaps
                is_first = copy.kind is Send or not send_is_searched or of_copies
                if is_first and positions.start <= place < positions.end:
                    yield _Match(copy, contents, index, place)

    def _may_be_of(self, copy: Copy, topic: str) -> bool:
        if copy.kind is RedriveToTopic or (copy.sent_back and copy.sent_back[1] == topic):
            return True
        if isinstance(copy.owner, int):
            subscription = self._machine.consumer_groups.subscriptions.get(copy.owner)
            return topic == (self._machine.topics.name_of(copy.owner) if subscription is None else subscription.topic)
        return copy.owner in (topic, None)

    async def _trace(self, search: Search, topic: str | None) -> list[Trace]:
        """The state moves on while the log is read. So the traces stand only if the log has nothing more by then."""
        if not search.cases:
            return []
        await search.find_sends()
        for _ in search.passes():
            await search.gather()
        while True:
            traces = []
            for case in search.cases.values():
                traces.append(await Tracer(self._machine, self._coordinator, search, case, topic).trace())
                await search.slices.yield_if_over()
            if not await search.gather():
                return list(filter(None, traces))


def _holds_copies(topic: str) -> bool:
    """Tell whether a topic's messages were first sent to other topics."""
    return topic.startswith((RETRY_PREFIX, DEAD_LETTER_PREFIX))


async def _add_if_room(search: Search, match: _Match, most: int) -> bool:
    if len(search.cases) >= most or search.size_bytes >= _PAGE_BYTES:
        return False
    await search.add(match.copy, match.contents, match.index_in_copy)
    search.cases[match.contents.ids[match.index_in_copy]].position = match.position
    return True


async def _places(copy: Copy, contents: Contents, key: str) -> list[tuple[int, int]]:
    """Return the index of each message with the key, and a position that follows the order of sending."""
    places = await contents.with_key(key)
    return [(i, copy.address + (contents.ids[i] - copy.first_id if copy.is_sorted else i)) for i in places]


def _with_message(search: Search, trace: Trace) -> TracedMessage:
    case = search.cases[trace.id]
    assert case.message is not None
    body, columns = case.message
    return TracedMessage(trace, *pack_payload([body], columns), case.position)
