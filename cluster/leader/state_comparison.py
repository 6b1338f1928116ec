"""The leader's duty to compare the replicas' states, and to have one that differs from the majority repaired.

A comparison goes through all the rows in slices, each at its own applied index. It is judged only as a whole: a replica
that is right in one slice may be wrong in a later one, and must not be copied from.
"""

import hashlib
import logging
from collections import Counter

import trio

from mqcluster.cluster.stats.counters import Counters
from mqcluster.replication.leadership import Term
from mqcluster.replication.node import Node
from mqcluster.replication.raft.membership import majority
from mqcluster.replication.raft.messages import Digest, ReplaceState
from mqcluster.storage.leaves import END_KEY

logger = logging.getLogger("mqcluster.replication")

_SOON_S = 10.0  # until the first comparison of a term, and the next while a difference stands
_SLICE_PAUSE_S = 0.05
_ANSWER_TIMEOUT_S = 2.0
_TRIES = 3  # for each slice. A member that answers none is left out of this comparison


class StateComparison:
    """Compares the states now and then, and remembers which members differ."""

    def __init__(self, term: Term, node: Node, counters: Counters, interval_s: float) -> None:
        self.differing: set[str] = set()  # the ids of the members that are not known to agree with a majority again
        self._term = term
        self._node = node
        self._replica = node.replica
        self._counters = counters
        self._interval_s = interval_s

    async def compare_regularly(self) -> None:
        soon_s = min(_SOON_S, self._interval_s)
        await trio.sleep(soon_s)
        while True:
            digests = await self._digest_states()
            if len(digests) > 1 and not self._term.ended:
                self._judge(digests)
            self.differing &= self._members()
            await trio.sleep(soon_s if self.differing else self._interval_s)

    def _members(self) -> set[str]:
        return {member.id for member in self._replica.membership.current.members}

    async def _digest_states(self) -> dict[str, bytes]:
        """Return the digest of the whole state of each member that answered for every slice."""
        me = self._replica.id
        states = {member: hashlib.sha256() for member in self._members() & {me, *self._replica.linked}}
        key = b""
        while me in states and len(states) > 1:
            if key == END_KEY:
                members = self._members()
                return {member: state.digest() for member, state in states.items() if member in members}
            answers = await self._digest_slice(set(states), key)
            states = {member: state for member, state in states.items() if member in answers}
            for member, state in states.items():
                # The next key counts too, since a member may have more rows after this broker's last.
                state.update(answers[member].digest + answers[member].next_key)
            if me in answers and (key := answers[me].next_key) != END_KEY:
                await trio.sleep(_SLICE_PAUSE_S)
        return {}

    async def _digest_slice(self, members: set[str], start_key: bytes) -> dict[str, Digest]:
        """Return the members' digests of one slice at one applied index."""
        check = self._node.state_check
        for _ in range(_TRIES):
            check.ask(self._term.number, members, start_key)
            with trio.move_on_after(_ANSWER_TIMEOUT_S):
                while not members <= check.answers.keys():
                    await check.answered.wait()
                break
        return dict(check.answers)

    def _judge(self, digests: dict[str, bytes]) -> None:
        self._counters.state_comparisons += 1
        differed_before = self.differing
        self.differing = differed_before - digests.keys()
        if len(set(digests.values())) == 1:
            logger.debug("the states of %s are equal", self._addresses(set(digests)))
            return
        self._counters.state_mismatches += 1
        agreeing = self._agreeing_majority(digests)
        odd = digests.keys() - agreeing
        self.differing |= odd
        if not agreeing:
            logger.error(
                "state mismatch: the brokers' states differ (%s), and no majority of the group agrees, so nothing is "
                "repaired. Start any broker that is down. Otherwise choose one to trust, and let each other one leave "
                "and join again with an empty data directory",
                ", ".join(sorted(f"{self._addresses({member})} has {digests[member][:4].hex()}" for member in odd)),
            )
            return
        if self._replica.id in odd:
            remedy = self._step_down(agreeing)
        elif odd <= differed_before:
            remedy = self._repair_one(odd, agreeing)
        else:
            # What went wrong during this comparison may also have struck other members, in slices that it had passed.
            remedy = "comparing again before a repair"
        logger.error(
            "state mismatch: the state of %s differs from that of %s; %s",
            self._addresses(odd),
            self._addresses(agreeing),
            remedy,
        )

    def _agreeing_majority(self, digests: dict[str, bytes]) -> set[str]:
        """Return the members that have the digest of a majority of all the voters, absent ones included."""
        voters = self._replica.membership.current.voters
        votes = Counter(digests[voter] for voter in voters if voter in digests)
        return {member for member, digest in digests.items() if votes[digest] >= majority(len(voters))}

    def _step_down(self, agreeing: set[str]) -> str:
        """The next leader finds the same difference, and has this broker repaired."""
        if not any(map(self._replica.hand_over, sorted(agreeing))):
            return "none of those can take the lead yet"
        self._node.advance()
        return "handing over the lead, in order to be repaired"

    def _repair_one(self, odd: set[str], agreeing: set[str]) -> str:
        """A member that is being repaired answers nothing. So if every member has answered, none is."""
        answered = (odd | agreeing) & {self._replica.id, *self._replica.linked}
        if absent := self._members() - answered:
            return f"the repair waits until {self._addresses(absent)} is back, or has left the group"
        if not self._replica.can_change_configuration:
            return "the repair waits for a change of members or of leader"
        chosen = min(odd)
        members = self._replica.membership.current.members
        sources = tuple(member.address for member in members if member.id in agreeing)
        self._node.transport.request(chosen, ReplaceState(self._term.number, sources))
        return f"repairing {self._addresses({chosen})}"

    def _addresses(self, ids: set[str]) -> str:
        members = self._replica.membership.current.members
        return ", ".join(sorted(member.address for member in members if member.id in ids))
