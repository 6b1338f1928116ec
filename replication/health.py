"""What members tell each other outside Raft: their clocks, their disk space, and who has been removed."""

import time

import trio

from mqcluster.replication.clock import GroupClock
from mqcluster.replication.raft.membership import majority
from mqcluster.replication.raft.messages import PING, PONG, Network
from mqcluster.replication.raft.replica import Replica

PING_PERIOD_S = 0.25


class Health:
    def __init__(self, replica: Replica, network: Network, min_free_bytes: int) -> None:
        self.clock = GroupClock()
        self.min_free_bytes = min_free_bytes
        self.has_room = self.majority_has_room = True
        self.removed = trio.Event()  # set when a committed configuration is known to leave this broker out
        self._replica, self._network = replica, network
        self._full_peers: set[str] = set()

    @property
    def roomy_peers(self) -> list[str]:
        return sorted(self._replica.linked - self._full_peers)

    def is_full(self, member: str) -> bool:
        return not self.has_room if member == self._replica.id else member in self._full_peers

    def refresh(self) -> None:
        replica = self._replica
        voters = replica.membership.current.voters
        before, wall, now = time.monotonic(), time.time(), time.monotonic()
        self.clock.observe(replica.id, wall, before, now)
        self.clock.recompute(voters, now)
        self.has_room = replica.log.segments.disk.free_bytes() >= self.min_free_bytes
        # A member that is down is no help to one that is full, but alone it is no reason to refuse sends.
        full = [voter for voter in voters if self.is_full(voter)]
        usable = [voter for voter in voters if voter not in full and voter in (*replica.linked, replica.id)]
        self.majority_has_room = not full or len(usable) >= majority(len(voters))

    def ping_all(self) -> None:
        for peer in self._replica.linked:
            self.ping(peer)

    def ping(self, peer: str) -> None:
        self._network.request(peer, (PING, time.monotonic()))

    def on_ping(self, peer: str, asked_at: float) -> None:
        configuration = self._replica.membership.applied
        listed = configuration.by_id(peer) is not None
        self._network.reply(peer, (PONG, asked_at, time.time(), self.has_room, configuration.log_index, listed))

    def on_pong(
        self, peer: str, asked_at: float, wall: float, room: bool, configuration_index: int, listed: bool
    ) -> None:
        self.clock.observe(peer, wall, asked_at, time.monotonic())
        (self._full_peers.discard if room else self._full_peers.add)(peer)
        mine = self._replica.membership.applied
        if not listed and configuration_index > mine.log_index and mine.by_id(self._replica.id) is not None:
            self.removed.set()
        self.refresh()
