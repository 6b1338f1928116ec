"""What members tell each other outside Raft: their clocks, their disk space, and who has been removed."""

import trio

from mqcluster.protocol.util.clock import current_clock
from mqcluster.replication.clock import GroupClock
from mqcluster.replication.raft.membership import majority
from mqcluster.replication.raft.messages import Network, Ping, Pong
from mqcluster.replication.raft.replica import Replica

PING_PERIOD_S = 0.25


class Health:
    """Pings the peers and answers their pings, and keeps what the answers say."""

    def __init__(self, replica: Replica, network: Network, min_free_bytes: int) -> None:
        self.clock = GroupClock()
        self.min_free_bytes = min_free_bytes
        self.has_room = self.majority_has_room = True
        self.removed = trio.Event()  # set when a committed configuration is known to leave this broker out
        self._own_clock = current_clock()
        self._replica = replica
        self._network = network
        self._full_peers: set[str] = set()

    @property
    def roomy_peers(self) -> list[str]:
        return sorted(self._replica.linked - self._full_peers)

    def is_full(self, member: str) -> bool:
        return not self.has_room if member == self._replica.id else member in self._full_peers

    def refresh(self) -> None:
        """Read this broker's own clock and free space, and work out the group's again."""
        replica = self._replica
        voters = replica.membership.current.voters
        before = self._own_clock.monotonic()
        wall = self._own_clock.wall()
        now = self._own_clock.monotonic()
        self.clock.observe(replica.id, wall, before, now)
        self.clock.recompute(voters, now)
        self.has_room = replica.log.segments.disk.free_bytes() >= self.min_free_bytes
        # Members that are down count against the majority only while some member is full.
        full = [voter for voter in voters if self.is_full(voter)]
        usable = [voter for voter in voters if voter not in full and voter in (*replica.linked, replica.id)]
        self.majority_has_room = not full or len(usable) >= majority(len(voters))

    def ping_all(self) -> None:
        for peer in self._replica.linked:
            self.ping(peer)

    def ping(self, peer: str) -> None:
        self._network.request(peer, Ping(self._own_clock.monotonic()))

    def on_ping(self, peer: str, ping: Ping) -> None:
        configuration = self._replica.membership.applied
        listed = configuration.by_id(peer) is not None
        pong = Pong(ping.sent_at, self._own_clock.wall(), self.has_room, configuration.log_index, listed)
        self._network.reply(peer, pong)

    def on_pong(self, peer: str, pong: Pong) -> None:
        self.clock.observe(peer, pong.wall_time, pong.ping_sent_at, self._own_clock.monotonic())
        if pong.has_room:
            self._full_peers.discard(peer)
        else:
            self._full_peers.add(peer)
        mine = self._replica.membership.applied
        theirs_is_newer = pong.configuration_index > mine.log_index
        if theirs_is_newer and not pong.lists_receiver and mine.by_id(self._replica.id) is not None:
            self.removed.set()
        self.refresh()
