"""Gathering from the log all that concerns some messages."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from mqcluster.cluster.lookup.extract import (
    Contents,
    Copy,
    Event,
    EventName,
    hash_ids,
    hash_name,
    read_contents,
    read_mentions,
)
from mqcluster.cluster.lookup.indexer import Index, read_entries
from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.state.commands import Send
from mqcluster.cluster.state.commands_groups import FailMessages, Redrive, RedriveToTopic, SendBack
from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.batch import Columns, Origin
from mqcluster.protocol.limits import KIB
from mqcluster.protocol.rocketmq_groups import retry_topic
from mqcluster.replication.heartbeat_priority import HeartbeatPriority
from mqcluster.replication.log_reader import LogReader
from mqcluster.scheduler.state.applying import Command
from mqcluster.scheduler.state.commands import Decide
from mqcluster.storage.gaps import Gaps
from mqcluster.storage.log import CommitLog
from mqcluster.storage.lookup_index import EVENTS, Span
from mqcluster.storage.records import Entry

_FIRST_READ_BYTES = 4 * KIB
_STRETCH_READ_BYTES = 128 * KIB
# A message may fail in place without end, and only its last failure is told. The others allow for hashes that collide.
_LAST_FAILURES = 4
_MOST_PASSES = 8


class QueuePosition(NamedTuple):
    """A place in the queue index."""

    owner: int  # a topic, or a subscription for its retries
    queue: int
    offset: int


class Candidate(NamedTuple):
    """One message in one copy."""

    copy: Copy
    position: QueuePosition | None  # if the copy was put in a queue
    timer_id: int | None  # its id in the schedule, if it may wait there
    due_ms: int | None
    origin: Origin | None
    message: tuple[bytes, Columns]  # a consumer may send anything back, under any id


class Case:
    """A message that is being traced, and the candidates that have been found for it."""

    def __init__(self, message_id: int) -> None:
        self.id = message_id
        self.position = 0  # in the order of sending, if it was found by a key
        self.message: tuple[bytes, Columns] | None = None  # of the copy that its trace rests on
        self.candidates: dict[int, Candidate] = {}  # by the address of the copy


class Search:
    """One look-up's reading of the log. All of the log but `gaps` must be kept for as long as this is used."""

    def __init__(
        self,
        reader: LogReader,
        log: CommitLog,
        heartbeats: HeartbeatPriority,
        machine: Machine,
        index: Index,
        gaps: Gaps,
    ) -> None:
        self.cases: dict[int, Case] = {}
        self.size_bytes = 0  # of their messages
        self.slices = TimeSlices(heartbeats)
        self.group_id = log.identity.group_id
        self._reader = reader
        self._log = log
        self._machine = machine
        self._index = index
        self.gaps = gaps
        self._events: dict[EventName, dict[int, Event]] = {}
        self._new_names: set[EventName] = set()
        self._searched = gaps.log_start
        self._positions: dict[int, QueuePosition | None] = {}  # of the first message, by the copy's address

    def events(self, kind: type[Command[Any]], *subject: int | str | None) -> list[Event]:
        """Return the events of this name that are known, in order. If it is new, the next `gather` finds them."""
        name = EventName(kind, subject)
        if name not in self._events:
            self._events[name] = {}
            self._new_names.add(name)
        return [event for _, event in sorted(self._events[name].items())]

    def passes(self) -> Iterator[None]:
        """Yield for each pass over what is new in the log, until no message can have slipped through.

        A moved copy stops counting once it has a successor, which may come during the pass. So a pass that may have met
        one is followed by another.
        """
        start = -1
        for _ in range(_MOST_PASSES):
            end = self._log.applied.end
            yield
            if self._index.last_relocation < start:
                return
            start = end

    async def read_entry(self, address: int) -> Entry:
        entries = await read_entries(self._reader, address, self._log.applied.end, _FIRST_READ_BYTES)
        return entries[0]

    async def add(self, copy: Copy, contents: Contents, index: int) -> bool:
        """Note a candidate, and tell whether it is new."""
        message_id = contents.ids[index]
        columns = contents.columns
        case = self.cases.setdefault(message_id, Case(message_id))
        if copy.address in case.candidates:
            return False
        if (message := contents.message(index)) != case.message:
            case.message = message
            self.size_bytes += len(message[0]) + copy.columns_bytes // copy.messages
        if copy.queued and copy.address not in self._positions:
            self._positions[copy.address] = await self._locate(copy, case)
        position = self._positions.get(copy.address)
        index_as_sent = message_id - copy.first_id if copy.is_sorted else index
        due_ms = copy.due_ms
        if not due_ms and columns.dues and (copy.is_sorted or columns.ids):
            due_ms = columns.dues[index]
        case.candidates[copy.address] = Candidate(
            copy,
            position and position._replace(offset=position.offset + index),
            copy.schedule_id and copy.schedule_id + index_as_sent,
            due_ms or None,
            columns.origins[index] if columns.origins else None,
            case.message,
        )
        return True

    async def find_sends(self) -> None:
        """Read the first copy of each message, which its id points to."""
        for case in list(self.cases.values()):
            seen = any(candidate.copy.kind is Send for candidate in case.candidates.values())
            if not seen and (entry := await self._entry_around(case.id)) is not None:
                await self._read(entry)

    async def gather(self) -> bool:
        """Catch up with what is applied now. Tell whether there was anything new."""
        end = self._log.applied.end
        new_names = self._new_names
        self._new_names = set()
        # A name that was searched for before needs only what the log has gained. A new one needs all of it.
        watched = [name for name in self._events if name.kind is not FailMessages and name not in new_names]
        known = [*hash_ids(list(self.cases)), *map(hash_name, watched)]
        new_failures = [hash_name(name) for name in new_names if name.kind is FailMessages]
        new_others = [hash_name(name) for name in new_names if name.kind is not FailMessages]
        first_id = min(self.cases)
        addresses = await self._records_with(known, Span(max(self._searched, first_id), end))
        addresses |= await self._records_with(new_others, Span(self.gaps.log_start, end))
        addresses |= await self._records_with(new_failures, Span(first_id, end), _LAST_FAILURES)
        self._searched = end
        news = False
        for address in sorted(addresses):
            news |= await self._read(await self.read_entry(address))
        return news

    async def _records_with(self, hashes: list[int], within: Span, only_last: int | None = None) -> set[int]:
        """Return the addresses of the records that have these hashes, or of the last few for each."""
        addresses: set[int] = set()
        if hashes and within.start < within.end:
            for matches in (await self._index.search(EVENTS, hashes, within)).values():
                kept = [address for address in matches if address not in self.gaps]
                addresses.update(kept if only_last is None else kept[-only_last:])
        return addresses

    async def _read(self, entry: Entry) -> bool:
        news = False
        cases = self.cases
        for mention in read_mentions(entry, self._machine):
            if isinstance(mention, Event):
                if (known := self._events.get(mention.name)) is not None and mention.address not in known:
                    known[mention.address] = mention
                    news = True
            elif self._may_concern(mention):
                contents = await read_contents(entry, mention)
                for index in [index for index, message_id in enumerate(contents.ids) if message_id in cases]:
                    news |= await self.add(mention, contents, index)
            await self.slices.yield_if_over()
        return news

    def _may_concern(self, copy: Copy) -> bool:
        if copy.kind in (Send, FailMessages, Redrive):  # whose ids need no decoding
            return any(0 <= message_id - copy.first_id < copy.messages for message_id in self.cases)
        return True

    async def _entry_around(self, address: int) -> Entry | None:
        end = self._log.applied.end
        start = self._machine.log_start.stretch_around(address) if address < end else None
        while start is not None:
            for entry in await read_entries(self._reader, start, end, _STRETCH_READ_BYTES):
                if address < (start := entry.end):
                    return entry
        return None

    async def _locate(self, copy: Copy, case: Case) -> QueuePosition | None:
        for owner, queue in self._likely_queues(copy, case):
            if (offset := self._machine.queues.offset_of(owner, queue, copy.moved_from or copy.address)) is not None:
                return QueuePosition(owner, queue, offset)
            await self.slices.yield_if_over()
        return None

    def _likely_queues(self, copy: Copy, case: Case) -> Iterable[tuple[int, int]]:
        machine = self._machine
        owner = copy.owner
        queue = copy.queue
        if copy.kind is Decide:
            if (half_batch := machine.transactions.find(case.id)) is not None:
                return [(half_batch.topic_id, half_batch.queue)]
            earlier = (candidate.copy for candidate in case.candidates.values() if candidate.copy.producer_group)
            owner, queue = next(((half.owner, half.queue) for half in earlier), (None, 0))
        elif copy.kind is SendBack:
            queue = 0
        elif copy.kind is RedriveToTopic and isinstance(owner, int):
            subscription = machine.consumer_groups.subscriptions.get(owner)
            owner = subscription and retry_topic(subscription.group)
            queue = 0
        if owner is None:  # nothing that is left says where it went
            return [(head.topic_id, head.queue) for head in machine.queues.heads(copy.address)]
        if isinstance(owner, str):
            topic = machine.topics.find(owner)
            return [] if topic is None else [(topic.id, queue)]
        # A letter whose queue had gone was redriven to one with a lower number.
        lower_queues = range(queue) if copy.kind is Redrive else ()
        return [(owner, number) for number in (queue, *lower_queues)]
