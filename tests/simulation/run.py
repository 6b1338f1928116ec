"""One seed: workloads and faults for a while, then calm, in which the workloads finish and the group converges."""

from simulation.checker import Violation, require
from simulation.faults import Faults
from simulation.scene import Scene
from simulation.serving import ServingWorld
from simulation.workloads.consumers import consumers
from simulation.workloads.errands import ERRANDS
from simulation.workloads.producers import producers, stale_releases
from simulation.workloads.recurring import recurring
from simulation.workloads.retentions import mixed_retentions
from simulation.workloads.transactions import transactions

from mqcluster.protocol.limits import MIB
from mqcluster.scheduler.leader.back_check import CheckPolicy
from mqcluster.storage.identity import Standing
from mqcluster.storage.leaves import END_KEY

_FAULTS_S = 3
_CALM_S = 30
_SENDERS = (producers, transactions)
# A seed takes one of each of these lists, whose lengths have no factor in common.
_SIZES = (3, 5, 3, 5, 3, 5, 3, 5, 3, 1)
_SEGMENT_BYTES = (256, 1024, 4096)
_RETENTIONS = ({}, {}, {"retention_s": 0.1}, *({"retention_bytes": size} for size in (1500, 2500, 4000, 8000)))


def simulate(seed):
    """Return the world as it ended, or raise `Violation`."""
    size, segment_bytes, retention = (each[seed % len(each)] for each in (_SIZES, _SEGMENT_BYTES, _RETENTIONS))
    checks = CheckPolicy(first_ms=100, interval_ms=200, max_checks=2)
    with ServingWorld(size, seed, segment_bytes, check_policy=checks, dedup_window_s=0.5, **retention) as world:
        _shrink_limits(world)
        scene = Scene(world)
        unfinished = _start_workloads(scene)
        faults = Faults(world)
        world.run(_FAULTS_S)
        faults.stop()
        world.run(0.2)
        scene.calm.set()
        # What is left to send must get in, even if the log is full of what cannot be dropped.
        world.replace("mqcluster.cluster.leader.room.Room.refusal", lambda room, topic, **kind: None)
        deadline = world.now + _CALM_S
        while unfinished or not (members := _converged(world)):
            if world.now > deadline:
                raise Violation(f"convergence: {[each.__name__ for each in unfinished]} go on, {describe(world)}")
            faults.remove_stopped_learners()
            world.run(0.1)
        compare_replicas(world, members)
        scene.check_queues(world.rng.choice(members))
        for audit in scene.audits:
            audit()
    return world


def _start_workloads(scene):
    """Start this seed's share of the workloads. Return a list from which each removes itself when it is done."""
    rng = scene.rng
    unfinished = [
        producers,
        *(each for each in (stale_releases, transactions, consumers, recurring) if rng.random() < 0.4),
    ]
    unfinished += [mixed_retentions] * (rng.random() < 0.5)
    unfinished += rng.sample(ERRANDS, 2)
    scene.senders = sum(each in _SENDERS for each in unfinished)

    async def run(workload):
        if workload in ERRANDS:
            await scene.pause(_FAULTS_S / 2)
        await workload(scene)
        unfinished.remove(workload)
        scene.senders -= workload in _SENDERS

    for workload in unfinished:
        scene.world.tasks.nursery.start_soon(run, workload)
    return unfinished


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
    for duty in ("expiry", "size_limits", "usage"):
        world.replace(f"mqcluster.cluster.leader.retention.{duty}._PERIOD_S", 0.3)
    world.replace("mqcluster.cluster.leader.retention.thinning._LEAST_GAIN_BYTES", 300)
    world.replace("mqcluster.cluster.handlers.groups.SUBSCRIPTIONS_PER_COMMAND", 1)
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


def compare_replicas(world, members):
    history = b"".join(committed.record for committed in world.checker.committed.values())
    end = members[0].log.applied.end
    states = []
    for broker in members:
        for run in broker.log.gaps.kept(end - len(history), end):
            on_disk = broker.disk.synced_log(run.start, run.stop, world.segment_bytes)
            kept = history[run.start - end :][: len(run)]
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
