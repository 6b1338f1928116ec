"""Opening a port and accepting from it, so that callers who never log in cannot keep others out."""

import errno
import logging
import socket
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import trio

from mqcluster.protocol.errors import BrokerFailed
from mqcluster.protocol.net.address import is_wildcard, join_address, split_address
from mqcluster.protocol.util.tasks import Signal

logger = logging.getLogger("mqcluster.cluster")

MAX_UNAUTHENTICATED = 1024
CLOSED_AT_ONCE = 16  # see `Connection.closing_turns`
_BACKLOG = 1024
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


def listen(address: str, option: str = "--listen") -> socket.socket:
    host, port = split_address(address)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        sock = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        why = "the port is already in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise BrokerFailed(
            f"cannot listen on {address}: {why}. Stop what uses it, or choose another address with {option}."
        ) from None
    sock.setblocking(False)
    return sock


def bound_address(sock: socket.socket) -> str:
    return join_address(*sock.getsockname()[:2])


def named_address(sock: socket.socket, address: str, server_address: str) -> str:
    """Return where others reach a server's further port. One that listens on every address takes the server's host."""
    host = split_address(server_address if is_wildcard(address) else address)[0]
    return join_address(host, split_address(bound_address(sock))[1])


class UnauthenticatedConnections:
    """The callers that have not yet proved who they are. To make room, the host with the most loses its oldest."""

    def __init__(self) -> None:
        self._by_host: dict[str, dict[trio.CancelScope, None]] = {}
        self._count = 0

    @contextmanager
    def waiting(self, origin: str) -> Iterator[None]:
        """Run a login, and whatever else needs none. The block is cancelled if its room is needed."""
        if self._count >= MAX_UNAUTHENTICATED:
            self.make_room()
        host = origin.rpartition(":")[0]
        with trio.CancelScope() as scope:
            self._by_host.setdefault(host, {})[scope] = None
            self._count += 1
            try:
                yield
            finally:
                self._remove(host, scope)

    def make_room(self) -> None:
        if self._by_host:
            host, scopes = max(self._by_host.items(), key=lambda item: len(item[1]))
            oldest = next(iter(scopes))
            oldest.cancel()
            self._remove(host, oldest)

    def _remove(self, host: str, scope: trio.CancelScope) -> None:
        if scope in self._by_host.get(host, ()):
            del self._by_host[host][scope]
            self._count -= 1
            if not self._by_host[host]:
                del self._by_host[host]


async def accept_forever(
    listener: socket.socket,
    serve: Callable[[socket.socket, str], Awaitable[None]],
    max_connections: int,
    unauthenticated: UnauthenticatedConnections | None = None,
) -> None:
    """Past `max_connections`, a caller takes the place of one that has not logged in, or waits in the backlog."""
    connections = 0
    one_closed = Signal()

    async def serve_and_tell(sock: socket.socket, origin: str) -> None:
        nonlocal connections
        try:
            await serve(sock, origin)
        finally:
            connections -= 1
            one_closed.fire()

    async with trio.open_nursery() as nursery:
        while True:
            await trio.lowlevel.wait_readable(listener)
            if connections >= max_connections:
                if unauthenticated is not None:
                    unauthenticated.make_room()
                await one_closed.wait()
            try:
                sock, origin = listener.accept()
            except (BlockingIOError, ConnectionError):
                continue
            except OSError as error:
                if error.errno not in _OUT_OF_RESOURCES:
                    raise
                logger.error("cannot accept a connection: %s. Raise the limit (ulimit -n).", error.strerror)
                await trio.sleep(0.5)
            else:
                connections += 1
                nursery.start_soon(serve_and_tell, sock, join_address(*origin[:2]))
