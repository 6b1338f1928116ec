"""A consumer group whose members fail messages, leave and die, while retention cuts the log behind them.

In the end it has handled every message, and no leader has delivered one that it knew to be acknowledged.
"""

from typing import NamedTuple

import trio
from simulation.checker import require
from simulation.connections import Client
from simulation.scene import QUEUES, TOPIC

from mqcluster.protocol.groups import EVERYTHING, STAYING, Failure, JoinInfo, queue_of, stream_of
from mqcluster.protocol.requests.groups import RedriveDeadLetters, ResetGroup, UpdateGroup
from mqcluster.protocol.requests.members import (
    AckedRanges,
    Acknowledge,
    Heartbeat,
    Poll,
    QueueRelease,
    StreamCursor,
)
from mqcluster.protocol.unpacking import Unpacked
from mqcluster.protocol.util.tasks import background

_GROUP = "billing"


class Delivered(NamedTuple):
    """A message that a member holds."""

    stream: int
    offset: int
    attempt: int
    body: bytes


class Settled(NamedTuple):
    """When an acknowledgement was answered."""

    term: int
    at: float


def _messages_in(poll, blob):
    for batch in poll.batches:
        unpacked = Unpacked(blob[: batch.size_bytes], batch.columns_bytes, batch.first_id)
        blob = blob[batch.size_bytes :]
        offsets = batch.offsets or range(batch.first_offset, batch.first_offset + batch.messages)
        for index, offset in enumerate(offsets):
            origins = unpacked.columns.origins
            yield Delivered(batch.stream, offset, origins[index][1] if origins else 1, unpacked.bodies[index])


class Billing:
    """The group, and what its members have done."""

    def __init__(self, scene):
        self._scene = scene
        self._handled = set()
        self._settled = {}  # by stream and offset
        self._owed_from = None  # each queue's first offset when the group subscribed
        self._timers_wait = False
        scene.world.entry_watchers.append(self._note_entry)

    def _note_entry(self, broker):
        machine = broker.machine
        self._timers_wait = next(machine.schedule.batches_by_due(), None) is not None
        if self._owed_from is None and (found := machine.consumer_groups.subscriptions.find(_GROUP, TOPIC, "")):
            self._owed_from = [machine.queues.span(found.topic_id, queue).start for queue in QUEUES]

    async def run(self):
        scene = self._scene
        operator = await scene.client_with_topic(TOPIC, len(QUEUES))
        await operator.ask(UpdateGroup(_GROUP, scene.rng.randrange(2), (50,), None, None, scene.token()))
        await operator.ask(ResetGroup(_GROUP, TOPIC, 0, scene.token()))
        async with background() as nursery:
            for name in ("m", "n"):
                nursery.start_soon(self._be_member, name)
            while scene.senders or self._timers_wait or self._unhandled():
                await trio.sleep(scene.rng.random() * 2 if scene.busy else 0.4)
                await operator.ask(RedriveDeadLetters(_GROUP, None, scene.token()))

    def _unhandled(self):
        owed = {body for queue in QUEUES for body in self._scene.bodies_in(queue)[self._owed_from[queue] :]}
        return owed - self._handled

    async def _be_member(self, name):
        scene = self._scene
        client = Client(scene.world)
        while True:
            await self._work_once(client, name)
            await scene.pause(0.5)
            if scene.busy and scene.rng.random() < 0.2:
                if scene.rng.random() < 0.5:
                    client.disconnect()
                await scene.pause(2)

    async def _work_once(self, client, name):
        scene = self._scene
        beat = await client.ask(Heartbeat(JoinInfo(_GROUP, TOPIC, "", name, *EVERYTHING, 0, STAYING), None, 0))
        cursors = tuple(
            StreamCursor(stream_of(each.queue, retries=retries), each.epoch, each.starts[retries])
            for each in beat.assignments
            for retries in (False, True)
        )
        if not cursors:
            return
        epochs = {cursor.stream: cursor.epoch for cursor in cursors}
        asked_at = scene.world.now
        poll, blob, term = await client.exchange(Poll(beat.subscription_id, name, cursors, 50, 0))
        acks = []
        failures = []
        for stream, offset, attempt, body in _messages_in(poll, blob):
            settled = self._settled.get((stream, offset))
            is_known = settled is not None and settled.term <= term and settled.at < asked_at
            require(not is_known, "an acknowledgement holds", body)
            luck = scene.rng.random() if scene.busy else 1
            if luck < 0.15:
                failure = Failure(stream, epochs[stream], offset, attempt, luck < 0.03, "it failed")
                wish = scene.rng.choice(({}, {}, {"delay_ms": scene.rng.randrange(300)}, {"rejected": True}))
                failures.append(failure._replace(**wish))
            elif luck > 0.2:  # the rest are left for later
                self._handled.add(body)
                acks.append(AckedRanges(stream, epochs[stream], (offset, offset + 1)))
        releases = tuple(QueueRelease(each.queue, each.epoch) for each in beat.assignments if each.revoked)
        if acks or failures or releases:
            request = Acknowledge(beat.subscription_id, name, tuple(failures), tuple(acks), (), releases)
            reply, _, term = await client.exchange(request)
            for ack in acks:
                if queue_of(ack.stream) not in reply.refused_queues:
                    self._settled.setdefault((ack.stream, ack.bounds[0]), Settled(term, scene.world.now))
                    scene.totals["consumed messages"] += 1


async def consumers(scene):
    await Billing(scene).run()
