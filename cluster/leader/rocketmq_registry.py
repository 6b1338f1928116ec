"""The leader's roll of who is in each pulling group. It is not logged: members come again to each new leader."""

import math
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import NamedTuple

from mqcluster.cluster.server.connection_context import ConnectionContext
from mqcluster.protocol.errors import Conflict, LimitExceeded
from mqcluster.protocol.groups import LEASE_S
from mqcluster.protocol.rocketmq_groups import ATTEND_S, MAX_MEMBERS
from mqcluster.protocol.util.tasks import Signal
from mqcluster.replication.node import Node


class RocketMQMember(NamedTuple):
    name: str
    filters: dict[str, tuple[str, str]]  # by topic; a broadcast member has none
    expires_at: float


@dataclass
class _Group:
    # A member may come by several ways, each a connection and a number. It is here while one of them is.
    pullers: dict[tuple[ConnectionContext, int], RocketMQMember] = field(default_factory=dict)
    renewed_at: dict[tuple[str, int], float] = field(default_factory=dict)  # each lock, by topic and queue
    changed: Signal = field(default_factory=Signal)


def mixed_group(group: str) -> Conflict:
    return Conflict(
        f"group {group!r} cannot have both RocketMQ's consumers and mqcluster's, since each kind shares out the "
        "queues in its own way. Use another group, or stop the members of the other kind first."
    )


class RocketMQRegistry:
    def __init__(self, node: Node) -> None:
        self.opened_at = -math.inf  # when this leader first looked at it
        self._node, self._term = node, -1
        self._classes: dict[str, _Group] = {}

    def pullers(self, group: str) -> list[RocketMQMember]:
        found, now = self._find(group), monotonic()
        return [] if found is None else [puller for puller in found.pullers.values() if puller.expires_at > now]

    def names(self, group: str) -> tuple[str, ...]:
        return tuple(sorted({puller.name for puller in self.pullers(group)}))

    def refuse_others(self, group: str) -> None:
        if self.pullers(group):
            raise mixed_group(group)

    def renewals(self, group: str) -> dict[tuple[str, int], float]:
        return (self._find(group) or _Group()).renewed_at

    def add(
        self, group: str, line: ConnectionContext, way: int, name: str, filters: dict[str, tuple[str, str]]
    ) -> Signal:
        """Return what is fired when the group's members may have changed."""
        names = self.names(group)
        if (is_new := name not in names) and len(names) >= MAX_MEMBERS:
            raise LimitExceeded(f"group {group!r} has {MAX_MEMBERS:,} members, which is the limit. Stop some.")
        found = self._classes.setdefault(group, _Group())
        found.pullers[line, way] = RocketMQMember(name, filters, monotonic() + ATTEND_S + LEASE_S)
        line.on_close[self, group, way] = partial(self.remove, group, line, way)
        if is_new:
            found.changed.fire()
        return found.changed

    def remove(self, group: str, line: ConnectionContext, way: int) -> None:
        line.on_close.pop((self, group, way), None)
        if (found := self._find(group)) is not None and found.pullers.pop((line, way), None) is not None:
            found.changed.fire()
            if not found.pullers:
                del self._classes[group]

    def _find(self, group: str) -> _Group | None:
        if self._term != self._node.replica.engine.term:
            self._term, self._classes, self.opened_at = self._node.replica.engine.term, {}, monotonic()
        return self._classes.get(group)
