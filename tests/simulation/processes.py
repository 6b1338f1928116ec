"""Processes that run the real client, from its routing up. Their bytes take time, and can be held up or cut off."""

from collections import deque
from contextlib import asynccontextmanager, nullcontext
from itertools import count
from pathlib import Path

from simulation.connections import BrokerEnd, MemoryEnd

from mqcluster.client.consumer.in_flight import InFlightBatch
from mqcluster.client.routing.cluster import Cluster
from mqcluster.cluster.auth.users import PEER
from mqcluster.protocol.auth.credentials import Credentials
from mqcluster.protocol.errors import ConnectionLost
from mqcluster.protocol.net.address import Server

_HELD_UP_S = 0.05  # how often bytes that are held up try again


def host_clients(world):
    """Have the client dial the world's brokers, and do the same in every run of a seed."""
    names = map("client-{}".format, count())
    for module in ("routing.cluster", "consumer.options"):
        world.replace(f"mqcluster.client.{module}.new_client_name", names.__next__)
    world.replace("mqcluster.client.routing.cluster.parse_servers", lambda servers: tuple(map(Server, servers)))
    world.replace("mqcluster.client.routing.cluster.connect_to", lambda address, login: login.current().dial(address))
    world.replace("mqcluster.client.consumer.membership.watching_leases", lambda *_: nullcontext())  # it is a thread
    # They are kept in sets, whose order would depend on their addresses.
    world.replace(f"{InFlightBatch.__module__}.InFlightBatch.__hash__", lambda batch: batch.first_id)


class _Lane:
    """The bytes on their way to one end of a connection, in order."""

    def __init__(self, process, broker, target):
        self._process = process
        self._broker = broker
        self._target = target
        self._chunks = deque()

    def write(self, data):
        if not self._chunks:
            world = self._process.world
            world.after(world.rng.random() * world.network.latency_s, self._deliver)
        self._chunks.append(bytes(data))

    def _deliver(self):
        if self._target.closed or self._process.is_dead:
            return
        if self._broker.paused or self._process.is_stalled(self._broker):
            self._process.world.after(_HELD_UP_S, self._deliver)
        else:
            self._process.on_traffic()
            chunks, self._chunks = self._chunks, deque()
            self._target.arrive(b"".join(chunks))


class _Wired:
    """An end that has another. Both close at once."""

    def wire_to(self, other, process, broker):
        self._other = other
        self._process = process
        self.write = _Lane(process, broker, other).write

    def host_answers(self):
        return self._process.host_answers

    def close(self, why):
        if not self.closed:
            super().close(why)
            if self._process.host_answers or isinstance(self, BrokerEnd):
                self._other.close(why)


class _NearEnd(_Wired, MemoryEnd):
    pass


class _FarEnd(_Wired, BrokerEnd):
    pass


class ClientProcess:
    """One life of a program, with a connection to each broker."""

    def __init__(self, world, nursery, on_traffic):
        self.world = world
        self.on_traffic = on_traffic  # called before any of its bytes arrive
        self.is_dead = False
        self.host_answers = True
        self._stalled_until = {}  # by broker
        self._connections = []
        addresses = [address for address, broker in world.brokers.items() if not broker.retired]
        self.cluster = Cluster(addresses, Credentials(Path("memory"), lambda: self), nursery)

    @asynccontextmanager
    async def dial(self, address):
        broker = self.world.brokers[address]
        if self.is_dead or broker.replica is None or broker.paused or self.is_stalled(broker):
            raise ConnectionLost("connection refused")
        near = _NearEnd()
        far = broker.connect(PEER, _FarEnd)
        near.wire_to(far, self, broker)
        far.wire_to(near, self, broker)
        self._connections.append(near)
        try:
            yield near, None
        finally:
            near.close("the client has gone")

    def is_stalled(self, broker):
        return self.world.now < self._stalled_until.get(broker, 0)

    def stall(self, brokers, seconds):
        """Hold up all that it sends to some brokers, and gets from them. Its host still seems to answer."""
        self._stalled_until |= dict.fromkeys(brokers, self.world.now + seconds)

    def reset(self):
        while self._connections:
            self._connections.pop().close("the connection was reset")

    def kill(self, *, with_host):
        """When its host dies too, the brokers are not told."""
        self.is_dead = True
        self.host_answers = not with_host
        self.reset()
