"""A replica's part in elections: pre-votes, and the guards around the engine's votes."""

from collections.abc import Callable
from random import Random
from typing import Any

from mqcluster.replication.raft.election import ElectionTimer, Tally
from mqcluster.replication.raft.engine import Engine
from mqcluster.replication.raft.messages import (
    EntryId,
    Network,
    NewerTerm,
    PreVote,
    PreVoteGranted,
    RequestVote,
    Superseded,
    Vote,
)
from mqcluster.replication.raft.promises import Promises
from mqcluster.replication.raft.timeouts import Timeouts
from mqcluster.storage.identity import Standing
from mqcluster.storage.log import CommitLog


class Voting:
    """Asks for pre-votes and votes, answers those of others, and counts the answers for the engine."""

    def __init__(
        self,
        log: CommitLog,
        engine: Engine,
        network: Network,
        promises: Promises,
        clock: Callable[[], float],
        rng: Random,
        timeouts: Timeouts,
    ) -> None:
        self.timer = ElectionTimer(clock(), rng, timeouts)
        self.voters: list[str] = []
        self.pending_change: EntryId | None = None  # the newest configuration, if it has not been applied
        self.replaced: set[str] = set()  # members at whose address another one answers
        self.followed_term = -1  # the latest in which a leader was heard
        self.pre_votes: Tally | None = None  # while it is asking
        self._id = log.identity.member_id
        self._log = log
        self._engine = engine
        self._network = network
        self._promises = promises
        self._clock = clock
        self._round = rng.getrandbits(48)
        self._votes = Tally()
        self._too_early: dict[str, PreVote] = {}  # those that came since the leader was last heard, by member
        engine.listen(self._from_engine)

    @property
    def _unsure(self) -> bool:
        return self._log.identity.standing is Standing.UNSURE

    def refuses_stale(self, peer: str, term: int) -> bool:
        """Return whether a peer's term is over. If it is, tell the peer of the present one."""
        if term < self._engine.term:
            self._promises.reply(peer, NewerTerm(self._engine.term))
        return term < self._engine.term

    def on_newer_term(self, peer: str, message: NewerTerm) -> None:
        if message.term > self._engine.term:
            self._engine.adopt_term(peer, message.term)

    # Pre-votes

    def seek_pre_votes(self) -> None:
        """Ask who would vote, before raising the term: a member that cannot win must not disturb the rest."""
        self._round += 1
        self.pre_votes = Tally()
        for peer in self.voters:
            if peer != self._id:
                self.ask_pre_vote(peer)
        self.on_pre_grant(self._id, PreVoteGranted(self._round, self._unsure))

    def ask_pre_vote(self, peer: str) -> None:
        last = self._log.last
        self._network.request(peer, PreVote(self._engine.term, self._round, last.term, last.index, self.pending_change))

    def is_asking(self, round_: int) -> bool:
        return self.pre_votes is not None and round_ == self._round

    def on_pre_vote(self, peer: str, message: PreVote) -> None:
        now = self._clock()
        if self._engine.is_leader:
            return
        if self.timer.leader_is_alive(now):
            self._too_early[peer] = message
            return
        self.refuses_stale(peer, message.term)
        their_log = (message.last_term, message.last_index)
        my_log = (self._log.last.term, self._log.last.index)
        if their_log < my_log:
            if self._supersedes(message):
                self._promises.reply(peer, Superseded(message.round))
            if self.pre_votes is None and self.followed_term == self._engine.term:
                self.timer.deadline = now  # this replica is the better candidate, so it stands at once
            return
        # Of two that ask at the same time, the one with the older log, or else the lower id, yields.
        if (their_log, peer) > (my_log, self._id) or self.pre_votes is None:
            self.pre_votes = None
            self.timer.yield_to_candidate(now)
        self._promises.reply(peer, PreVoteGranted(message.round, self._unsure))

    def heard_leader(self) -> None:
        self.pre_votes = None
        self._too_early.clear()
        self.timer.heard_leader(self._clock())

    def lost_leader(self, rank: int) -> None:
        """Stand soon, and answer those who saw the leader's socket close a moment sooner."""
        self.timer.lost_leader(self._clock(), rank)
        while self._too_early:
            self.on_pre_vote(*self._too_early.popitem())

    def _supersedes(self, message: PreVote) -> bool:
        """Tell whether this replica is a learner that followed a later leader, which lacked the sender's change."""
        change = message.pending_change
        return (
            self._id not in self.voters
            and message.last_term < self._log.last.term
            and change is not None
            and not self._log.holds(change.log_index, change.term)
        )

    def on_pre_grant(self, peer: str, message: PreVoteGranted) -> None:
        if self.is_asking(message.round):
            assert self.pre_votes is not None
            self.pre_votes.unsure_by_member[peer] = message.unsure
            if self.pre_votes.wins(self.voters, self.replaced):
                self.campaign()

    # Votes

    def campaign(self) -> None:
        self.pre_votes = None
        self._votes = Tally()
        self._votes.unsure_by_member[self._id] = self._unsure
        self.timer.campaigned(self._clock())
        self._engine.campaign()

    def on_request_vote(self, peer: str, message: RequestVote) -> None:
        if not self.refuses_stale(peer, message.term):
            self._engine.request_vote(peer, message.term, message.last_term, message.last_index)

    def on_vote(self, peer: str, message: Vote) -> None:
        """Count a vote. The engine would count a repeated one twice, so it hears of them only once they have won."""
        if self._engine.is_candidate and message.term == self._engine.term and peer in self.voters:
            self._votes.unsure_by_member[peer] = message.unsure
            if self._votes.wins(self.voters, self.replaced):
                for voter in self._votes.unsure_by_member.keys() - {self._id}:
                    self._engine.count_vote(voter)

    def _from_engine(self, peer: str, message: dict[str, Any]) -> None:
        """Pass on the engine's election messages. Its acks come before any sync, so `Follower` sends ours."""
        if message["type"] == "request_vote":
            request = RequestVote(message["term"], message["last_log_term"], message["last_log_index"])
            self._promises.request(peer, request)
        elif message["type"] == "response_vote":
            self.pre_votes = None
            self.timer.restart(self._clock())
            self._promises.reply(peer, Vote(message["term"], self._unsure))
