"""Serving HTTP on the broker's own event loop, with its certificate and its way of accepting connections."""

import logging
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from functools import partial
from typing import cast

import trio
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ASGIFramework, ConnectionState
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from mqcluster.cluster.auth.authentication import Access
from mqcluster.cluster.broker import Broker
from mqcluster.cluster.server.accept import UnauthenticatedConnections, accept_forever, listen, named_address
from mqcluster.gateway.http.app import make_app
from mqcluster.gateway.http.clients import Clients
from mqcluster.gateway.http.logouts import Logouts
from mqcluster.gateway.http.tokens import Tokens
from mqcluster.protocol.util.supervisor import Part
from mqcluster.protocol.util.tasks import background

logger = logging.getLogger("mqcluster.http")

MAX_CONNECTIONS = 64
MAX_REQUESTS_AT_WORK = 4  # on each connection


@asynccontextmanager
async def open_http(broker: Broker, address: str) -> AsyncIterator[str]:
    """Serve for the length of the block, and give the URL."""
    access = broker.access
    access.check_listen(address)
    with closing(listen(address, "--http")) as sock:
        scheme = "https" if access.has_tls else "http"
        url = f"{scheme}://{named_address(sock, address, broker.address)}"
        tokens = Tokens(access)
        broker.make_dashboard_link = lambda user, lifetime_s: f"{url}/#login={tokens.issue(user, lifetime_s)}"
        logger.info("serving metrics and the dashboard at %s; to log in, run: mqcluster dashboard", url)
        async with background() as nursery:
            serve = partial(_serve, broker, tokens, sock)
            nursery.start_soon(broker.supervisor.keep_running, Part.HTTP, "the HTTP server", serve)
            yield url


async def _serve(broker: Broker, tokens: Tokens, sock: socket.socket) -> None:
    async with background() as nursery:
        clients = Clients(broker, nursery)
        server = _Server(make_app(broker, tokens, clients, Logouts(broker, tokens, clients, nursery)), broker.access)
        await accept_forever(sock, server.serve, MAX_CONNECTIONS, server.unauthenticated)


class _Server:
    """Hands each connection to Hypercorn. Its own listener has no limit, and would never renew the certificate."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self.unauthenticated = UnauthenticatedConnections()
        self._app = app
        self._access = access
        self._config = Config()
        self._context = WorkerContext(None)
        self._config.errorlog = logger
        self._config.include_server_header = False
        self._config.ssl_handshake_timeout = self._config.keep_alive_timeout

    async def serve(self, sock: socket.socket, origin: str) -> None:
        plain = trio.SocketStream(trio.socket.from_stdlib_socket(sock))
        tls = self._access.tls_context()
        stream = trio.SSLStream(plain, tls, server_side=True, https_compatible=True) if tls else plain
        typed = cast("trio.SSLStream[trio.SocketStream]", stream)
        app = ASGIWrapper(cast(ASGIFramework, _RequestLimit(self._app)))
        try:
            with self.unauthenticated.waiting(origin):
                async with background() as nursery:
                    nursery.start_soon(_close_afterwards, plain)
                    await TCPServer(app, self._config, self._context, ConnectionState({}), typed).run()
        except Exception:
            logger.debug("closed the HTTP connection from %s", origin, exc_info=True)
        finally:
            plain.socket.close()


class _RequestLimit:
    """Limits one connection's requests in progress. With HTTP/2 a client could otherwise have hundreds on each."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._in_progress = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with background() as nursery:
            nursery.start_soon(_discard_body, receive)
            if self._in_progress >= MAX_REQUESTS_AT_WORK:
                refusal = PlainTextResponse(
                    "This connection has too many requests at work. Wait for their answers.\n", 429
                )
                return await refusal(scope, receive, send)
            self._in_progress += 1
            try:
                await self._app(scope, receive, send)
            finally:
                self._in_progress -= 1


async def _discard_body(receive: Receive) -> None:
    """No route reads a body, and Hypercorn never ends a request that has left ten pieces of one unread."""
    while True:
        await receive()


async def _close_afterwards(stream: trio.SocketStream) -> None:
    """Hypercorn shields its writes, so a client that reads nothing could keep the broker from stopping."""
    try:
        await trio.sleep_forever()
    finally:
        stream.socket.close()
