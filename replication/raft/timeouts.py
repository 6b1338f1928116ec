"""How long replicas wait for each other. All of it follows from one setting, the election timeout."""

from typing import NamedTuple

from mqcluster.protocol.errors import InvalidRequest

# This follows no setting, so brokers with different timeouts still hear each other often enough.
HEARTBEAT_S = 0.05
DEFAULT_ELECTION_TIMEOUT_S = 0.3
_SHORTEST_ELECTION_TIMEOUT_S = 4 * HEARTBEAT_S
_LONGEST_ELECTION_TIMEOUT_S = 5.0


def check_election_timeout(election_s: float) -> None:
    if not _SHORTEST_ELECTION_TIMEOUT_S <= election_s <= _LONGEST_ELECTION_TIMEOUT_S:
        raise InvalidRequest(
            f"the election timeout cannot be {election_s:g} s. Give {_SHORTEST_ELECTION_TIMEOUT_S * 1000:g}ms to "
            f"{_LONGEST_ELECTION_TIMEOUT_S:g}s, and at least three times the round trip between two brokers."
        )


class Timeouts(NamedTuple):
    """The election timeout, and the waits that grow with it."""

    # A follower that hears nothing for this long, plus up to a third, asks for pre-votes.
    election_s: float = DEFAULT_ELECTION_TIMEOUT_S

    @property
    def first_pre_vote_s(self) -> float:
        """How long the first round of pre-votes waits for its answers."""
        return self.election_s / 10

    @property
    def first_campaign_s(self) -> float:
        """How long the first campaign waits for its votes."""
        return self.election_s / 3

    @property
    def quorum_s(self) -> float:
        """A leader that no majority has answered for this long steps down."""
        return max(1.0, 2 * self.election_s)

    @property
    def exchange_s(self) -> float:
        """How long a few round trips may take: a handover of the lead, or a handshake and a request."""
        return max(1.0, 3 * self.election_s)

    @property
    def silent_link_s(self) -> float:
        """A link on which nothing arrives for this long is dead, whatever TCP believes.

        Pings are answered several times a second, and a member that is slowly taking in a large frame says so.
        """
        return max(3.0, 3 * self.election_s)


DEFAULT_TIMEOUTS = Timeouts()
