"""Who is in each RocketMQ consumer group. It is not logged: members come again to each new leader."""

import hashlib
import math
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from mqcluster.cluster.leader.long_poll import LongPolls
from mqcluster.cluster.server.connection_context import ConnectionContext, DisconnectHooks
from mqcluster.cluster.state.subscriptions import FilterSpelling
from mqcluster.protocol.codec import encode
from mqcluster.protocol.errors import Conflict, LimitExceeded
from mqcluster.protocol.groups import LEASE_S
from mqcluster.protocol.rocketmq_groups import HEARTBEAT_HOLD_S, MAX_MEMBERS
from mqcluster.protocol.util.clock import current_clock

Filters = dict[str, FilterSpelling]  # by topic


class RocketMQMember(NamedTuple):
    """What a member's last heartbeat said."""

    name: str
    filters: Filters  # a broadcast member has none
    pushed: bool  # it is a push consumer
    expires_at: float


class Listing(NamedTuple):
    """The names of a group's members. Every member waits for these to change, so they are worked out once."""

    names: tuple[str, ...]  # sorted
    digest: int  # the same for the same names, on any leader
    has_push_consumers: bool
    good_until: float  # when the first member's lease ends, unless it is renewed


def _listing_of(members: list[RocketMQMember]) -> Listing:
    names = tuple(sorted({member.name for member in members}))
    digest = int.from_bytes(hashlib.blake2b(encode(names), digest_size=7).digest())
    has_push_consumers = any(member.pushed for member in members)
    return Listing(names, digest, has_push_consumers, min([member.expires_at for member in members], default=math.inf))


_NOBODY = _listing_of([])


@dataclass
class _Group:
    """One group's members."""

    # By a gateway's connection and its number for the member. A member may come through several gateways.
    members: dict[tuple[ConnectionContext, int], RocketMQMember] = field(default_factory=dict)
    listing: Listing | None = None  # None if the names may have changed since it was made


def mixed_group(group: str) -> Conflict:
    return Conflict(
        f"group {group!r} cannot have both RocketMQ's consumers and mqcluster's, since each kind shares out the "
        "queues in its own way. Use another group, or stop the members of the other kind first."
    )


class RocketMQRegistry:
    """The members that have sent this leader a heartbeat."""

    def __init__(self, hooks: DisconnectHooks) -> None:
        self.started_at = current_clock().monotonic()  # the start of the term
        self.changes = LongPolls()  # a group's name is notified when its members may have changed
        self._hooks = hooks
        self._groups: dict[str, _Group] = {}

    def members(self, group: str) -> list[RocketMQMember]:
        if group not in self._groups:
            return []
        now = current_clock().monotonic()
        return [member for member in self._groups[group].members.values() if member.expires_at > now]

    def listing(self, group: str) -> Listing:
        if (entry := self._groups.get(group)) is None:
            return _NOBODY
        if entry.listing is None or entry.listing.good_until <= current_clock().monotonic():
            entry.listing = _listing_of(self.members(group))
        return entry.listing

    def names(self, group: str) -> tuple[str, ...]:
        return self.listing(group).names

    def check_has_no_members(self, group: str) -> None:
        if self.names(group):
            raise mixed_group(group)

    def add(
        self, group: str, connection: ConnectionContext, number: int, name: str, filters: Filters, *, pushed: bool
    ) -> None:
        names = self.names(group)
        is_new = name not in names
        if is_new and len(names) >= MAX_MEMBERS:
            raise LimitExceeded(f"group {group!r} has {MAX_MEMBERS:,} members, which is the limit. Stop some.")
        entry = self._groups.setdefault(group, _Group())
        before = entry.members.get((connection, number))
        entry.members[connection, number] = RocketMQMember(
            name, filters, pushed, current_clock().monotonic() + HEARTBEAT_HOLD_S + LEASE_S
        )
        self._hooks.add(connection, (self, group, number), partial(self.remove, group, connection, number))
        if is_new or before is None or before.name != name or before.pushed != pushed:
            entry.listing = None
        if is_new:
            self.changes.notify(group)

    def remove(self, group: str, connection: ConnectionContext, number: int) -> None:
        self._hooks.remove(connection, (self, group, number))
        entry = self._groups.get(group)
        if entry is not None and entry.members.pop((connection, number), None) is not None:
            entry.listing = None
            self.changes.notify(group)
            if not entry.members:
                del self._groups[group]
