"""What a broker says of its own health and its group's."""

from collections.abc import Collection

from mqcluster.protocol.reports import GroupStatus, Hold, MemberStatus
from mqcluster.protocol.util.clock import current_clock
from mqcluster.replication.node import Node
from mqcluster.replication.raft.membership import Member


def group_status(node: Node, log_bytes: int, hold: Hold | None, differing: Collection[str]) -> GroupStatus:
    """Any broker answers, but only the leader knows how far behind the others are, and whose state differs."""
    configuration = node.replica.membership.current
    members = tuple(_member_status(node, member, member.id in differing) for member in configuration.members)
    leader = next((member.address for member in members if member.role == "leader"), None)
    term = node.replica.engine.term
    return GroupStatus(configuration.group_name, configuration.group_id, term, leader, log_bytes, members, hold)


def _member_status(node: Node, member: Member, state_differs: bool) -> MemberStatus:
    replica = node.replica
    role = "follower" if member.voter else "learner"
    lag = None
    if member.id == replica.id:
        if node.leading:
            role = "leader"
            lag = 0
    elif replica.leader is not None:
        progress = replica.leader.progress[member.id]
        if not progress.is_live(current_clock().monotonic()):
            role = "unreachable"
        if progress.matched:
            lag = replica.log.last.index - progress.matched
    elif member.id not in replica.linked:
        role = "unreachable"
    skew_ms = node.health.clock.skew_ms(member.id)
    return MemberStatus(member.address, role, lag, skew_ms, node.disks.is_full(member.id), state_differs)


def cause_ofy(node: Node) -> str | None:
    """Return None if the broker votes and is up to date in a group with a leader. Then another may be restarted."""
    replica = node.replica
    if node.stopping:
        return "it is stopping"
    if not replica.may_stand:
        return "it cannot write its log: the disk is full or has stalled"
    if node.leading:
        return None
    if replica.follower is None or not replica.timer.leader_is_alive(current_clock().monotonic()):
        return "it hears from no leader"
    if replica.id not in replica.membership.applied.voters or not replica.follower.caught_up:
        return "it is catching up with the leader"
    return None
