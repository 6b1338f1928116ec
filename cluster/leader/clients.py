"""The producers and consumers that are at this broker now."""

from bisect import bisect_right
from functools import partial
from typing import Any

from mqcluster.cluster.leader.coordinator import Coordinator
from mqcluster.cluster.server.connection_context import ConnectionContext
from mqcluster.protocol.registry import ROWS_PER_PAGE, client_key


class ConnectedClients:
    def __init__(self, coordinator: Coordinator, group_name: str) -> None:
        self._coordinator, self._group_name = coordinator, group_name
        self._producers: set[ConnectionContext] = set()
        self._keys: list[str] = []
        self._reviews = -1

    def add_producer(self, line: ConnectionContext) -> None:
        """A client that has sent counts as a producer until it disconnects."""
        if line not in self._producers:
            self._producers.add(line)
            line.on_close[self] = partial(self._remove_producer, line)
            self._reviews = -1

    def _remove_producer(self, line: ConnectionContext) -> None:
        self._producers.remove(line)
        self._reviews = -1

    def keys(self) -> list[str]:
        """Return them sorted, and as the same list for as long as nothing changes."""
        if self._reviews != self._coordinator.reviews:
            self._reviews = self._coordinator.reviews
            keys = {client_key("producer", line.client_name) for line in self._producers}
            keys |= {client_key("consumer", name, f.group, f.topic) for name, f in self._coordinator.consumers()}
            self._keys = sorted(keys)
        return self._keys

    async def page(self, after: str) -> list[tuple[Any, ...]]:
        """Answer as a name server does."""
        keys, name = self.keys(), self._group_name
        start = bisect_right(keys, after)
        return [(f"{key} {name}", name, None, True) for key in keys[start : start + ROWS_PER_PAGE]]
