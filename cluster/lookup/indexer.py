"""A broker's own index of its log: which records hold a key, a copy of a message, or an event.

It is built behind the apply point, and lets a burst of sends go first. A look-up waits until the index covers all that
is applied, so the delay costs time and never an answer.
"""

import errno
import logging
import sys
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import islice
from operator import attrgetter

import trio

from mqcluster.cluster.lookup.extract import (
    Event,
    hash_ids,
    hash_keys,
    hash_name,
    may_have_keys,
    read_contents,
    read_mentions,
    unpack_key_hashes,
)
from mqcluster.cluster.lookup.indexed_ranges import IndexedRanges
from mqcluster.cluster.lookup.stale_files import StaleFiles
from mqcluster.cluster.server.time_slices import SLICE_S, UNHURRIED_REST_FACTOR, TimeSlices
from mqcluster.cluster.state.commands import Send
from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.errors import BrokerFailed, DiskFull, InternalError, Unavailable
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import Alarm, Signal
from mqcluster.replication.disk_space import Use
from mqcluster.replication.heartbeat_priority import HeartbeatPriority
from mqcluster.replication.log_reader import LogReader
from mqcluster.storage.disk import DIRECT_BYTES, NoSpace
from mqcluster.storage.gaps import Gaps
from mqcluster.storage.log import CommitLog
from mqcluster.storage.lookup_index import EVENTS, KEYS, Span, Table, TableDamaged, TableFiles, Term
from mqcluster.storage.records import Entry
from mqcluster.storage.segments import Segments
from mqcluster.storage.space import STATE_RESERVE_BYTES
from mqcluster.storage.state import Store

logger = logging.getLogger("mqcluster.cluster")

# A table goes to its file at either size. The first bounds the memory, and the second what a restart reads again.
TABLE_ENTRIES = 256 * 1024
_TABLE_SPAN_BYTES = 64 * MIB
_PERIOD_S = 0.25
_START_S = 1.0
_STEP_BYTES = MIB
# While the log grows faster than this, the index may fall so far behind. Only a leader's is asked anything.
_BURST_BYTES_PER_S = 8 * MIB
_LEADER_LAG_BYTES = 256 * MIB
_FOLLOWER_LAG_BYTES = 1024 * MIB
# Once it must work during a burst, its slices are as long as those of the sends, or it would never keep up.
_BURST_SLICE_S = 0.005
# While nobody waits for it, it rests between slices, or each step of a send would follow one. It does so only for a
# while after it was last up to date, so that it keeps up with any steady load.
_UNHURRIED_S = 5.0
_INLINE_TERMS = 16
_PART_TERMS = 8192  # a record may have millions, so it takes several time slices

Found = dict[int, list[int]]


async def read_entries(reader: LogReader, address: int, end: int, about_bytes: int) -> list[Entry]:
    about_bytes = min(about_bytes, end - address)
    is_long = about_bytes >= DIRECT_BYTES  # a short read, as of an operator's command, is no sign of more to come
    entries, _ = await reader.read(
        address, about_bytes, Segments.read_entries, address, end, about_bytes, wants_cache=is_long
    )
    return entries


class Index:
    """Builds the index in the background, and searches it."""

    def __init__(
        self,
        log: CommitLog,
        store: Store,
        reader: LogReader,
        heartbeats: HeartbeatPriority,
        machine: Machine,
        min_free_bytes: int,
        is_leader: Callable[[], bool],
    ) -> None:
        self._log = log
        self._store = store
        self._reader = reader
        self._machine = machine
        self._min_free_bytes = min_free_bytes
        self._is_leader = is_leader
        self._files = TableFiles(log.segments.disk, log.identity.group_id)
        self._spans: list[Span] = []  # of the files, in order
        self._families: dict[Span, frozenset[int]] = {}  # that each has terms of
        self._table = Table(0)  # all of the log before its start is in files
        self._table_gaps = store.gaps  # when the table was started
        self._stale = StaleFiles()
        self._next_file_start = sys.maxsize  # if the table fills a gap between files, it ends there
        self._opened_at = log.applied.end
        self.ranges = IndexedRanges()
        self.last_relocation = -1  # the address of the newest entry with a `Relocate`, since the broker started
        self.ranges.include_all_before(self._opened_at)
        self._damaged: set[Span] = set()
        self._wanted = 0  # how far a look-up needs the index
        self._failure: Exception | None = None  # of the last step
        self._is_open = False
        self._alarm = Alarm()
        self._progressed = Signal()
        self._slices = TimeSlices(heartbeats)  # they span steps, since a small read does not yield

    @property
    def covered(self) -> int:
        """The address before which every record is indexed."""
        return min(self._damaged).start if self._damaged else self._table.end

    @property
    def _next_range(self) -> tuple[int, int]:
        gaps = self._store.gaps
        stop = min(self._log.applied.end, self._next_file_start)
        start, end = self.ranges.next_from(self._table.end, stop)
        while start < stop and start in gaps:
            start, end = self.ranges.next_from(gaps.skip(start), stop)
        return start, gaps.run_end(start, end)

    def note_relocation(self, record_address: int) -> None:
        self.last_relocation = max(self.last_relocation, record_address)

    async def cover(self, end: int) -> None:
        self._wanted = max(self._wanted, end)
        self._pass_plain_sends()
        while self.covered < end:
            self._slices.rest_factor = 0
            self._alarm.ring_by(0)
            await self._progressed.wait()
            if isinstance(self._failure, OSError):
                raise DiskFull(
                    f"the leader cannot write its look-up index: {self._failure.strerror}. "
                    "Free some space there, or move the lead with: mqcluster transfer ADDRESS"
                )
            if self._failure is not None:
                raise InternalError("the broker cannot build its look-up index. Its log has the cause.")

    async def search(self, family: int, hashes: Iterable[int], within: Span, limit: int = sys.maxsize) -> Found:
        """Return for each hash the addresses of its first `limit` records `within` a span."""
        terms = [(family, value) for value in set(hashes)]
        while True:
            await self.cover(within.end)
            table = self._table
            first = bisect_right(self._spans, within.start, key=attrgetter("end"))
            spans = self._spans[first : bisect_left(self._spans, (min(within.end, table.start),))]
            searches = [partial(self._files.search, span) for span in spans if family in self._families[span]]
            work = partial(_search_each, [*searches, table.search], terms, within, limit)
            try:
                return await trio.to_thread.run_sync(work) if searches or len(terms) > _INLINE_TERMS else work()
            except TableDamaged as damage:
                self._note_damage(damage)

    async def search_last(self, family: int, value: int, within: Span, limit: int) -> tuple[list[int], int]:
        """Return at most `limit` of a hash's last records `within` a span, and the address from which that is all."""
        start = within.start
        while len(found := (await self.search(family, [value], Span(start, within.end), limit + 1))[value]) > limit:
            start = max(found[1], (start + within.end) // 2)
        return found, start

    async def scrub(self) -> None:
        """Check every file, and return when those that are damaged have been made again."""
        for span in list(self._spans):
            try:
                await trio.to_thread.run_sync(self._files.check, span)
            except TableDamaged as damage:
                self._note_damage(damage)
                await self.cover(min(span.end + 1, self._log.applied.end))  # which is past the saving of it

    def _note_damage(self, damage: TableDamaged) -> None:
        if damage.span in self._spans and damage.span not in self._damaged:
            logger.warning("%s; making it again from the log", damage)
            self._damaged.add(damage.span)

    async def run(self) -> None:
        """Build the index. After a failure, which those who wait are told of, it can be run again."""
        try:
            if self._is_open:
                self._start_table(self._table.start)  # it may hold half an entry
            else:
                await self._open()
            await self._keep_up()
        except BrokerFailed:
            raise  # those who wait end with the broker, and their clients ask the next leader
        except Exception as failure:
            self._failure = failure
            self._progressed.fire()
            raise

    async def _keep_up(self) -> None:
        log = self._log
        bursting = True  # a broker that has just started has better things to do
        looked_at = current_clock().monotonic() + _START_S
        looked_end = log.applied.end
        caught_up_at = current_clock().monotonic()
        while True:
            if (now := current_clock().monotonic()) >= looked_at + _PERIOD_S:
                bursting = log.applied.end - looked_end > _BURST_BYTES_PER_S * (now - looked_at)
                looked_at = now
                looked_end = log.applied.end
            lag_bytes = _LEADER_LAG_BYTES if self._is_leader() else _FOLLOWER_LAG_BYTES
            goal = max(self._wanted, log.applied.end - lag_bytes if bursting else looked_end)
            hurried = bursting or self._wanted > self.covered or now > caught_up_at + _UNHURRIED_S
            self._slices.slice_s = _BURST_SLICE_S if bursting else SLICE_S
            self._slices.rest_factor = 0 if hurried else UNHURRIED_REST_FACTOR
            try:
                self._failure = None
                await self._advance(goal)
            except OSError as error:
                self._failure = error
            except Unavailable:
                continue  # retention has truncated what it was reading
            self._progressed.fire()
            if self._failure is not None or self.covered >= max(goal, self._wanted):
                caught_up_at = current_clock().monotonic()
                await self._alarm.sleep_until(trio.current_time() + _PERIOD_S)

    async def _open(self) -> None:
        """Files past the checkpoint are dropped, since nothing here says that they are of this log."""
        strays: list[Span] = []
        self._spans = []
        for span, families in (await trio.to_thread.run_sync(self._files.survey)).items():
            fits = (self._spans[-1].end if self._spans else 0) <= span.start < span.end <= self._opened_at
            if fits and families is not None:
                self._keep(span, families, self._store.gaps)
            else:
                strays.append(span)
        await self._remove(strays)
        self._start_table(0)
        self._is_open = True

    async def _advance(self, goal: int) -> None:
        await self._drop_files()
        if self._table.end < self._store.log_start:
            self._start_table(self._store.log_start)
        self._pass_plain_sends()
        table = self._table
        if self._is_full(table) or table.end == self._next_file_start:
            self._keep(span := await trio.to_thread.run_sync(self._save, table), table.families, self._table_gaps)
            self._start_table(span.end)
        elif table.end < goal:
            for entry in await read_entries(self._reader, *self._next_range, _STEP_BYTES):
                if table.end == entry.address and not self._is_full(table):
                    await self._add(table, entry)
        elif stale := self._stale.next_to_remake(self._spans, self._store.gaps):
            await self._remake(stale)

    async def _remake(self, stale: list[Span]) -> None:
        """Index what is left of some spans in one file. The old ones answer until that is there."""
        table = Table(stale[0].start)
        gaps = self._store.gaps
        with self._reader.keeping_log():
            for span in [span for span in stale if self._families[span]]:  # one without terms has gained none
                for run in gaps.kept(*span):
                    table.end = run.start
                    while table.end < run.stop:
                        for entry in await read_entries(self._reader, table.end, run.stop, _STEP_BYTES):
                            await self._add(table, entry)
        table.end = stale[-1].end
        remade = await trio.to_thread.run_sync(self._files.replace, table)
        self._spans = [span for span in self._spans if span not in stale]
        self._families = {span: self._families[span] for span in self._spans}
        self._keep(remade, table.families, gaps)
        await self._remove(set(stale) - {remade})

    def _save(self, table: Table) -> Span:
        """Leave the log its room on the disk. Only for a look-up that waits is some of that taken."""
        share = 0.5 if self._wanted > table.end else 2
        reserve_bytes = STATE_RESERVE_BYTES + (1 + Use.COPY.segments_left) * self._log.segments.segment_bytes
        if self._log.segments.disk.free_bytes() < max(self._min_free_bytes * share, reserve_bytes):
            raise NoSpace(errno.ENOSPC, "its disk is nearly full")
        return self._files.save(table)

    def _keep(self, span: Span, families: frozenset[int], gaps: Gaps) -> None:
        self._stale.note(span, gaps)
        insort(self._spans, span)
        self._families[span] = families

    def _is_full(self, table: Table) -> bool:
        return table.entries >= TABLE_ENTRIES or table.end - table.start >= _TABLE_SPAN_BYTES

    def _pass_plain_sends(self) -> None:
        self._table.end = self._next_range[0]

    async def _add(self, table: Table, entry: Entry) -> None:
        keys: set[int] = set()
        events: set[int] = set()
        for mention in read_mentions(entry, self._machine):
            if isinstance(mention, Event):
                events.add(hash_name(mention.name))
            elif mention.key_hashes is not None:
                keys.update(unpack_key_hashes(mention.key_hashes))
            elif mention.kind is not Send or may_have_keys(entry, mention):
                contents = await read_contents(entry, mention)
                await self._in_parts(keys.update, hash_keys(contents.keys()))
                if mention.kind is not Send:  # whose ids are its address
                    await self._in_parts(events.update, hash_ids(contents.ids))
            await self._slices.yield_if_over()
        for family, hashes in ((KEYS, keys), (EVENTS, events)):
            await self._in_parts(partial(table.add, entry.address, family), hashes)
        table.end = entry.end

    async def _in_parts(self, take: Callable[[list[int]], None], hashes: Iterable[int]) -> None:
        left = iter(hashes)
        while part := list(islice(left, _PART_TERMS)):
            take(part)
            await self._slices.yield_if_over()

    def _start_table(self, address: int) -> None:
        """Go on at the first record from `address` on that no file covers."""
        address = max(address, self._store.log_start)
        for span in self._spans:
            if span.start <= address < span.end:
                address = span.end
        self._table = Table(address)
        self._table_gaps = self._store.gaps
        self.ranges.include_all_before(address)
        self._next_file_start = next((span.start for span in self._spans if span.start > address), sys.maxsize)

    async def _drop_files(self) -> None:
        dropped = {
            *self._damaged,
            *self._spans[: bisect_right(self._spans, self._log.log_start, key=attrgetter("end"))],
        }
        if dropped:
            self._spans = [span for span in self._spans if span not in dropped]
            self._families = {span: self._families[span] for span in self._spans}
            if self._damaged:
                self._start_table(0)
                self._damaged.clear()
            await self._remove(dropped)

    async def _remove(self, spans: Collection[Span]) -> None:
        if spans:
            await trio.to_thread.run_sync(self._files.remove, spans)


def _search_each(
    searches: list[Callable[..., list[tuple[Term, int]]]], terms: list[Term], within: Span, limit: int
) -> Found:
    found: Found = {value: [] for _, value in terms}
    for search in searches:
        if terms := [term for term in terms if len(found[term[1]]) < limit]:
            for (_, value), address in search(terms, within, limit):
                found[value].append(address)
    return {value: addresses[:limit] for value, addresses in found.items()}
