"""The dashboard asks for everything through an ordinary client with the user's rights, which the brokers enforce."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field

import trio

from mqcluster.client.client import Client, open_client
from mqcluster.cluster.broker import Broker
from mqcluster.protocol.auth.credentials import Claim
from mqcluster.protocol.util.times import DEFAULT_TIMEOUT_S

# A page must be able to say soon that a group has no leader.
_READ_TIMEOUT_S = 3.0
_IDLE_S = 120.0
_USER_CHECK_S = 0.25


@dataclass
class _SharedClient:
    """The client that one user's pages share. It is closed when `scope` times out."""

    client: Client | None = None
    opened: trio.Event = field(default_factory=trio.Event)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)


class Clients:
    """Opens the clients that act for the dashboard's users."""

    def __init__(self, broker: Broker, nursery: trio.Nursery) -> None:
        self._broker = broker
        self._nursery = nursery
        self._shared: dict[str, _SharedClient] = {}

    async def for_reading(self, user: str) -> Client:
        """Return the client that all of a user's pages share."""
        if (shared := self._shared.get(user)) is None:
            shared = self._shared[user] = _SharedClient()
            self._nursery.start_soon(self._keep_open, user, shared)
        shared.scope.deadline = trio.current_time() + _IDLE_S
        await shared.opened.wait()
        assert shared.client is not None
        return shared.client

    def for_acting(self, user: str) -> AbstractAsyncContextManager[Client]:
        """Open a client for one change, with a timeout that outlasts a failover."""
        return self._open(user, DEFAULT_TIMEOUT_S)

    def _open(self, user: str, timeout_s: float) -> AbstractAsyncContextManager[Client]:
        return open_client([self._broker.address], self._broker.credentials.acting_as(user), timeout_s, wait=False)

    async def _keep_open(self, user: str, shared: _SharedClient) -> None:
        async with self._open(user, _READ_TIMEOUT_S) as shared.client:
            shared.opened.set()
            with shared.scope:
                # The client of a user who has been removed would go on dialling, and fill every broker's log.
                while self._broker.access.look_up(Claim(user)) is not None:
                    if shared.client._cluster.outdated:  # the next page opens one that takes the restored group
                        break
                    await trio.sleep(_USER_CHECK_S)
            del self._shared[user]
