"""The commit log: the entries that are not yet applied, in memory, over the segments.

It does no writing of its own accord. `next_round` hands out everything that waits as one group commit;
the caller runs `perform` wherever blocking is allowed, and reports back with `finish`.
"""

from collections import deque
from collections.abc import Iterable
from itertools import chain, islice
from typing import NamedTuple

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.limits import KIB, MIB
from mqcluster.protocol.util.buffers import HUGE_BYTES
from mqcluster.storage.gaps import NO_GAPS, Gaps
from mqcluster.storage.identity import Identity, save_identity
from mqcluster.storage.records import MEMBERS, NO_OP, Entry, Mark, make_entry
from mqcluster.storage.segments import Segments
from mqcluster.storage.watermark import Watermark

# Past this, entries that are durable but not yet applied are read back from disk.
_CACHE_BYTES = 16 * MIB
# So much of what has been applied stays in memory, for a follower that is sent it a little late.
_JUST_APPLIED_BYTES = 512 * KIB
_JOIN_BELOW_BYTES = 256 * KIB


class Round(NamedTuple):
    """One group commit, in the order that it is carried out."""

    identity: Identity | None  # to be saved, if it has changed
    erase: bool  # whether a truncated tail must be erased from `address` on
    address: int
    records: list[Buffer]
    last: Entry
    cached: bool  # whether the records should stay in the page cache


class CommitLog:
    """The end of the log: what has been appended, how much of that is durable, and how much has been applied."""

    def __init__(
        self, segments: Segments, identity: Identity, applied: Mark, tail: Iterable[Entry], gaps: Gaps = NO_GAPS
    ) -> None:
        self.segments = segments
        self.gaps = gaps  # what may be gone from the disk. It follows the checkpoint's
        self.identity = self.durable_identity = identity
        # The last applied entry comes first.
        self.entries = [Entry(None, applied.index, applied.term, applied.end, applied.end, NO_OP), *tail]
        self.durable = self.entries[-1]  # the last entry that is synced
        self._handed_out = self.entries[-1]  # the last entry that a round has taken
        self._handed_out_identity = identity
        self._erase = False
        self._just_applied: deque[Entry] = deque()
        self.cached_from = self.durable.end  # what was written from this address on went through the page cache
        self.watermark = Watermark(segments.disk)

    @property
    def log_start(self) -> int:
        """The address of the first record that is kept."""
        return self.gaps.log_start

    @property
    def applied(self) -> Entry:
        return self.entries[0]

    @property
    def last(self) -> Entry:
        return self.entries[-1]

    def entry(self, index: int) -> Entry:
        position = index - self.entries[0].index
        assert position >= 0
        return self.entries[position]

    def holds(self, index: int, term: int) -> bool:
        """Tell whether this log has a leader's entry. Applied entries are in every later leader's log."""
        position = index - self.entries[0].index
        return position < 0 or (position < len(self.entries) and self.entries[position].term == term)

    def append_new(self, term: int, kind: int, parts: Iterable[Buffer] = ()) -> Entry:
        last = self.entries[-1]
        entry = make_entry(last.end, last.index + 1, term, kind, parts)
        self.entries.append(entry)
        return entry

    def append(self, entry: Entry) -> None:
        last = self.entries[-1]
        assert (entry.index, entry.address) == (last.index + 1, last.end)
        self.entries.append(entry)

    def truncate_after(self, index: int) -> None:
        """Drop the entries after `index`. The next round erases those that were written."""
        kept = self.entry(index)
        del self.entries[index - self.applied.index + 1 :]
        if index < self._handed_out.index:
            self._handed_out = kept
            self._erase = True
        if index < self.durable.index:
            self.durable = kept

    def load(self, entries: Iterable[Entry]) -> None:
        """Take back unapplied entries that were only on disk."""
        first = self.applied.index
        for entry in entries:
            self.entries[entry.index - first] = entry

    def mark_applied(self) -> None:
        del self.entries[0]
        applied = self.entries[0]
        just_applied = self._just_applied
        just_applied.append(applied)
        while just_applied and applied.end - just_applied[0].address > _JUST_APPLIED_BYTES:
            just_applied.popleft()

    def read_after(self, mark: Mark, about_bytes: int) -> tuple[Buffer, Mark] | None:
        """Return some of the records after `mark`, and the mark after them. Return None if they are only on disk."""
        position = mark.index + 1 - self.entries[0].index
        following: Iterable[Entry]
        if position >= 1:
            following = islice(self.entries, position, None)
        elif (applied_position := len(self._just_applied) + position - 1) >= 0:
            following = chain(islice(self._just_applied, applied_position, None), islice(self.entries, 1, None))
        else:
            return None
        records: list[Buffer] = []
        for entry in following:
            if entry.record is None or (records and entry.end - mark.end > about_bytes):
                break
            records.append(entry.record)
            last = entry
        if not records:
            return None
        return records[0] if len(records) == 1 else b"".join(records), last.mark

    def next_round(self, *, cached: bool = True) -> Round | None:
        """Take what waits to be written. Call it again only after `finish`."""
        last = self.entries[-1]
        start = self._handed_out
        identity = None if self.identity is self._handed_out_identity else self.identity
        if last.index == start.index and identity is None and not self._erase:
            return None
        waiting = self.entries[start.index + 1 - self.entries[0].index :]
        if cached and last.end - start.end >= HUGE_BYTES:  # all that follows would wait for its pages to be found
            cached = all(entry.end - entry.address < HUGE_BYTES for entry in waiting)
        work = Round(identity, self._erase, start.end, [entry.record or b"" for entry in waiting], last, cached)
        self._handed_out = last
        self._handed_out_identity = self.identity
        self._erase = False
        if not cached:
            self.cached_from = last.end
        return work

    def perform(self, work: Round) -> None:
        """Write and sync a round. It blocks, and touches nothing that the other methods do."""
        if work.identity is not None:
            save_identity(self.segments.disk, work.identity)
        if work.erase:
            self.watermark.set(work.address)
            self.watermark.sync()
            self.segments.erase_from(work.address)
        if work.records:
            address = work.address
            records = work.records
            if len(records) > 1 and work.last.end - address < _JOIN_BELOW_BYTES:
                records = [b"".join(records)]  # one write costs less than many small ones
            for record in records:
                self.segments.write(address, record, cached=work.cached)
                address += len(record)
            self.segments.sync()
            self.watermark.set(address)

    def finish(self, work: Round) -> None:
        """Note that a round has been written and synced."""
        if work.identity is not None:
            self.durable_identity = work.identity
        # A truncation during the round has moved `_handed_out` back to what is left of it.
        before = self.durable
        self.durable = self._handed_out
        if self.durable.end - self.applied.end > _CACHE_BYTES:
            first = self.applied.index
            for position in range(before.index + 1 - first, self.durable.index + 1 - first):
                if self.entries[position].kind != MEMBERS:
                    self.entries[position] = self.entries[position]._replace(record=None)

    def close(self) -> None:
        self.watermark.close()
        self.segments.close()
