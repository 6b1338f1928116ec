"""Transactions whose producer and checker race to decide them, and disagree. Each is still decided once."""

from collections import Counter
from itertools import count

from simulation.checker import require
from simulation.connections import Client
from simulation.scene import QUEUES, TOPIC, TRANSACTIONAL, make_batch

from mqcluster.protocol.requests.produce import DelayBy, Half, OpenProducer, Send
from mqcluster.protocol.requests.transactions import DecideTransactions, PollChecks, Verdict
from mqcluster.protocol.transactions import COMMITTED, PARKED, RESUME, ROLLED_BACK, UNDECIDED, UNKNOWN
from mqcluster.protocol.util.tasks import background

_GROUP = "shop"


class Shop:
    """A producer group, and all that it has been told."""

    def __init__(self, scene):
        self._scene = scene
        self._bodies = {}  # by transaction id
        self._decisions = {}

    async def run(self):
        scene = self._scene
        client = await scene.client_with_topic(TOPIC, len(QUEUES))
        producer_id = (await client.ask(OpenProducer())).producer_id
        async with background() as nursery:
            nursery.start_soon(self._check_back)
            for sequence in count(1):
                await self._transact(client, producer_id, sequence)
                await scene.pause(0.6)
                if not scene.busy:
                    break
        if undecided := [each for each in self._bodies if each not in self._decisions]:
            await self._decide(client, [Verdict(each, COMMITTED, 0) for each in undecided])

    async def _transact(self, client, producer_id, sequence):
        rng = self._scene.rng
        bodies = [f"transaction {sequence} {n}".encode() for n in range(rng.randint(1, 3))]
        rule = Half(_GROUP, rng.choice((None, None, DelayBy(100))))
        header, payload = make_batch(TOPIC, TRANSACTIONAL, bodies, rule=rule)
        (receipt,) = (await client.ask(Send(producer_id, sequence, sequence, False, (header,)), payload)).rows
        ids = range(receipt.first_id, receipt.first_id + len(bodies))
        self._bodies.update(zip(ids, bodies, strict=True))
        await self._scene.pause(0.2)
        if chosen := [each for each in self._bodies if each not in self._decisions and rng.random() < 0.5]:
            actions = (COMMITTED, COMMITTED, ROLLED_BACK, RESUME)
            await self._decide(client, [Verdict(each, rng.choice(actions), 0) for each in chosen])

    async def _check_back(self):
        client = Client(self._scene.world)
        rng = self._scene.rng
        while True:
            due = (await client.ask(PollChecks(_GROUP, "checker"))).rows
            verdicts = [
                Verdict(batch.first_id + index, rng.choice((COMMITTED, ROLLED_BACK, UNKNOWN, UNKNOWN)), checks)
                for batch in due
                for index, checks in enumerate(batch.checks)
                if batch.states[index] == UNDECIDED
            ]
            self._scene.totals["checks"] += len(verdicts)
            await self._scene.pause(0.1)
            await self._decide(client, verdicts)

    async def _decide(self, client, verdicts):
        states = (await client.ask(DecideTransactions(tuple(verdicts)))).rows
        for verdict, state in zip(verdicts, states, strict=True):
            if state in (UNDECIDED, PARKED):
                require(verdict.action in (UNKNOWN, RESUME), "a verdict decides", verdict)
                self._scene.totals["parked transactions"] += state == PARKED
            else:
                first = self._decisions.setdefault(verdict.transaction_id, state)
                require(state == first and state in (COMMITTED, ROLLED_BACK), "decided once", f"{first}, then {state}")

    def audit(self):
        committed = Counter(body for each, body in self._bodies.items() if self._decisions[each] == COMMITTED)
        stored = Counter(self._scene.bodies_in(TRANSACTIONAL))
        require(stored == committed, "committed once", f"extra {stored - committed}, missing {committed - stored}")
        self._scene.totals["decided transactions"] += len(self._bodies)


async def transactions(scene):
    shop = Shop(scene)
    scene.audits.append(shop.audit)
    await shop.run()
