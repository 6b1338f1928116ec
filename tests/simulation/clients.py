"""Producers that retry across leaders, the leader's releases and cuts, and the audit of what was stored."""

from collections import Counter
from functools import partial

from simulation.checker import require

from mqcluster.cluster.leader.relocation import build_relocation
from mqcluster.cluster.state.commands import CreateTopic, OpenProducer, Send, SendBatch, TrimQueues, TruncateLog
from mqcluster.protocol import delays
from mqcluster.protocol.batch import Columns, Outcome, pack_payload, unpack_bodies
from mqcluster.protocol.codec import checksum
from mqcluster.protocol.errors import Conflict, Deposed, Error, NotLeader, OutOfSequence, ProducerExpired
from mqcluster.scheduler.leader.release import build_release, plan_release
from mqcluster.scheduler.leader.timers import fix_timing
from mqcluster.scheduler.state.commands import Cancel
from mqcluster.storage.queues import read_extents

TOPIC, TOPIC_ID = "orders", 1
PLAIN, DELAYED = 0, 1  # the queues
_WINDOW = 4
_PATIENCE_S = 0.3
_LOST_REPLIES = 0.05


class Producer:
    def __init__(self, world, name):
        self.name, self.id = name, None
        self.sent = {}  # sequence -> (bodies, delays in ms or None)
        self.acknowledged = {}  # sequence -> Outcome
        self.open = []  # the sequences that have no answer yet
        self.cancelling = {}  # body -> (message id, due time)
        self.cancelled = set()
        self._world, self._asked_at, self._leader = world, 0, None

    def step(self, broker, *, more):
        world, rng = self._world, self._world.rng
        if broker.replica.leader is not self._leader or world.now - self._asked_at > _PATIENCE_S:
            self._leader, self._asked_at = broker.replica.leader, world.now
            self._repeat(broker)
        if more and self.id is not None and (not self.open or len(self.sent) - self.open[0] + 1 < _WINDOW):
            sequence = len(self.sent) + 1
            count = rng.randint(1, 3)
            bodies = [
                f"{self.name} {sequence} {n} ".encode() + b"x" * rng.choice((0, 0, 40, 400)) for n in range(count)
            ]
            delays_ms = [rng.randrange(600) for _ in bodies] if rng.random() < 0.25 else None
            self.sent[sequence] = (bodies, delays_ms)
            self.open.append(sequence)
            self._send(broker, sequence)

    def _repeat(self, broker):
        if self.id is None:
            self._ask(broker, CreateTopic(TOPIC, 2), b"", lambda topic: None)
            self._ask(broker, OpenProducer(), b"", self._opened)
        for sequence in list(self.open):
            self._send(broker, sequence)
        for body, place in list(self.cancelling.items()):
            self._ask(broker, Cancel(*place), b"", partial(self._cancel_answered, body))

    def _ask(self, broker, command, blob, answered):
        def done(result):
            if not isinstance(result, Deposed | NotLeader) and self._world.rng.random() > _LOST_REPLIES:
                answered(result)

        if broker.leading:
            broker.submit(command, blob, done)

    def _opened(self, producer_id):
        self.id = self.id or producer_id

    def _send(self, broker, sequence):
        bodies, delays_ms = self.sent[sequence]
        columns = Columns(dues=delays_ms if len(bodies) > 1 else None)
        columns_bytes, payload = pack_payload(bodies, columns)
        crc, timing = checksum(payload), None
        if delays_ms:
            rule = (delays.AFTER, None if columns.dues else delays_ms[0])
            timing, payload, crc = fix_timing(rule, payload, crc, bodies, columns, self._world.now_ms)
        header = SendBatch(
            TOPIC, DELAYED if delays_ms else PLAIN, len(bodies), columns_bytes, len(payload), crc, None, timing
        )
        command = Send(self.id, sequence, min([sequence, *self.open]), False, 0, [header])
        self._ask(broker, command, payload, partial(self._send_answered, sequence))

    def _send_answered(self, sequence, result):
        if isinstance(result, OutOfSequence) or (isinstance(result, ProducerExpired) and sequence not in self.open):
            return
        require(not isinstance(result, Error), "never lost", f"{self.name} {sequence}: {result!r}")
        outcome = Outcome(*result[0])
        require(self.acknowledged.setdefault(sequence, outcome) == outcome, "stored once", "a repeat had a new place")
        if sequence in self.open:
            self.open.remove(sequence)
            self._world.totals["acknowledged sends"] += 1
            bodies, delays_ms = self.sent[sequence]
            if delays_ms and self._world.rng.random() < 0.5:
                self.cancelling[bodies[0]] = (
                    outcome.first_id,
                    delays.due_time(delays.AFTER, delays_ms[0], outcome.received_ms),
                )
                self._asked_at = 0

    def _cancel_answered(self, body, result):
        if self.cancelling.pop(body, None) and not isinstance(result, Conflict):
            self.cancelled.add(body)
            self._world.totals["cancels"] += 1


class Clients:
    def __init__(self, world):
        self.sending = True
        self._world = world
        self._producers = [Producer(world, name) for name in "pq"]
        self._period_s = world.rng.choice((0.05, 0.12, 0.25))
        self._kept_bytes = world.rng.choice((None, 0, 1000, 4000))
        self._read = {PLAIN: {}, DELAYED: {}}  # by offset, the bodies that were read before a cut
        self._step()

    @property
    def finished(self):
        return not any(p.id is None or p.open or p.cancelling for p in self._producers)

    def _step(self):
        world = self._world
        for producer in self._producers:
            if leaders := world.leaders():
                producer.step(world.rng.choice(leaders), more=self.sending)
        for broker in world.leaders():
            # Unlike the real duty it does not wait for its last release, so stale ones are proposed too.
            plan = plan_release(broker.machine.schedule, world.now_ms)
            if plan.delayed_batches and len(broker.log.entries) < 8:
                broker.submit(*build_release(broker.log.segments, plan), lambda result: None)
            if self._kept_bytes is not None and self.sending and broker.leading and len(broker.log.entries) < 8:
                self._cut(broker)
        world.after(world.rng.random() * self._period_s, self._step)

    def _cut(self, broker):
        """Propose all of a cut at once, and the CUT itself when nothing is left before it."""
        machine, totals = broker.machine, self._world.totals
        log_start = machine.log_start.address
        stretches = machine.log_start.stretches(max(0, broker.log.applied.end - self._kept_bytes))
        address = next((start for start, _ in stretches), broker.log.applied.end)
        self._read_queues(broker)
        moves = [
            build_relocation(broker.log.segments, page) for page in machine.relocation.pages(log_start, address) if page
        ]

        def finish(result):
            if not isinstance(result, Error) and not any(machine.queues.heads(address)):
                require(not any(machine.relocation.pages(log_start, address)), "moved", "something owed is still there")
                broker.proposer.add(TruncateLog(address), b"", lambda result: None)
                totals["cuts"] += 1

        for command, blob in moves:
            broker.proposer.add(command, blob, lambda result: None)
            totals["moved runs"] += len(command.rows)
        broker.submit(TrimQueues(address), b"", finish)

    def _read_queues(self, broker):
        for queue, read in self._read.items():
            batches = list(broker.machine.queues.batches(TOPIC_ID, queue, 0))
            payloads = read_extents(broker.log.segments, [batch.extent for batch in batches])
            for batch, payload in zip(batches, payloads, strict=True):
                for offset, body in enumerate(unpack_bodies(payload, batch.columns_bytes), batch.offset):
                    require(read.setdefault(offset, body) == body, "offsets never go back", offset)

    def audit(self, broker):
        """Read a broker's queues as a consumer would, and compare them with the receipts."""
        self._read_queues(broker)
        plain, released = self._read[PLAIN], Counter(self._read[DELAYED].values())
        expected, due = {}, Counter()
        for producer in self._producers:
            offsets = []
            for sequence, (bodies, delays_ms) in producer.sent.items():
                if delays_ms:
                    due.update(body for body in bodies if body not in producer.cancelled)
                else:
                    offsets.append(producer.acknowledged[sequence].offset)
                    expected.update(enumerate(bodies, offsets[-1]))
            require(offsets == sorted(set(offsets)), "stored in order", producer.name)
        require(plain == expected, "stored once", "the queue differs from the receipts")
        require(released == due, "released once", f"extra {released - due}, missing {due - released}")
        self._world.totals["released messages"] += released.total()
