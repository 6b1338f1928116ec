"""Producers of plain, delayed and cancelled messages. Each is stored once and in order, and no timer fires early."""

from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import trio
from simulation.checker import require
from simulation.scene import DELAYED, PLAIN, QUEUES, TOPIC, make_batch

from mqcluster.protocol.batch import Columns
from mqcluster.protocol.errors import Conflict
from mqcluster.protocol.ids import format_id
from mqcluster.protocol.requests.produce import BatchStored, CancelMessage, DelayBy, OpenProducer, Send
from mqcluster.scheduler.leader.release import build_release, plan_release

_WINDOW = 4


class Sent(NamedTuple):
    """A batch that has been acknowledged."""

    bodies: list
    delays_ms: list | None
    receipt: BatchStored


class Producer:
    """Has several requests open at once, as the real one does."""

    def __init__(self, scene, name, period_s):
        self.sent = {}  # by sequence
        self.cancelled = set()
        self._scene = scene
        self._name = name
        self._period_s = period_s
        self._open = []  # the sequences that have no answer yet

    async def run(self):
        scene = self._scene
        self._client = await scene.client_with_topic(TOPIC, len(QUEUES))
        self._id = (await self._client.ask(OpenProducer())).producer_id
        sequence = 1
        async with trio.open_nursery() as nursery:
            while scene.busy:
                if not self._open or sequence - self._open[0] < _WINDOW:
                    self._open.append(sequence)
                    nursery.start_soon(self._send, sequence)
                    sequence += 1
                await scene.pause(self._period_s)

    async def _send(self, sequence):
        scene = self._scene
        rng = scene.rng
        count = rng.randint(1, 3)
        bodies = [f"{self._name} {sequence} {n} ".encode() + b"x" * rng.choice((0, 0, 40, 400)) for n in range(count)]
        delays_ms = [rng.randrange(600) for _ in bodies] if rng.random() < 0.3 else None
        if delays_ms is None:
            header, payload = make_batch(TOPIC, PLAIN, bodies)
        elif count == 1:
            header, payload = make_batch(TOPIC, DELAYED, bodies, rule=DelayBy(delays_ms[0]))
        else:
            header, payload = make_batch(TOPIC, DELAYED, bodies, Columns(dues=delays_ms), rule=DelayBy(None))
        request = Send(self._id, sequence, self._open[0], False, (header,))
        (receipt,) = (await self._client.ask(request, payload)).rows
        if rng.random() < 0.05:
            require((await self._client.ask(request, payload)).rows == (receipt,), "stored once", "a repeat has moved")
        self._open.remove(sequence)
        self.sent[sequence] = Sent(bodies, delays_ms, receipt)
        scene.totals["acknowledged sends"] += 1
        if delays_ms and rng.random() < 0.5:
            with suppress(Conflict):  # it has been released
                await self._client.ask(CancelMessage(format_id(scene.world.group_id, receipt.first_id)))
                self.cancelled.add(bodies[0])
                scene.totals["cancels"] += 1


async def producers(scene):
    period_s = scene.rng.choice((0.15, 0.3, 0.6))
    both = [Producer(scene, name, period_s) for name in "pq"]
    scene.audits.append(lambda: _audit(scene, both))
    async with trio.open_nursery() as nursery:
        for producer in both:
            nursery.start_soon(producer.run)


def _audit(scene, both):
    """Compare the queues with the receipts."""
    expected = {}
    dues_ms = {}
    for producer in both:
        offsets = []
        for _, (bodies, delays_ms, receipt) in sorted(producer.sent.items()):
            if delays_ms is None:
                offsets.append(receipt.offset)
                expected.update(enumerate(bodies, receipt.offset))
            else:
                pairs = zip(bodies, delays_ms, strict=True)
                dues_ms |= {body: receipt.received_ms + ms for body, ms in pairs if body not in producer.cancelled}
        require(offsets == sorted(set(offsets)), "stored in order")
    require(dict(enumerate(scene.bodies_in(PLAIN))) == expected, "stored once", "the queue differs from the receipts")
    released = Counter(scene.bodies_in(DELAYED))
    due = Counter(dues_ms.keys())
    require(released == due, "released once", f"extra {released - due}, missing {due - released}")
    for body, stored_ms in scene.ledger[DELAYED]:
        require(stored_ms >= dues_ms[body], "never early", body)
    scene.totals["released messages"] += released.total()


async def stale_releases(scene):
    """Race the duty, which waits for each of its releases, so that stale ones are proposed too."""
    while scene.busy:
        await scene.pause(0.2)
        for broker in scene.world.leaders():
            plan = plan_release(broker.machine.schedule, scene.world.now_ms)
            if plan.delayed_batches and broker.leading:
                broker.submit(*build_release(broker.log.segments, plan), lambda result: None)
