"""Recurring messages, which an operator keeps adding again with new bodies."""

from contextlib import suppress
from functools import partial

import trio

import mqcluster
from faultsuite.breakages.recurring import RECURRING_BREAKAGES
from faultsuite.checkers import queues, recurring
from faultsuite.values import body_of, due_ms_of
from faultsuite.workloads.messages import TopicWorkload

_INTERVALS_MS = {"quick": 100, "odd": 170, "slow": 1000}


class RecurringWorkload(TopicWorkload):
    """Each message's value is its schedule's name and a number."""

    name = "recurring"
    checkers = (recurring.each_time_once, recurring.early, recurring.outdated, queues.offset_gaps)
    breakages = RECURRING_BREAKAGES
    resizable = False
    warm_up_operations = 10

    async def run(self, clients):
        readers = [(0.5, self.read, client) for client in clients]
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_adding, clients, nursery)
            for reader in readers:
                nursery.start_soon(self.repeat, *reader)

    async def _keep_adding(self, clients, nursery):
        while not self.stopping:
            for schedule in _INTERVALS_MS:
                await self._add(self.rng.choice(clients), schedule)
                await trio.sleep(self.rng.uniform(0, 0.3))
        nursery.cancel_scope.cancel()

    async def _add(self, client, schedule):
        value = self.unique(schedule)
        every_ms = _INTERVALS_MS[schedule]
        with self.history.attempt(self.name, "operator", "add", [value], schedule=schedule, every_ms=every_ms) as op:
            info = await client.admin.add_schedule(schedule, self.name, body_of(value), every=every_ms / 1000)
            op.details["next_ms"] = due_ms_of(info.next_at)

    async def finish(self):
        """Each schedule must catch up with the moment at which the faults were over. Then it is removed."""
        end = self.history.begin(self.name, "suite", "healed")
        end.finish()
        await self.cluster.retry("the schedules to catch up", partial(self._have_passed, end.start))
        for schedule in _INTERVALS_MS:
            await self.cluster.retry(f"the removal of {schedule}", partial(self._remove, schedule))
        await super().finish()

    async def _have_passed(self, time_s):
        return all(info.next_at.timestamp() > time_s for info in await self.cluster.client.admin.schedules())

    async def _remove(self, schedule):
        with suppress(mqcluster.NotFound):
            await self.cluster.client.admin.remove_schedule(schedule)
        return True
