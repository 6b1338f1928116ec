"""A recurring message that is added again and again, while a second duty races the leader's own."""

from contextlib import suppress

from simulation.checker import require

from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.protocol.batch import NO_COLUMNS, pack_payload
from mqcluster.protocol.errors import Deposed, NotLeader
from mqcluster.protocol.recurrence import Recurrence
from mqcluster.protocol.requests.schedules import AddSchedule, RemoveSchedule
from mqcluster.protocol.util.tasks import background

_TOPIC = "ticks"
_EVERY_MS = 250


async def recurring(scene):
    times_ms = []

    def note_new_times(broker):
        if (topic := broker.machine.topics.find(_TOPIC)) is not None:
            for batch in broker.machine.queues.batches(topic.id, 0, len(times_ms)):
                require(batch.stored_ms >= batch.due_ms, "never early", batch)
                times_ms.append(batch.due_ms)

    async def add():
        request = AddSchedule("tick", _TOPIC, Recurrence(every_ms=_EVERY_MS), 0, 0, scene.token())
        return await client.ask(request, pack_payload([b"tick"], NO_COLUMNS).data)

    scene.world.entry_watchers.append(note_new_times)
    client = await scene.client_with_topic(_TOPIC, 1)
    async with background() as nursery:
        nursery.start_soon(_propose_stale_firings, scene)
        promised_ms = (await add()).next_ms
        while scene.busy:
            await scene.pause(1)
            await add()
        while promised_ms not in times_ms:
            await scene.pause(0.3)
    last_ms = (await client.ask(RemoveSchedule("tick", scene.token()))).last_ms
    scene.totals["recurring messages"] += len(times_ms)
    scene.audits.append(
        lambda: require(times_ms == list(range(times_ms[0], last_ms + 1, _EVERY_MS)), "each time once", times_ms)
    )


async def _propose_stale_firings(scene):
    while True:
        await scene.pause(0.1)
        for broker in scene.world.leaders():
            if (term := broker.service.leader) is not None:
                now_ms = broker.service.node.time.earliest_ms()
                with suppress(Deposed, NotLeader):
                    slices = TimeSlices(broker.service.node.heartbeat_priority)
                    times = await term._recurring._soonest_times(now_ms, slices)
                    await term._recurring._fire([time for time in times if time.next_ms <= now_ms], now_ms, slices)
            break
