"""HOST:PORT addresses."""

import errno
import ipaddress
import os
import re
import socket
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from mqcluster.protocol.errors import InvalidRequest

DEFAULT_ADDRESS = "127.0.0.1:9400"

_ADDRESS = re.compile(r"(?:(?P<name>[\w.-]{1,253})|\[(?P<ipv6>[\w:.%]+)\]):(?P<port>\d{1,5})", re.ASCII)
# The system picks ports for outgoing connections and for port 0 from 32768 up on Linux, and higher elsewhere.
_QUIET_PORTS = range(16_384, 32_768)
_given_ports: deque[int] = deque(maxlen=1024)


def split_address(address: str) -> tuple[str, int]:
    """Return the host in one spelling, so that a broker recognises itself in a list of peers, and the port."""
    match = _ADDRESS.fullmatch(address.strip()) if isinstance(address, str) else None
    if match and int(match["port"]) < 65536:
        with suppress(ipaddress.AddressValueError):
            host = match["name"].lower() if match["name"] else str(ipaddress.IPv6Address(match["ipv6"]))
            return "127.0.0.1" if host == "localhost" else host, int(match["port"])
    raise InvalidRequest(f"{address!r:.80} is not an address. Write HOST:PORT, such as {DEFAULT_ADDRESS}.")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_address(address: str) -> str:
    return join_address(*split_address(address))


def parse_addresses(addresses: str | Iterable[str]) -> tuple[str, ...]:
    """Read a list or a comma-separated string, and drop repeats."""
    return tuple(dict.fromkeys(map(parse_address, _listed(addresses))))


class Server(NamedTuple):
    """A server that a client is given. It is written as ADDRESS, or as FORWARD=ADDRESS."""

    address: str
    forward: str | None = None  # a port that leads to it, to be dialled in its place

    def __str__(self) -> str:
        return self.address if self.forward is None else f"{self.forward}={self.address}"


def parse_servers(servers: str | Iterable[str]) -> tuple[Server, ...]:
    """Read a list or a comma-separated string, and drop repeats."""
    return tuple(dict.fromkeys(map(_parse_server, _listed(servers))))


def _parse_server(text: str) -> Server:
    if isinstance(text, str) and "=" in text:
        forward, _, address = text.partition("=")
        return Server(parse_address(address), parse_address(forward))
    return Server(parse_address(text))


def _listed(addresses: str | Iterable[str]) -> list[str]:
    parts = addresses.split(",") if isinstance(addresses, str) else addresses
    return [part for part in parts if str(part).strip()]


def is_wildcard(address: str) -> bool:
    return split_address(address)[0] in ("0.0.0.0", "::")


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(split_address(address)[0]).is_loopback
    except ValueError:
        return False


def free_addresses(count: int) -> list[str]:
    """Return loopback addresses that the system will not give away before a server starts, or while it is down."""
    return [join_address("127.0.0.1", _free_port()) for _ in range(count)]


def _free_port() -> int:
    while True:
        port = _QUIET_PORTS[int.from_bytes(os.urandom(4)) % len(_QUIET_PORTS)]
        if port not in _given_ports:
            try:
                socket.create_server(("127.0.0.1", port)).close()
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                _given_ports.append(port)
                return port
