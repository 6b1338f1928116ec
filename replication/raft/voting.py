"""A replica's part in elections: pre-votes, and the guards around the engine's votes."""

from collections.abc import Callable
from random import Random
from typing import Any

from mqcluster.replication.raft import messages
from mqcluster.replication.raft.election import ELECTION_TIMEOUT_S, ElectionTimer, Tally
from mqcluster.replication.raft.engine import Engine
from mqcluster.replication.raft.messages import Network
from mqcluster.replication.raft.promises import Promises
from mqcluster.storage.identity import Standing
from mqcluster.storage.log import CommitLog


class Voting:
    def __init__(
        self,
        log: CommitLog,
        engine: Engine,
        network: Network,
        promises: Promises,
        clock: Callable[[], float],
        rng: Random,
    ) -> None:
        self.timer = ElectionTimer(clock(), rng)
        self.voters: list[str] = []
        self.change: tuple[int, int] | None = (
            None  # the index and term of the newest configuration, if it was not applied
        )
        self.replaced: set[str] = set()  # members at whose address another one answers
        self.followed_term = -1  # the latest in which a leader was heard
        self.pre_votes: Tally | None = None  # while it is asking
        self._id = log.identity.member_id
        self._log, self._engine, self._network, self._promises, self._clock = log, engine, network, promises, clock
        self._round = rng.getrandbits(48)
        self._votes = Tally()
        engine.listen(self._from_engine)

    @property
    def _unsure(self) -> bool:
        return self._log.identity.standing is Standing.UNSURE

    def refuses_stale(self, peer: str, term: int) -> bool:
        """Tell a peer in an earlier term of the present one."""
        if term < self._engine.term:
            self._promises.reply(peer, (messages.NEWER_TERM, self._engine.term))
        return term < self._engine.term

    def on_newer_term(self, peer: str, term: int) -> None:
        if term > self._engine.term:
            self._engine.adopt_term(peer, term)

    # Pre-votes

    def seek_pre_votes(self) -> None:
        """Ask who would vote, before raising the term: a member that cannot win must not disturb the rest."""
        self._round += 1
        self.pre_votes = Tally()
        for peer in self.voters:
            if peer != self._id:
                self.ask_pre_vote(peer)
        self.on_pre_grant(self._id, self._round, self._unsure)

    def ask_pre_vote(self, peer: str) -> None:
        head = (messages.PRE_VOTE, self._engine.term, self._round, self._log.last.term, self._log.last.index)
        self._network.request(peer, (*head, self.change))

    def is_asking(self, round_: int) -> bool:
        return self.pre_votes is not None and round_ == self._round

    def on_pre_vote(
        self, peer: str, term: int, round_: int, last_term: int, last_index: int, change: tuple[int, int] | None
    ) -> None:
        now, engine = self._clock(), self._engine
        if engine.is_leader or self.timer.leader_is_alive(now):
            return
        self.refuses_stale(peer, term)
        theirs, mine = (last_term, last_index), (self._log.last.term, self._log.last.index)
        if theirs < mine:
            if self._id not in self.voters and last_term < mine[0] and change and not self._log.holds(*change):
                self._promises.reply(peer, (messages.SUPERSEDED, round_))
            if self.pre_votes is None and self.followed_term == engine.term:
                self.timer.deadline = now
            return
        if (theirs, peer) > (mine, self._id) or self.pre_votes is None:
            self.pre_votes = None
            self.timer.yield_to_candidate(now)
        self._promises.reply(peer, (messages.PRE_GRANT, round_, self._unsure))

    def on_pre_grant(self, peer: str, round_: int, unsure: bool) -> None:
        if self.is_asking(round_):
            assert self.pre_votes is not None
            self.pre_votes.unsure_by_member[peer] = unsure
            if self.pre_votes.wins(self.voters, self.replaced):
                self.campaign()

    # Votes

    def campaign(self) -> None:
        self.pre_votes, self._votes = None, Tally()
        self._votes.unsure_by_member[self._id] = self._unsure
        self.timer.campaigned(self._clock())
        self._engine.campaign()

    def on_request_vote(self, peer: str, term: int, last_term: int, last_index: int) -> None:
        if not self.refuses_stale(peer, term):
            self._engine.request_vote(peer, term, last_term, last_index)

    def on_vote(self, peer: str, term: int, unsure: bool) -> None:
        """The engine only adds votes up, so it is told of them once they are a true majority."""
        if self._engine.is_candidate and term == self._engine.term and peer in self.voters:
            self._votes.unsure_by_member[peer] = unsure
            if self._votes.wins(self.voters, self.replaced):
                for voter in self._votes.unsure_by_member.keys() - {self._id}:
                    self._engine.count_vote(voter)

    def _from_engine(self, peer: str, message: dict[str, Any]) -> None:
        """Pass on the engine's election messages. Its acks come before any sync, so `Follower` sends ours."""
        if message["type"] == "request_vote":
            head = (messages.REQUEST_VOTE, message["term"], message["last_log_term"], message["last_log_index"])
            self._promises.request(peer, head)
        elif message["type"] == "response_vote":
            self.pre_votes = None
            self.timer.wait(self._clock(), ELECTION_TIMEOUT_S)
            self._promises.reply(peer, (messages.VOTE, message["term"], self._unsure))
