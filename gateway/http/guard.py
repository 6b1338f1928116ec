"""What keeps other sites out.

A login is a header that the page's script sends, never a cookie. So another site cannot make a browser send it,
and another port of the same host never gets it.
"""

import re
from contextlib import suppress

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.net.address import is_loopback

# From elsewhere a page may fetch only /healthz, to learn which other broker is up. Trusted types make the
# browser refuse any text that a script hands to the HTML parser.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self' *:*/healthz; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": _POLICY,
    "Cross-Origin-Opener-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}


class Guard:
    """Middleware that refuses requests from other sites, and adds the security headers to every response."""

    def __init__(self, app: ASGIApp, *, has_tls: bool) -> None:
        self._app = app
        self._has_tls = has_tls

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                if scope["path"] != "/healthz":
                    headers["Cross-Origin-Resource-Policy"] = "same-origin"
            await send(message)

        if scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        elif refusal := self._refusal(Headers(scope=scope)):
            await PlainTextResponse(refusal + "\n", 403)(scope, receive, send_with_headers)
        else:
            await self._app(scope, receive, send_with_headers)

    def _refusal(self, headers: Headers) -> str | None:
        host = headers.get("host", "")
        # Any site can point its own name at 127.0.0.1. With TLS, the certificate would not have that name.
        if not (self._has_tls or _is_local(host)):
            return "Without TLS this server answers only to a loopback address. Call it as 127.0.0.1 or localhost."
        if (origin := headers.get("origin")) is not None and origin.partition("://")[2] != host:
            return "This server takes no requests from other sites. Open the dashboard at its own address."
        return None


def _is_local(host: str) -> bool:
    with suppress(InvalidRequest):
        return is_loopback(host if re.search(r":\d+\Z", host) else f"{host}:80")
    return False
