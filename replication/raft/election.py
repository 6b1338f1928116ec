"""When to stand for election, and when enough members agree. The engine casts and records the votes."""

import math
from collections.abc import Collection
from random import Random

from mqcluster.replication.raft.membership import majority
from mqcluster.replication.raft.timeouts import Timeouts

# After the leader's socket closes, followers stand one after another, this far apart.
_STAGGER_S = 0.015
_LONGEST_CAMPAIGN_S = 3.0


class Tally:
    """One round of pre-votes or votes, with one voice for each member.

    An unsure member may have lost an entry that it acknowledged, so a majority that leans on it proves
    nothing. It counts only when every voter takes part or is known to have lost its data: a committed
    entry is on a majority, and with only a minority damaged, one of those that agreed still has it.
    That is what lets a whole group return from a power cut that tore every log.
    """

    def __init__(self) -> None:
        self.unsure_by_member: dict[str, bool] = {}

    def wins(self, voters: Collection[str], replaced: Collection[str]) -> bool:
        """Tell whether enough have said yes. `replaced` are the voters that are known to have lost their data."""
        doubts = [unsure for member, unsure in self.unsure_by_member.items() if member in voters]  # one for each yes
        needed = majority(len(voters))
        if doubts.count(False) >= needed:
            return True
        return len(doubts) >= needed and all(v in self.unsure_by_member or v in replaced for v in voters)


class ElectionTimer:
    """Keeps the `deadline` at which a replica next stands for election."""

    def __init__(self, now: float, rng: Random, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._rng = rng
        self._heard_at = -math.inf
        self._rounds = 0  # of pre-votes, since a leader was last heard
        self._campaigns = 0
        self.deadline = now + rng.uniform(0, timeouts.first_pre_vote_s)

    def leader_is_alive(self, now: float) -> bool:
        return now - self._heard_at < self._timeouts.election_s * 0.8

    def heard_leader(self, now: float) -> None:
        self._heard_at = now
        self._rounds = 0
        self._campaigns = 0
        self.restart(now)

    def restart(self, now: float) -> None:
        """Wait for a whole election timeout."""
        self._wait(now, self._timeouts.election_s)

    def lost_leader(self, now: float, rank: int) -> None:
        """Stand soon, after `rank` other followers have had their chance."""
        self._heard_at = -math.inf
        self.deadline = now + rank * _STAGGER_S

    def asked(self, now: float) -> None:
        """Wait for answers to a round of pre-votes, longer each time."""
        self._wait(now, min(self._timeouts.first_pre_vote_s * 2**self._rounds, self._timeouts.election_s))
        self._rounds = min(self._rounds + 1, 10)

    def campaigned(self, now: float) -> None:
        """Allow longer each time, so that an election also ends on disks that take long to sync a vote."""
        longest_s = max(_LONGEST_CAMPAIGN_S, self._timeouts.election_s)
        self._wait(now, min(self._timeouts.first_campaign_s * 2**self._campaigns, longest_s))
        self._campaigns = min(self._campaigns + 1, 10)

    def yield_to_candidate(self, now: float) -> None:
        """Put off standing, so that another candidate has time to win."""
        self.deadline = max(self.deadline, now + self._timeouts.first_campaign_s * (1 + self._rng.random()))

    def _wait(self, now: float, seconds: float) -> None:
        self.deadline = now + seconds * (1 + self._rng.random() / 3)
