"""What a request handler may know of its caller's connection."""

import math
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import asynccontextmanager
from time import monotonic
from typing import Any, NamedTuple

import trio

from mqcluster.cluster.auth.users import User
from mqcluster.cluster.server.listener import AuthenticatedConnection
from mqcluster.protocol.codec import Buffer


class WithBlob(NamedTuple):
    """A handler's result, when its reply has a blob."""

    result: Any
    blob: Buffer


class ConnectionContext:
    def __init__(self, visitor: AuthenticatedConnection) -> None:
        self.on_close: dict[Hashable, Callable[[], None]] = {}
        self.client_name = "unnamed"
        self.fetched: dict[
            tuple[int, int], tuple[int, int]
        ] = {}  # (subscription, stream) -> (epoch, how far it was sent)
        self.pulsed_at = self.next_read_at = -math.inf
        self._visitor, self._connection = visitor, visitor.connection
        self._reading = trio.Lock()
        self.looking_up = trio.Lock()  # a look-up may take long, so it does not hold up the other reads

    @property
    def user(self) -> User:
        return self._visitor.user

    def may(self, right: str, topic: str) -> bool:
        """Whether the caller has the right now, however long ago its request began."""
        return self.user.may(right, topic)

    @asynccontextmanager
    async def turn_to_read(self) -> AsyncIterator[None]:
        """Read for one reply at a time, so that a caller who takes no replies holds one reply's memory."""
        try:
            self._reading.acquire_nowait()
        except trio.WouldBlock:
            await self._reading.acquire()
        try:
            if (rest_s := self.next_read_at - monotonic()) > 0:
                await trio.sleep(rest_s)
            await self._connection.wait_for_room()
            yield
        finally:
            self._reading.release()

    def close(self) -> None:
        for callback in list(self.on_close.values()):
            callback()
