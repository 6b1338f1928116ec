"""What a request handler may know of its caller's connection."""

import math
from collections.abc import Awaitable, Callable, Hashable, Iterable
from contextlib import AbstractContextManager
from functools import partial

import trio

from mqcluster.cluster.auth.users import User
from mqcluster.cluster.server.listener import AuthenticatedConnection
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.net.connection import Connection
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.supervisor import Part
from mqcluster.protocol.util.tasks import EagerLock


class ReadTurn(EagerLock):
    """Held while the log is read for one reply, so that a caller who takes no replies holds one reply's memory."""

    def __init__(self, transport: Connection) -> None:
        super().__init__()
        self.next_at = -math.inf  # the throttle puts it off
        self._transport = transport

    async def __aenter__(self) -> None:
        await super().__aenter__()
        try:
            if (wait_s := self.next_at - current_clock().monotonic()) > 0:
                await trio.sleep(wait_s)
            await self._transport.wait_for_room()
        except BaseException:
            self.release()
            raise


class ConnectionContext:
    """One caller's connection, and what the server remembers of it between requests."""

    def __init__(self, authenticated: AuthenticatedConnection) -> None:
        self.transport = authenticated.connection
        self.supervisor = authenticated.supervisor
        self.on_close: dict[Hashable, Callable[[], None]] = {}
        self.client_name = "unnamed"
        self.pinged_at = -math.inf
        self.reading = ReadTurn(self.transport)
        # The rest of the work on a large send. It is done before the next request is read, which keeps sends in order.
        self.unfinished_send: Callable[[], Awaitable[None]] | None = None
        self.unanswered_send_bytes = 0  # roughly: each batch counts for something, even if it is empty
        self.lookup_lock = trio.Lock()  # a look-up may take long, so it does not hold up the other reads
        self._authenticated = authenticated

    @property
    def user(self) -> User:
        return self._authenticated.user

    def may(self, right: Right, topic: str) -> bool:
        """Tell whether the caller has the right now, however long ago its request began."""
        return self.user.may(right, topic)

    def as_latest_of_its_client(self) -> AbstractContextManager[None]:
        """Have an earlier connection of the client with this name closed."""
        return self._authenticated.latest.register(self._authenticated, self.client_name)

    async def finish_send(self) -> None:
        finish = self.unfinished_send
        self.unfinished_send = None
        if finish is not None:
            await finish()

    def close(self) -> None:
        self.run_each(list(self.on_close.values()))

    def run_each(self, callbacks: Iterable[Callable[[], None]]) -> None:
        """Run the callbacks for its closing. One that fails does not keep the others from freeing what they hold."""
        for callback in callbacks:
            with self.supervisor.containing(Part.CONNECTION, "the closing of a connection"):
                callback()


class DisconnectHooks:
    """What a leader does when a connection closes. Connections outlive a term, so all its hooks are taken off then."""

    def __init__(self) -> None:
        self._hooks: dict[ConnectionContext, dict[Hashable, Callable[[], None]]] = {}

    def add(self, connection: ConnectionContext, key: Hashable, hook: Callable[[], None]) -> None:
        """Call `hook` when the connection closes. It replaces one with the same key."""
        if connection not in self._hooks:
            self._hooks[connection] = {}
            connection.on_close[self] = partial(self._run, connection)
        self._hooks[connection][key] = hook

    def remove(self, connection: ConnectionContext, key: Hashable) -> None:
        self._hooks.get(connection, {}).pop(key, None)

    def clear(self) -> None:
        for connection in self._hooks:
            del connection.on_close[self]
        self._hooks.clear()

    def _run(self, connection: ConnectionContext) -> None:
        connection.run_each(self._hooks.pop(connection).values())
