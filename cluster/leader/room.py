"""Whether the group has room for more messages."""

from mqcluster.cluster.leader.retention import Retention
from mqcluster.protocol.errors import DiskFull
from mqcluster.replication.disk_space import DiskSpace


class Room:
    """The log must be under its size limit, and a majority's disks must have free space."""

    def __init__(self, retention: Retention, disks: DiskSpace) -> None:
        self._retention = retention
        self._disks = disks

    def is_full(self) -> bool:
        return not self._disks.takes_sends or self._retention.is_full()

    def check(self) -> None:
        """Raise `DiskFull` if there is none."""
        self._retention.check_room()
        if not self._disks.takes_sends:
            refusal = f"{self._disks.describe()}, so sends are refused until there is room. Reading still works."
            raise DiskFull(f"{refusal} {self._retention.explain_hold()}".rstrip())
