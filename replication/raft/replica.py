"""One member of a Raft group: the engine, and the checks that make it safe. It has no sockets, threads or clock.

Whoever drives it passes in messages, link events and finished writes, and then calls `advance`.
"""

import math
from collections.abc import Callable, Iterable
from random import Random
from typing import Protocol, assert_never

from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import Conflict
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.requests.replication import CommittedEntry
from mqcluster.replication.raft import membership_changes as changes
from mqcluster.replication.raft import messages
from mqcluster.replication.raft.engine import Engine
from mqcluster.replication.raft.follower import Follower
from mqcluster.replication.raft.leader import Leader, LogHost
from mqcluster.replication.raft.membership import Membership
from mqcluster.replication.raft.messages import EntryId, Network, RaftMessage
from mqcluster.replication.raft.promises import Promises
from mqcluster.replication.raft.timeouts import DEFAULT_TIMEOUTS, Timeouts
from mqcluster.replication.raft.voting import Voting
from mqcluster.storage.identity import Standing
from mqcluster.storage.log import CommitLog
from mqcluster.storage.records import COMMANDS, MEMBERS, Entry, LogDamaged
from mqcluster.storage.state import Store

# One call of `advance` applies at most this much, so that a long replay does not delay heartbeats.
_APPLY_BYTES = 4 * MIB
_APPLY_ENTRIES = 200
_APPLY_S = 0.02
# The engine counts replicas after each ack, sync or new configuration. Otherwise it does so this often, to see that the
# leader still has a majority.
_RECOUNT_S = 0.02


class Host(LogHost, Protocol):
    """What a replica asks of the program that drives it."""

    def apply(self, entry: Entry) -> None:
        """Apply a committed entry of commands."""

    def can_apply(self) -> bool:
        """Tell whether the state store has room for more changes."""

    def fell_behind(self, snapshot_index: int, lacked_entry: CommittedEntry) -> None:
        """Have this replica's data replaced by a snapshot that reaches at least this index.

        Each peer that is asked for one must be told of `lacked_entry` (see `Replica.learn_committed`).
        """


class Replica:
    """A member in whichever role it has now: it takes messages and proposals, and applies what has committed."""

    def __init__(
        self,
        log: CommitLog,
        store: Store,
        network: Network,
        host: Host,
        clock: Callable[[], float],
        rng: Random,
        timeouts: Timeouts = DEFAULT_TIMEOUTS,
    ) -> None:
        self.log = log
        self.timeouts = timeouts
        self.id = log.identity.member_id
        self.membership = Membership(store, log.entries[1:])
        self.engine = Engine(log, timeouts.quorum_s)
        self._promises = Promises(log, network)
        self._voting = Voting(log, self.engine, network, self._promises, clock, rng, timeouts)
        self.timer = self._voting.timer
        self.replaced = self._voting.replaced
        self.leader: Leader | None = None
        self.follower: Follower | None = None
        self.successor: str | None = None  # whom the lead is being handed to
        self.linked: set[str] = set()  # the peers that this broker has dialled and reached
        self.may_stand = True  # for election
        self._network = network
        self._host = host
        self._clock = clock
        self._handover_deadline = 0.0
        self._handover_sent = False
        self._awaits_read = False  # the next entry to apply is being read from the disk
        self._behind = False  # its log is about to be replaced, so it must promise nothing more
        self._adopt_configuration()
        if self._voters == [self.id]:
            self.timer.deadline = clock()

    @property
    def ready(self) -> bool:
        """Whether this replica leads and has applied everything from earlier terms."""
        return self.leader is not None and self.log.entries[0].index >= self.leader.first_index

    @property
    def has_backlog(self) -> bool:
        """Whether there are entries that could be applied now."""
        applied_index = self.log.entries[0].index
        if applied_index == self.log.durable.index or self._awaits_read:
            return False
        return applied_index < self.engine.commit_index

    # Inputs

    def receive(self, peer: str, message: RaftMessage, blob: Buffer = b"") -> None:
        if self._behind:
            return
        match message:
            case messages.Append():
                self._on_append(peer, message, blob)
            case messages.Ack():
                self._on_ack(peer, message)
            case messages.Reject():
                self._on_reject(peer, message)
            case messages.LogStart():
                self._on_log_start(peer, message)
            case messages.PreVote():
                self._voting.on_pre_vote(peer, message)
            case messages.PreVoteGranted():
                self._voting.on_pre_grant(peer, message)
            case messages.RequestVote():
                self._voting.on_request_vote(peer, message)
            case messages.Vote():
                self._voting.on_vote(peer, message)
            case messages.NewerTerm():
                self._voting.on_newer_term(peer, message)
            case messages.TimeoutNow():
                self._on_timeout_now(message)
            case messages.Superseded():
                self._on_superseded(message)
            case _:
                assert_never(message)
        self._notice_role()

    def still_receiving(self, peer: str) -> None:
        """Much of a long message has come from `peer`. If it leads, this stands for the heartbeats behind that."""
        if not self._behind and self.follower is not None and self.follower.leader == peer:
            self._voting.heard_leader()
            self.follower.acknowledge(always=True)

    def link_opened(self, peer: str) -> None:
        self.linked.add(peer)
        self.replaced.discard(peer)
        if self.leader is not None:
            self.leader.link_opened(peer)
        elif self._voting.pre_votes is not None:
            self._voting.ask_pre_vote(peer)

    def link_closed(self, peer: str) -> None:
        self.linked.discard(peer)
        if self.leader is not None:
            self.leader.link_closed(peer)

    def caller_left(self, peer: str) -> None:
        """The link that `peer` dialled has closed. If it led, do not wait for a timeout to replace it."""
        if not self._behind and self.follower is not None and self.follower.leader == peer:
            rank = sum(voter > self.id for voter in self._voters if voter != peer)
            self._voting.lost_leader(rank)

    def synced(self) -> None:
        """Send what waited for the group commit that the log has just finished."""
        self._promises.release()
        self._recount_at = -math.inf
        if self.follower is not None:
            self.follower.acknowledge()

    def propose(self, parts: Iterable[Buffer], kind: int = COMMANDS) -> int:
        assert self.leader is not None
        return self.log.append_new(self.leader.term, kind, parts).index

    def advance(self) -> None:
        """Do everything that the inputs so far, and the time, call for."""
        now = self._clock()
        if self.leader is None and now >= self.timer.deadline:
            self._stand(now)
        if self.leader is not None:
            self.count_replicas()
        elif self._unsure and self.follower is not None and self.follower.caught_up:
            self._become_sound()
        # Entries that wait for a majority are sent first. Otherwise, answering those who sent the last ones is.
        sends_first = self.log.last.index > self.engine.commit_index
        if self.leader is not None and sends_first:
            self.leader.send(now, self.linked)
        self._apply(now + _APPLY_S)
        if self.leader is not None and not sends_first:
            self.leader.send(now, self.linked)
        if self.successor is not None:
            self._continue_handover(now)
        elif self._has_learners:
            self._promote(now)

    def count_replicas(self) -> None:
        """On a leader, commit what a majority has, or step down if none answers. `advance` does it too."""
        if self.leader is not None and (now := self._clock()) >= self._recount_at:
            self._recount_at = now + _RECOUNT_S
            self.engine.tick()
            self._notice_role()

    def _apply(self, deadline: float) -> None:
        log = self.log
        applied = log.entries[0]
        self._awaits_read = False
        if applied.index == log.durable.index:
            return
        limit = min(self.engine.commit_index, log.durable.index, applied.index + _APPLY_ENTRIES)
        end = applied.end + _APPLY_BYTES
        while log.entries[0].index < limit and log.entries[0].end < end and self._host.can_apply():
            if log.entries[1].record is None and not self._load_until(limit):
                return
            entry = log.entries[1]
            if entry.kind == COMMANDS:
                self._host.apply(entry)
            elif entry.kind == MEMBERS:
                self.membership.apply(entry)
            log.mark_applied()
            if entry.index < limit and self._clock() > deadline:
                return

    def _load_until(self, index: int) -> bool:
        """Bring the next entries to apply back from the disk, as far as `index` at most. Say whether they are there."""
        log = self.log
        try:
            records = self._host.read_log(self.id, log.applied.end, log.entry(index).end, _APPLY_BYTES)
        except LogDamaged as damage:
            self._host.damaged(damage)
            return False
        if records is None:
            self._awaits_read = True
            return False
        log.load(records.entries)
        return True

    # Roles

    @property
    def _unsure(self) -> bool:
        return self.log.identity.standing is Standing.UNSURE

    def _become_sound(self) -> None:
        self.log.identity = self.log.identity._replace(standing=Standing.SOUND)

    def _notice_role(self) -> None:
        term = self.engine.term
        if self.follower is not None and self.follower.term != term:
            self.follower = None
        if self.leader is not None:
            if not self.engine.is_leader:
                self.leader = self.successor = None
                self.timer.restart(self._clock())
        elif self.engine.is_leader:
            self._voting.pre_votes = None
            self.leader = Leader(self.log, self.engine, self._network, self._host, self.timeouts)
            self.leader.set_configuration(self.membership.current)
            if self._unsure:
                self._become_sound()

    def _stand(self, now: float) -> None:
        """Stand for election, if this replica may."""
        self.timer.asked(now)
        if self.id in self._voters and self.may_stand and self.log.identity is self.log.durable_identity:
            self._voting.seek_pre_votes()
            self._notice_role()

    # Replication

    def _on_append(self, peer: str, message: messages.Append, records: Buffer) -> None:
        term = message.term
        if self.follower is None or self.follower.term != term:
            if self._voting.refuses_stale(peer, term):
                return
            self.engine.heartbeat(peer, term, 0)
            self.follower = Follower(self.log, self.engine, peer, message.last_index, self._promises.reply)
            self._voting.followed_term = term
        self._voting.heard_leader()
        if self.follower.append(message, records):
            self._review_configuration()

    def _on_log_start(self, peer: str, message: messages.LogStart) -> None:
        """Ask for a snapshot, if this log lacks the leader's oldest entry.

        A replica that lacks a committed entry may forget its log, and keep its id and its vote. Nothing that it holds
        from that index on can commit, and all that comes before is on a majority without it. But the snapshot must
        not take it back to an older configuration, under which it could make up a second majority.
        """
        if self._voting.refuses_stale(peer, message.term):  # the present leader may still have the entries
            return
        oldest = message.oldest
        if not self.log.holds(oldest.index, oldest.term):
            self._behind = True
            snapshot_index = min(oldest.index, self.membership.current.log_index)
            self._host.fell_behind(snapshot_index, CommittedEntry(oldest.index, oldest.term, message.term))

    def learn_committed(self, entry: CommittedEntry) -> None:
        """Commit up to an entry, on the word of a member that waits for a snapshot and repeats its request.

        That member neither votes nor acknowledges, so there may be no leader until it has a checkpoint that is new
        enough. And with no leader, nothing else would tell this replica that it may apply that far.

        A leader from before the commit may lack the entry. So this replica first syncs a term that shuts those out.
        """
        log = self.log
        if self._behind or entry.log_index <= self.engine.commit_index or not log.holds(entry.log_index, entry.term):
            return
        if entry.leader_term > self.engine.term:
            self.engine.adopt_term(self.id, entry.leader_term)
            self._notice_role()
        if entry.leader_term <= max(log.durable_identity.term, log.durable.term):
            self.engine.commit(entry.log_index)
            self.follower = None  # the next one matches from the new commit index

    def withdraw(self) -> int:
        """Promise nothing more, and return the index that a snapshot must reach to take the place of this log.

        Such a snapshot has every entry that this replica acknowledged, unless another was committed in its place. So
        the replica may keep its id and its vote.
        """
        self._behind = True
        self.follower = None
        self.timer.deadline = math.inf
        return self.log.last.index

    def _on_ack(self, peer: str, ack: messages.Ack) -> None:
        if self.leader is not None and ack.term == self.leader.term:
            self.leader.acknowledged(peer, ack, self._clock())
            if ack.index > self.engine.commit_index:
                self._recount_at = -math.inf

    def _on_reject(self, peer: str, reject: messages.Reject) -> None:
        if self.leader is not None and reject.term == self.leader.term:
            self.leader.rejected(peer, reject, self._clock())

    # Handing over

    def hand_over(self, successor: str | None = None) -> bool:
        """Start to pass the lead to a voter, by default the one whose log is longest. Say whether there is one."""
        assert self.leader is not None
        now = self._clock()
        progress = self.leader.progress
        able = [peer for peer in self._voters if peer != self.id and progress[peer].is_live(now)]
        if successor is None:
            successor = max(able, key=lambda peer: progress[peer].matched, default=None)
        if successor not in able:
            return False
        if self.successor is None:
            self.successor = successor
            self._handover_sent = False
            self._handover_deadline = now + self.timeouts.exchange_s
        return True

    def _continue_handover(self, now: float) -> None:
        assert self.leader is not None and self.successor is not None
        if now > self._handover_deadline:
            self.successor = None
        elif not self._handover_sent and self.leader.progress[self.successor].matched == self.log.last.index:
            self._handover_sent = True
            self._network.request(self.successor, messages.TimeoutNow(self.leader.term))

    def _on_timeout_now(self, message: messages.TimeoutNow) -> None:
        follows_sender = self.follower is not None and self.follower.term == message.term
        if follows_sender and self.id in self._voters and self.may_stand:
            self._voting.campaign()

    # Membership

    @property
    def can_change_configuration(self) -> bool:
        """One change at a time, and none before an entry of this term has committed."""
        return self.ready and self.successor is None and not self.membership.changing

    def admit(self, member_id: str, address: str) -> None:
        assert self.leader is not None
        configuration = self.membership.current
        if configuration.by_id(member_id) is None:
            self._change_configuration(
                changes.with_learner(configuration, self.leader, member_id, address, self._clock())
            )

    def remove(self, address: str) -> None:
        """Remove a member. The leader hands over instead, and leaves the removal to its successor."""
        assert self.leader is not None
        configuration = self.membership.current
        leaving = changes.member_at(configuration, address)
        members = changes.without(configuration, self.leader, leaving, self._clock())
        if leaving.id == self.id:
            self.hand_over()
        else:
            self._change_configuration(members)

    def _promote(self, now: float) -> None:
        if self.leader is not None and self.can_change_configuration:
            members = changes.with_promotion(self.membership.current, self.leader, self.log.applied.end, now)
            if members is not None:
                self._change_configuration(members)

    def _change_configuration(self, members: changes.Members) -> None:
        if not self.can_change_configuration:
            raise Conflict("another change of members or of leader is under way. Try again in a moment.")
        self.propose([self.membership.current._replace(members=members).pack()], MEMBERS)
        self._review_configuration()

    def _on_superseded(self, message: messages.Superseded) -> None:
        """Drop a learner's promotion, which a later leader would have truncated if it had lived.

        Otherwise no leader could be elected. This replica needs the learner's vote, but the learner's log is newer,
        so it refuses; and the learner does not know of its promotion, so it cannot stand itself. Dropping the entries
        is safe, since no commit has counted on them: that takes an entry of a term that this log has not reached.
        """
        change = self._voting.pending_change
        if self._voting.is_asking(message.round) and change is not None and change.log_index > self.engine.commit_index:
            self._voting.pre_votes = None
            self.follower = None
            self.log.truncate_after(change.log_index - 1)
            self._review_configuration()

    def _review_configuration(self) -> None:
        self.membership.review(self.log.entries[1:])
        self._adopt_configuration()

    def _adopt_configuration(self) -> None:
        configuration = self.membership.current
        self._recount_at = -math.inf
        self._voters = self._voting.voters = configuration.voters
        index = configuration.log_index
        self._voting.pending_change = EntryId(index, self.log.entry(index).term) if self.membership.changing else None
        self._has_learners = len(self._voters) < len(configuration.members)
        self.engine.set_other_voters([voter for voter in self._voters if voter != self.id])
        if self.leader is not None:
            self.leader.set_configuration(configuration)
