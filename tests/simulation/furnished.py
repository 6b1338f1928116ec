"""A simulated group that has some of everything, and takes any request without waiting for the answer."""

from contextlib import suppress
from functools import partial

from simulation.checker import require
from simulation.connections import Client
from simulation.request_values import Situation
from simulation.run import compare_replicas
from simulation.scene import layout_of, make_batch
from simulation.serving import ServingWorld

from mqcluster.cluster.auth.users import PEER, User
from mqcluster.protocol.batch import Columns, pack_payload
from mqcluster.protocol.errors import Error, ProducerExpired, ProtocolError
from mqcluster.protocol.groups import EVERYTHING, STAYING, Failure, JoinInfo
from mqcluster.protocol.recurrence import Recurrence
from mqcluster.protocol.requests import groups, members, produce, rocketmq, schedules, topics
from mqcluster.protocol.requests.catalog import read_request
from mqcluster.protocol.requests.replication import Backup, ReadLog, ReadSnapshot
from mqcluster.protocol.requests.sessions import Watch
from mqcluster.protocol.rocketmq_groups import retry_topic
from mqcluster.scheduler.leader.back_check import CheckPolicy

# This user's requests go through the checks of rights, which a peer's skip.
APPLICATION = User("application", produce=("*",), consume=("orders", "%*"), admin=("orders",))
_STREAMS = (Backup, ReadLog, ReadSnapshot, Watch)


class FurnishedGroup(ServingWorld):
    """It starts with messages, timers, transactions, dead letters, and a consumer group of each kind."""

    def __init__(self, size):
        checks = CheckPolicy(first_ms=100, interval_ms=200, max_checks=2)
        super().__init__(size, segment_bytes=65_536, builds_index=True, retention_s=600, check_policy=checks)
        self.accepted = set()  # the types of the requests that have had a reply which is no error
        self._open_writes = []
        self._connections = {}
        self._message_ids = []
        self._producer_id = 0
        self._furnisher = Client(self, lost_replies=0)

    def furnish(self):
        finished = []

        async def run():
            await self._furnish(self._furnisher)
            finished.append(True)

        self.wait_for(self.leaders)
        self.tasks.nursery.start_soon(run)
        self.wait_for(lambda: finished)

    async def _furnish(self, client):
        await client.ask(topics.PlaceTopic("orders", layout_of(2), None, "place"))
        await client.ask(groups.UpdateGroup("billing", 1, (100,), None, None, "update"))
        self._producer_id = (await client.ask(produce.OpenProducer())).producer_id
        rules = (None, produce.DelayBy(60_000), produce.Half("name", None), produce.Half("name", produce.DelayBy(9)))
        columns = Columns(tags=["red", "blue", None], keys=[("k",), None, ("k",)])
        batches = [make_batch("orders", queue, [b"a"] * 3, columns, rule=rule) for rule in rules for queue in (0, 1)]
        headers, payloads = zip(*batches, strict=True)
        receipts = await client.ask(produce.Send(self._producer_id, 1, 1, False, headers), b"".join(payloads))
        self._message_ids = [receipt.first_id for receipt in receipts.rows]
        await client.ask(members.Heartbeat(JoinInfo("caches", "orders", "cache", "m", *EVERYTHING, 0, STAYING)))
        nightly = schedules.AddSchedule("name", "orders", Recurrence("0 3 * * *", "Europe/Berlin"), 0, 0, "add")
        await client.ask(nightly, pack_payload([b"a"], Columns()).data)
        client.disconnect()
        join = JoinInfo("billing", "orders", "", "m", *EVERYTHING, 0, STAYING)
        beat = await client.ask(members.Heartbeat(join))
        poll = await client.ask(members.Poll(beat.subscription_id, "m", beat.session, 1, 5, 0))
        failures = tuple(Failure(0, poll.leased[0].epoch, n, n + 1, False, "it failed") for n in (0, 1))
        await client.ask(members.Acknowledge(beat.subscription_id, "m", beat.session, failures))
        filters = tuple(rocketmq.TopicFilter(topic, *EVERYTHING) for topic in ("orders", retry_topic("java")))
        await client.ask(rocketmq.RocketMQHeartbeat("java", 1, "name", filters, False, None))

    def leader(self):
        self.wait_for(self.leaders)
        return self.leaders()[0]

    def subscriptions(self):
        return self.leader().machine.consumer_groups.subscriptions.subscriptions_after(b"", None, 20)

    def situation(self, rng, number=None):
        """Return values that concern one subscription: the one with this number, or any."""
        machine = self.leader().machine
        subscriptions = self.subscriptions() or [None]
        subscription = rng.choice(subscriptions) if number is None else subscriptions[number % len(subscriptions)]
        try:
            machine.producers.get(self._producer_id)
        except ProducerExpired:
            self._producer_id = 0
            self.send(produce.OpenProducer())
        return Situation(rng, machine, self._producer_id, self._message_ids, self.group_id, subscription)

    def send_plain(self, plain, situation, user=PEER):
        """Send a request that is given as it crosses the wire, and return it. Return None if it is malformed."""
        with suppress(ProtocolError):
            request = read_request((1, *plain))
            self.send(request, situation.blob_for(request), user)
            return request
        return None

    def send(self, request, blob=b"", user=PEER):
        leader = self.leader()
        connection = self._connections.get(user)
        if connection is None or connection.closed or connection.broker is not leader:
            connection = self._connections[user] = leader.connect(user)
        if request.is_write():
            self._open_writes.append(request)
        connection.request(request, blob, partial(self._note_reply, request))
        self.settle()

    def _note_reply(self, request, result, blob):
        if request.is_write():
            self._open_writes.remove(request)
        if isinstance(result, Error):
            return
        self.accepted.add(type(request))
        reply = None if isinstance(request, _STREAMS) else request.read_reply(result)
        if isinstance(request, produce.OpenProducer):
            self._producer_id = reply.producer_id
        elif isinstance(request, produce.Send):
            self._message_ids += [each.first_id for each in reply.rows[:2] if isinstance(each, produce.BatchStored)]

    def disconnect(self):
        self._furnisher.disconnect()
        while self._connections:
            self._connections.popitem()[1].close("the client has gone")

    def skip_backlogs(self):
        """Move the groups to the ends of their topics, so that retention has work to do."""
        for each in self.subscriptions():
            self.send(groups.ResetGroup(each.group, each.topic, None, f"skip {each.id} {self.now}"))

    def finish_writes(self):
        require(self.run(30, lambda: not self._open_writes), "a write is answered", self._open_writes[:1])

    def check_replicas(self):
        self.finish_writes()
        self.wait_for(self._settled_voters, 30)
        compare_replicas(self, self._settled_voters())
        require(not any(self.supervisor.failures.values()), "no failure is counted", self.supervisor.failures)

    def _settled_voters(self):
        for leader in self.leaders()[:1]:
            voters = [each for each in self.running() if each.id in leader.configuration.voters]
            last = leader.log.last.mark
            return voters if all(each.log.applied.mark == each.log.durable.mark == last for each in voters) else None
        return None
