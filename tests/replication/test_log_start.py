"""What a follower does when its leader has truncated the entries that it seems to need."""

import pytest
from simulation.disk import MemoryDisk
from simulation.script import allow, append, applied_everywhere, elect, isolate, needs, restart

from mqcluster.protocol import snapshots
from mqcluster.protocol.codec import encode
from mqcluster.protocol.errors import ProtocolError
from mqcluster.protocol.requests.replication import CommittedEntry
from mqcluster.replication.raft.messages import Append, LogStart
from mqcluster.storage.disk import Disk
from mqcluster.storage.segments import Segments
from mqcluster.storage.snapshot_writer import LogCopy, SnapshotWriter


def record_giving_up(broker):
    snapshot_indexes = []
    broker.fell_behind = lambda snapshot_index, lacked_entry: snapshot_indexes.append(snapshot_index)
    return snapshot_indexes


@needs("a snapshot only behind the log start", "asked for a snapshot")
def test_a_follower_that_has_the_oldest_entry_keeps_its_log(world, a, b, c):
    elect(world, a)
    entry = append(a)
    world.wait_for(lambda: applied_everywhere(world, entry))
    snapshot_indexes = record_giving_up(c)
    c.replica.receive(a.id, LogStart(entry.term, entry.mark))
    assert not snapshot_indexes, "asked for a snapshot"


@needs("a snapshot reaches the configuration", "older configuration")
def test_a_snapshot_must_reach_the_newest_configuration_that_the_follower_has(world, a, b, c):
    elect(world, a)
    a.replica.admit("learner", world.add_broker().address)
    world.wait_for(lambda: c.configuration.by_id("learner"))
    isolate(world, c)
    snapshot_indexes = record_giving_up(c)
    entry = append(a, 3)
    c.replica.receive(a.id, LogStart(entry.term, entry.mark))
    assert snapshot_indexes == [c.configuration.log_index], "older configuration"


@needs("no promise before a snapshot", "took an entry")
def test_a_follower_that_will_forget_its_log_takes_nothing_more(world, a, b, c):
    elect(world, a)
    isolate(world, c)
    record_giving_up(c)
    last = c.log.last
    entry = append(a)
    c.replica.receive(a.id, LogStart(entry.term, entry.mark))
    c.replica.receive(a.id, Append(entry.term, 1, last.mark, 0, entry.index), entry.record)
    assert c.log.last.mark == last.mark, "took an entry"


@needs("a deposed leader's log start is ignored", "asked for a snapshot")
def test_a_follower_keeps_its_log_when_a_log_start_comes_from_an_earlier_term(world, a, b, c):
    elect(world, a)
    world.cut([a], [c])
    entry = append(a)
    world.wait_for(lambda: a.log.applied.index == entry.index)
    a.crash()
    allow(world, b)
    world.wait_for(lambda: c.replica.engine.term > entry.term)
    snapshot_indexes = record_giving_up(c)
    c.replica.receive(a.id, LogStart(entry.term, entry.mark))
    assert not snapshot_indexes, "asked for a snapshot"


@needs("a lacked entry is committed", "progress")
def test_two_of_three_elect_a_leader_when_one_needs_a_snapshot_that_the_other_has_yet_to_apply(world, a, b, c):
    elect(world, a)
    a.replica.admit("learner", world.add_broker().address)
    world.wait_for(lambda: c.configuration.by_id("learner"))
    isolate(world, c)
    entry = append(a, 3)
    world.wait_for(lambda: a.log.applied.index == entry.index)
    c.replica.receive(a.id, LogStart(entry.term, entry.mark))
    a.crash()
    restart(b)
    world.wait_for(lambda: c.replica is None)
    assert b.log.applied.index < c.configuration.log_index
    world.heal()
    world.wait_for(lambda: b.log.applied.index == entry.index)
    b.checkpoint()
    allow(world, b)
    world.wait_for(world.leaders)
    entry = append(world.leaders()[0])
    world.wait_for(lambda: applied_everywhere(world, entry))


@needs("only the lacked entry is committed", "committed another entry")
def test_an_entry_of_another_term_at_the_index_of_a_lacked_one_is_not_committed(world, a, b, c):
    elect(world, a)
    isolate(world, a)
    entry = append(a)
    elect(world, b)
    lacked_entry = CommittedEntry(entry.index, entry.term + 1, entry.term + 1)
    for _ in range(2):
        a.replica.learn_committed(lacked_entry)
        assert a.replica.engine.commit_index < entry.index, "committed another entry"
        world.run(0.1)


@needs("a lacked entry waits for its leader's term", "could follow an earlier leader")
def test_a_lacked_entry_is_committed_only_once_the_term_of_its_leader_is_synced(world, a, b, c):
    elect(world, a)
    entry = append(a)
    world.wait_for(lambda: applied_everywhere(world, entry))
    isolate(world, c)
    restart(c)
    lacked_entry = CommittedEntry(entry.index, entry.term, entry.term + 2)
    c.replica.learn_committed(lacked_entry)
    assert c.replica.engine.commit_index < entry.index, "could follow an earlier leader"
    world.run(0.1)
    c.replica.learn_committed(lacked_entry)
    assert (c.log.durable_identity.term, c.replica.engine.commit_index) == (entry.term + 2, entry.index)


@needs("a lacked entry moves the match", None)
def test_a_follower_goes_on_after_it_has_applied_more_than_it_had_matched(world, a, b, c):
    elect(world, a)
    entry = append(a)
    world.wait_for(lambda: applied_everywhere(world, entry))
    isolate(world, c)
    restart(c)
    later = append(a)
    heartbeat = Append(entry.term, 1, later.mark, entry.index, later.index)
    c.replica.receive(a.id, heartbeat)
    c.replica.learn_committed(CommittedEntry(entry.index, entry.term, entry.term))
    world.wait_for(lambda: c.log.applied.index == entry.index)
    c.replica.receive(a.id, heartbeat)
    world.heal()
    world.wait_for(lambda: applied_everywhere(world, later))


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
