"""Replicating entries: acknowledgements, conflicts, flow control and results."""

from unittest.mock import Mock

from simulation.script import append, applied_everywhere, create_topic, elect, isolate, needs

from mqcluster.cluster.state.commands import DeleteTopic
from mqcluster.protocol.errors import Deposed, NotFound
from mqcluster.replication.raft.leader import MESSAGE_BYTES, WINDOW_BYTES
from mqcluster.replication.raft.messages import Append
from mqcluster.replication.raft.timeouts import HEARTBEAT_S


def hand_to(follower, leader, previous, commit_index, records=b""):
    message = Append(leader.replica.engine.term, 1, previous, commit_index, leader.log.last.index)
    follower.replica.receive(leader.id, message, records)
    follower.advance()


@needs("acks carry a term", "synced on a majority", size=5)
def test_an_ack_from_an_old_term_commits_nothing(world, a, b, c, d, e):
    elect(world, a)
    # B takes a long tail from A, and its acks stay in the network.
    world.cut([a, b], [c, d, e])
    world.network.blocked.add((b.address, a.address))
    old = append(a, count=5)
    world.wait_for(lambda: b.log.durable.index == old.index)
    world.run(0.01)
    # C leads a term, in which A loses that tail. Then A leads again.
    elect(world, c)
    world.network.blocked.clear()
    isolate(world, b)
    world.network.release()
    world.wait_for(lambda: a.log.applied.mark == c.log.last.mark)
    a.replica.may_stand = True
    world.wait_for(lambda: c.replica.hand_over(a.id))
    elect(world, a)
    # A new entry reaches only C, and then the old acks arrive.
    world.cut([a], [d, e])
    entry = append(a)
    assert entry.index <= old.index
    world.network.blocked.remove((b.address, a.address))
    world.network.release()
    world.run(0.2)
    assert c.log.durable.mark == entry.mark
    assert a.replica.engine.commit_index < entry.index


@needs("stale leader is told", "still leads")
def test_a_stale_leader_is_told_of_the_newer_term(world, a, b, c):
    elect(world, a)
    isolate(world, a)
    elect(world, b)
    assert a.leading
    world.network.blocked -= {(a.address, c.address), (c.address, a.address)}
    world.network.release()
    world.run(HEARTBEAT_S)
    assert not a.leading, "still leads"


@needs("ack never rewinds", "sent again")
def test_an_ack_does_not_rewind_the_leader(world, a, b, c):
    elect(world, a)
    isolate(world, c)
    world.run(1)
    b.replica.receive = spy = Mock(wraps=b.replica.receive)
    start = a.log.last.end
    for _ in range(20):
        entry = append(a)
        world.run(0.001)
    world.wait_for(lambda: b.log.applied.index == entry.index)
    assert sum(len(call.args[2]) for call in spy.call_args_list) == entry.end - start, "sent again"


@needs("only a conflict truncates", "lost its tail")
def test_a_repeated_entry_does_not_truncate_what_follows_it(world, a, b, c):
    elect(world, a)
    isolate(world, c)
    world.network.blocked.add((b.address, a.address))
    previous = a.log.last.mark
    first = append(a)
    last = append(a, count=2)
    world.wait_for(lambda: b.log.durable.index == last.index)
    hand_to(b, a, previous, previous.index, first.record)
    assert b.log.last.mark == last.mark, "lost its tail"


@needs("commit stops at the match", "state machine safety")
def test_a_stale_tail_is_not_committed(world, a, b, c):
    elect(world, a)
    isolate(world, a)
    shared = a.log.last.mark
    append(a)
    elect(world, b)
    hand_to(a, b, shared, b.replica.engine.commit_index)
    assert a.log.applied.mark == shared


@needs("rejection names the match", "progress")
def test_a_far_divergent_follower_catches_up(world, a, b, c):
    world.replace("mqcluster.replication.raft.leader.MESSAGE_BYTES", 100)
    elect(world, a)
    isolate(world, a)
    append(a, count=30, size_bytes=50)
    world.run(0.1)
    a.crash(power_cut=False)
    a.start()
    elect(world, b)
    entry = append(b, count=40)
    world.run(0.1)
    world.heal()
    world.wait_for(lambda: applied_everywhere(world, entry), seconds=2)


@needs("byte window", "over the window")
def test_a_silent_follower_is_sent_no_more_than_a_window(world, a, b, c):
    world.replace("mqcluster.replication.raft.leader.WINDOW_BYTES", window_bytes := WINDOW_BYTES // 1024)
    world.replace("mqcluster.replication.raft.leader.MESSAGE_BYTES", message_bytes := MESSAGE_BYTES // 1024)
    elect(world, a)
    c.paused = True
    entry = append(a, count=100, size_bytes=500)
    world.wait_for(lambda: b.log.applied.index == entry.index)
    queued_bytes = sum(len(records) for _, records in a.dialled[c.id].queue)
    assert window_bytes <= queued_bytes <= window_bytes + message_bytes, "over the window"
    c.resume()
    world.wait_for(lambda: applied_everywhere(world, entry))


@needs("one long record passes the window", "held back")
def test_what_follows_one_long_record_does_not_wait_for_its_ack(world, a, b, c):
    world.replace("mqcluster.replication.raft.leader.WINDOW_BYTES", 800)
    world.replace("mqcluster.replication.raft.leader.MESSAGE_BYTES", 100)
    elect(world, a)
    b.paused = c.paused = True
    entries = [append(a, size_bytes=size_bytes) for size_bytes in (1000, 10, 1000, 10)]
    world.run(0.1)
    assert a.replica.leader.progress[b.id].sent == entries[2].mark, "held back"


def append_with_a_head_start(world, leader, seconds):
    world.replace("mqcluster.replication.raft.leader.WINDOW_BYTES", 800)
    world.replace("mqcluster.replication.raft.leader._HEAD_START_BYTES_PER_S", 1000 / seconds)
    return append(leader, size_bytes=1000)


@needs("the majority's head start", "sent to both")
def test_a_spare_follower_gets_a_long_record_after_the_majority(world, a, b, c):
    elect(world, a)
    entry = append_with_a_head_start(world, a, 0.2)
    world.run(0.1)
    assert a.log.applied.index == entry.index
    assert sorted(each.log.last.index for each in (b, c)) == [entry.index - 1, entry.index], "sent to both"
    after = append(a)
    world.wait_for(lambda: applied_everywhere(world, after))


@needs("a head start ends", "waited for the silent one")
def test_a_long_record_commits_when_the_follower_with_the_head_start_is_silent(world, a, b, c):
    elect(world, a)
    world.run(0.1)
    first = next(iter(a.replica.leader.progress))
    (b if b.id == first else c).paused = True
    entry = append_with_a_head_start(world, a, 0.05)
    assert world.run(0.15, lambda: a.log.applied.index == entry.index), "waited for the silent one"


@needs("capped slices", "the whole tail")
def test_the_engine_never_copies_the_whole_tail(world, a, b, c):
    elect(world, a)
    append(a, count=100)
    assert len(a.replica.engine._raft._SyncObj__getEntries(a.log.applied.index)) == 2, "the whole tail"


@needs("entries go at once", "waited for a heartbeat")
def test_a_write_does_not_wait_for_a_heartbeat(world, a, b, c):
    elect(world, a)
    for number in range(5):
        results = create_topic(a, f"t{number}")
        assert world.run(HEARTBEAT_S / 3, results.__len__), "waited for a heartbeat"


@needs("open commands are answered", "no answer")
def test_a_deposed_leader_answers_unknown_and_never_with_anothers_result(world, a, b, c):
    elect(world, a)
    isolate(world, a)
    lost = create_topic(a, "lost")
    elect(world, b)
    create_topic(b, "kept")
    world.heal()
    world.wait_for(lambda: a.machine.topics.find("kept"))
    assert [type(result) for result in lost] == [Deposed], "no answer"
    assert not a.machine.topics.find("lost")


@needs("refusal is a result", "was deleted", raises=NotFound)
def test_a_refused_command_is_applied_once_and_the_log_goes_on(world, a, b, c):
    elect(world, a)
    first = create_topic(a, "t", 1)
    refused = []
    a.submit(DeleteTopic("t", 99), b"", refused.append)
    after = create_topic(a, "u")
    world.run(0.2)
    assert (first, [type(result) for result in refused], after) == ([(1, 1)], [NotFound], [(2, 1)])
