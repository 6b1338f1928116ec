"""What a follower does when its leader has truncated the entries that it seems to need."""

import pytest
from simulation.disk import MemoryDisk
from simulation.script import append, applied_everywhere, elect, isolate, needs

from mqcluster.protocol import snapshots
from mqcluster.protocol.codec import encode
from mqcluster.protocol.errors import ProtocolError
from mqcluster.replication.raft.messages import Append, LogStart
from mqcluster.storage.disk import Disk
from mqcluster.storage.segments import Segments
from mqcluster.storage.snapshot_writer import LogCopy, SnapshotWriter


def record_giving_up(broker):
    snapshot_indexes = []
    broker.fell_behind = snapshot_indexes.append
    return snapshot_indexes


@needs("a snapshot only behind the log start", "asked for a snapshot")
def test_a_follower_that_has_the_oldest_entry_keeps_its_log(world, a, b, c):
    elect(world, a)
    entry = append(a)
    world.wait_for(lambda: applied_everywhere(world, entry))
    snapshot_indexes = record_giving_up(c)
    c.replica.receive(a.id, LogStart(entry.mark))
    assert not snapshot_indexes, "asked for a snapshot"


@needs("a snapshot reaches the configuration", "older configuration")
def test_a_snapshot_must_reach_the_newest_configuration_that_the_follower_has(world, a, b, c):
    elect(world, a)
    a.replica.admit("learner", world.add_broker().address)
    world.wait_for(lambda: c.configuration.by_id("learner"))
    isolate(world, c)
    snapshot_indexes = record_giving_up(c)
    c.replica.receive(a.id, LogStart(append(a, 3).mark))
    assert snapshot_indexes == [c.configuration.log_index], "older configuration"


@needs("no promise before a snapshot", "took an entry")
def test_a_follower_that_will_forget_its_log_takes_nothing_more(world, a, b, c):
    elect(world, a)
    isolate(world, c)
    record_giving_up(c)
    last = c.log.last
    entry = append(a)
    c.replica.receive(a.id, LogStart(entry.mark))
    c.replica.receive(a.id, Append(entry.term, 1, last.mark, 0, entry.index), entry.record)
    assert c.log.last.mark == last.mark, "took an entry"


def test_a_checkpoint_that_is_too_old_is_refused_before_anything_is_removed():
    disk = MemoryDisk()
    disk.open("state.db", writable=True)
    with pytest.raises(ProtocolError, match="too old"):
        SnapshotWriter(LogCopy(Segments(disk)), least_index=5, own_term=1).take(
            snapshots.HEAD, encode((0, (4, 1, 100)))
        )
    assert disk.names() == ["state.db"]


def test_a_checkpoint_of_a_later_term_need_not_reach_entries_that_were_lost_with_their_leader(tmp_path):
    writer = SnapshotWriter(LogCopy(Segments(Disk(tmp_path))), least_index=5, own_term=1)
    writer.take(snapshots.HEAD, encode((0, (4, 2, 100))))
    assert (tmp_path / "state.db").exists()
