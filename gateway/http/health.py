"""Whether a broker is ready."""

from mqcluster.cluster.broker import Broker
from mqcluster.protocol.util.clock import current_clock


def why_not_ready(broker: Broker) -> str | None:
    """Return None if the broker votes and is up to date in a group with a leader. Then another may be restarted."""
    if broker.service is None:
        return "it is waiting for its peers, or copying their data"
    node = broker.service.node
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
