"""The producers and consumers that are at this leader now."""

from bisect import bisect_right
from functools import partial

from mqcluster.cluster.leader.coordinator import Coordinator
from mqcluster.cluster.server.connection_context import ConnectionContext, DisconnectHooks
from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.protocol.registry import ROWS_PER_PAGE, ClientId
from mqcluster.protocol.requests.base import Rows
from mqcluster.protocol.requests.name_server import ClientRow, ListClients


class ConnectedClients:
    """Lists the clients, for an operator and for the name servers."""

    def __init__(self, coordinator: Coordinator, hooks: DisconnectHooks, group_name: str) -> None:
        self._coordinator = coordinator
        self._hooks = hooks
        self._group_name = group_name
        self._producers: set[ConnectionContext] = set()
        self._sorted_ids: list[ClientId] = []
        self._sorted_as_of: int | None = None  # a value of `Liveness.changes`, or None once a producer comes or goes

    def add_producer(self, connection: ConnectionContext) -> None:
        """A client that has sent counts as a producer until it disconnects."""
        if connection not in self._producers:
            self._producers.add(connection)
            self._hooks.add(connection, self, partial(self._remove_producer, connection))
            self._sorted_as_of = None

    def _remove_producer(self, connection: ConnectionContext) -> None:
        self._producers.remove(connection)
        self._sorted_as_of = None

    def sorted_ids(self) -> list[ClientId]:
        """Return the very same list for as long as nothing changes."""
        if self._sorted_as_of != self._coordinator.liveness.changes:
            self._sorted_as_of = self._coordinator.liveness.changes
            ids = {ClientId("producer", connection.client_name) for connection in self._producers}
            for name, subscription in self._coordinator.consumers():
                ids.add(ClientId("consumer", name, subscription.group, subscription.topic))
            self._sorted_ids = sorted(ids)
        return self._sorted_ids

    @handles(ListClients)
    async def list_clients(self, request: ListClients, exchange: Exchange) -> Rows[ClientRow]:
        """Answer as a name server does."""
        ids = self.sorted_ids()
        start = 0 if request.after is None else bisect_right(ids, request.after.client)
        return Rows(tuple(ClientRow(client, self._group_name, None) for client in ids[start : start + ROWS_PER_PAGE]))
