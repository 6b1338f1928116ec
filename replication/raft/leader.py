"""A leader's send loop, for one term: what each follower has, and how much may be in flight to it."""

import math
from collections.abc import Callable

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.limits import KIB, MIB
from mqcluster.replication.raft.engine import QUORUM_TIMEOUT_S, Engine
from mqcluster.replication.raft.membership import Configuration, majority
from mqcluster.replication.raft.messages import APPEND, LOG_START, Network
from mqcluster.storage.log import CommitLog
from mqcluster.storage.records import HEADER, LogDamaged, Mark

HEARTBEAT_S = 0.05
WINDOW_BYTES = 8 * MIB
MESSAGE_BYTES = MIB
# A follower that the majority does not need gets small entries this much later, many in one message and one sync.
SPARE_DELAY_S = 0.02
SPARE_BYTES = 256 * KIB


class FollowerProgress:
    """One follower, as its leader sees it."""

    def __init__(self, start: Mark) -> None:
        self.epoch = 0
        self.matched = self.matched_end = 0
        self.heard_at = self.sent_at = -math.inf
        self.restart(start)

    def restart(self, start: Mark) -> None:
        """Send from `start`. The new epoch voids rejections of what is still in flight."""
        self.sent = start
        self.window_start = start.end
        self.epoch += 1
        self.sent_at = -math.inf

    def is_live(self, now: float) -> bool:
        return now - self.heard_at < QUORUM_TIMEOUT_S


class Leader:
    def __init__(
        self, log: CommitLog, engine: Engine, network: Network, on_damage: Callable[[LogDamaged], None]
    ) -> None:
        self.term = engine.term
        self.first_index = log.last.index  # the term's no-op
        self.progress: dict[str, FollowerProgress] = {}
        self.held_until = math.inf  # when `send` must be called again, for what it has held back
        self._other_voters: list[FollowerProgress] = []
        self._needed = 0  # how many of them a majority takes
        self._log, self._engine, self._network, self._on_damage = log, engine, network, on_damage

    def set_configuration(self, configuration: Configuration) -> None:
        # The last entry is the no-op or the new configuration, which no follower has yet.
        start = self._log.entry(max(self._log.last.index - 1, self._log.applied.index)).mark
        peers = [member.id for member in configuration.members if member.id != self._log.identity.member_id]
        self.progress = {peer: self.progress.get(peer) or FollowerProgress(start) for peer in peers}
        self._other_voters = [self.progress[voter] for voter in configuration.voters if voter in self.progress]
        self._needed = majority(len(configuration.voters)) - 1

    @property
    def alone(self) -> bool:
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

    def acknowledged(self, peer: str, index: int, end: int, now: float) -> None:
        if (progress := self.progress.get(peer)) is not None:
            progress.heard_at = now
            if index > progress.matched:
                progress.matched, progress.matched_end = index, end
            progress.window_start = max(progress.window_start, end)
            self._engine.count_replica(peer, index)

    def rejected(self, peer: str, epoch: int, last: Mark, known: Mark, now: float) -> None:
        progress = self.progress.get(peer)
        if progress is not None and epoch == progress.epoch:
            progress.heard_at = now
            progress.restart(last if self._has(last) else known)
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
        last_index, self.held_until = last.index, math.inf
        for peer, progress in self.progress.items():
            if peer not in linked:
                continue
            due = progress.sent_at + SPARE_DELAY_S
            if now < due and 0 < last.end - progress.sent.end < SPARE_BYTES and self._is_spare(progress, now):
                self.held_until = min(self.held_until, due)
                continue
            while progress.sent.index < last_index and progress.sent.end - progress.window_start < WINDOW_BYTES:
                try:
                    if progress.sent.end < self._log.log_start:
                        self._offer_log_start(peer, progress)
                        break
                    records, mark = self._log.read_after(progress.sent, MESSAGE_BYTES)
                except LogDamaged as damage:
                    self._on_damage(damage)
                    break
                self._append(peer, progress, records, now)
                progress.sent = mark
            if now - progress.sent_at >= HEARTBEAT_S * 0.8:
                self._append(peer, progress, b"", now)

    def _offer_log_start(self, peer: str, progress: FollowerProgress) -> None:
        """What the follower seems to need is cut. It goes on from the oldest record if it has that, or is reseeded."""
        log = self._log
        (first, *_), _ = log.segments.read_entries(log.log_start, log.applied.end, HEADER.size)
        progress.restart(first.mark)
        self._network.request(peer, (LOG_START, *first.mark))

    def _is_spare(self, progress: FollowerProgress, now: float) -> bool:
        """Tell whether a majority can be made of live followers that are further on, or as far and listed first."""
        ahead, needed = 0, progress.matched
        for other in self._other_voters:
            if other is progress:
                needed += 1
            elif other.matched >= needed and other.is_live(now):
                ahead += 1
        return ahead >= self._needed

    def _append(self, peer: str, progress: FollowerProgress, records: Buffer, now: float) -> None:
        progress.sent_at = now
        head = (APPEND, self.term, progress.epoch, *progress.sent, self._engine.commit_index, self._log.last.index)
        self._network.request(peer, head, records)
