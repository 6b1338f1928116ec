"""The topics that the consumer group may read. Each says what the group is owed, and in which order."""

from itertools import count

from simulation.scene import QUEUES, TOPIC, layout_of, make_batch

from mqcluster.protocol.batch import Columns
from mqcluster.protocol.requests.produce import OpenProducer, Send
from mqcluster.protocol.requests.topics import PlaceTopic


class Orders:
    """What the other workloads send. It has no shard keys, so each queue counts as one."""

    topic = TOPIC
    queues = len(QUEUES)
    tags = "*"

    def __init__(self, scene):
        self._scene = scene
        self._owed_from = None  # each queue's first offset when the group subscribed
        self._timers_wait = False

    async def fill(self, client):
        """The other workloads do."""

    def note_entry(self, machine, subscription):
        self._timers_wait = next(machine.schedule.batches_by_due(), None) is not None
        if self._owed_from is None:
            self._owed_from = [machine.queues.span(subscription.topic_id, queue).start for queue in QUEUES]

    @property
    def may_grow(self):
        return self._scene.senders or self._timers_wait

    def owed(self):
        return {body for queue in QUEUES for body in self._scene.bodies_in(queue)[self._owed_from[queue] :]}

    def is_wanted(self, message):
        return True

    def key_of(self, message):
        return message.queue

    def before(self, message):
        if message.offset > self._owed_from[message.queue]:
            return self._scene.ledger[message.queue][message.offset - 1].body
        return None


class Jobs:
    """Messages with shard keys and tags. The write count keeps changing, which moves the keys between queues."""

    topic = "jobs"
    queues = 1
    tags = "wanted"
    may_grow = True

    def __init__(self, scene):
        self._scene = scene
        self._before = {}  # by body: the last wanted one with its key
        self._latest = {}  # by key

    async def fill(self, client):
        scene = self._scene
        rng = scene.rng
        producer_id = (await client.ask(OpenProducer())).producer_id
        queues = self.queues
        versions = count(2)
        for sequence in count(1):
            if rng.random() < 0.3:
                queues = rng.randint(1, 3)
                await client.ask(PlaceTopic(self.topic, layout_of(queues, next(versions)), None, scene.token()))
                scene.totals["changes of a write count"] += 1
            header, payload = self._next_batch(sequence, queues)
            await client.ask(Send(producer_id, sequence, sequence, False, (header,)), payload)
            if not scene.busy:
                break
            await scene.pause(0.3)
        self.may_grow = False

    def _next_batch(self, sequence, queues):
        rng = self._scene.rng
        queue = rng.randrange(queues)
        keys = [f"key {key}" for key in rng.choices(range(queue, 4, queues), k=rng.randint(1, 4))]
        tags = rng.choices((self.tags, "other"), (4, 1), k=len(keys))
        bodies = [f"job {sequence} {n} of {key}".encode() for n, key in enumerate(keys)]
        for body, key, tag in zip(bodies, keys, tags, strict=True):
            if tag == self.tags:
                self._before[body] = self._latest.get(key)
                self._latest[key] = body
        return make_batch(self.topic, queue, bodies, Columns(tags=tags, shard_keys=keys))

    def note_entry(self, machine, subscription):
        pass

    def owed(self):
        return self._before.keys()

    def is_wanted(self, message):
        return message.body in self._before

    def key_of(self, message):
        return message.shard_key

    def before(self, message):
        return self._before[message.body]
