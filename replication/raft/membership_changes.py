"""The leader's rules for changing the configuration. Each change adds or removes at most one voter."""

from mqcluster.protocol.errors import Conflict, LimitExceeded, NotFound
from mqcluster.protocol.limits import MAX_BROKERS
from mqcluster.replication.raft.leader import WINDOW_BYTES, Leader
from mqcluster.replication.raft.membership import Configuration, Member, majority

Members = tuple[Member, ...]


def member_at(configuration: Configuration, address: str) -> Member:
    member = configuration.by_address(address)
    if member is None:
        addresses = ", ".join(member.address for member in configuration.members)
        raise NotFound(f"{address} is not in broker group {configuration.group_name!r}. Its brokers are {addresses}.")
    return member


def _is_live(leader: Leader, member: Member, now: float) -> bool:
    progress = leader.progress.get(member.id)
    return progress is None or progress.is_live(now)  # the leader has no progress of its own


def with_learner(configuration: Configuration, leader: Leader, member_id: str, address: str, now: float) -> Members:
    """Add a learner. It replaces a member at its address, which has lost its data."""
    former = configuration.by_address(address)
    if former is not None and _is_live(leader, former, now):
        raise Conflict(f"another broker of the group answers at {address}. Give this one an address of its own.")
    others = tuple(member for member in configuration.members if member is not former)
    if len(others) >= MAX_BROKERS:
        raise LimitExceeded(f"the group has {MAX_BROKERS} brokers, which is the limit. Let one leave first.")
    return (*others, Member(member_id, address, voter=False))


def with_promotion(configuration: Configuration, leader: Leader, applied_end: int, now: float) -> Members | None:
    """Make a voter of a learner that has caught up, if there is one.

    It is measured against what is applied, since under full load even the voters are far from the log's end.
    """
    for learner in configuration.members:
        if learner.voter:
            continue
        progress = leader.progress[learner.id]
        close = progress.matched >= configuration.log_index and applied_end - progress.matched_end <= WINDOW_BYTES
        if close and progress.is_live(now):
            promoted = learner._replace(voter=True)
            return tuple(promoted if member is learner else member for member in configuration.members)
    return None


def without(configuration: Configuration, leader: Leader, leaving: Member, now: float) -> Members:
    """Remove a member, unless that would leave no live majority."""
    others = tuple(member for member in configuration.members if member is not leaving)
    voters = [member for member in others if member.voter]
    if not voters:
        raise Conflict(f"{leaving.address} is the group's only voter. Add another broker first, or just stop it.")
    down = [member.address for member in voters if not _is_live(leader, member, now)]
    if len(voters) - len(down) < majority(len(voters)):
        raise Conflict(
            f"without {leaving.address} the group would have no majority, since {', '.join(down)} cannot be "
            "reached. Start those brokers, or let them leave, first."
        )
    return others
