"""The kombu transport for `mqcluster://` URLs."""

import math
import os
import re
import selectors
import socket
from contextlib import ExitStack, suppress
from importlib.metadata import version
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import kombu
from kombu.asynchronous import Hub
from kombu.transport import base

from mqcluster import blocking
from mqcluster.celery.channel import EXCHANGE_TYPES, Channel
from mqcluster.celery.shared_hosts import Target, shared_hosts
from mqcluster.protocol.util.clock import current_clock

_DEFAULT_VIRTUAL_HOST = "celery"
_ROUNDS_IN_A_TURN = 16  # then the worker's loop attends to its pool and its timers


def read_url(url: str) -> Target:
    """Read `mqcluster://HOST:PORT,HOST:PORT/VIRTUAL_HOST?credentials=FILE`. Each part may be left out."""
    parts = urlsplit(url)
    options = parse_qs(parts.query)
    credentials = options.pop("credentials", [None])[0]
    if options or "@" in parts.netloc:
        raise blocking.InvalidRequest(
            "a broker URL has the form mqcluster://HOST:PORT,HOST:PORT/VIRTUAL_HOST?credentials=FILE. "
            "Take out the password, and any other option."
        )
    return Target(unquote(parts.netloc) or None, credentials, unquote(parts.path.strip("/")) or _DEFAULT_VIRTUAL_HOST)


def read_target(client: kombu.Connection) -> Target:
    """Celery's list of URLs to fail over between is one list of servers, since the client finds the leader itself."""
    targets = [read_url(url) for url in client.alt or [client.hostname]]
    servers = ",".join(target.servers for target in targets if target.servers)
    return targets[0]._replace(servers=servers or os.environ.get("MQCLUSTER_SERVERS"))


class Connection:
    """Channels, and a socket that becomes readable when one of them has a message to deliver."""

    def __init__(self, client: kombu.Connection) -> None:
        self.client = client
        self.host = shared_hosts.acquire(read_target(client))
        self.channels: list[Channel] = []
        self.exclusive_queues: set[str] = set()
        self.closed = False
        self.alarm, self._alarm_trigger = socket.socketpair()
        self.alarm.setblocking(False)
        self._alarm_trigger.setblocking(False)
        self._pid = os.getpid()

    @property
    def is_usable(self) -> bool:
        return not self.closed and self._pid == os.getpid()

    def wake(self) -> None:
        with suppress(OSError):  # it is ringing already, or is closed
            self._alarm_trigger.send(b"!")

    def drain_events(self, timeout_s: float | None) -> None:
        """Deliver at least one message, or raise `TimeoutError`."""
        deadline = current_clock().monotonic() + (math.inf if timeout_s is None else timeout_s)
        while not self._deliver():
            left_s = deadline - current_clock().monotonic()
            if left_s <= 0:
                raise TimeoutError
            with selectors.DefaultSelector() as selector:
                selector.register(self.alarm, selectors.EVENT_READ)
                selector.select(None if timeout_s is None else left_s)
            self._silence_alarm()

    def on_alarm(self) -> None:
        self._silence_alarm()
        if all(self._deliver() for _ in range(_ROUNDS_IN_A_TURN)):
            self.wake()

    def _silence_alarm(self) -> None:
        with suppress(BlockingIOError):
            self.alarm.recv(65536)

    def _deliver(self) -> bool:
        try:
            deliveries = [channel.deliver() for channel in list(self.channels)]
        except blocking.Error:
            shared_hosts.retire(self.host)
            raise
        return any(deliveries)

    def close(self) -> None:
        was_usable, self.closed = self.is_usable, True
        with ExitStack() as steps:  # each runs, last first, even if another raises
            steps.callback(self.alarm.close)
            steps.callback(self._alarm_trigger.close)
            if was_usable:
                steps.callback(shared_hosts.release, self.host)
                for queue in self.exclusive_queues:
                    steps.callback(self.host.drop_temporary_queue, queue)
                for channel in self.channels:
                    steps.callback(channel.close)


class Transport(base.Transport):  # type: ignore[misc]
    """What kombu asks of a kind of broker."""

    driver_type = driver_name = "mqcluster"
    can_parse_url = True
    implements = base.Transport.implements.extend(asynchronous=True, exchange_type=EXCHANGE_TYPES)

    # The client has waited for a whole `timeout` before it raises one of these. Celery then connects again.
    recoverable_connection_errors = (blocking.Unavailable, blocking.UnknownOutcome, blocking.GroupReplaced)
    connection_errors = base.Transport.connection_errors + recoverable_connection_errors

    def driver_version(self) -> str:
        return version("mqcluster")

    def establish_connection(self) -> Connection:
        return Connection(self.client)

    def verify_connection(self, connection: Connection) -> bool:
        return connection.is_usable

    def close_connection(self, connection: Connection) -> None:
        connection.close()

    def create_channel(self, connection: Connection) -> Channel:
        channel = Channel(connection)
        connection.channels.append(channel)
        return channel

    def drain_events(self, connection: Connection, timeout: float | None = None, **_: Any) -> None:
        connection.drain_events(timeout)

    def register_with_event_loop(self, connection: Connection, loop: Hub) -> None:
        loop.add_reader(connection.alarm, connection.on_alarm)

    def as_uri(self, uri: str, include_password: bool = False, mask: str = "**") -> str:
        return re.sub(r"(?<=://).*@", f"{mask}@", uri)  # kombu's own way cannot read a list of servers
