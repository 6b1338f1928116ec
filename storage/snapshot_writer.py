"""Writing copied data into a data directory. Every checksum is checked again here, so damage never spreads."""

import math
import sys
from contextlib import closing

from mqcluster.protocol import snapshots
from mqcluster.protocol.codec import Buffer, decode
from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.schema import Struct, UInt63, from_plain
from mqcluster.storage.disk import NoSpace
from mqcluster.storage.gaps import NO_GAPS, Gaps
from mqcluster.storage.holes import HolePuncher
from mqcluster.storage.leaves import STATE_FILE, Leaves, remove_state
from mqcluster.storage.records import ORIGIN, Mark, parse_entries
from mqcluster.storage.recovery import truncate_tail
from mqcluster.storage.recycling import free_before
from mqcluster.storage.rewriting import COPY_NOTE_SUFFIX
from mqcluster.storage.segments import Segments, segment_name
from mqcluster.storage.state import Store


class SnapshotHead(Struct):
    """The first part of a snapshot or a backup: which span of the log follows the state store, less its gaps."""

    log_start: UInt63
    checkpoint: Mark


class CheckpointTooOld(ProtocolError):
    """A snapshot does not reach the entry that it must. Nothing was written."""


def resume_at(gaps: Gaps, has_until: int, lacks_bytes: int) -> int:
    """Return where a copy of a log goes on, for a broker that has it up to an address, less gaps of this size."""
    return gaps.skip(has_until if lacks_bytes <= gaps.size_bytes else 0)


class LogCopy:
    """A copy of committed records into local segments. It can go on from another peer after a failure."""

    def __init__(self, segments: Segments, address: int = 0, gaps: Gaps = NO_GAPS) -> None:
        self.address = address  # of the next record
        self.gaps = gaps  # which it leaves out
        self.segments = segments
        self._holes = HolePuncher(segments)
        self._notes: set[str] = set()  # of the files that it has written to and not synced (see `rewriting`)

    def drop_before(self, log_start: int) -> None:
        self.gaps = self.gaps.plus((0, log_start))
        self.sync()
        self.segments.close()
        free_before(self.segments, log_start, keep_one=False)

    def begin(self, gaps: Gaps) -> None:
        """Start on a peer's log, keeping what is here already if that lacks nothing."""
        self.address = resume_at(gaps, self.address, self.gaps.size_bytes)
        self.gaps = gaps
        self.drop_before(gaps.log_start)
        self._holes = HolePuncher(self.segments)
        self._holes.free_all(gaps, sys.maxsize)

    def store(self, records: Buffer) -> None:
        """Check whole records, and write them after what has been copied."""
        end = max((entry.end for entry in parse_entries(records, self.address)), default=self.address)
        if end != self.address + len(records):
            raise ProtocolError("a copied record does not match its checksum")
        spans = list(self.segments.spans(self.address, len(records)))
        notes = [segment_name(span.file_start) + COPY_NOTE_SUFFIX for span in spans]
        for note in notes:
            if note not in self._notes:
                self.segments.disk.open(note, writable=True).close()
                self._notes.add(note)
        try:
            self.segments.write(self.address, records)
        except NoSpace:
            self.segments.close()  # the file is allocated when it is opened
            raise
        if notes:
            self._remove_notes(keep=notes[-1])  # going on to a file syncs the one before
        following = self.gaps.skip(end)
        # A new file is allocated in full, so its gaps are freed as soon as the copy has passed it.
        for span in spans:
            if span.file_start + self.segments.segment_bytes <= following:
                self._holes.free_file(self.gaps, span.file_start)
        self.address = following

    def sync(self) -> None:
        self.segments.sync()
        self._remove_notes()

    def _remove_notes(self, keep: str | None = None) -> None:
        for note in sorted(self._notes - {keep}):
            self.segments.disk.remove(note)
            self._notes.remove(note)

    def finish(self, end: int) -> None:
        if self.address < end:
            raise ProtocolError("a copy's log ends before its checkpoint")
        self.sync()
        truncate_tail(self.segments, end, end)


class SnapshotWriter:
    """Takes the parts of a snapshot (see `protocol.snapshots`), in place of the directory's state store and log."""

    def __init__(self, log: LogCopy, least_index: int = 0, own_term: float = math.inf) -> None:
        """The checkpoint must reach `least_index`, or be of a later term than `own_term`.

        Once an entry of a later term has committed, whatever this broker holds is before it, or can never commit.
        """
        self.log = log
        self.checkpoint = ORIGIN
        self._disk = log.segments.disk
        self._has_begun_log = False
        self._least_index = least_index
        self._own_term = own_term

    def begin_log(self) -> None:
        """Learn from the state store, which is whole by now, which parts of the log are to come."""
        if not self._has_begun_log:
            with closing(Store.open(self._disk)) as store:
                self.log.begin(store.gaps)
            self._has_begun_log = True

    def take(self, kind: int, data: Buffer) -> None:
        """Write one part. It blocks. After `NoSpace` it may be called again with the same part."""
        if kind == snapshots.HEAD:
            head = from_plain(decode(data), SnapshotHead)
            self.checkpoint = head.checkpoint
            if self.checkpoint.index < self._least_index and self.checkpoint.term <= self._own_term:
                raise CheckpointTooOld("its checkpoint is too old")
            remove_state(self._disk)
            Leaves(self._disk.path / STATE_FILE, create=True).close()
            self._has_begun_log = False
            self.log.drop_before(head.log_start)
        elif kind == snapshots.STATE:
            with closing(Leaves(self._disk.path / STATE_FILE)) as leaves:
                leaves.copy_in(from_plain(decode(data), tuple[bytes, ...]))
        elif kind == snapshots.LOG:
            self.begin_log()
            # Gigabytes that nobody reads soon would push all else out of the cache, and new pages are slow to get.
            address = self.log.address
            self.log.store(data)
            self.log.segments.uncache(address, address + len(data))
        elif kind == snapshots.END:
            self.begin_log()
            self.log.finish(self.checkpoint.end)
        else:
            raise ProtocolError(f"a part of the copy is of kind {kind}, which is unknown")
