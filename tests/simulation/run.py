"""One seed: clients and faults for a while, then calm, in which the group must converge."""

from simulation.checker import Violation, require
from simulation.clients import Clients
from simulation.faults import Faults
from simulation.world import World

from mqcluster.protocol.limits import MIB
from mqcluster.storage.identity import Standing
from mqcluster.storage.leaves import END_KEY

_FAULTS_S = 3
_CALM_S = 20


def simulate(seed):
    """Return the world as it ended, or raise `Violation`."""
    size = (3, 5, 3, 5, 3, 5, 3, 5, 3, 1)[seed % 10]
    with World(size, seed, segment_bytes=(256, 1024, 4096)[seed % 3]) as world:
        _shrink_limits(world)
        clients, faults = Clients(world), Faults(world)
        world.run(_FAULTS_S)
        faults.stop()
        world.run(0.2)
        clients.sending = False
        deadline = world.now + _CALM_S
        while not (clients.finished and (members := _converged(world))):
            if world.now > deadline:
                raise Violation(f"convergence: {describe(world)}")
            faults.remove_stopped_learners()
            world.run(0.1)
        _compare(world, members)
        clients.audit(world.rng.choice(members))
    return world


def _shrink_limits(world):
    """Make a few small messages fill the windows and caches that are meant for megabytes."""
    rng = world.rng
    window_bytes = rng.choice((200, 2000, 8 * MIB))
    world.replace("mqcluster.replication.raft.leader.WINDOW_BYTES", window_bytes)
    world.replace("mqcluster.replication.raft.membership_changes.WINDOW_BYTES", window_bytes)
    world.replace("mqcluster.replication.raft.leader.MESSAGE_BYTES", rng.choice((30, 500, MIB)))
    world.replace("mqcluster.replication.proposer._SMALL_BYTES", rng.choice((0, 500, MIB)))
    world.replace("mqcluster.storage.log._CACHE_BYTES", rng.choice((0, 500, MIB)))
    world.replace("mqcluster.storage.log._JOIN_BELOW_BYTES", rng.choice((0, MIB)))
    world.replace("mqcluster.cluster.state.retention.STRETCH_BYTES", 500)
    world.network.latency_s = rng.choice((0.0005, 0.005, 0.03))


def _converged(world):
    """Return the members, if all vote, are sound and have applied everything, and no timer waits."""
    leaders = world.leaders()
    if len(leaders) != 1 or next(leaders[0].machine.schedule.batches_by_due(), None):
        return None
    configuration, last = leaders[0].configuration, leaders[0].log.last.mark
    members = [world.brokers[member.address] for member in configuration.members]
    settled = all(
        broker.replica is not None
        and broker.id in configuration.voters
        and broker.log.identity.standing is Standing.SOUND
        and broker.log.applied.mark == broker.log.last.mark == last
        for broker in members
    )
    return members if settled else None


def _compare(world, members):
    history = b"".join(committed.record for committed in world.checker.committed.values())
    end = members[0].log.applied.end
    states = []
    for broker in members:
        kept = history[-(end - broker.log.log_start) :]
        on_disk = broker.disk.synced_log(end - len(kept), end, world.segment_bytes)
        require(on_disk == kept, "never lost", f"the log of {broker.address} is not the committed history")
        states.append(list(broker.store.scan(b"\1", END_KEY)))
    require(all(state == states[0] for state in states), "equal state")


def describe(world):
    return "".join(
        f"\n  {b.address} {b.id} {b.log.identity.standing.name} term {b.log.identity.term}"
        f"{' leading' * b.leading}, applied {b.log.applied.index}, last {b.log.last.mark}, "
        f"voters {b.configuration.voters}"
        for b in world.running()
    )
