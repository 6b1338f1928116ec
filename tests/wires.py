"""A relay whose present connections can fall silent or be slow, while new ones work."""

import math
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import trio
from support import serving

from mqcluster.protocol.net.address import free_addresses, split_address

UP, DOWN = "to the server", "from the server"
_STEP_S = 0.01


@dataclass
class _Wire:
    """One connection. Once a direction is silent, not even its closing gets through."""

    callers_port: int
    silent: set[str] = field(default_factory=set)


class Wires:
    def __init__(self):
        self.address = None
        (self.target,) = free_addresses(1)
        self.bytes_per_s = math.inf
        self.silent_after_bytes = math.inf  # the first connection to bring this many down falls silent
        self.connections = []

    def silence(self, *directions, only_port=None):
        for wire in self.connections:
            if only_port in (None, wire.callers_port):
                wire.silent.update(directions or (UP, DOWN))

    async def serve(self, near):
        with suppress(OSError):
            async with await trio.open_tcp_stream(*split_address(self.target)) as far, trio.open_nursery() as nursery:
                self.connections.append(wire := _Wire(near.socket.getpeername()[1]))
                nursery.start_soon(self._pump, near, far, wire, UP, nursery.cancel_scope)
                nursery.start_soon(self._pump, far, near, wire, DOWN, nursery.cancel_scope)

    async def _pump(self, source, sink, wire, direction, scope):
        carried_bytes = 0
        with suppress(trio.BrokenResourceError):
            while data := await source.receive_some(int(min(65_536, self.bytes_per_s * _STEP_S))):
                carried_bytes += len(data)
                if direction == DOWN and carried_bytes > self.silent_after_bytes:
                    self.silent_after_bytes = math.inf
                    wire.silent.update((UP, DOWN))
                if direction not in wire.silent:
                    await sink.send_all(data)
                    await trio.sleep(len(data) / self.bytes_per_s)
        if direction not in wire.silent:
            scope.cancel()


@asynccontextmanager
async def open_wires():
    """Give wires to a free address. The server listens on their `target`, and advertises their `address`."""
    wires = Wires()
    async with serving(wires.serve) as wires.address:
        yield wires
