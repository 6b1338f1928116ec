"""Power cuts, and disks that are full, slow or failing."""

from contextlib import ExitStack, asynccontextmanager, contextmanager

import trio

from faultsuite.group import PROBE_TOPIC
from faultsuite.nemeses.scene import Layer, nemesis
from faultsuite.seams.undo import PAGE_BYTES

_FAILED_STATUS = 1
# The next append writes the last page again, so a write leaves a hole only if it has more.
_LARGE_BYTES = 16 * PAGE_BYTES


@asynccontextmanager
async def _power_off(scene, victims, survival_odds):
    # Holding the syncs for a moment makes sure that the cut meets writes in flight.
    with scene.switch("stall_sync", victims):
        await trio.sleep(scene.rng.uniform(0.02, 0.15))
        stopped = scene.group.kill(*victims)
    try:
        unsynced_bytes = sum(_drop_unsynced(scene, victim, survival_odds) for victim in stopped)
        yield f"{scene.names(stopped)}, with {unsynced_bytes:,} bytes not synced"
    finally:
        scene.group.start(*stopped)


def _drop_unsynced(scene, broker, survival_odds):
    return scene.group.journal(broker).roll_back(lambda: scene.rng.random() < survival_odds)


@nemesis(Layer.PROCESS)
async def power_cut(scene):
    async with _power_off(scene, scene.some(), 0) as description:
        yield description


@nemesis(Layer.PROCESS)
async def power_cut_all(scene):
    async with _power_off(scene, scene.group.members, 0) as description:
        yield description


@nemesis(Layer.PROCESS)
async def torn_writes(scene):
    async with _power_off(scene, scene.some(), 0.5) as description:
        yield description


@nemesis(Layer.DATA)
async def full_disk(scene):
    victims = scene.some()
    await scene.group.until_whole()
    scene.group.cluster.has_been_full = True
    with scene.switch("disk_full", victims):
        yield scene.names(victims)


@nemesis(Layer.DISK)
async def stalled_fsync(scene):
    victims = scene.some()
    with scene.switch("stall_sync", victims):
        yield scene.names(victims)


@contextmanager
def _failing_syncs(scene, victims, eviction_odds):
    """A broker stops at a failed sync, unless it had nothing to sync. Afterwards each one is started again."""
    group = scene.group
    group.may_exit.update(dict.fromkeys(victims, _FAILED_STATUS))
    try:
        with scene.switch("fail_sync", victims):
            yield
    finally:
        group.kill(*victims)
        for victim in victims:
            group.forget_exit(victim)
            if victim not in group.processes:
                group.journal(victim).evict(stays=lambda: scene.rng.random() >= eviction_odds)
                group.start(victim)


@nemesis(Layer.PROCESS)
async def failed_fsync(scene):
    """Of the pages that were not written, the cache keeps all, some or none for the next start."""
    group = scene.group
    victims = [victim for victim in scene.some() if group.is_running(victim) and victim not in group.may_exit]
    with _failing_syncs(scene, victims, eviction_odds=scene.rng.choice((0, 0.5, 1))):
        yield scene.names(victims)


@nemesis(Layer.PROCESS, alone=True)
async def failed_fsync_then_power_cut(scene):
    """Fail every broker's sync of a large write, start them with their caches, store more, and cut the power.

    A broker that took its cache for its disk is left with a hole before what it has acknowledged since.
    """
    group = scene.group
    await group.until_level()
    with ExitStack() as failure:
        with scene.switch("stall_large_sync", group.members, _LARGE_BYTES):
            victims = await _until_syncing_a_large_write(group)
            failure.enter_context(_failing_syncs(scene, victims, eviction_odds=0))
        await group.until("the brokers to stop", lambda: not any(map(group.is_running, victims)))
    await group.until_writable()
    await group.until_level()
    async with _power_off(scene, group.members, 0) as description:
        yield f"a sync failed on {len(victims)}; then {description}"


async def _until_syncing_a_large_write(group):
    """Return the brokers that are: all, unless the stalled syncs cost the group its leader before one had the write."""

    def is_syncing(broker):
        journal = group.journal(broker)
        return any(journal.unsynced_bytes(path.name) >= _LARGE_BYTES for path in journal.data_dir.glob("*.log"))

    async def send():
        with trio.move_on_after(0.3):
            await group.client.send(PROBE_TOPIC, b"x" * 2 * _LARGE_BYTES, broker_group=group.name)
        return any(map(is_syncing, group.members))

    await group.retry("a broker to be syncing a large write", send)
    with trio.move_on_after(5):
        await group.until("every broker to be syncing it", lambda: all(map(is_syncing, group.members)))
    return list(filter(is_syncing, group.members))
