"""A local broker group whose links have a limited rate and a delay. It needs Linux, and no privileges.

Each broker advertises the address of a relay, which runs on a thread of this process. The relay looks up which process
has dialled it, and so which link the connection is on.
"""

import math
import os
import socket
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import trio

from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.protocol.net.address import free_addresses, split_address

_THIS_PROCESS = "this process"
_PACKET_S = 0.004  # bytes move in lots that take this long
_LARGEST_PACKET_BYTES = 256 * 1024


class Link(NamedTuple):
    """What a link is like, in each direction. All its connections share one queue, as they do in a router."""

    mbit_per_s: float = math.inf
    round_trip_ms: float = 0
    queue_ms: float = 100  # a sender is held back while this much waits

    @property
    def bytes_per_s(self):
        return self.mbit_per_s * 1e6 / 8


UNLIMITED = Link()


class SlowGroup(LocalGroup):
    """A `LocalGroup` with a slow link between each two brokers.

    `client_link` is between this process and each broker. Clients in other processes are not slowed. With
    `shared_uplink`, all that a broker sends to the others shares one rate. Both links may be replaced at any time.
    """

    def __init__(self, root, broker_link, client_link=UNLIMITED, *, size=3, shared_uplink=False, options=()):
        addresses = free_addresses(2 * size)
        self._listening_at = dict(zip(addresses[:size], addresses[size:], strict=True))
        own_options = {address: ("--listen", hidden) for address, hidden in self._listening_at.items()}
        super().__init__(root, addresses[:size], options, own_options)
        self.broker_link = broker_link
        self.client_link = client_link
        self._shared_uplink = shared_uplink
        self._idle_at = {}  # when each queue will have sent all that it holds
        self._ready = threading.Event()
        self._done = threading.Event()
        self._thread = threading.Thread(target=trio.run, args=(self._run_relays,), daemon=True)

    def __enter__(self):
        self._thread.start()
        if not self._ready.wait(30):
            raise RuntimeError("the relays did not start")
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self._done.set()
        self._thread.join()

    async def _run_relays(self):
        async with trio.open_nursery() as nursery:
            for address in self.addresses:
                host, port = split_address(address)
                await nursery.start(partial(trio.serve_tcp, partial(self._relay, address), port, host=host))
            self._ready.set()
            await trio.to_thread.run_sync(self._done.wait)
            nursery.cancel_scope.cancel()

    async def _relay(self, broker, near):
        with suppress(OSError):
            far = await trio.open_tcp_stream(*split_address(self._listening_at[broker]))
            async with far, trio.open_nursery() as nursery:
                # On a thread, since the search can take 100 ms, and every link would stand still for it.
                ports = near.socket.getpeername()[1], near.socket.getsockname()[1]
                caller = await trio.to_thread.run_sync(self._who_dialled, *ports)
                nursery.start_soon(self._carry, near, far, caller, broker, nursery)
                nursery.start_soon(self._carry, far, near, broker, caller, nursery)

    def _who_dialled(self, from_port, to_port):
        """Return a broker's address, `_THIS_PROCESS`, or None."""
        name = _socket_name(from_port, to_port)
        process_ids = {address: process.pid for address, process in self.processes.copy().items()}
        process_ids[_THIS_PROCESS] = os.getpid()
        return next((party for party, process_id in process_ids.items() if _holds(process_id, name)), None)

    def _link_between(self, sender, receiver):
        if None in (sender, receiver):
            return UNLIMITED
        return self.client_link if _THIS_PROCESS in (sender, receiver) else self.broker_link

    async def _carry(self, source, sink, sender, receiver, nursery):
        """Read one direction of a connection as fast as its link's queue takes it."""
        shares = self._shared_uplink and {sender, receiver} <= set(self.addresses)
        queue = sender if shares else (sender, receiver)
        source.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _LARGEST_PACKET_BYTES)
        under_way, arriving = trio.open_memory_channel(256)
        nursery.start_soon(_deliver, arriving, sink, nursery.cancel_scope)
        with under_way, suppress(trio.BrokenResourceError):
            while True:
                link = self._link_between(sender, receiver)
                packet = await source.receive_some(int(min(link.bytes_per_s * _PACKET_S, _LARGEST_PACKET_BYTES)))
                if not packet:
                    return
                link = self._link_between(sender, receiver)
                sent_at = max(trio.current_time(), self._idle_at.get(queue, 0)) + len(packet) / link.bytes_per_s
                self._idle_at[queue] = sent_at
                await under_way.send((sent_at + link.round_trip_ms / 2000, packet))
                await trio.sleep_until(sent_at - link.queue_ms / 1000)


async def _deliver(arriving, sink, connection_scope):
    with suppress(trio.BrokenResourceError):
        async for arrives_at, packet in arriving:
            await trio.sleep_until(arrives_at)
            await sink.send_all(packet)
    connection_scope.cancel()


def _socket_name(from_port, to_port):
    """Return what a descriptor of the socket between these two ports links to, under /proc."""
    for line in Path("/proc/net/tcp").read_text().splitlines():
        _, local, remote, *_, inode = line.split()[:10]
        if local.endswith(f":{from_port:04X}") and remote.endswith(f":{to_port:04X}") and inode != "0":
            return f"socket:[{inode}]"
    return None


def _holds(process_id, socket_name):
    with suppress(OSError):  # the process has ended
        for descriptor in Path(f"/proc/{process_id}/fd").iterdir():
            with suppress(OSError):  # it was closed meanwhile
                if str(descriptor.readlink()) == socket_name:
                    return True
    return False
