"""A leader's send loop, for one term: what each follower has, and how much may be in flight to it."""

import math
from typing import NamedTuple, Protocol

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.limits import KIB, MIB
from mqcluster.replication.raft.engine import Engine
from mqcluster.replication.raft.membership import Configuration, majority
from mqcluster.replication.raft.messages import Ack, Append, LogStart, Network, Reject
from mqcluster.replication.raft.timeouts import HEARTBEAT_S, Timeouts
from mqcluster.storage.log import CommitLog
from mqcluster.storage.records import HEADER, LogDamaged, Mark
from mqcluster.storage.segments import Records

WINDOW_BYTES = 8 * MIB
MESSAGE_BYTES = MIB
# A follower that the majority does not need gets small entries this much later, many in one message and one sync.
SPARE_DELAY_S = 0.02
# It gets them this much sooner if nothing waits for a majority just then, so that its work holds up no send.
_SPARE_EARLY_S = 0.006
SPARE_BYTES = 256 * KIB
# It gets a new record that is larger than its window later too, by as long as that takes at this rate. All that
# follows the record waits for the majority to store it, so the majority has the leader's link and time to itself.
_HEAD_START_BYTES_PER_S = 50_000_000


class LogHost(Protocol):
    """How a replica gets at the records that are only on disk."""

    def read_log(self, reader: str, address: int, end: int, about_bytes: int) -> Records | None:
        """Do as `Segments.read_entries`, for the member `reader`, without blocking.

        Return None while the records are being read, and call the replica's `advance` when they have been.
        """

    def damaged(self, damage: LogDamaged) -> None:
        """Have a damaged record repaired."""


class _Deferred(NamedTuple):
    """A long record that a spare follower is sent later. It is kept here, since the log drops it once it is applied."""

    record: Buffer
    mark: Mark
    until: float


class FollowerProgress:
    """One follower, as its leader sees it."""

    def __init__(self, start: Mark, live_for_s: float) -> None:
        self._live_for_s = live_for_s  # after each answer
        self.epoch = 0
        self.matched = 0  # the index of the last entry that it has acknowledged
        self.matched_end = 0  # the address just after that entry
        self.heard_at = -math.inf
        self.sent_at = -math.inf
        self.restart(start)

    def restart(self, start: Mark) -> None:
        """Send from `start`, in a new epoch, so that rejections of what is still in flight are ignored."""
        self.sent = start
        self.deferred: _Deferred | None = None  # the record after `sent`
        self.window_start = start.end  # what was sent after this address is in flight
        self._long_record_end = 0  # of the last one that `note_sent` did not count in full
        self.epoch += 1
        self.sent_at = -math.inf

    def note_sent(self, mark: Mark) -> None:
        """One long record at a time counts as a single message, or what follows it would wait for its ack."""
        excess_bytes = mark.end - self.sent.end - MESSAGE_BYTES
        if excess_bytes > 0 and self.matched_end >= self._long_record_end:
            self._long_record_end = mark.end
            self.window_start += excess_bytes
        self.sent = mark
        self.deferred = None

    def is_live(self, now: float) -> bool:
        return now - self.heard_at < self._live_for_s


class Leader:
    """Sends the log to each follower, and tells the engine how much each has acknowledged."""

    def __init__(self, log: CommitLog, engine: Engine, network: Network, host: LogHost, timeouts: Timeouts) -> None:
        self.term = engine.term
        self.first_index = log.last.index  # the term's no-op
        self.progress: dict[str, FollowerProgress] = {}
        self.held_until = math.inf  # when `send` must be called again, for what it has held back
        self._other_voters: list[FollowerProgress] = []
        self._needed = 0  # how many other voters make a majority with the leader
        self._log = log
        self._engine = engine
        self._network = network
        self._host = host
        self._timeouts = timeouts

    def set_configuration(self, configuration: Configuration) -> None:
        # The last entry is the no-op or the new configuration, which no follower has yet.
        start = self._log.entry(max(self._log.last.index - 1, self._log.applied.index)).mark
        peers = [member.id for member in configuration.members if member.id != self._log.identity.member_id]
        live_for_s = self._timeouts.quorum_s
        self.progress = {peer: self.progress.get(peer) or FollowerProgress(start, live_for_s) for peer in peers}
        self._other_voters = [self.progress[voter] for voter in configuration.voters if voter in self.progress]
        self._needed = majority(len(configuration.voters)) - 1

    @property
    def alone(self) -> bool:
        """Whether the leader is a majority by itself."""
        return not self._needed

    @property
    def waits_for_own_sync(self) -> bool:
        """Whether enough followers have entries that are not synced here."""
        durable_index = self._log.durable.index
        return sum([progress.matched > durable_index for progress in self._other_voters]) >= self._needed

    def link_opened(self, peer: str) -> None:
        if (progress := self.progress.get(peer)) is not None:
            progress.matched = progress.matched_end = 0
            progress.restart(self._log.last.mark)

    def link_closed(self, peer: str) -> None:
        if (progress := self.progress.get(peer)) is not None:
            progress.heard_at = -math.inf
            progress.deferred = None

    def acknowledged(self, peer: str, ack: Ack, now: float) -> None:
        if (progress := self.progress.get(peer)) is not None:
            progress.heard_at = now
            if ack.index > progress.matched:
                progress.matched = ack.index
                progress.matched_end = ack.end
            progress.window_start = max(progress.window_start, ack.end)
            self._engine.count_replica(peer, ack.index)

    def rejected(self, peer: str, reject: Reject, now: float) -> None:
        progress = self.progress.get(peer)
        if progress is not None and reject.epoch == progress.epoch:
            progress.heard_at = now
            progress.restart(reject.last if self._has(reject.last) else reject.matched)
            self._engine.count_replica(peer, 0)

    def _has(self, mark: Mark) -> bool:
        applied = self._log.applied
        if mark.index < applied.index:
            # One leader wrote every entry of a term, so having a later one means having this one.
            return mark.term == applied.term
        return self._log.holds(mark.index, mark.term)

    def send(self, now: float, linked: set[str]) -> None:
        """Send each follower what its window has room for, or else a heartbeat if one is due."""
        last = self._log.last
        last_index = last.index
        self.held_until = math.inf
        early_s = _SPARE_EARLY_S if self._log.applied.index == last_index else 0
        for peer, progress in self.progress.items():
            if peer not in linked:
                continue
            due = progress.sent_at + SPARE_DELAY_S
            if now < due - early_s and 0 < last.end - progress.sent.end < SPARE_BYTES and self._is_spare(progress, now):
                self.held_until = min(self.held_until, due)
                continue
            # A follower whose disk is full never opens its window, and only a snapshot can free that disk.
            whole_from = self._log.gaps.whole_from
            while progress.sent.index < last_index and (
                progress.sent.end - progress.window_start < WINDOW_BYTES or progress.sent.end < whole_from
            ):
                try:
                    if progress.sent.end < whole_from:
                        self._offer_log_start(peer, progress)
                        break
                    found = self._next_records(peer, progress, now)
                except LogDamaged as damage:
                    self._host.damaged(damage)
                    break
                if found is None:
                    break
                records, mark = found
                self._append(peer, progress, records, now)
                progress.note_sent(mark)
            if now - progress.sent_at >= HEARTBEAT_S * 0.8:
                self._append(peer, progress, b"", now)

    def _next_records(self, peer: str, progress: FollowerProgress, now: float) -> tuple[Buffer, Mark] | None:
        """Return what a follower is to be sent next, and the mark after it, or None if that must wait."""
        if progress.deferred is None:
            found = self._log.read_after(progress.sent, MESSAGE_BYTES) or self._read_disk(peer, progress.sent)
            if found is None:
                return None
            records, mark = found
            if len(records) <= WINDOW_BYTES or mark.index <= self._engine.commit_index:
                return found
            progress.deferred = _Deferred(records, mark, now + len(records) / _HEAD_START_BYTES_PER_S)
        deferred = progress.deferred
        if now < deferred.until and self._is_spare(progress, now):
            self.held_until = min(self.held_until, deferred.until)
            return None
        return deferred.record, deferred.mark

    def _read_disk(self, peer: str, mark: Mark) -> tuple[Buffer, Mark] | None:
        """Return some of the records after `mark`, and the mark after them, or None while they are being read."""
        records = self._host.read_log(peer, mark.end, self._log.durable.end, MESSAGE_BYTES)
        if records is None:
            return None
        if records.entries[0].index != mark.index + 1:
            raise LogDamaged(mark.end)
        return records.data, records.entries[-1].mark

    def _offer_log_start(self, peer: str, progress: FollowerProgress) -> None:
        """Tell a follower that what it seems to need has been truncated.

        It goes on from the first record after the last gap, if it has that one. Otherwise it installs a snapshot.
        """
        log = self._log
        if (records := self._host.read_log(peer, log.gaps.whole_from, log.applied.end, HEADER.size)) is not None:
            oldest = records.entries[0].mark
            progress.restart(oldest)
            self._network.request(peer, LogStart(self.term, oldest))

    def _is_spare(self, progress: FollowerProgress, now: float) -> bool:
        """Tell whether a majority can be made of live followers that are further on, or as far and listed first."""
        ahead = 0
        least_index = progress.matched
        for other in self._other_voters:
            if other is progress:
                least_index += 1  # those listed after it must be further on
            elif other.matched >= least_index and other.is_live(now):
                ahead += 1
        return ahead >= self._needed

    def _append(self, peer: str, progress: FollowerProgress, records: Buffer, now: float) -> None:
        progress.sent_at = now
        message = Append(self.term, progress.epoch, progress.sent, self._engine.commit_index, self._log.last.index)
        self._network.request(peer, message, records)
