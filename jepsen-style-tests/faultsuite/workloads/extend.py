"""Topics that are extended to the cluster's late group, while a consumer group that starts from `latest` is stopped."""

from collections import deque
from contextlib import suppress
from functools import partial

import trio

import mqcluster
from faultsuite.breakages.extend import EXTEND_BREAKAGES
from faultsuite.checkers import extend
from faultsuite.checkers.extend import MAX_RETRIES, RETRY_DELAY_MS, WANTED_TAG
from faultsuite.history import OK
from faultsuite.values import body_of, from_message, from_receipt
from faultsuite.workloads.timers import LEVELS_S
from faultsuite.workloads.workload import Workload

_EARLY_TOPICS = 20
_QUEUES = 2
_BATCH = 3
_IDLE_S = 0.2
_PAUSE_S = 0.3
# A wrong clock can put a retry off until long after the run. This is enough for one past the limit, by the defaults.
_RETRIES_S = 8


class ExtendWorkload(Workload):
    """One topic after another is extended, written, consumed and deleted. Each has a group of its own name.

    The first ones are set up before the late group starts. When those are used up, more are set up beside it.
    """

    name = "extend"
    checkers = (extend.skipped, extend.filter_in_force, extend.retries_in_force, extend.levels_in_force)
    breakages = EXTEND_BREAKAGES
    needs_several_groups = True
    warm_up_operations = 0

    async def prepare_early(self):
        self._old = self.cluster.groups[-1].name
        self._new = self.cluster.late_group.name
        await self.cluster.client.admin.set_levels(LEVELS_S)
        self._topics = deque(self.unique(self.name) for _ in range(_EARLY_TOPICS))
        async with trio.open_nursery() as nursery:
            for topic in self._topics:
                nursery.start_soon(self._set_up, topic)

    async def archive(self, task_status):
        """Retention must keep the messages for the stopped groups, and there is no final read."""
        task_status.started()

    async def run(self, clients):
        await self.repeat(_PAUSE_S, self._take_turn, clients)

    async def finish(self):
        """Each topic has been drained in its turn."""

    async def _insist(self, what, call, *arguments, **options):
        """Repeat a call through the faults until it succeeds, as its errors tell an operator to."""

        async def attempt():
            await call(*arguments, **options)
            return True

        await self.cluster.retry(what, attempt)

    def _subscribe(self, client, topic):
        return client.subscribe(topic, group=topic, tags=WANTED_TAG, start="latest", idle=_IDLE_S)

    async def _set_up(self, topic):
        client = self.cluster.client

        async def set_up():
            await client.admin.create_topic(topic, _QUEUES, broker_group=self._old)
            await client.admin.update_group(
                topic, max_retries=MAX_RETRIES, retry_delays=[RETRY_DELAY_MS / 1000], topic=topic, tags=WANTED_TAG
            )
            async with self._subscribe(client, topic) as subscription:
                await subscription.receive()

        await self._insist(f"{topic} to be set up", set_up)

    async def _take_turn(self, clients):
        if not self._topics:
            self._topics.append(self.unique(self.name))
            await self._set_up(self._topics[0])
        topic = self._topics.popleft()
        operator, sender, consumer = (self.rng.choice(clients) for _ in range(3))
        await self.cluster.retry(f"{topic} to be extended", partial(self._extend, operator, topic))
        await self._send_each_kind(sender, topic)
        await self._show(topic)
        await self._insist(f"{topic} to be drained", self._drain, consumer, topic)
        await self._insist(f"{topic} to be deleted", self._delete, topic)

    async def _extend(self, client, topic):
        with self.history.attempt(self.name, topic, "extend") as op:
            await client.admin.update_topic(topic, _QUEUES, broker_group=self._new)
        return op.outcome == OK

    async def _send_each_kind(self, client, topic):
        """The member does not wait for the delayed messages, so they are among those that it filters out."""
        kinds = [
            {"broker_group": self._new, "tag": WANTED_TAG},
            {"broker_group": self._new, "tag": "other"},
            {"broker_group": self._new, "tag": "other", "delay_level": 1},
            {"broker_group": self._old, "tag": WANTED_TAG},
            {"tag": WANTED_TAG},
        ]
        for options in self.rng.sample(kinds, len(kinds)):
            await self._send(client, topic, **options)

    async def _send(self, client, topic, **options):
        values = [self.unique(self.name) for _ in range(_BATCH)]
        with self.history.attempt(self.name, topic, "send", values, **options) as op:
            receipts = await client.send_batch(topic, map(body_of, values), **options)
            op.placed = list(map(from_receipt, values, receipts))

    async def _show(self, topic):
        with self.history.attempt(self.name, topic, "show") as op:
            group = await self.cluster.client.admin.group(topic)
            op.details["max_retries"] = group.max_retries
            op.details["retry_delays_ms"] = list(group.retry_delays_ms)
            (info,) = group.feeds  # with the first broker group's filter, of those that know it
            op.details["filter"] = info.filter if info.queues[0].broker_group == self._new else None

    async def _drain(self, client, topic):
        async with self._subscribe(client, topic) as subscription:
            # Even a member that skipped the earlier messages gets these, and so meets the retry settings.
            await self._send(client, topic, broker_group=self._new, tag=WANTED_TAG)
            retries_until = trio.current_time() + _RETRIES_S
            while True:
                while messages := await subscription.receive():
                    for message in messages:
                        self._handle(topic, message)
                (info,) = (await client.admin.group(topic)).feeds
                if info.lag == (info.retrying if trio.current_time() > retries_until else 0):
                    break
        self.history.begin(self.name, topic, "drained").finish()

    def _handle(self, topic, message):
        """The first message of each batch fails, as long as its attempts are within the limit."""
        placed = from_message(message)
        fails = message.offset % _BATCH == 0 and message.attempt <= MAX_RETRIES + 1
        for kind in ("deliver", "retry") if fails else ("deliver",):
            op = self.history.begin(self.name, topic, kind, [placed.value], attempt=message.attempt)
            op.placed = [placed]
            op.finish()
        if fails:
            message.retry("failed on purpose")
        else:
            message.ack()

    async def _delete(self, topic):
        """Its last messages would hold the log for the rest of the run."""
        with suppress(mqcluster.NotFound):
            await self.cluster.client.admin.delete_topic(topic)
