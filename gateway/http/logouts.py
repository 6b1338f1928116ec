"""Ending a login on every broker.

A broker that hears of a logout logs out at each of the others, as a page would, and keeps trying those that do not
answer. They all do the same, so the news does not depend on the first one staying up.
"""

import http.client
import ssl
from contextlib import closing, suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import trio

from mqcluster.cluster.broker import Broker
from mqcluster.gateway.http.clients import Clients
from mqcluster.gateway.http.tokens import Login, Tokens
from mqcluster.protocol.auth.credentials import Claim
from mqcluster.protocol.errors import Error
from mqcluster.protocol.util.clock import current_clock

_CALL_S = 2.0
_PAGE_WAIT_S = 5.0
_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 5.0
_MAX_RETRIED = 100
_MAX_THREADS = 8


@dataclass
class _Logout:
    """How far the news of one logout has come."""

    login: Login
    told: set[str]  # the brokers that have ended the login, or that serve no dashboard
    is_done: bool = False
    tried_once: trio.Event = field(default_factory=trio.Event)


class Logouts:
    """Ends logins on this broker, and has the others end them."""

    def __init__(self, broker: Broker, tokens: Tokens, clients: Clients, nursery: trio.Nursery) -> None:
        self._broker = broker
        self._tokens = tokens
        self._clients = clients
        self._nursery = nursery
        self._unfinished: dict[str, _Logout] = {}  # by the login's id
        self._threads = trio.CapacityLimiter(_MAX_THREADS)

    def begin(self, login: Login) -> None:
        if not self._tokens.is_ended(login):
            self._tokens.end(login)
            logout = self._unfinished[login.id] = _Logout(login, told={self._broker.address})
            self._nursery.start_soon(self._spread, logout)

    async def has_reached_all(self, login: Login) -> bool:
        """Wait for the first try at each broker, and tell whether all have ended the login."""
        if (logout := self._unfinished.get(login.id)) is None:
            return True
        with trio.move_on_after(_PAGE_WAIT_S):
            await logout.tried_once.wait()
        return logout.is_done

    async def _spread(self, logout: _Logout) -> None:
        pause_s = _FIRST_PAUSE_S
        while self._would_be_valid(logout.login):
            with suppress(Error):
                logout.is_done = await self._tell_the_rest(logout)
            logout.tried_once.set()
            if logout.is_done or len(self._unfinished) > _MAX_RETRIED:
                break
            await trio.sleep(pause_s)
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
        self._unfinished.pop(logout.login.id, None)

    def _would_be_valid(self, login: Login) -> bool:
        return current_clock().wall() < login.ends_at and self._broker.access.look_up(Claim(login.user)) is not None

    async def _tell_the_rest(self, logout: _Logout) -> bool:
        """Return whether every broker has now been told."""

        async def tell(address: str) -> None:
            with suppress(Error):
                link = await admin._dashboard_link(address, logout.login.remaining_s(), logout.login.id)
                if link is None or await self._log_out_at(link):
                    logout.told.add(address)

        admin = (await self._clients.for_reading(logout.login.user)).admin
        addresses = set(await admin._broker_addresses())
        async with trio.open_nursery() as nursery:
            for address in addresses - logout.told:
                nursery.start_soon(tell, address)
        return addresses <= logout.told

    async def _log_out_at(self, link: str) -> bool:
        tls = self._broker.credentials.current().tls
        return await trio.to_thread.run_sync(_post_logout, link, tls, limiter=self._threads, abandon_on_cancel=True)


def _post_logout(link: str, tls: ssl.SSLContext | None) -> bool:
    url = urlsplit(link)
    if tls is None:
        connection = http.client.HTTPConnection(url.netloc, timeout=_CALL_S)
    else:
        connection = http.client.HTTPSConnection(url.netloc, timeout=_CALL_S, context=tls)
    headers = {"Authorization": f"Bearer {url.fragment.removeprefix('login=')}"}
    try:
        with closing(connection):
            connection.request("POST", "/api/logout?relayed", headers=headers)
            return connection.getresponse().status == http.HTTPStatus.OK
    except (OSError, http.client.HTTPException):
        return False
