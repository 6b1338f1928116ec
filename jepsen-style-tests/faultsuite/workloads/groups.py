"""Consumer groups whose members are child processes: plain, with retries, and ordered."""

import math
import time
from contextlib import suppress
from typing import ClassVar

import mqcluster
from faultsuite.breakages.groups import GROUP_BREAKAGES, ORDERED_BREAKAGES, RETRY_BREAKAGES
from faultsuite.checkers import groups, queues, sharing
from faultsuite.checkers.lookups import LOOK_UP_CHECKERS
from faultsuite.children.crew import Crew
from faultsuite.history import OK, Op
from faultsuite.nemeses.clients import depose_under_holder, outlast_lease, pause_clients
from faultsuite.values import from_message
from faultsuite.workloads.messages import TopicWorkload

_MIXED_TAGS = (*groups.WANTED_TAGS, "ab")
_SHARD_KEYS = "abcdefghijkl"
_PREFETCH = 48
_HORIZON_S = 10
# Members keep dying, so they are slow. In a long run an unbounded backlog would outlast the wait at its end.
_MOST_LAG = 250
_LEASES_S = (1, 300)  # for how long a silent member keeps its messages
_MOST_WRITTEN_QUEUES = 4
# Under these faults a live member keeps its leases. Any other may break its connection, or leave it unheard.
_KEEP_LEASES = ("kill-leader", "kill-minority", "kill-all", "kill-name-servers", "depose-under-holder", "pause-clients")
_RECONNECT_S = 2


class GroupWorkload(TopicWorkload):
    """The group has its topic's name."""

    name = "group"
    checkers = (
        queues.lost,
        queues.duplicated,
        groups.skipped,
        groups.unwanted,
        groups.redelivered,
        sharing.one_holder,
        groups.retried_once,
        groups.retried_early,
        groups.dead_letters,
        *LOOK_UP_CHECKERS,
    )
    breakages = GROUP_BREAKAGES
    nemeses = (pause_clients, outlast_lease, depose_under_holder)
    has_leases = True
    tags = groups.WANTED_TAGS
    reading: ClassVar = {}
    failures = (0,)  # how many of a message's attempts fail: one of these

    async def prepare(self):
        await super().prepare()
        admin = self.cluster.client.admin
        self._members = 0
        self._lag = 0
        await admin.update_group(self.name, max_retries=groups.MAX_RETRIES, retry_delays=groups.RETRY_DELAYS_S)
        await self.make_known(self.name, **self.reading)

    async def run(self, clients):
        crew = Crew(self, "faultsuite.children.consumer", self._member_options)
        async with crew.working():
            await self.run_with_readers(clients, [(0.5, self._note_lag)], self._writers(clients))
            await self.cluster.retry(f"the members of {self.name} to catch up", self._has_caught_up)
        # New members get whatever the brokers still think is owed.
        if not await self._is_drained():
            async with crew.working():
                await self.cluster.retry(f"{self.name} to have no lag", self._is_drained)

    def _writers(self, clients):
        return [(0.4, self._send_some, clients[0]), (0.05, self.pipeline, clients[1], 0.3, self._burst)]

    def _member_options(self):
        self._members += 1
        options = {"topic": self.name, "failures": self.failures, "with_handler": self._members % 4 == 0}
        return options | {"prefetch": _PREFETCH, "lease": self.rng.choice(_LEASES_S)} | self.reading

    def _attributes(self):
        return {"tag": self.rng.choice(self.tags), "shard_key": self.rng.choice(_SHARD_KEYS)}

    def _burst(self):
        return [self._attributes() for _ in range(self.rng.randint(1, 6) * (self._lag < _MOST_LAG))]

    async def _send_some(self, client):
        if self._lag < _MOST_LAG:
            await self.send(client, "sender", self.rng.choice([1, 1, 4]), **self._attributes())

    async def _note_lag(self):
        with suppress(mqcluster.Unavailable):
            self._lag = (await self.cluster.client.admin.group(self.name)).lag

    async def _subscription_info(self):
        (subscription,) = (await self.cluster.client.admin.group(self.name)).feeds or [None]
        return subscription

    async def _has_caught_up(self):
        ops = self.history.of(self.name)
        sent = [op for op in queues.sends(ops) if op.outcome == OK and op.details["tag"] in groups.WANTED_TAGS]
        finished = {op.values[0] for op in ops if groups.is_final(op)}
        return all(finished.issuperset(op.values) for op in sent) or await self._is_drained()

    async def _is_drained(self):
        subscription = await self._subscription_info()
        return subscription is not None and subscription.lag == await self._not_due(subscription)

    async def _not_due(self, subscription):
        """Count the retries that a wrong clock may have put off until long after the run, as it can any timer."""
        exact, *_ = await self.cluster.client.admin.schedule_status()
        is_far = (exact.next_due_ms or math.inf) > (time.time() + _HORIZON_S) * 1000
        return min(subscription.retrying, exact.waiting) if is_far else 0

    async def finish(self):
        self._note_cut_offs()
        await self.cluster.retry("the dead letters", self._audit)
        await super().finish()

    def _note_cut_offs(self):
        for fault in self.history.faults:
            if fault.kind not in _KEEP_LEASES:
                end = (fault.recovered or time.time()) + _RECONNECT_S
                self.history.ops.append(Op(self.name, "suite", "cut-off", start=fault.start, end=end, outcome=OK))

    async def _audit(self):
        subscription = await self._subscription_info()
        not_due = await self._not_due(subscription) if subscription else 0
        for letter in await self.cluster.client.admin.dead_letters(self.name):
            placed = from_message(letter.message)
            killer = "worker died" in letter.error
            details = {"attempt": letter.message.attempt, "killer": killer}
            op = self.history.begin(self.name, "suite", "dead-letter", [placed.value], **details)
            op.placed = [placed]
            op.finish()
        self.history.begin(self.name, "suite", "audit", not_due=not_due).finish()
        return True


class RetryWorkload(GroupWorkload):
    """A consumer group whose members fail some messages, which are then retried."""

    name = "retry"
    breakages = RETRY_BREAKAGES
    tags = _MIXED_TAGS
    reading: ClassVar = {"where": f"TAGS IN {groups.WANTED_TAGS}"}
    failures = (0, 0, 1, 1, 2, groups.LAST_ATTEMPT)


class OrderedWorkload(GroupWorkload):
    """A consumer group whose members handle each key in order, while its keys move between queues."""

    name = "ordered"
    checkers = (*GroupWorkload.checkers, sharing.key_stored_in_order, sharing.key_order, sharing.one_key_holder)
    breakages = ORDERED_BREAKAGES
    queue_count = 1  # fewer than its members
    resizable = False  # among several broker groups, that would move a key from one to another
    tags = _MIXED_TAGS
    reading: ClassVar = {"tags": " || ".join(groups.WANTED_TAGS), "ordered": True}
    failures = (*[0] * 8, 1, 2, groups.LAST_ATTEMPT)

    def _writers(self, clients):
        resizers = [(0.4, self._change_write_count)] if len(self.cluster.groups) == 1 else []
        return [*super()._writers(clients), *resizers]

    async def _change_write_count(self):
        count = self.rng.randint(1, _MOST_WRITTEN_QUEUES)
        with self.history.attempt(self.name, "operator", "resize", write_queues=count):
            await self.cluster.client.admin.update_topic(self.name, write_queues=count)
