"""A member of a consumer group, which records what it is handed and how it settles it."""

import random
import time
from functools import partial
from itertools import count
from weakref import WeakKeyDictionary

import trio

import mqcluster
from faultsuite.children.child import die, run_child, until_dismissed
from faultsuite.values import from_message, pick, value_of
from mqcluster.client.consumer import options as reading
from mqcluster.client.consumer.in_flight import batch_of
from mqcluster.protocol.util.tasks import background

_WORK_S = 0.03
# One message in this many kills every worker that gets its first attempt, until it is blamed.
_POISON_ODDS = 250


class Steps(trio.abc.Instrument):
    """A process may be paused between getting a message and recording it. Both are in one step of its task."""

    began = None

    def before_task_step(self, task):
        self.began = time.monotonic()


class Worker:
    """Handles a member's messages, and journals each delivery and how it was settled."""

    def __init__(self, journal, failures):
        self._journal = journal
        self._failures = failures
        self._lease_numbers = WeakKeyDictionary()  # by batch
        self._numbers = count()
        self._steps = Steps()
        trio.lowlevel.add_instrument(self._steps)

    def _record(self, kind, message, start=None):
        batch = batch_of(message)
        self._lease_numbers.setdefault(batch, next(self._numbers))
        placed = from_message(message)
        details = {"attempt": message.attempt, "position": message.position, "lease": self._lease_numbers[batch]}
        details |= {"killer": batch.has_killed(message.position), "in_place": message.position in batch.in_place}
        return self._journal.begin(kind, placed.value, placed=[placed], start=start, **details)

    def _handed(self, message):
        self._journal.finish(self._record("deliver", message, self._steps.began))

    def _settling(self, message):
        value = value_of(message.body)
        if message.attempt == 1 and any(self._failures) and not pick(f"{value} kills", range(_POISON_ODDS)):
            die()
        fails = message.attempt <= pick(value, self._failures)
        return self._record("retry" if fails else "ack", message)

    async def handle(self, message):
        """A handler never learns whether its outcome has committed."""
        self._handed(message)
        await trio.sleep(random.uniform(0, _WORK_S))
        if self._settling(message).kind == "retry":
            raise RuntimeError("failed on purpose")

    async def work_through(self, subscription):
        while True:
            messages = await subscription.receive()
            for message in messages:
                self._handed(message)
            with trio.CancelScope(shield=True):
                await trio.sleep(random.uniform(0, _WORK_S) * min(len(messages), 4))
                random.shuffle(messages)
                cut = random.randint(1, 2 * len(messages))
                for part in filter(None, (messages[:cut], messages[cut:])):
                    await self._settle(subscription, part)

    async def _settle(self, subscription, messages):
        ops = list(map(self._settling, messages))
        doubt = None
        for op, message in zip(ops, messages, strict=True):
            message.retry() if op.kind == "retry" else message.ack()
        try:
            await subscription.commit()
        except (mqcluster.Conflict, mqcluster.UnknownOutcome) as error:
            doubt = mqcluster.UnknownOutcome(str(error))  # a conflict does not say which were refused
        for op in ops:
            self._journal.finish(op, doubt)


async def work(client, journal, *, topic, failures, with_handler, **options):
    reading.new_client_name = lambda: journal.process
    worker = Worker(journal, failures)
    if with_handler:
        await _until_dismissed(partial(client.consume, topic, worker.handle, group=topic, concurrency=4, **options))
    else:
        async with client.subscribe(topic, group=topic, **options) as subscription:
            await _until_dismissed(worker.work_through, subscription)


async def _until_dismissed(*task):
    async with background() as nursery:
        nursery.start_soon(*task)
        await until_dismissed()


if __name__ == "__main__":
    run_child(work)
