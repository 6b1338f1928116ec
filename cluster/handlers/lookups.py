"""The requests that find messages, by key or by id."""

from collections.abc import Awaitable, Callable
from typing import Any

import trio

from mqcluster.cluster.auth.users import CONSUME
from mqcluster.cluster.leader.coordinator import Coordinator
from mqcluster.cluster.lookup.extract import Contents, Copy, hash_keys, may_hold, read_mentions
from mqcluster.cluster.lookup.indexer import Index
from mqcluster.cluster.lookup.search import Case, Search, read_entry
from mqcluster.cluster.lookup.trace import Tracer
from mqcluster.cluster.server.connection_context import ConnectionContext, WithBlob
from mqcluster.cluster.state.commands import Barrier, Send
from mqcluster.cluster.state.commands_groups import RedriveToTopic
from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.batch import pack_payload
from mqcluster.protocol.codec import encode
from mqcluster.protocol.errors import AccessDenied, NotLeader
from mqcluster.protocol.ids import parse_id
from mqcluster.protocol.limits import MIB, check_name
from mqcluster.protocol.rocketmq_groups import DEAD_LETTER_PREFIX, RETRY_PREFIX
from mqcluster.protocol.traces import Page, Trace
from mqcluster.replication.node import Node
from mqcluster.storage.lookup_index import KEYS, Span

PAGE_MESSAGES = 256
_PAGE_BYTES = MIB
_PAGE_RECORDS = 256
_PAGE_ROWS = 2048  # of its messages' groups
# How long a request waits for an index that is far behind, before it says so.
_INDEX_WAIT_S = 1.0

Cursor = tuple[int, int]  # a record's address, and the position in it to start at


class LookupHandlers:
    def __init__(self, node: Node, machine: Machine, index: Index, coordinator: Coordinator) -> None:
        self._node, self._machine, self._index, self._coordinator = node, machine, index, coordinator

    async def find(
        self, line: ConnectionContext, topic: str, key: str, since_ms: int, limit: int, *cursor: int
    ) -> WithBlob:
        """Return a page of the messages with a key, oldest first. One whose send is cut may be on several pages."""
        check_name("topic", topic)

        async def search(leads: Search, log_start: int) -> tuple[Cursor | None, list[Trace]]:
            subscriptions = self._machine.consumer_groups.subscriptions.of_topic(self._machine.topics.get(topic).id)
            most = max(1, min(limit, PAGE_MESSAGES, _PAGE_ROWS // (len(subscriptions) + 1)))
            start = max(log_start, self._machine.log_start.address_before(since_ms))
            rest = await self._collect(leads, topic, key, most, start, max((start, 0), (cursor[0], cursor[1])))
            return rest, [s for s in await self._tell(leads, topic) if s.stored_ms >= since_ms]

        return await self._answer(line, search)

    async def show(self, line: ConnectionContext, message_id: str) -> WithBlob:
        position = parse_id(self._node.log.identity.group_id, message_id)

        async def search(leads: Search, log_start: int) -> tuple[None, list[Trace]]:
            leads.cases[position] = Case(position)
            stories = await self._tell(leads, None)
            if stories and not line.may(CONSUME, stories[0].topic):
                raise AccessDenied(
                    f"user {line.user.name!r} lacks the consume right on this message's topic. An operator can "
                    f"grant it with: mqcluster user grant {line.user.name} --consume PATTERN"
                )
            return None, stories

        return await self._answer(line, search)

    async def _answer(
        self, line: ConnectionContext, search: Callable[[Search, int], Awaitable[tuple[Any, list[Trace]]]]
    ) -> WithBlob:
        node, term = self._node, self._node.replica.engine.term
        with trio.move_on_after(_INDEX_WAIT_S) as waiting:
            await self._index.cover(node.log.applied.end)
        if waiting.cancelled_caught:
            return WithBlob(Page(max(1, node.log.applied.end - self._index.covered)), b"")
        async with line.looking_up:
            with node.segment_gc.keeping(log_start := node.store.log_start):
                leads = Search(node, self._machine, self._index, log_start)
                cursor, stories = await search(leads, log_start)
            # Once an entry commits in the same term, no other leader has acknowledged anything that this one lacked.
            await node.execute(Barrier())
            if node.replica.engine.term != term:
                raise NotLeader("this broker lost the lead during the look-up")
            async with line.turn_to_read():
                return WithBlob(Page(0, cursor), encode([_with_message(leads, story) for story in stories]))

    async def _collect(self, leads: Search, topic: str, key: str, most: int, start: int, at: Cursor) -> Cursor | None:
        """Open a case for each message from `at` on, until the page is full. Return where to go on, if anywhere."""
        (address, position), text = at, key.encode()
        of_copies = topic.startswith((RETRY_PREFIX, DEAD_LETTER_PREFIX))  # whose sends were to other topics
        for _ in leads.passes():
            end = self._node.log.applied.end
            (found,) = (await self._index.search(KEYS, hash_keys([key]), Span(address, end), _PAGE_RECORDS)).values()
            for address in found:
                entry = await read_entry(self._node, address)
                for copy in read_mentions(entry, self._machine):
                    await leads.slices.yield_if_over()
                    if not (isinstance(copy, Copy) and self._may_be_of(copy, topic) and may_hold(entry, copy, text)):
                        continue
                    if copy.address + copy.messages <= position:
                        continue
                    contents = Contents(entry, copy)
                    for index, place in sorted(_places(copy, contents, key), key=lambda pair: pair[1]):
                        # A later copy of a message whose send is searched too would only repeat it.
                        if place >= position and (copy.kind is Send or contents.ids[index] < start or of_copies):
                            if len(leads.cases) >= most or leads.size_bytes >= _PAGE_BYTES:
                                return address, place
                            await leads.add(copy, contents, index)
            if len(found) == _PAGE_RECORDS:
                return address + 1, 0
            address = max(address, end)
        return None

    def _may_be_of(self, copy: Copy, topic: str) -> bool:
        if copy.kind is RedriveToTopic or (copy.sent_back and copy.sent_back[1] == topic):
            return True
        if isinstance(copy.owner, int):
            subscription = self._machine.consumer_groups.subscriptions.get(copy.owner)
            return topic == (self._machine.topics.name_of(copy.owner) if subscription is None else subscription.topic)
        return copy.owner in (topic, None)

    async def _tell(self, leads: Search, topic: str | None) -> list[Trace]:
        """The state moves on while the log is read. So the stories stand only if the log has nothing more by then."""
        if not leads.cases:
            return []
        await leads.find_sends()
        for _ in leads.passes():
            await leads.gather()
        while True:
            stories = []
            for case in leads.cases.values():
                stories.append(await Tracer(self._machine, self._coordinator, leads, case, topic).trace())
                await leads.slices.yield_if_over()
            if not await leads.gather():
                return list(filter(None, stories))


def _places(copy: Copy, contents: Contents, key: str) -> list[tuple[int, int]]:
    """Return the index of each message with the key, and a position that follows the order of sending."""
    places = contents.with_key(key)
    return [(i, copy.address + (contents.ids[i] - copy.first_id if copy.is_sorted else i)) for i in places]


def _with_message(leads: Search, story: Trace) -> tuple[Any, ...]:
    message = leads.cases[story.id].message
    assert message is not None
    return story, *pack_payload([message[0]], message[1])
