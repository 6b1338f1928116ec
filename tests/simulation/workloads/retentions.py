"""Topics with retentions of their own, whose messages lie mixed in the log, so that it is thinned under the faults."""

from simulation.checker import require
from simulation.connections import Client
from simulation.scene import layout_of, make_batch

from mqcluster.protocol.batch import unpack_bodies
from mqcluster.protocol.errors import DiskFull
from mqcluster.protocol.groups import EVERYTHING, FilterSpec
from mqcluster.protocol.layouts import FOREVER_MS
from mqcluster.protocol.requests import groups, topics
from mqcluster.storage.queues import read_extents

_RETENTIONS = {
    "forever": {"retention_ms": FOREVER_MS},
    "abandoned": {"retention_ms": 50},
    "brief": {"retention_ms": 50},
    "capped": {"retention_ms": FOREVER_MS, "retention_bytes": 1000},
}


async def mixed_retentions(scene):
    client = Client(scene.world)
    for topic, retention in _RETENTIONS.items():
        await client.ask(topics.PlaceTopic(topic, layout_of(1)._replace(**retention), None, scene.token()))
    await client.ask(groups.UpdateGroup("gone", None, None, "abandoned", FilterSpec(*EVERYTHING), scene.token()))
    await client.ask(groups.ResetGroup("gone", "abandoned", 0, scene.token()))
    sent = {topic: {} for topic in _RETENTIONS}  # the bodies by offset
    scene.audits.append(lambda: _audit(scene, sent))
    while scene.busy:
        topic = scene.rng.choice([*_RETENTIONS, "brief", "brief"])
        body = scene.token().encode().ljust(scene.rng.choice((10, 100, 700) if topic != "brief" else (500, 1500)))
        try:
            sent[topic][(await scene.send(client, *make_batch(topic, 0, [body]))).offset] = body
        except DiskFull:
            scene.totals["refusals of one topic"] += 1
        await scene.pause(0.15)


def _audit(scene, sent):
    """Only a size limit may delete what is kept for ever, and nothing what a group is owed."""
    whole = ["abandoned"] if scene.world.settings.retention_bytes else ["abandoned", "forever"]
    for broker in scene.world.running():
        if broker.log.applied.index < scene.world.applied_index:
            continue
        for topic, bodies in sent.items():
            kept = {}
            for batch in broker.machine.queues.batches(broker.machine.topics.get(topic).id, 0, 0):
                (payload,) = read_extents(broker.log.segments, [batch.extent])
                (kept[batch.offset],) = unpack_bodies(payload, batch.columns_bytes)
            start = 0 if topic in whole else min(kept, default=max(bodies, default=0) + 1)
            lost = [offset for offset, body in bodies.items() if offset >= start and kept.get(offset) != body]
            require(not lost, "never lost", f"offsets {lost} of {topic} on {broker.address}")
