"""A name server's memory: what each broker group has registered, until it expires."""

import heapq
import logging
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from mqcluster.protocol.errors import Conflict, LimitExceeded
from mqcluster.protocol.limits import MAX_BROKER_GROUPS
from mqcluster.protocol.registry import EXPIRY_S, ROWS_PER_PAGE, ClientId, Listing, Registration
from mqcluster.protocol.requests.name_server import ClientRow, QueueCounts, RegisterClients, RegisterTopics, RouteRow
from mqcluster.protocol.util.tasks import Signal

logger = logging.getLogger("mqcluster.cluster")

_MOST_ROWS_PER_PAGE = 5000


@dataclass
class RegisteredGroup:
    """What a name server knows of one broker group."""

    latest: Registration  # the leader's, or else the one with the highest term
    heard_at: float
    leader: Hashable = None  # the leader's connection
    leader_heard_at: float = 0.0
    topics: dict[str, QueueCounts] = field(default_factory=dict)
    clients: set[ClientId] = field(default_factory=set)

    @property
    def leader_address(self) -> str | None:
        return None if self.leader is None else self.latest.address

    def lose_leader(self) -> None:
        self.leader = None
        self.clients = set()


class Registry:
    """The registered broker groups. A `source` is the connection that a request came over."""

    def __init__(self) -> None:
        self.entries: dict[str, RegisteredGroup] = {}
        self.directory: tuple[Listing, ...] = ()
        self.changed = Signal()  # fired when the directory does

    def register(self, source: Hashable, registration: Registration, now: float) -> bool:
        """Return whether the group's topics and clients are still those that this source has sent."""
        name = registration.group_name
        entry = self.entries.get(name)
        if entry is None:
            if len(self.entries) >= MAX_BROKER_GROUPS:
                raise LimitExceeded(
                    f"this name server has {MAX_BROKER_GROUPS:,} broker groups, which is the limit. "
                    "Start another cluster for more."
                )
            entry = self.entries[name] = RegisteredGroup(registration, now)
            logger.info("broker group %r has registered", name)
        if entry.latest.group_id != registration.group_id:
            raise Conflict(
                f"another broker group is registered as {name!r}, at {', '.join(entry.latest.members)}. "
                f"Give each group its own --broker-group. If that one is gone, its name is free in {EXPIRY_S:g} s."
            )
        entry.heard_at = now
        has_rows = entry.leader is source and entry.latest.term == registration.term
        if registration.term > entry.latest.term or (entry.leader is source and not registration.leading):
            entry.lose_leader()
        if registration.term >= entry.latest.term and (registration.leading or entry.leader is None):
            entry.latest = registration
            entry.leader = source if registration.leading else None
            entry.leader_heard_at = now
        self._publish()
        return has_rows

    def update_topics(self, source: Hashable, update: RegisterTopics) -> None:
        for entry in self._led_by(source):
            if update.replace:
                entry.topics = {}
            entry.topics.update(update.changed)
            for topic in update.removed:
                entry.topics.pop(topic, None)

    def update_clients(self, source: Hashable, update: RegisterClients) -> None:
        for entry in self._led_by(source):
            if update.replace:
                entry.clients = set()
            entry.clients.update(update.added)
            entry.clients.difference_update(update.removed)

    def disconnected(self, source: Hashable) -> None:
        for entry in self._led_by(source):
            entry.lose_leader()

    def expire(self, now: float) -> None:
        for name, entry in list(self.entries.items()):
            if entry.heard_at + EXPIRY_S < now:
                del self.entries[name]
                logger.warning("broker group %r has been silent for %g s, and is forgotten", name, EXPIRY_S)
            elif entry.leader_heard_at + EXPIRY_S < now:
                entry.lose_leader()
        self._publish()

    def routes_after(self, after: RouteRow | None) -> list[RouteRow]:
        rows = (
            RouteRow(topic, name, entry.leader_address, queues)
            for name, entry in self.entries.items()
            for topic, queues in entry.topics.items()
            if after is None or (topic, name) > after.key
        )
        return heapq.nsmallest(_page_size(sum(len(entry.topics) for entry in self.entries.values())), rows)

    def clients_after(self, after: ClientRow | None) -> list[ClientRow]:
        rows = (
            ClientRow(client, name, entry.leader_address)
            for name, entry in self.entries.items()
            for client in entry.clients
            if after is None or (client, name) > after.key
        )
        return heapq.nsmallest(_page_size(sum(len(entry.clients) for entry in self.entries.values())), rows)

    def _led_by(self, source: Hashable) -> Iterator[RegisteredGroup]:
        """A deposed leader leads none, so what it sends changes nothing."""
        return (entry for entry in self.entries.values() if entry.leader is source)

    def _publish(self) -> None:
        directory = tuple(
            Listing(name, entry.latest.group_id, entry.latest.members) for name, entry in sorted(self.entries.items())
        )
        if directory != self.directory:
            self.directory = directory
            self.changed.fire()


def _page_size(total_rows: int) -> int:
    """Each page looks at every row, so pages grow with the table."""
    return max(ROWS_PER_PAGE, min(_MOST_ROWS_PER_PAGE, total_rows // 10))
