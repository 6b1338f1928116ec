"""Nothing is promised before it is synced."""

from simulation.script import allow, append, create_topic, elect, isolate, needs, restart


@needs("log is synced", "synced on a majority")
def test_an_acknowledged_command_survives_a_power_cut_of_all(world, a, b, c):
    elect(world, a)
    results = create_topic(a, "kept")
    world.wait_for(lambda: results)
    for broker in (a, b, c):
        restart(broker)
    allow(world, a, b, c)
    world.wait_for(world.leaders)
    assert world.leaders()[0].machine.topics.find("kept")


def failed_sync_loses_nothing(world, *brokers):
    """Every broker fails to sync one entry and starts again. A command is acknowledged, and then the power goes."""
    elect(world, brokers[0])
    for broker in brokers:
        broker.disk_stalled = True
    entry = append(brokers[0], size_bytes=1000)
    world.wait_for(lambda: all(broker.work for broker in brokers))
    for broker in brokers:
        broker.disk.syncs_left = 0
        broker.resume()
    world.wait_for(lambda: world.totals["failed syncs"] == len(brokers) and world.leaders())
    assert world.leaders()[0].log.applied.index > entry.index
    results = create_topic(world.leaders()[0], "kept")
    world.wait_for(lambda: results)
    for broker in brokers:
        restart(broker)
    allow(world, *brokers)
    world.wait_for(world.leaders)
    assert world.leaders()[0].machine.topics.find("kept")


@needs("tail is written again", "synced on a majority")
def test_a_restart_after_a_failed_sync_builds_only_on_what_is_on_the_disk(world, a, b, c):
    failed_sync_loses_nothing(world, a, b, c)


@needs("tail is written again", "synced on a majority", size=1)
def test_a_group_of_one_loses_nothing_after_a_failed_sync(world, a):
    failed_sync_loses_nothing(world, a)


@needs("ack waits for sync", "synced on a majority")
def test_a_follower_acknowledges_only_what_it_has_synced(world, a, b, c):
    elect(world, a)
    b.disk_stalled = c.disk_stalled = True
    results = create_topic(a, "t")
    world.run(0.5)
    assert not results
    b.resume()
    world.wait_for(lambda: results)


def stalled_leader_commits_nothing(world, leader):
    leader.disk_stalled = True
    entry = append(leader)
    world.run(0.5)
    assert leader.replica.engine.commit_index < entry.index, "committed before its sync"
    leader.resume()
    world.wait_for(lambda: leader.log.applied.index == entry.index)


@needs("leader counts itself when synced", "synced on a majority")
def test_a_leader_counts_itself_only_when_synced(world, a, b, c):
    elect(world, a)
    isolate(world, c)
    stalled_leader_commits_nothing(world, a)


@needs("leader counts itself when synced", "committed before its sync", size=1)
def test_a_group_of_one_commits_only_when_synced(world, a):
    elect(world, a)
    stalled_leader_commits_nothing(world, a)


@needs("vote waits for sync", "election safety")
def test_a_vote_is_synced_before_it_is_sent(world, a, b, c):
    world.checker.voted = lambda *vote: None  # let the scenario run on to its harm: two leaders in one term
    c.disk_stalled = True
    world.cut([a], [b])
    allow(world, a)
    world.run(0.5)
    assert a.replica.engine.term > 0
    isolate(world, a)
    restart(c)
    elect(world, b)


@needs("term is synced", "vote is synced")
def test_a_vote_survives_a_power_cut(world, a, b, c):
    isolate(world, b)
    elect(world, a)
    restart(c)
    assert (c.log.identity.term, c.log.identity.voted_for) == (1, a.id)


@needs("candidate waits for sync", "asked before its sync")
def test_a_candidate_syncs_its_own_vote_before_it_asks(world, a, b, c):
    a.disk_stalled = True
    allow(world, a)
    world.run(0.5)
    assert [broker.replica.engine.term for broker in (a, b, c)] == [1, 0, 0], "asked before its sync"
    a.resume()
    world.wait_for(lambda: a.leading)


@needs("truncated tail is erased", "the old tail is still there")
def test_a_truncated_tail_is_gone_from_the_disk(world, a, b, c):
    elect(world, a)
    isolate(world, a)
    stale = append(a, count=5, size_bytes=2000)
    elect(world, b)
    world.heal()
    world.wait_for(lambda: a.log.applied.mark == b.log.last.mark)
    rest = a.disk.synced_log(a.log.last.end, stale.end, world.segment_bytes)
    assert not any(rest), "the old tail is still there"
