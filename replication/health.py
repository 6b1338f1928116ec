"""What members tell each other outside Raft: their clocks, their disk space, and who has been removed."""

import trio

from mqcluster.protocol.util.clock import current_clock
from mqcluster.replication.clock import GroupClock
from mqcluster.replication.disk_space import DiskSpace
from mqcluster.replication.raft.messages import Network, Ping, Pong
from mqcluster.replication.raft.replica import Replica

PING_PERIOD_S = 0.25


class Health:
    """Pings the peers and answers their pings, and keeps what the answers say."""

    def __init__(self, replica: Replica, network: Network, disks: DiskSpace) -> None:
        self.clock = GroupClock()
        self.removed = trio.Event()  # set when a committed configuration is known to leave this broker out
        self._own_clock = current_clock()
        self._replica = replica
        self._network = network
        self._disks = disks

    def refresh(self) -> None:
        """Read this broker's own clock and free space, and work out the group's again."""
        replica = self._replica
        voters = replica.membership.current.voters
        before = self._own_clock.monotonic()
        wall = self._own_clock.wall()
        now = self._own_clock.monotonic()
        self.clock.observe(replica.id, wall, before, now)
        self.clock.recompute(voters, now)
        self._disks.refresh()

    def ping_all(self) -> None:
        for peer in self._replica.linked:
            self.ping(peer)

    def ping(self, peer: str) -> None:
        self._network.request(peer, Ping(self._own_clock.monotonic()))

    def on_ping(self, peer: str, ping: Ping) -> None:
        configuration = self._replica.membership.applied
        listed = configuration.by_id(peer) is not None
        disks = self._disks
        wall = self._own_clock.wall()
        pong = Pong(ping.sent_at, wall, disks.has_min_free, configuration.log_index, listed, disks.own_limit)
        self._network.reply(peer, pong)

    def on_pong(self, peer: str, pong: Pong) -> None:
        self.clock.observe(peer, pong.wall_time, pong.ping_sent_at, self._own_clock.monotonic())
        self._disks.note_report(peer, pong)
        mine = self._replica.membership.applied
        theirs_is_newer = pong.configuration_index > mine.log_index
        if theirs_is_newer and not pong.lists_receiver and mine.by_id(self._replica.id) is not None:
            self.removed.set()
        self.refresh()
