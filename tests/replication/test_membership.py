"""Changing the configuration."""

from contextlib import suppress

import pytest
from simulation.script import allow, append, applied_everywhere, elect, isolate, needs, play, restart

from mqcluster.protocol.errors import Conflict


@needs("one change at a time", "overlapped", size=5)
def test_changes_do_not_overlap(world, a, b, c, d, e):
    elect(world, a)
    a.replica.remove(e.address)
    with suppress(Conflict):
        a.replica.remove(d.address)
    assert d.id in a.replica.membership.current.voters, "overlapped"
    world.wait_for(lambda: a.replica.can_change_configuration)
    a.replica.remove(d.address)
    world.wait_for(lambda: world.checker.configuration.voters == [a.id, b.id, c.id])


@needs("configuration is read from the log", "forgot")
def test_a_restart_remembers_a_change_that_is_in_no_checkpoint(world, a, b, c):
    elect(world, a)
    a.replica.remove(c.address)
    world.run(0.2)
    restart(b)
    assert b.replica.membership.current.voters == [a.id, b.id], "forgot"


@needs("truncation undoes a configuration", "still in force")
def test_a_change_that_is_truncated_is_undone(world, a, b, c):
    elect(world, a)
    isolate(world, a)
    a.replica.remove(c.address)
    elect(world, b)
    world.heal()
    world.wait_for(lambda: a.log.applied.mark == b.log.last.mark)
    assert a.replica.membership.current.voters == [a.id, b.id, c.id], "still in force"


@needs("learners first", "progress")
def test_a_new_broker_that_never_catches_up_costs_no_availability(world, a, b, c):
    elect(world, a)
    c.crash()
    a.replica.admit("absent", world.add_broker().address)
    entry = append(a)
    world.wait_for(lambda: applied_everywhere(world, entry), seconds=2)


@needs("learners chase what is applied", "only after the load")
def test_a_learner_that_keeps_up_with_the_voters_is_promoted_under_full_load(world, a, b, c):
    for limit in ("leader.WINDOW_BYTES", "leader.MESSAGE_BYTES", "membership_changes.WINDOW_BYTES"):
        world.replace(f"mqcluster.replication.raft.{limit}", 1000)
    elect(world, a)
    b.sync_s = c.sync_s = 0.05
    (d := world.add_broker()).start()
    load = append(a, count=200, size_bytes=500)
    world.wait_for(lambda: d.id in a.replica.membership.current.voters)
    assert a.replica.leader.progress[d.id].matched < load.index - 20, "only after the load"


@needs("superseded promotion is dropped", "progress")
def test_an_interrupted_promotion_does_not_wait_for_the_learners_vote_for_ever(world, a, b, c):
    elect(world, a)
    (d := world.add_broker()).start()
    world.wait_for(lambda: d.id in a.replica.membership.current.voters)
    isolate(world, a)
    allow(world, b)
    world.wait_for(lambda: b.replica.leader)
    c.disk_stalled = True
    world.wait_for(lambda: d.log.durable.term == b.replica.leader.term)
    b.crash()
    restart(c)
    assert d.log.last.term > a.log.last.term == c.log.last.term and d.id not in d.configuration.voters
    world.wait_for(lambda: a.replica.leader is None, seconds=2)
    world.heal()
    allow(world, a, c, d)
    world.wait_for(lambda: any(leader.replica.ready for leader in world.leaders()), seconds=3)


@needs("leader hands over to leave", "synced on a majority")
def test_a_leader_leaves_by_way_of_its_successor(world, a, b, c):
    elect(world, a)
    b.replica.may_stand = c.replica.may_stand = c.disk_stalled = True
    append(a)
    world.run(0.1)
    a.replica.remove(a.address)
    world.run(0.2)
    assert world.leaders() == [b]
    c.resume()
    world.run(0.1)
    b.replica.remove(a.address)
    world.wait_for(lambda: a.retired)
    assert world.checker.configuration.voters == [b.id, c.id]


def test_a_group_of_one_grows_to_three_and_outlives_its_first_member():
    def scenario(world, a):
        elect(world, a)
        entry = append(a, count=20, size_bytes=500)
        world.run(0.1)
        a.checkpoint()
        world.run(0.1)
        for _ in range(2):
            world.add_broker().start()
        world.wait_for(lambda: len(world.checker.configuration.voters) == 3)
        world.run(0.1)
        a.crash()
        world.wait_for(world.leaders)
        assert world.leaders()[0].log.segments.read(entry.address, len(entry.record)) == entry.record

    play(scenario, 1)


def test_a_removal_that_would_leave_no_majority_is_refused():
    def scenario(world, a, b, c):
        elect(world, a)
        c.crash()
        world.run(0.1)
        with pytest.raises(Conflict, match=f"no majority, since {c.address} cannot be reached"):
            a.replica.remove(b.address)

    play(scenario, 3)
