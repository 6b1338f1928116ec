"""Relays each dialled connection through two threads of the process that dials, where its faults happen.

| Switch                | Effect on the bytes from `a` to `b`                                |
|-----------------------|--------------------------------------------------------------------|
| ("cut", a, b)         | They are held, as TCP would hold them, and arrive after the heal.  |
| ("stalled", a, b)     | The same, for the connections made before this monotonic time.     |
| ("delay_s", a, b)     | Each read waits up to this long.                                   |
| ("latency_s", a, b)   | Each read waits exactly this long.                                 |
| ("reset_odds", a, b)  | Each read may be cut off at any byte, which ends the connection.   |
"""

import random
import socket
import threading
import time
from contextlib import contextmanager, suppress
from contextvars import ContextVar

import trio

from faultsuite.seams.switches import POLL_S
from mqcluster.protocol.net import connection

# Who dials: a broker's address or a client's name. Tasks that have none get a plain connection.
DIALLER = ContextVar("dialler", default=None)
_READ_BYTES = 256 * 1024


class _NearEnd(socket.socket):
    """The dialler's end of a relayed connection, which stands in for a TCP socket."""

    def setsockopt(self, *option):
        """A socket pair has none of TCP's options."""


class _Relay:
    """Carries one connection's bytes, subject to the faults that are on its link."""

    def __init__(self, switches, near, far):
        self._switches = switches
        self._sockets = (near, far)
        self._last_out = threading.Semaphore(1)
        self._made_at = time.monotonic()

    def pump(self, source, sink, link):
        switch = self._switches.get
        with suppress(OSError):
            while data := source.recv(_READ_BYTES):
                self._travel(link)
                if random.random() < (switch("reset_odds", *link) or 0):
                    sink.sendall(data[: random.randrange(len(data) + 1)])
                    break
                sink.sendall(data)
        self._travel(link)
        for sock in self._sockets:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        if not self._last_out.acquire(blocking=False):
            for sock in self._sockets:
                sock.close()

    def _travel(self, link):
        if delay_s := self._switches.get("delay_s", *link):
            time.sleep(random.uniform(0, delay_s))
        if latency_s := self._switches.get("latency_s", *link):
            time.sleep(latency_s)
        while self._switches.get("cut", *link) or self._is_stalled(link):
            time.sleep(POLL_S)

    def _is_stalled(self, link):
        return self._made_at < (self._switches.get("stalled", *link) or 0)


@contextmanager
def faulty_network(switches, dialler=None):
    """`dialler` names every task of this process that has no name of its own."""
    real_dial = connection.dial

    async def dial(address):
        if (me := DIALLER.get() or dialler) is None:
            return await real_dial(address)
        while switches.get("cut", me, address) or switches.get("cut", address, me):  # noqa: ASYNC110 - shared memory
            await trio.sleep(POLL_S)
        far = await real_dial(address)
        far.setblocking(True)
        far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        theirs, near = socket.socketpair()
        relay = _Relay(switches, near, far)
        for direction in ((near, far, (me, address)), (far, near, (address, me))):
            threading.Thread(target=relay.pump, args=direction, daemon=True).start()
        return _NearEnd(fileno=theirs.detach())

    connection.dial = dial
    try:
        yield
    finally:
        connection.dial = real_dial
