"""Breakages of storage, replication and deduplication."""

from contextlib import closing

from faultsuite.breakages.breakage import Breakage
from mqcluster.cluster.state import dedup, sends
from mqcluster.protocol.codec import checksum
from mqcluster.replication import opening
from mqcluster.replication.raft import engine, membership
from mqcluster.storage import checkpoints, queues, records, recovery, segments, state


async def _skip(self):
    pass


def no_fsync():
    """Nothing is synced while it runs. A checkpoint that was would give the loss away as damage."""
    segments.Segments.sync = lambda self: None
    checkpoints.Checkpointer.checkpoint = _skip


def trusts_the_cache():
    """A broker that starts takes what its files read as for what the disk holds.

    A checkpoint or a watermark past the hole would give the loss away as damage, and the group would serve no reads.
    """
    opening.rewrite_unsynced = lambda segments: None
    checkpoints.Checkpointer.checkpoint = _skip
    recovery.read_watermark = lambda disk: 0


def ack_before_majority():
    tick = engine.Engine.tick

    def commit_alone(self):
        tick(self)
        if self.is_leader:
            self._raft._SyncObj__raftCommitIndex = self._raft._log.durable.index

    engine.Engine.tick = commit_alone


def no_retry_deduplication():
    sends.earlier_result = lambda *request: None


def no_key_deduplication():
    dedup.DedupKeys.find = lambda *keys: {}


class _MatchesAnything(int):
    """A checksum that differs from no other, so every check passes."""

    def __ne__(self, other):
        return False


def no_checksum():
    """Checksums of the log are written, but never compared."""
    records.checksum = queues.checksum = lambda *data: _MatchesAnything(checksum(*data))


def wiped_node_votes():
    """A broker that has lost its data takes back the place of the member that was at its address."""
    install_snapshot = opening.install_snapshot

    async def install_as_old_member(log, me, address, *rest):
        identity = await install_snapshot(log, me, address, *rest)
        with closing(state.Store.open(log.segments.disk)) as store:
            former = membership.load_configuration(store).by_address(address)
        return identity if former is None else identity._replace(member_id=former.id)

    opening.install_snapshot = install_as_old_member


CORE_BREAKAGES = (
    Breakage(no_fsync, "power-cut-all", "lost"),
    Breakage(trusts_the_cache, "failed-fsync-then-power-cut", "lost"),
    Breakage(ack_before_majority, "isolate-leader", "lost"),
    Breakage(no_retry_deduplication, "lose-replies", "duplicated"),
    Breakage(no_key_deduplication, "kill-leader", "duplicated"),
    Breakage(no_checksum, "flip-message", "phantom"),
    Breakage(wiped_node_votes, "wipe-witness", "lost"),
)
