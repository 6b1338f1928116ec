"""Transactions over RocketMQ's protocol: decided by their producers, or left to the back-check."""

from functools import partial

import trio

from faultsuite.breakages.rocketmq import GATEWAY_TRANSACTION_BREAKAGES
from faultsuite.checkers import bank, queues
from faultsuite.history import OK
from faultsuite.values import body_of, pick, value_of
from faultsuite.workloads.gateway import GatewayWorkload
from mqcluster.gateway.rocketmq.codes import RequestCode
from tests.gateway.rocketmq.remoting import records, send_fields

_STEPS_PER_CONNECTION = 8
_OUTCOMES = {"unknown": 0, "commit": 8, "rollback": 12}


def _decision_of(value):
    """Stand in for the local transaction, whose outcome any producer of the group can look up."""
    return pick(value, ("commit", "commit", "rollback"))


class GatewayTransactionWorkload(GatewayWorkload):
    """The producer group has its topic's name."""

    name = "rocketmq-transactions"
    checkers = (bank.first_decision, bank.visible, bank.left_open, queues.lost, queues.duplicated, queues.phantom)
    breakages = GATEWAY_TRANSACTION_BREAKAGES
    warm_up_operations = 30

    async def run(self, clients):
        await self.run_with_readers(clients, [(0.5, self.read, clients[0])], [(0.05, self.visit, self._produce_some)])

    async def _produce_some(self, remote, group):
        process = self.unique("producer")
        for _ in range(_STEPS_PER_CONNECTION):
            if self.stopping or await self._transact(remote, group, process) != OK:
                return
            await trio.sleep(self.rng.uniform(0, 0.2))
            await self._answer_checks(remote)

    async def _transact(self, remote, group, process):
        value = self.unique(self.name)
        queue = self.rng.randrange(self.queue_counts[group])
        fields = send_fields(self.name, {"TRAN_MSG": "true", "PGROUP": self.name}, a=self.name, e=queue)
        with self.history.attempt(self.name, process, "send", [value]) as op:
            receipt = await self.ask(remote.call(RequestCode.SEND_MESSAGE_V2, fields, body_of(value)))
        if op.outcome == OK and (ending := self.rng.choice([_decision_of(value)] * 2 + ["unknown", None])):
            end = {"commitOrRollback": _OUTCOMES[ending], "commitLogOffset": int(receipt.fields["msgId"][-16:], 16)}
            with self.history.attempt(self.name, process, ending, [value]):
                await self.ask(remote.call(RequestCode.END_TRANSACTION, end))
        return op.outcome

    async def _answer_checks(self, remote):
        """A producer is never told whether its answer took effect, so the operation stays unknown."""
        while remote.told:
            check = remote.told.pop(0)
            value = value_of(records(check.body)[0].body)
            decision = _decision_of(value)
            self.history.begin(self.name, "checker", decision, [value])
            answer = {"fromTransactionCheck": "true", "commitOrRollback": _OUTCOMES[decision]}
            await self.ask(remote.call(RequestCode.END_TRANSACTION, check.fields | answer))

    async def finish(self):
        for group in self.cluster.groups:
            await self.cluster.retry("every transaction to be decided", partial(self.visit, self._decide_all, group))
        await self.cluster.retry("the open transactions", self._audit)
        await super().finish()

    async def _decide_all(self, remote, group):
        """The back-check must get every commit. A checker's rollback may wait ten minutes, so an operator makes it."""
        client = self.cluster.client
        heartbeat = {"clientID": self.unique("producer"), "producerDataSet": [{"groupName": self.name}]}
        await self.ask(remote.call(RequestCode.HEART_BEAT, body=heartbeat))
        while undecided := [i for i in await self.open_transactions(client) if i.message.broker_group == group]:
            for info in undecided:
                if _decision_of(value := value_of(info.message.body)) == "rollback":
                    with self.history.attempt(self.name, "operator", "rollback", [value]):
                        await client.admin.rollback_transaction(info.id)
            await trio.sleep(0.1)
            await self._answer_checks(remote)
        return True

    async def _audit(self):
        still_open = [value_of(info.message.body) for info in await self.open_transactions(self.cluster.client)]
        self.history.begin(self.name, "suite", "audit", open=still_open).finish()
        return True
