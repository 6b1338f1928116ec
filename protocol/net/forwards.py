"""Reaching a server through a port forward, such as `ssh -L`, `kubectl port-forward` or a container's published port.

A forward decides only where the TCP connection goes. The handshake and the check of the certificate still use the
server's own address, so a forward that leads to another server opens no session.
"""

import socket
from collections.abc import Iterable

import trio

from mqcluster.protocol.errors import ConnectionLost
from mqcluster.protocol.net import connection as connections
from mqcluster.protocol.net.address import Server, is_loopback
from mqcluster.protocol.util.tasks import Signal

# A server's own address is tried alone for this long, since the other may be a load balancer's.
_HEAD_START_S = 0.25


class Forwards:
    """The forwards that one client knows: those that the program gave, and those that it has found."""

    def __init__(self, servers: Iterable[Server] = ()) -> None:
        self.servers = tuple(servers)
        self._given = {server.address: server.forward for server in self.servers if server.forward}
        self._found: dict[str, str] = {}  # by the address that was dialled, the server that answered there
        self._found_one = Signal()

    def __bool__(self) -> bool:
        return bool(self._given or self._found)

    def to(self, address: str) -> str | None:
        """Return the forward that leads to a server, if there is one."""
        found = (forward for forward, server in self._found.items() if server == address)
        return self._given.get(address) or next(found, None)

    def found(self, forward: str, address: str) -> None:
        """Note that the server at `address` has answered at `forward`.

        Call it only under TLS. Without that, whoever listens at `forward` could take over a session that it relays.
        """
        self._found[forward] = address
        self._found_one.fire()

    async def dial(self, address: str) -> socket.socket:
        forward = self.to(address)
        if forward is not None and (address in self._given or is_loopback(forward)):
            return await connections.dial(forward)
        return await self._dial_both_ways(address)

    async def _dial_both_ways(self, address: str) -> socket.socket:
        """Dial the server itself, and soon also its forward, which may be found meanwhile. The first to answer wins."""
        sockets: list[socket.socket] = []
        failures: list[ConnectionLost] = []

        async def attempt(target: str) -> None:
            try:
                sockets.append(await connections.dial(target))
            except ConnectionLost as failure:
                failures.append(failure)
            if sockets or len(failures) == (1 if self.to(address) is None else 2):
                nursery.cancel_scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(attempt, address)
            while (forward := self.to(address)) is None:
                await self._found_one.wait()
            await trio.sleep(_HEAD_START_S)
            await attempt(forward)
        if not sockets:
            raise failures[0]
        for spare in sockets[1:]:
            spare.close()
        return sockets[0]
