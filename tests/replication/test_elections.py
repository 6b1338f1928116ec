"""Pre-votes, counting votes, and the votes of brokers whose logs were torn."""

from functools import partial

from simulation.disk import MemoryDisk
from simulation.script import allow, append, applied_everywhere, elect, isolate, needs, play, tear

from mqcluster.replication.raft.messages import Vote
from mqcluster.replication.raft.replica import Replica
from mqcluster.replication.raft.timeouts import DEFAULT_TIMEOUTS, Timeouts
from mqcluster.storage.identity import Standing


def standings(*brokers):
    return {broker.log.identity.standing for broker in brokers}


@needs("pre-vote", "deposed")
def test_a_follower_that_was_cut_off_does_not_depose_the_leader(world, a, b, c):
    elect(world, a)
    leader = a.replica.leader
    allow(world, a, b, c)
    isolate(world, c)
    world.run(3)
    world.heal()
    world.run(1)
    assert a.replica.leader is leader, "deposed"


@needs("pre-vote", "deposed")
def test_a_follower_that_cannot_hear_the_leader_does_not_depose_it(world, a, b, c):
    elect(world, a)
    leader = a.replica.leader
    allow(world, a, b, c)
    world.cut([a], [c])
    world.run(3)
    assert a.replica.leader is leader, "deposed"


@needs("leader needs a quorum", "still leads")
def test_an_isolated_leader_steps_down(world, a, b, c):
    elect(world, a)
    isolate(world, a)
    world.run(DEFAULT_TIMEOUTS.quorum_s + 0.1)
    assert not a.leading, "still leads"


@needs("a long frame is a heartbeat", "deposed")
def test_a_leader_whose_heartbeats_wait_behind_a_long_frame_stays(world, a, b, c):
    elect(world, a)
    leader = a.replica.leader
    allow(world, a, b, c)
    world.network.blocked |= {(a.address, b.address), (a.address, c.address)}
    for _ in range(30):
        for follower in (b, c):
            follower.replica.still_receiving(a.id)
            follower.advance()
        world.run(0.1)
    assert a.replica.leader is leader and world.leaders() == [a], "deposed"


@needs("only the leader's frames count", "progress")
def test_a_long_frame_from_another_member_does_not_put_an_election_off(world, a, b, c):
    elect(world, a)
    allow(world, b)
    isolate(world, a)
    for _ in range(10):
        b.replica.still_receiving(c.id)
        world.run(0.1)
    world.wait_for(lambda: b.leading, seconds=0)


def test_elections_and_stepping_down_wait_for_a_longer_election_timeout(monkeypatch):
    monkeypatch.setattr("simulation.broker.Replica", partial(Replica, timeouts=Timeouts(election_s=2.0)))

    def scenario(world, a, b, c):
        elect(world, a)
        allow(world, b)
        isolate(world, a)
        assert not world.run(1.9, lambda: b.leading)
        assert world.run(1.0, lambda: b.leading)
        assert a.leading
        assert world.run(2.2, lambda: not a.leading)

    play(scenario, 3)


@needs("one vote each", "won with two votes", size=5)
def test_a_repeated_vote_counts_once(world, a, b, c, d, e):
    allow(world, a)
    world.wait_for(lambda: a.replica.engine.is_candidate)
    for _ in range(2):
        a.replica.receive(b.id, Vote(1, unsure=False))
    assert a.replica.leader is None, "won with two votes"
    a.replica.receive(c.id, Vote(1, unsure=False))
    assert a.replica.leader is not None


def test_a_closed_socket_is_noticed_before_any_timeout():
    def scenario(world, a, b, c):
        elect(world, a)
        allow(world, b, c)
        a.crash()
        assert world.run(DEFAULT_TIMEOUTS.election_s / 2, world.leaders)

    play(scenario, 3)


def test_a_pre_vote_that_comes_just_before_the_leaders_socket_closes_is_answered():
    def scenario(world, a, b, c):
        elect(world, a)
        world.network.latency_s = 0
        allow(world, b)
        a.paused = True
        world.run(0.005)  # what it has sent arrives
        b.hang_up(b.accepted, a.id)
        b.replica.timer.deadline = world.now
        b.advance()
        world.run(0.001)
        term = b.replica.engine.term
        c.hang_up(c.accepted, a.id)
        c.advance()
        world.run(0.001)
        assert b.replica.engine.term == term + 1

    play(scenario, 3)


@needs("everyone is enough", "progress")
def test_a_group_returns_from_a_power_cut_that_tore_every_log(world, a, b, c):
    elect(world, a)
    entry = append(a)
    world.wait_for(lambda: applied_everywhere(world, entry))
    for broker in (a, b, c):
        tear(broker, entry.end)
    assert standings(a, b, c) == {Standing.UNSURE}
    world.wait_for(lambda: applied_everywhere(world, entry) and standings(a, b, c) == {Standing.SOUND})


def lose_an_acknowledged_entry_on(world, b, *, leader, behind):
    """Commit an entry without `behind`, and tear it off B. Only the leader still has it."""
    elect(world, leader)
    isolate(world, behind)
    entry = append(leader)
    world.wait_for(lambda: leader.log.applied.index == entry.index)
    world.checker.wounded.add(b.id)
    tear(b, entry.end - 1)
    assert (standings(b), b.log.last.index) == ({Standing.UNSURE}, entry.index - 1)
    return entry


def wait_in_vain_until_the_holder_returns(world, entry, holder):
    for lane in holder.dialled.values():
        lane.queue.clear()
    holder.crash()
    allow(world, *world.running())
    world.heal()
    assert not world.run(5, world.leaders)
    holder.start()
    world.wait_for(lambda: applied_everywhere(world, entry))


@needs("unsure votes need everyone", "leader completeness")
def test_a_torn_minority_cannot_elect_a_leader_that_lacks_an_entry(world, a, b, c):
    entry = lose_an_acknowledged_entry_on(world, b, leader=a, behind=c)
    wait_in_vain_until_the_holder_returns(world, entry, a)


@needs("unsure until caught up", "leader completeness")
def test_hearing_a_leader_does_not_end_the_doubt(world, a, b, c):
    entry = lose_an_acknowledged_entry_on(world, b, leader=a, behind=c)
    world.wait_for(lambda: b.replica.follower)
    wait_in_vain_until_the_holder_returns(world, entry, a)


@needs("replaced members are not awaited", "progress")
def test_torn_brokers_do_not_wait_for_one_that_is_known_to_be_wiped(world, a, b, c):
    elect(world, a)
    end = a.log.last.end
    c.crash()
    c.disk = MemoryDisk()
    tear(a, end)
    tear(b, end)
    c.start()
    world.wait_for(lambda: c.id in world.checker.configuration.voters)
