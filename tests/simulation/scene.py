"""What the workloads of one seed share: the topic that is audited, and a ledger of all that it has ever stored."""

from typing import NamedTuple

import trio
from simulation.checker import require
from simulation.connections import Client

from mqcluster.protocol.batch import NO_COLUMNS, pack_payload, unpack_bodies
from mqcluster.protocol.codec import checksum
from mqcluster.protocol.layouts import Layout
from mqcluster.protocol.requests.produce import BatchHeader, BatchStored, OpenProducer, Send
from mqcluster.protocol.requests.topics import PlaceTopic
from mqcluster.storage.queues import read_extents

TOPIC = "orders"
PLAIN, DELAYED, TRANSACTIONAL = QUEUES = range(3)


class Stored(NamedTuple):
    """A message in a queue."""

    body: bytes
    stored_ms: int


def layout_of(queues, version=1):
    return Layout(version, (("default", queues),))


def make_batch(topic, queue, bodies, columns=NO_COLUMNS, *, rule=None, dedup_key=None):
    """Return a batch's header and payload."""
    columns_bytes, payload = pack_payload(bodies, columns)
    header = BatchHeader(topic, queue, len(bodies), columns_bytes, len(payload), checksum(payload), dedup_key, rule)
    return header, payload


class Scene:
    """The world, as a workload sees it."""

    def __init__(self, world):
        self.world = world
        self.rng = world.rng
        self.totals = world.totals
        self.calm = trio.Event()  # set once the faults have stopped
        self.ledger = {queue: [] for queue in QUEUES}  # each queue's messages by offset, which retention never drops
        self.audits = []  # each is called once the group has converged
        self.senders = 0  # how many workloads may yet put a message in the topic
        self._tokens = 0
        world.entry_watchers.append(self._note_new_messages)

    @property
    def busy(self):
        return not self.calm.is_set()

    def token(self):
        self._tokens += 1
        return f"token {self._tokens}"

    def bodies_in(self, queue):
        return [stored.body for stored in self.ledger[queue]]

    async def pause(self, longest_s):
        await trio.sleep(self.rng.random() * longest_s)

    async def client_with_topic(self, topic, queues):
        client = Client(self.world)
        await client.ask(PlaceTopic(topic, layout_of(queues), None, f"create {topic}"))
        return client

    async def send(self, client, header, payload):
        """Send one batch as a new producer, and return what became of it."""
        producer_id = (await client.ask(OpenProducer())).producer_id
        (receipt,) = (await client.ask(Send(producer_id, 1, 1, False, (header,)), payload)).rows
        require(isinstance(receipt, BatchStored), "a sound batch is stored", receipt)
        return receipt

    def _note_new_messages(self, broker):
        for queue, known in self.ledger.items():
            for offset, stored in _read_queue(broker, queue, len(known)):
                require(offset == len(known), "offsets have no gaps", f"queue {queue}, offset {offset}")
                known.append(stored)

    def check_queues(self, broker):
        """Read what a broker has kept, as a consumer would."""
        for queue, known in self.ledger.items():
            start, end = broker.machine.queues.span(broker.machine.topics.get(TOPIC).id, queue)
            kept = [stored for _, stored in _read_queue(broker, queue, 0)]
            require(end == len(known) and kept == known[start:], "never lost", f"queue {queue} of {broker.address}")


def _read_queue(broker, queue, from_offset):
    """Yield each message with its offset."""
    topic = broker.machine.topics.find(TOPIC)
    if topic is not None and broker.machine.queues.has_from(topic.id, queue, from_offset):
        for batch in broker.machine.queues.batches(topic.id, queue, from_offset):
            (payload,) = read_extents(broker.log.segments, [batch.extent])
            for offset, body in enumerate(unpack_bodies(payload, batch.columns_bytes), batch.offset):
                yield offset, Stored(body, batch.stored_ms)
