"""Sending and reading on one topic, with every call recorded."""

from contextlib import suppress
from functools import partial

import trio

import mqcluster
from faultsuite.checkers.lookups import keys_of
from faultsuite.checkers.queues import sends
from faultsuite.history import OK
from faultsuite.values import body_of, from_message, from_receipt, key_options, queue_name
from faultsuite.workloads.workload import Workload

_NEARBY_OPS = 500


class TopicWorkload(Workload):
    """A workload on the topic of its own name."""

    queue_count = None  # at first, if not the default
    resizable = True
    is_archived = True  # in a run with retention, which may delete its messages before a final read

    async def prepare(self):
        self.cluster.resizable += [self.name] * self.resizable
        await self.cluster.client.admin.create_topic(self.name, self.queue_count)
        self._archived = set()

    async def make_known(self, group, tags=None, where=None, **_):
        """Retention keeps nothing for a group that it has not heard of, and a first member takes a while to join."""
        if self.cluster.truncates_log:
            await self.cluster.client.admin.update_group(
                group, topic=self.name, tags=None if where else tags or "*", where=where
            )

    async def open_transactions(self, client):
        return [info for info in await client.admin.transactions() if info.message.topic == self.name]

    def describe(self, options):
        """Return what the checkers need to know of a send's options."""
        return options

    async def send(self, client, process, count=1, **options):
        """Make an awaited send: of one message, or of a batch."""
        values = [self.unique(self.name) for _ in range(count)]
        keys = key_options(values[0])
        with self.history.attempt(self.name, process, "send", values, **self.describe(options), **keys) as op:
            bodies = list(map(body_of, values))
            timeout = self.some_timeout_s()
            if count == 1:
                receipts = [await client.send(self.name, bodies[0], timeout=timeout, **options, **keys)]
            else:
                receipts = await client.send_batch(self.name, bodies, timeout=timeout, **options, **keys)
            op.placed = list(map(from_receipt, values, receipts))
        return op

    async def pipeline(self, client, pause_s, make_burst):
        """Run one producer for a few bursts, or until it fails. `make_burst` gives each message's options."""
        process = self.unique("producer")
        with suppress(mqcluster.Refused, mqcluster.UnknownOutcome):  # each message's own outcome is recorded
            async with client.producer(timeout=self.some_timeout_s()) as producer:
                for _ in range(30):
                    for options in make_burst():
                        await self._put(producer, process, options)
                    if self.stopping:
                        return
                    await trio.sleep(self.rng.uniform(0, 2 * pause_s))

    async def _put(self, producer, process, options):
        value = self.unique(self.name)
        keys = key_options(value)
        op = self.history.begin(self.name, process, "put", [value], **self.describe(options), **keys)
        try:
            await producer.put(self.name, body_of(value), on_done=partial(self.put_done, op), **options, **keys)
        except mqcluster.Refused as refusal:
            op.finish(refusal)
            raise

    def put_done(self, op, pending):
        op.finish(pending.error)
        if op.outcome == OK:
            op.placed = [from_receipt(op.values[0], pending.result())]

    async def read(self, client, *, kind="read", replies=float("inf"), **options):
        """Follow the topic with one subscription, and return whether that ended without an error."""
        process = self.unique("reader")
        try:
            async with client.subscribe(self.name, **options) as subscription:
                while replies > 0 and (messages := await subscription.receive()):
                    replies -= 1
                    start = str(options.get("start", "earliest"))
                    op = self.history.begin(self.name, process, kind, start=start, may_skip=self.cluster.truncates_log)
                    op.placed = list(map(from_message, messages))
                    op.finish()
        except mqcluster.Refused as refusal:
            self.history.begin(self.name, process, kind).finish(refusal)
            return False
        return True

    async def look_up(self, client, kind, asked):
        """Make a `find` of a key or a `show` of an id, and return whether it was answered."""
        with self.history.attempt(self.name, "finder", kind, asked=asked) as op:
            traces = []
            if kind == "find":
                traces = await client.admin.find_messages(self.name, asked)
            else:
                with suppress(mqcluster.NotFound):
                    traces = [await client.admin.show_message(asked)]
            if self.cluster.truncates_log:
                op.details["kept_from"] = _by_queue(await client.admin.topic(self.name), "start_offsets")
            op.details["may_be_compacted"] = self.cluster.has_been_full
            op.placed = [from_message(trace.message) for trace in traces]
            op.details["states"] = [trace.state for trace in traces]
        return op.outcome == OK

    async def _look_up_some(self, clients):
        """Ask for one of the latest sends, or for any. A shard key has many messages, and so several pages."""
        end = self.rng.choice([len(self.history.ops), self.rng.randint(0, len(self.history.ops))])
        if sent := [op for op in sends(self.history.ops[max(0, end - _NEARBY_OPS) : end]) if op.workload == self.name]:
            send = self.rng.choice(sent)
            keys = keys_of(send) if self.rng.random() < 0.1 else send.details.get("keys", ())
            if questions := [*(("find", key) for key in keys), *(("show", receipt.id) for receipt in send.placed[-1:])]:
                await self.look_up(self.rng.choice(clients), *self.rng.choice(questions))

    async def run_with_readers(self, clients, readers, writers):
        """Run the writers to their end. Readers and look-ups have nothing in doubt, so they are then cancelled."""
        async with trio.open_nursery() as reading:
            for reader in [*readers, (0.25, self._look_up_some, clients)]:
                reading.start_soon(self.repeat, *reader)
            async with trio.open_nursery() as writing:
                for writer in writers:
                    writing.start_soon(self.repeat, *writer)
            reading.cancel_scope.cancel()

    async def archive(self, task_status):
        """A group reads the topic instead of the final read. So retention must keep what that has yet to consume."""
        if not self.is_archived:
            task_status.started()
            return
        await self.make_known(f"{self.name}-archive")
        task_status.started()
        while True:
            with suppress(mqcluster.Unavailable, mqcluster.UnknownOutcome):
                await self._archive()

    async def _archive(self, **options):
        async with self.cluster.client.subscribe(self.name, group=f"{self.name}-archive", **options) as subscription:
            while messages := await subscription.receive():
                # A message that comes again is an ordinary read, which must agree with the first.
                first, again = (self.history.begin(self.name, "archive", kind) for kind in ("final-read", "read"))
                again.details["repeats"] = True
                for message in messages:
                    placed = from_message(message)
                    (again if (placed.queue, placed.offset) in self._archived else first).placed.append(placed)
                    self._archived.add((placed.queue, placed.offset))
                    message.ack()
                first.finish(), again.finish()
        return True

    async def finish(self):
        client = self.cluster.client
        topic = await self.cluster.retry("the topic's ends", partial(client.admin.topic, self.name))
        was_archived = self.cluster.truncates_log and self.is_archived
        read = self._archive if was_archived else partial(self.read, client, kind="final-read")
        await self.cluster.retry("the final read", partial(read, idle=0.2))
        self.history.begin(self.name, "suite", "end", offsets=_by_queue(topic, "end_offsets")).finish()
        for key in sorted({key for op in sends(self.history.of(self.name)) for key in op.details.get("keys", ())}):
            await self.cluster.retry(f"a look-up of {key}", partial(self.look_up, client, "find", key))


def _by_queue(topic, field):
    return {queue_name(s.broker_group, q): offset for s in topic.shares for q, offset in enumerate(getattr(s, field))}
