"""Opening a new connection: choosing TLS, and bounding the memory that unauthenticated connections hold."""

import socket
import ssl
import struct
from contextlib import suppress
from functools import partial

import trio

from mqcluster.cluster.auth.authentication import Access
from mqcluster.gateway.rocketmq.frames import RequestDecoder
from mqcluster.protocol.errors import LimitExceeded
from mqcluster.protocol.limits import KIB, MIB
from mqcluster.protocol.net.connection import Connection
from mqcluster.protocol.net.tls import TlsConnection

# There is no login: the first signature comes with the first request, which may be a large send.
MAX_UNAUTHENTICATED_BYTES = 32 * MIB
_SMALL_BYTES = 16 * KIB
TLS_START = b"\x16"
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


async def open_plain_or_tls(sock: socket.socket, context: ssl.SSLContext | None) -> Connection:
    """Return a plain or a TLS connection, as the first byte shows."""
    # If the process dies, the kernel then resets the connection. After a plain close, a 4.9 client would wait out
    # the timeout of a send, and not try it again.
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    first = b""
    if context is not None:
        await trio.lowlevel.wait_readable(sock)
        with suppress(OSError):  # the connection reports it
            first = sock.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
    return TlsConnection(sock, context) if context and first == TLS_START else Connection(sock)


class ChannelAcceptor:
    """Turns sockets into connections, and counts their large frames until they have authenticated."""

    def __init__(self, access: Access) -> None:
        self._access = access
        self._unauthenticated: dict[socket.socket, int] = {}  # the size of each one's unfinished frame

    async def open(self, sock: socket.socket) -> Connection:
        connection = await open_plain_or_tls(sock, self._access.tls_context())
        connection.decoder = RequestDecoder(partial(self._check_room, sock))  # type: ignore[assignment]
        self._unauthenticated[sock] = 0
        return connection

    def forget(self, sock: socket.socket) -> None:
        """Stop counting a connection that has authenticated or closed."""
        self._unauthenticated.pop(sock, None)

    def _check_room(self, sock: socket.socket, size_bytes: int) -> None:
        if size_bytes > _SMALL_BYTES and sock in self._unauthenticated:
            self._unauthenticated[sock] = size_bytes
            if sum(self._unauthenticated.values()) > MAX_UNAUTHENTICATED_BYTES:
                raise LimitExceeded("too many connections are sending a large first request. Send it again.")
