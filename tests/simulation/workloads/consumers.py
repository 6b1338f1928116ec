"""A consumer group whose members are the real client's, while retention cuts the log behind them.

They fail messages, leave, die and are cut off. In the end they have handled every message.
"""

import math
from contextlib import suppress

import trio
from simulation.checker import require
from simulation.processes import ClientProcess
from simulation.workloads.feeds import Jobs, Orders
from simulation.workloads.holdings import Holdings

from mqcluster.client.consumer.group_subscription import GroupSubscription
from mqcluster.client.consumer.handler_loop import HandlerLoop
from mqcluster.client.consumer.options import Reading
from mqcluster.protocol.batch import unpack_bodies
from mqcluster.protocol.errors import Conflict, UnknownOutcome
from mqcluster.protocol.groups import TAGS, FilterSpec
from mqcluster.protocol.requests.groups import RedriveDeadLetters, ResetGroup, UpdateGroup
from mqcluster.protocol.util.tasks import background
from mqcluster.storage.queues import read_extents

_GROUP = "billing"
_PATIENCE_S = 60
# Short enough to run out under the faults. They still differ by more than a deposed leader may go on for.
_LEASE_S = 2.4
_MEMBER_LEASE_S = 1.3
_SYNC_PERIOD_S = 0.4


def _shorten_leases(world):
    leader = "mqcluster.cluster.leader.sharing.liveness"
    member = "mqcluster.client.consumer.member"
    world.replace(f"{leader}.LEASE_S", _LEASE_S)
    world.replace(f"{leader}._PROBE_S", _LEASE_S / 3)
    world.replace(f"{member}.MEMBER_LEASE_S", _MEMBER_LEASE_S)
    world.replace(f"{member}.SYNC_PERIOD_S", _SYNC_PERIOD_S)


class Worker:
    """One life of a program that is a member of the group."""

    def __init__(self, scene, holdings, nursery):
        self._scene = scene
        self._holdings = holdings
        self._process = ClientProcess(scene.world, nursery, self._note_any_lapse)
        self._membership = None
        self._cut_off_at = -math.inf

    @property
    def is_dead(self):
        return self._process.is_dead

    def was_cut_off(self, since=0):
        """Tell whether its connections were reset, or its lease ran out."""
        self._note_any_lapse()
        return self._cut_off_at >= since

    def _note_any_lapse(self):
        now = self._scene.world.now
        for member in self._membership.members.values():
            if member.has_joined and now >= member.lease_renewed_at + _MEMBER_LEASE_S:
                self._cut_off_at = now

    async def run(self, topic, **options):
        rng = self._scene.rng
        options |= {"prefetch": rng.choice((2, 50)), "lease": rng.choice((0.1, _PATIENCE_S))}
        reading = Reading(self._process.cluster, topic, _PATIENCE_S, **options)
        self._membership = reading.membership(_GROUP)
        async with reading.joined(self._membership):
            if rng.random() < 0.5:
                await HandlerLoop(self._membership, self._handle, rng.randint(1, 3), drain_s=0.2).run()
            else:
                await self._read(GroupSubscription(self._membership, _PATIENCE_S))

    async def meet_faults(self):
        """Return when its life is to end. In the calm it goes on for good."""
        scene = self._scene
        rng = scene.rng
        while True:
            await scene.pause(3)
            if not scene.busy:
                await trio.sleep_forever()
            luck = rng.random()
            if luck < 0.25:
                self._process.reset()
                self._cut_off_at = scene.world.now + 0.001  # its tasks take a few turns to notice
            elif luck < 0.6:
                brokers = scene.world.running()
                stalled = rng.choice((brokers, rng.sample(brokers, len(brokers) // 2)))
                self._process.stall(stalled, rng.choice((0.3, 1.5 * _LEASE_S)))
            else:
                if luck < 0.85:
                    self._process.kill(with_host=luck < 0.7)
                return

    async def _handle(self, message):
        if not self.is_dead:
            holding = self._holdings.begin(self, message)
            try:
                await self._work()
            except trio.Cancelled:
                self._holdings.end(holding, is_acked=False)
                raise
            self._settle(holding)

    async def _read(self, subscription):
        rng = self._scene.rng
        in_hand = []
        try:
            while True:
                messages = await subscription.receive(rng.choice((1, 8)), wait=0.1 if in_hand else None)
                if self.is_dead:
                    return
                in_hand += [self._holdings.begin(self, message) for message in messages]
                await self._work()
                rng.shuffle(in_hand)
                count = rng.randint(1, 2 * len(in_hand) + 1)
                settling, in_hand = in_hand[:count], in_hand[count:]
                await self._commit(subscription, [holding for holding in settling if self._settle(holding)])
        finally:
            for holding in in_hand:
                self._holdings.end(holding, is_acked=False)

    async def _work(self):
        """Most jobs are quick. Some last through a failover."""
        if longest_s := self._scene.rng.choice((0, 0, 0.05, 0.2, 1.5)) * self._scene.busy:
            await self._scene.pause(longest_s)

    def _settle(self, holding):
        """Return False if the message is only given back."""
        rng = self._scene.rng
        message = holding.message
        luck = rng.random() if self._scene.busy else 1
        self._holdings.end(holding, is_acked=luck >= 0.3 and not self.is_dead)
        if luck < 0.1:
            message.release()
        elif luck < 0.13:
            message.reject()
        elif luck < 0.3:
            message.retry(delay=rng.choice((None, None, rng.random() * 0.3)))
        else:
            message.ack()
        return luck >= 0.1

    async def _commit(self, subscription, holdings):
        try:
            await subscription.commit()
        except Conflict:
            require(self.was_cut_off(), "a member that keeps its lease is never late")
            self._scene.totals["late acknowledgements"] += 1
        else:
            self._holdings.note_committed(holdings)


class Billing:
    """The group, and its operator."""

    def __init__(self, scene):
        kind, self._is_ordered = scene.rng.choice(
            ((Orders, False), (Orders, False), (Orders, True), (Jobs, False), (Jobs, True), (Jobs, True))
        )
        self._scene = scene
        self._feed = kind(scene)
        self._holdings = Holdings(scene.world, self._feed, is_ordered=self._is_ordered)
        self._dead_ids = set()
        scene.world.entry_watchers.append(self._note_entry)

    def _note_entry(self, broker):
        groups = broker.machine.consumer_groups
        if (subscription := groups.subscriptions.find(_GROUP, self._feed.topic, "")) is None:
            return
        if subscription.started:
            self._feed.note_entry(broker.machine, subscription)
        for letter in groups.dead_letters.starting_at(subscription.id, 0):
            if letter.id not in self._dead_ids:
                self._dead_ids.add(letter.id)
                (payload,) = read_extents(broker.log.segments, [letter.extent])
                self._holdings.dead.update(unpack_bodies(payload, letter.columns_bytes))

    async def run(self):
        scene = self._scene
        feed = self._feed
        operator = await scene.client_with_topic(feed.topic, feed.queues)
        wanted = FilterSpec(TAGS, feed.tags)
        await operator.ask(UpdateGroup(_GROUP, scene.rng.randrange(2), (50,), feed.topic, wanted, scene.token()))
        await operator.ask(ResetGroup(_GROUP, feed.topic, 0, scene.token()))
        async with background() as nursery:
            nursery.start_soon(feed.fill, operator)
            for _ in range(2):
                nursery.start_soon(self._keep_a_worker)
            while feed.may_grow or not self._holdings.handled >= feed.owed():
                await trio.sleep(scene.rng.random() * 2 if scene.busy else 0.3)
                if self._holdings.dead - self._holdings.handled:
                    await operator.ask(RedriveDeadLetters(_GROUP, None, scene.token()))

    async def _keep_a_worker(self):
        while True:
            async with background() as connections:
                worker = Worker(self._scene, self._holdings, connections)
                async with background() as program:
                    program.start_soon(self._run_program, worker)
                    await worker.meet_faults()

    async def _run_program(self, worker):
        with suppress(UnknownOutcome):  # it has died, and leaves with its last acknowledgements unsent
            await worker.run(self._feed.topic, tags=self._feed.tags, ordered=self._is_ordered)


async def consumers(scene):
    _shorten_leases(scene.world)
    await Billing(scene).run()
