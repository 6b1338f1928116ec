"""The faults of runs with several broker groups."""

from contextlib import suppress
from functools import partial

import trio

import mqcluster
from faultsuite.group import PROBE_TOPIC
from faultsuite.nemeses.processes import killed
from faultsuite.nemeses.scene import Layer, nemesis

_MOST_QUEUES = 6
_DRAIN_S = 1.5


@nemesis(Layer.NAME_SERVER)
async def kill_name_servers(scene):
    servers = scene.group.cluster.name_servers
    victims = servers.kill(*scene.rng.sample(servers.members, scene.rng.choice([1, len(servers.members)])))
    try:
        yield scene.names(victims)
    finally:
        servers.start(*victims)


@nemesis(Layer.PROCESS, alone=True)
async def group_down(scene):
    """The group stays down until a client that starts meanwhile has stored messages without keys in the others."""
    cluster = scene.group.cluster
    with killed(scene, scene.group.members):
        async with cluster.connect_as(None) as client:
            for _ in range(2 * _MOST_QUEUES):
                await cluster.retry(f"a send to go round {scene.group.name}", partial(client.send, PROBE_TOPIC, b""))
        yield scene.group.name


@nemesis(Layer.TOPIC)
async def resize(scene):
    """Change write counts. If a group takes the place of the final read, drop the drained queues too."""
    cluster = scene.group.cluster
    name = scene.group.name
    counts = {topic: scene.rng.randint(1, _MOST_QUEUES) for topic in cluster.resizable}
    update = partial(cluster.client.admin.update_topic, broker_group=name)
    shrunk = []

    async def shrink(topic):
        with trio.move_on_after(_DRAIN_S):
            while topic not in shrunk:
                with suppress(mqcluster.Conflict):
                    shrunk.append((await update(topic, read_queues=counts[topic])).name)
                await trio.sleep(0.02)

    for topic, count in counts.items():
        await cluster.retry(f"{topic} to be resized", partial(update, topic, write_queues=count))
    async with trio.open_nursery() as nursery:
        for topic in counts if cluster.truncates_log else ():
            nursery.start_soon(shrink, topic)
    yield f"{name} writes {counts}, and reads no more of {shrunk}"


SPANNING = (kill_name_servers, group_down, resize)
