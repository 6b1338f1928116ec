"""Delayed messages: levels, delays, exact times, pipelined batches of distinct due times, and cancels."""

import math
import time
from datetime import UTC, datetime

import trio

from faultsuite.breakages.timers import TIMER_BREAKAGES
from faultsuite.checkers import queues, timers
from faultsuite.checkers.extend import FIRST_LEVEL_MS
from faultsuite.checkers.lookups import LOOK_UP_CHECKERS
from faultsuite.history import OK
from faultsuite.workloads.messages import TopicWorkload

LEVELS_S = (FIRST_LEVEL_MS / 1000, 0.3, 1)
_LONGEST_S = 2


class TimerWorkload(TopicWorkload):
    """Sends delayed messages of each kind, and cancels some."""

    name = "timers"
    checkers = (
        timers.lost,
        queues.duplicated,
        queues.phantom,
        queues.offset_gaps,
        queues.partial,
        timers.early,
        timers.due_order,
        timers.cancelled,
        *LOOK_UP_CHECKERS,
    )
    breakages = TIMER_BREAKAGES
    finishes_first = True  # it empties the schedule, in which the groups count their retries

    async def prepare_early(self):
        await self.cluster.client.admin.set_levels(LEVELS_S)

    async def run(self, clients):
        self._clients = clients
        writers = [(0.05, self.pipeline, clients[0], 0.15, self._burst)]
        writers += [(0.08, self._schedule, client, f"sender-{number}") for number, client in enumerate(clients)]
        async with trio.open_nursery() as self._cancels:
            await self.run_with_readers(clients, [(0.5, self.read, client) for client in clients], writers)

    def _rule(self, kind):
        if kind == "delay_level":
            return {kind: self.rng.randint(1, len(LEVELS_S) + 1)}
        if kind == "delay":
            return {kind: self.rng.randint(1, _LONGEST_S * 1000) / 1000}
        # Coarse, so that messages share due times; and some are in the past.
        return {kind: datetime.fromtimestamp(round(time.time() + self.rng.uniform(-0.2, _LONGEST_S), 1), UTC)}

    def describe(self, options):
        ((kind, value),) = options.items()
        if kind == "deliver_at":
            return {"rule": kind, "not_before_ms": round(value.timestamp() * 1000)}
        delay_s = value if kind == "delay" else LEVELS_S[min(value, len(LEVELS_S)) - 1]
        return {"rule": kind, "not_before_ms": math.floor((time.time() + delay_s) * 1000)}

    def _burst(self):
        kind = self.rng.choice(["delay", "deliver_at"])
        return [self._rule(kind) for _ in range(self.rng.randint(4, 16))]

    async def _schedule(self, client, process):
        rule = self._rule(self.rng.choice(["delay_level", "delay", "deliver_at"]))
        self._maybe_cancel(await self.send(client, process, self.rng.choice([1, 1, 3]), **rule), odds=0.3)

    def put_done(self, op, pending):
        super().put_done(op, pending)
        self._maybe_cancel(op, odds=0.1)

    def _maybe_cancel(self, op, odds):
        if op.outcome == OK and self.rng.random() < odds:
            self._cancels.start_soon(self._race, self.rng.choice(op.placed))

    async def _race(self, timer):
        """Cancel within a few milliseconds of the release, mostly."""
        lead_s = self.rng.choice([0.5, 0.01, 0.003, 0]) * self.rng.uniform(-0.3, 1)
        await trio.sleep(min(max(timer.due_ms / 1000 - lead_s - time.time(), 0), _LONGEST_S))
        await self._cancel(self.rng.choice(self._clients), timer, self.some_timeout_s())

    async def _cancel(self, client, timer, timeout_s):
        with self.history.attempt(self.name, self.unique("canceller"), "cancel", [timer.value]):
            await client.cancel(timer.id, timeout=timeout_s)

    async def finish(self):
        # With one clock wrong and another unheard, a delay is counted from the later one, so as never to be
        # early. Such a timer may be due long after the run: cancelling it shows that it was still waiting.
        client = self.cluster.client
        horizon_ms = (time.time() + _LONGEST_S + 0.1) * 1000
        timers = [timer for op in self.history.of(self.name) if op.kind in queues.SENDS for timer in op.placed]
        for timer in timers:
            if timer.due_ms > horizon_ms:
                await self._cancel(client, timer, self.cluster.patience_s)
        last_ms = max((timer.due_ms for timer in timers if timer.due_ms <= horizon_ms), default=0)

        async def is_drained():
            return all((lane.next_due_ms or math.inf) > last_ms for lane in await client.admin.schedule_status())

        await self.cluster.retry("the timers that are due to be released", is_drained)
        await super().finish()
