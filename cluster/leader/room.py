"""Whether the group has room for more messages."""

from mqcluster.cluster.leader.retention import Retention
from mqcluster.protocol.errors import DiskFull
from mqcluster.protocol.limits import MIB
from mqcluster.replication.health import Health
from mqcluster.replication.raft.membership import Membership


class Room:
    """The log must be under its size limit, and a majority's disks must have free space."""

    def __init__(self, retention: Retention, health: Health, membership: Membership) -> None:
        self._retention = retention
        self._health = health
        self._membership = membership

    def is_full(self) -> bool:
        return not self._health.majority_has_room or self._retention.is_full()

    def check(self) -> None:
        """Raise `DiskFull` if there is none."""
        self._retention.check_room()
        health = self._health
        if not health.majority_has_room:
            members = self._membership.current.members
            full = ", ".join(member.address for member in members if health.is_full(member.id))
            raise DiskFull(
                f"the disk is nearly full on {full}: under {health.min_free_bytes // MIB} MiB are free. "
                "Sends are refused until space is freed there. Reading still works."
            )
