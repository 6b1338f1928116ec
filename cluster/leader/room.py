"""Whether the group has room for more messages."""

from mqcluster.cluster.leader.retention.parts import Retention
from mqcluster.protocol.errors import DiskFull
from mqcluster.protocol.reports import Hold
from mqcluster.replication.disk_space import DiskSpace, Use


class Room:
    """A majority's disks must have free space, and a topic must be within its limit and its share."""

    def __init__(self, retention: Retention, disks: DiskSpace, *, has_users: bool) -> None:
        # Tells cheaply whether anything may be refused.
        self.is_short = retention.size_limits.is_pressed
        self._retention = retention
        self._disks = disks
        self._has_users = has_users

    def is_full(self) -> bool:
        """Tell whether there is room for no topic at all."""
        return not self._disks.takes_sends

    def check(self, topic: str | None = None) -> None:
        """Raise `DiskFull` if there is no room for this topic, or without one, for any."""
        if (refusal := self.refusal(topic)) is not None:
            raise refusal

    def refusal(self, topic: str | None, *, is_copied_later: bool = False) -> DiskFull | None:
        """A delayed or half message `is_copied_later`, so it must leave room for that."""
        disks = self._disks
        if self.is_full():
            return self._error(f"{disks.describe()}, so sends are refused until there is room", self._retention.hold)
        if (refusal := self._retention.size_limits.refusals.get(topic or "")) is not None:
            return self._error(f"{refusal.problem}, so its sends are refused", refusal.hold)
        if is_copied_later and not disks.allows(Use.DELAYED_SEND):
            refused = f"{Use.DELAYED_SEND.description} are refused until there is room"
            return self._error(f"{disks.describe()}, so {refused}", self._retention.hold)
        return None

    def _error(self, problem: str, hold: Hold | None) -> DiskFull:
        """With users, the sender may have no right to know what holds the log."""
        text = f"{problem}. Reading still works."
        if hold is None:
            return DiskFull(text)
        if self._has_users:
            return DiskFull(f"{text} To see what holds the log, run: mqcluster status")
        return DiskFull(f"{text} Retention cannot free part of the log. {hold.explain()}")
