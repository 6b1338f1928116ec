"""A name server's memory: what each broker group has registered, until it expires."""

import heapq
import logging
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from mqcluster.protocol.errors import Conflict, LimitExceeded, ProtocolError
from mqcluster.protocol.limits import MAX_BROKER_GROUPS
from mqcluster.protocol.registry import CLIENTS, EXPIRY_S, ROWS_PER_PAGE, TOPICS, Listing, Registration
from mqcluster.protocol.util.tasks import Signal

logger = logging.getLogger("mqcluster.cluster")


@dataclass
class RegisteredGroup:
    latest: Registration  # the leader's, or else the one with the highest term
    heard_at: float
    leader: Hashable = None  # the leader's connection
    leader_heard_at: float = 0.0
    tables: dict[int, dict[str, Any]] = field(default_factory=lambda: {TOPICS: {}, CLIENTS: {}})

    @property
    def leader_address(self) -> str | None:
        return None if self.leader is None else self.latest.address

    def lose_leader(self) -> None:
        self.leader, self.tables[CLIENTS] = None, {}


class Registry:
    def __init__(self) -> None:
        self.entries: dict[str, RegisteredGroup] = {}
        self.directory: tuple[Listing, ...] = ()
        self.changed = Signal()  # fired when the directory does

    def register(self, source: Hashable, news: Registration, now: float) -> bool:
        """Return whether the tables are still those that this source has filled."""
        entry = self.entries.get(news.group_name)
        if entry is None:
            if len(self.entries) >= MAX_BROKER_GROUPS:
                raise LimitExceeded(f"this name server has {MAX_BROKER_GROUPS:,} broker groups, which is the limit.")
            entry = self.entries[news.group_name] = RegisteredGroup(news, now)
            logger.info("broker group %r has registered", news.group_name)
        if entry.latest.group_id != news.group_id:
            raise Conflict(
                f"another broker group is registered as {news.group_name!r}, at {', '.join(entry.latest.members)}. "
                f"Give each group its own --broker-group. If that one is gone, its name is free in {EXPIRY_S:g} s."
            )
        entry.heard_at, filled = now, entry.leader is source and entry.latest.term == news.term
        if news.term > entry.latest.term or (entry.leader is source and not news.leading):
            entry.lose_leader()
        if news.term >= entry.latest.term and (news.leading or entry.leader is None):
            entry.latest, entry.leader, entry.leader_heard_at = news, source if news.leading else None, now
        self._publish()
        return filled

    def store(self, source: Hashable, table: int, replace: bool, rows: Any) -> None:
        """Rows from a deposed leader change nothing."""
        if table not in (TOPICS, CLIENTS):
            raise ProtocolError(f"there is no table {table}")
        for entry in self.entries.values():
            if entry.leader is source:
                stored = entry.tables[table] = {} if replace else entry.tables[table]
                for key, row in rows:
                    if row is None:
                        stored.pop(key, None)
                    else:
                        stored[key] = row

    def disconnected(self, source: Hashable) -> None:
        for entry in self.entries.values():
            if entry.leader is source:
                entry.lose_leader()

    def expire(self, now: float) -> None:
        for name, entry in list(self.entries.items()):
            if entry.heard_at + EXPIRY_S < now:
                del self.entries[name]
                logger.warning("broker group %r has been silent for %g s, and is forgotten", name, EXPIRY_S)
            elif entry.leader_heard_at + EXPIRY_S < now:
                entry.lose_leader()
        self._publish()

    def page(self, table: int, after: str) -> list[tuple[str, str, str | None, Any]]:
        """Return (key and group, group, its leader, row), in order from a key on."""

        def rows() -> Iterator[tuple[str, str, str | None, Any]]:
            for name, entry in self.entries.items():
                leader = entry.leader_address
                yield from ((f"{key} {name}", name, leader, row) for key, row in entry.tables[table].items())

        # Each page looks at every row, so pages grow with the table.
        size = max(ROWS_PER_PAGE, min(5000, sum(len(entry.tables[table]) for entry in self.entries.values()) // 10))
        return heapq.nsmallest(size, (row for row in rows() if row[0] > after))

    def _publish(self) -> None:
        directory = tuple(
            Listing(name, e.latest.group_id, e.latest.members) for name, e in sorted(self.entries.items())
        )
        if directory != self.directory:
            self.directory = directory
            self.changed.fire()
