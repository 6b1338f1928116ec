"""A client's connections, and the broker groups that it has learned of from them.

What it learns it keeps, so it goes on working with every name server down.
"""

import logging
import math
import os
import re
import secrets
import socket
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

import trio

from mqcluster.client.routing.broker_group import BrokerGroup, Link, client_closed, describe_problems
from mqcluster.protocol.auth.credentials import Credentials
from mqcluster.protocol.errors import (
    AccessDenied,
    ConnectionLost,
    Error,
    GroupReplaced,
    InternalError,
    LimitExceeded,
    ProtocolError,
    Redirect,
    Refused,
    Unavailable,
)
from mqcluster.protocol.groups import IDLE_PING_PERIOD_S
from mqcluster.protocol.ids import foreign_message, is_in_group
from mqcluster.protocol.net.address import parse_servers
from mqcluster.protocol.net.connection import Connection
from mqcluster.protocol.net.forwards import Forwards
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.replies import read_reply_head
from mqcluster.protocol.requests.sessions import Ping, Watch
from mqcluster.protocol.schema import from_plain
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import Signal
from mqcluster.protocol.views import View

logger = logging.getLogger("mqcluster.client")

T = TypeVar("T")

_WATCH_ID = 1  # its views come under id 0, so only an error comes under this one
_FIRST_RETRY_S = 0.01
_LONGEST_RETRY_S = 0.25
# A server that has not answered yet may know of more groups. It is waited for this long.
_STRAGGLER_S = 1.0
# A connection that fell silent is held open this long, while its successor is made.
_OVERLAP_S = 2.0


def new_client_name() -> str:
    """The random part keeps containers apart that share a host name and a pid."""
    host = re.sub(r"[^A-Za-z0-9._-]", "-", socket.gethostname())[:64]
    return f"{host}-{os.getpid()}-{secrets.token_hex(6)}"


class Cluster:
    """Keeps a link to every server that it knows of, and passes what each says to its `BrokerGroup`."""

    def __init__(
        self, servers: Sequence[str], credentials: Credentials, nursery: trio.Nursery, *, compress: bool = False
    ) -> None:
        given = parse_servers(servers)
        inherited = () if credentials.forwards is None else credentials.forwards.servers  # from another client
        self._forwards = Forwards([*inherited, *given])
        self.credentials = replace(credentials, forwards=self._forwards)
        self.nursery = nursery
        self._compress = compress
        self.groups: dict[str, BrokerGroup] = {}  # each that it has ever heard of, in that order
        self.links: dict[str, Link] = {}
        self.changed = Signal()
        self._watchers: list[Callable[[], None]] = []
        self.on_layouts_changed: Callable[[], None] = lambda: None
        self.member_count = 0  # it sends pings while it has members of consumer groups
        self._name = new_client_name()
        self._closed = False
        self._stragglers_until = math.inf
        for server in given:
            self._link(server.address, is_bootstrap=True)
        nursery.start_soon(self._keep_pinging)

    def group(self, name: str) -> BrokerGroup:
        """Requests to a group whose brokers are not known wait until they are."""
        if name not in self.groups:
            self.check_open()
            self.groups[name] = BrokerGroup(name, self.nursery, compress=self._compress)
            for watcher in list(self._watchers):
                watcher()
            self.changed.fire()
        return self.groups[name]

    @contextmanager
    def watching(self, on_new_group: Callable[[], None]) -> Iterator[None]:
        self._watchers.append(on_new_group)
        try:
            yield
        finally:
            self._watchers.remove(on_new_group)

    def is_current(self, group: BrokerGroup) -> bool:
        """Tell whether a group is in the cluster now, though it may be down."""
        if not group.id:
            return False
        if group.replaced:  # so that whoever needs it is told
            return True
        return any(link.view or link.is_bootstrap for link in group.links.values()) or any(
            listing.id == group.id for link in self.links.values() for listing in link.directory
        )

    def current_groups(self) -> list[BrokerGroup]:
        return [group for _, group in sorted(self.groups.items()) if self.is_current(group)]

    @property
    def outdated(self) -> bool:
        """Whether a broker group has been replaced. A server that keeps a client of its own must then open another."""
        return any(group.replaced for group in self.groups.values())

    def name_servers(self) -> list[str]:
        return [address for address, link in self.links.items() if link.view and not link.view.group_name]

    async def wait_until_connected(self, deadline: float) -> None:
        with trio.move_on_at(deadline):
            while not any(link.view for link in self.links.values()):
                links = self.links.values()
                if all(isinstance(link.problem, AccessDenied | ProtocolError) for link in links):
                    raise type(next(iter(links)).problem)(describe_problems(links))
                await self.changed.wait()
            return
        raise self.unavailable()

    async def find_groups(self, deadline: float) -> list[BrokerGroup]:
        """Return the cluster's groups by name, once there is one and each server has answered or failed."""
        with trio.move_on_at(deadline):
            while not (self._closed or self.current_groups()):
                await self.changed.wait()
            with trio.move_on_at(self._stragglers_until):
                while not all(link.tried or link.group for link in self.links.values()):
                    await self.changed.wait()
        self.check_open()
        if groups := self.current_groups():
            return groups
        raise self.unavailable()

    def known_group_of(self, message_id: str) -> BrokerGroup | None:
        return next((group for group in self.groups.values() if is_in_group(group.id, message_id)), None)

    async def group_of(self, message_id: str, deadline: float) -> BrokerGroup:
        if self.known_group_of(message_id) is None:
            await self.find_groups(deadline)
        if (group := self.known_group_of(message_id)) is None:
            raise foreign_message(message_id)
        return group

    def check_open(self) -> None:
        if self._closed:
            raise client_closed()

    def close(self) -> None:
        self._closed = True
        self.changed.fire()
        for group in self.groups.values():
            group.close()

    def unavailable(self) -> Unavailable:
        if groups := [group for group in self.groups.values() if group.reachable]:
            return min(groups, key=lambda group: group.leader is not None).unavailable()
        if name_servers := self.name_servers():
            why = f"no running broker is registered with {', '.join(name_servers)}. Start brokers with --namesrv."
        else:
            problems = describe_problems(self.links.values())
            why = f"cannot reach {problems}."
            if not any(isinstance(link.problem, LimitExceeded) for link in self.links.values()):  # which has a remedy
                why += " Check the address, or start a broker with: mqcluster dev"
        return Unavailable(f"the deadline passed, and nothing was done: {why}")

    async def _keep_pinging(self) -> None:
        """Show the leaders that this client is alive, which keeps the leases of its idle members."""
        while True:
            # By the wall clock, so that a leader hears many clients in one wake-up.
            await trio.sleep(IDLE_PING_PERIOD_S - current_clock().wall() % IDLE_PING_PERIOD_S)
            if self.member_count:
                for group in self.groups.values():
                    group.tell(Ping())

    def _link(self, address: str, *, is_bootstrap: bool = False, group: BrokerGroup | None = None) -> None:
        if address not in self.links:
            self.links[address] = Link(address, is_bootstrap=is_bootstrap)
            self.nursery.start_soon(self._keep_connected, self.links[address])
        if group is not None and self.links[address].group is None:
            _attach(self.links[address], group)

    async def _keep_connected(self, link: Link) -> None:
        retry_s = _FIRST_RETRY_S
        with link.scope:
            while True:
                stands_for = None  # the link to the server's own address, if this is another
                try:
                    async with connect_to(link.address, self.credentials) as (connection, _):
                        link.connection = connection
                        link.connections += 1
                        connection.is_spare = link.is_spare
                        connection.on_silence = partial(self._on_silence, link, connection)
                        connection.send_request(_WATCH_ID, Watch(self._name))
                        await connection.handle_frames(partial(self._take_replies, link, connection))
                except Redirect as redirect:
                    stands_for = self._follow_redirect(link, str(redirect))
                except ConnectionLost as error:
                    lacks_forward = self._forwards and not link.is_bootstrap and not self._forwards.to(link.address)
                    link.problem = ConnectionLost(f"{error}; it has no port forward") if lacks_forward else error
                except (InternalError, ProtocolError, Refused) as error:
                    link.problem = error
                finally:
                    retry_s = _FIRST_RETRY_S if link.view else min(retry_s * 1.5, _LONGEST_RETRY_S)
                    self._lose(link)
                with trio.move_on_after(retry_s) as link.pause:
                    await trio.sleep_forever()
                while stands_for is not None and stands_for.view is not None:
                    await self.changed.wait()

    def _follow_redirect(self, link: Link, address: str) -> Link:
        """A server has proved that its own address is another. What was dialled may be the only way to reach it."""
        if (forward := self._forwards.to(link.address)) is not None:
            link.problem = ConnectionLost(f"the port forward {forward} leads to {address}")
        elif self.credentials.current().tls is None:
            advice = f"if this is your own port forward, give the server as {link.address}={address}"
            link.problem = ConnectionLost(f"its address is {address}; {advice}")
        else:
            link.problem = ConnectionLost(f"its address is {address}")
            self._forwards.found(link.address, address)
        self._link(address, is_bootstrap=True)
        return self.links[address]

    def _on_silence(self, link: Link, connection: Connection) -> None:
        link.fell_silent = True
        logger.warning("connecting to %s again, since the connection fell silent", link.address)
        # A broker that still hears this connection would take its end for the client's, and drop its messages and the
        # replies that wait for it. So the new connection gets there first.
        with suppress(OSError):  # no descriptor is free
            self.nursery.start_soon(_close_later, connection.hold_open())

    def _lose(self, link: Link) -> None:
        link.connection = None
        link.view = None
        link.tried = True
        if link.group is not None:
            link.directory = ()
            link.group.choose_leader()
        self.changed.fire()

    def _take_replies(self, link: Link, connection: Connection) -> bool:
        while (frame := connection.next_frame()) is not None:
            head, blob = frame
            call_id, result = read_reply_head(head)
            if call_id > _WATCH_ID:
                if link.group is not None:
                    link.group.answered(link, call_id, result, blob)
            elif isinstance(result, Error):
                raise result
            elif not self._closed:
                self._on_view(link, from_plain(result, View))
        return True

    def _on_view(self, link: Link, view: View) -> None:
        if view.group_name:
            self._on_broker_view(link, view)
        link.view = view
        link.tried = True
        link.directory = view.directory
        if link.fell_silent:
            link.fell_silent = False
            logger.warning("connected to %s again", link.address)
        self._stragglers_until = min(self._stragglers_until, trio.current_time() + _STRAGGLER_S)
        for name, group_id, members in link.directory:
            group = self.group(name)
            if not group.met:  # nothing was done with the id so far, which may be from an outdated listing
                group.id = group_id
            # A group's own brokers know its members better.
            if group.id == group_id and not group.reachable:
                for address in members:
                    self._link(address, group=group)
        self._compare_listings()
        self.changed.fire()

    def _compare_listings(self) -> None:
        listed_ids: defaultdict[str, set[str]] = defaultdict(set)
        for link in self.links.values():
            for listing in link.directory:
                listed_ids[listing.name].add(listing.id)
        for name, group in self.groups.items():
            group.listed_under_other_id = name in listed_ids and group.id not in listed_ids[name]

    def _on_broker_view(self, link: Link, view: View) -> None:
        group = link.group
        # Until it has joined, a broker may not know the name of its group.
        if group is None or not group.id:
            group = self.group(view.group_name)
        elif view.group_id and view.group_name != group.name:
            group = self._group_moved_to(link, view)
        group.id = group.id or view.group_id
        _attach(link, group)
        if view.group_id not in ("", group.id):
            raise GroupReplaced(f"it now belongs to another group named {group.name!r}")
        group.met = group.met or bool(view.group_id)
        link.view = view
        group.follow_clock(view.clock_lead_s)
        for address in view.members:
            self._link(address, group=group)
        group.choose_leader()
        if link is group.leader:
            for address, other in list(group.links.items()):
                if address not in view.members and not other.is_bootstrap and other is not link:
                    del group.links[address]
                    self.links.pop(address).scope.cancel()
        if view.layouts > group.layouts:
            group.layouts = view.layouts
            self.on_layouts_changed()

    def _group_moved_to(self, link: Link, view: View) -> BrokerGroup:
        """An address may pass from one of the cluster's groups to another, but not to a stranger."""
        group = self.groups.get(view.group_name)
        if group is not None and group.id == view.group_id:
            return group
        # An address that the program did not give may have been given up long ago, along with its group.
        kind = GroupReplaced if link.is_bootstrap else ConnectionLost
        raise kind(f"it is in another broker group, {view.group_name!r}")


async def _close_later(sock: socket.socket) -> None:
    with sock:
        await trio.sleep(_OVERLAP_S)


def _attach(link: Link, group: BrokerGroup) -> None:
    if link.group is not None and link.group is not group:
        del link.group.links[link.address]
    link.group = group
    group.links[link.address] = link


async def on_each(groups: Iterable[BrokerGroup], act: Callable[[BrokerGroup], Awaitable[T]]) -> dict[str, T | Error]:
    """Act on the groups together, and return each one's result or error, in their order."""
    results: dict[str, T | Error] = {}

    async def act_on(group: BrokerGroup) -> None:
        try:
            results[group.name] = await act(group)
        except Error as error:
            results[group.name] = error

    groups = list(groups)
    if len(groups) == 1:
        await act_on(groups[0])
    else:
        async with trio.open_nursery() as nursery:
            for group in groups:
                nursery.start_soon(act_on, group)
    return {group.name: results[group.name] for group in groups}
