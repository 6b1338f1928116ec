"""Steps for tests that play one scenario in a simulated group."""

import pytest
from simulation.guards import without
from simulation.world import World

from mqcluster.cluster.state.commands import CreateTopic
from mqcluster.storage.records import NO_OP
from mqcluster.storage.watermark import WATERMARK_FILE


def play(scenario, size):
    with World(size, segment_bytes=4096) as world:
        world.run(0)
        allow(world)
        scenario(world, *world.brokers.values())


def needs(guard, failure, *, size=3, raises=AssertionError):
    """Make two tests of a scenario: it must pass, and without the guard it must fail in the way named."""

    def decorate(scenario):
        @pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "unguarded"])
        def test(guarded):
            if guarded:
                play(scenario, size)
            else:
                with without(guard), pytest.raises(raises, match=failure):
                    play(scenario, size)

        return test

    return decorate


def allow(world, *candidates):
    """Let only these brokers stand for election."""
    for broker in world.running():
        broker.replica.may_stand = broker in candidates


def elect(world, broker):
    allow(world, broker)
    world.wait_for(lambda: broker.leading)
    world.run(0.1)
    allow(world)


def isolate(world, broker):
    world.cut([broker], world.brokers.values())


def restart(broker):
    broker.crash()
    broker.resume()
    broker.start()
    broker.replica.may_stand = False


def append(leader, count=1, size_bytes=10):
    """Append entries that hold no commands, and return the last."""
    for _ in range(count):
        leader.replica.propose([b"x" * size_bytes], NO_OP)
    entry = leader.log.last
    leader.advance()
    return entry


def create_topic(leader, name, queues=1):
    """Submit a command, and return the list that will receive its result."""
    results = []
    leader.submit(CreateTopic(name, queues), b"", results.append)
    return results


def tear(broker, address):
    """Cut the power before the watermark is synced, spoil the log at an address, and start again."""
    watermark = broker.disk.files[WATERMARK_FILE]
    watermark.data = bytearray(watermark.synced)
    broker.crash()
    broker.disk.flip_bit(address, broker.world.segment_bytes)
    broker.start()


def applied_everywhere(world, entry):
    return all(broker.log.applied.index >= entry.index for broker in world.running())
