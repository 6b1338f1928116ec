"""A producer that debits an account and sends the credit in a transaction. It dies at the worst moments."""

import random
from contextlib import AsyncExitStack
from itertools import count

import trio

from faultsuite.children.child import die, run_child, until_dismissed
from faultsuite.children.ledger import Ledger, amount_of
from faultsuite.history import OK
from faultsuite.values import body_of, key_options, value_of
from mqcluster import Decision
from mqcluster.protocol.util.tasks import background

DEATHS = ("before-local-commit", "after-local-commit", "while-deciding")
_TASKS = 3
_PAUSE_S = 0.25
# The longest outlasts the brokers' transaction timeout, so that a check races the local transaction.
_WORK_S = (0, 0, 0, 0.05, 0.15, 0.7)


class Teller:
    """Makes transfers, and answers the back-checks on them from its ledger."""

    def __init__(self, client, journal, topic, ledger):
        self._client = client
        self._journal = journal
        self._topic = topic
        self._ledger = ledger

    def check(self, message):
        if random.random() < 0.2:
            return Decision.UNKNOWN
        value = value_of(message.body)
        made = self._ledger.claim(message.id, value, None)
        self._journal.begin("commit" if made else "rollback", value, id=message.id, checker=True)
        return Decision.COMMIT if made else Decision.ROLLBACK

    async def transfer(self, value, death, timeout_s):
        keys = key_options(value)
        transaction = self._client.transaction(
            self._topic, body_of(value), producer_group=self._topic, timeout=timeout_s, **keys
        )
        async with AsyncExitStack() as stack:
            with self._journal.attempt("send", value, **keys) as op:
                await stack.enter_async_context(transaction)
            if op.outcome != OK:
                return
            transaction.defer()  # each decision below is recorded, so leaving the block must make none
            await trio.sleep(random.choice(_WORK_S))
            self._die_if(death, "before-local-commit", value)
            made = self._ledger.claim(transaction.id, value, -amount_of(value) if random.random() < 0.8 else None)
            self._die_if(death, "after-local-commit", value)
            kinds = ["commit" if made else "rollback"]
            if not amount_of(value):
                kinds = random.sample(["commit", "rollback"], random.randint(1, 2))
            async with trio.open_nursery() as nursery:
                for kind in kinds if death or random.random() < 0.9 else ():
                    nursery.start_soon(self._decide, transaction, kind, value)
                await trio.sleep(random.uniform(0, 0.003))
                self._die_if(death, "while-deciding", value)

    async def _decide(self, transaction, kind, value):
        with self._journal.attempt(kind, value, id=transaction.id):
            await getattr(transaction, kind)()

    def _die_if(self, death, moment, value):
        if death == moment:
            self._journal.finish(self._journal.begin(f"die {moment}", value))
            die()


async def work(client, journal, *, topic, debits, transfers, death, timeouts_s):
    """Answer checks, and make `transfers`, dying in the last."""
    teller = Teller(client, journal, topic, Ledger(debits))
    numbers = count(1)

    async def make_transfers():
        while (number := next(numbers)) <= transfers:
            fate = death if number == transfers else None
            await teller.transfer(f"{journal.process}-{number}", fate, random.choice(timeouts_s))
            await trio.sleep(random.uniform(0, 2 * _PAUSE_S))

    async with background() as nursery:
        nursery.start_soon(client.answer_checks, topic, teller.check)
        for _ in range(_TASKS):
            nursery.start_soon(make_transfers)
        await until_dismissed()


if __name__ == "__main__":
    run_child(work)
