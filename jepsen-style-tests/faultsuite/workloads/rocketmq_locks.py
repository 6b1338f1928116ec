"""Orderly consumers that compete for the locks of a few queues, over RocketMQ's protocol."""

from functools import partial

import trio

from faultsuite.breakages.rocketmq import LOCK_BREAKAGES
from faultsuite.checkers import locks
from faultsuite.values import queue_name
from faultsuite.workloads.gateway import GatewayWorkload
from mqcluster.gateway.rocketmq.codes import RequestCode

_CONTENDERS = 2
_TRIES_PER_CONNECTION = 4


class LockWorkload(GatewayWorkload):
    """The group has its topic's name. A member has a new name each time, so a late unlock frees nobody else's lock."""

    name = "rocketmq-locks"
    checkers = (locks.two_holders,)
    breakages = LOCK_BREAKAGES
    warm_up_operations = 30

    async def run(self, clients):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.repeat, 0.25, self._note_terms)
            for _ in range(_CONTENDERS):
                nursery.start_soon(self.repeat, 0.1, self._compete)

    async def _note_terms(self):
        with self.history.attempt(self.name, "suite", "terms", terms={}) as op:
            statuses = await self.cluster.client.admin.status()
            op.details["terms"] = {status.name: status.term for status in statuses if status.leader}

    async def _compete(self):
        group = self.rng.choice(self.cluster.groups)
        member = self.unique("member")
        await self.visit(partial(self._hold_for_a_while, member), group)
        # A lock that was not given back would keep the others out for a minute.
        await self.cluster.retry("a lock to be given back", partial(self.visit, partial(self._unlock, member), group))

    async def _hold_for_a_while(self, member, remote, group):
        await self.ask(remote.join(member, self.name, self.name))
        for _ in range(_TRIES_PER_CONNECTION):
            with self.history.attempt(self.name, member, "lock", group=group, held=[]) as op:
                held = await self._call(RequestCode.LOCK_BATCH_MQ, member, remote, group)
                op.details["held"] = [queue_name(group, queue["queueId"]) for queue in held]
            await trio.sleep(self.rng.uniform(0, 0.2))

    async def _unlock(self, member, remote, group):
        with self.history.attempt(self.name, member, "unlock"):
            await self._call(RequestCode.UNLOCK_BATCH_MQ, member, remote, group)
            return True
        return False

    async def _call(self, code, member, remote, group):
        """Ask to lock one queue of two, or to unlock both. Return the queues that the member then holds."""
        numbers = [self.rng.randrange(2)] if code == RequestCode.LOCK_BATCH_MQ else range(2)
        queues = [{"topic": self.name, "brokerName": group, "queueId": number} for number in numbers]
        body = {"clientId": member, "consumerGroup": self.name, "mqSet": queues}
        return (await self.ask(remote.call(code, body=body))).json()["lockOKMQSet"]

    async def finish(self):
        await self._note_terms()
