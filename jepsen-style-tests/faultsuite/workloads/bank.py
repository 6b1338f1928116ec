"""Transfers between two databases: tellers in child processes debit one, and a consumer credits the other."""

from contextlib import closing, suppress
from functools import partial
from itertools import cycle

import mqcluster
from faultsuite.breakages.bank import BANK_BREAKAGES
from faultsuite.checkers import bank, queues
from faultsuite.checkers.lookups import LOOK_UP_CHECKERS
from faultsuite.children.crew import Crew
from faultsuite.children.ledger import Ledger, amount_of, read_books
from faultsuite.children.teller import DEATHS
from faultsuite.history import OK
from faultsuite.nemeses.clients import pause_clients
from faultsuite.values import value_of
from faultsuite.workloads.messages import TopicWorkload
from mqcluster.protocol.util.tasks import background

_TRANSFERS_PER_LIFE = (5, 50)
_RECENT_OPS = 1000


class BankWorkload(TopicWorkload):
    """Runs the tellers and the consumer that credits their transfers."""

    name = "bank"
    checkers = (
        bank.conserved,
        bank.first_decision,
        bank.visible,
        bank.left_open,
        queues.lost,
        queues.duplicated,
        queues.phantom,
        *LOOK_UP_CHECKERS,
    )
    breakages = BANK_BREAKAGES
    nemeses = (pause_clients,)

    async def prepare(self):
        await super().prepare()
        await self.make_known(self.name)
        self._debits, self._credits = (self.cluster.folder / f"{name}.sqlite" for name in ("debits", "credits"))
        self._deaths = cycle(DEATHS)
        for path, balance in ((self._debits, bank.OPENING_BALANCE), (self._credits, 0)):
            with closing(Ledger(path)) as ledger:
                ledger.create(balance)

    async def run(self, clients):
        crew = Crew(self, "faultsuite.children.teller", self._teller_options)
        with closing(Ledger(self._credits)) as credits:
            async with background() as nursery:
                nursery.start_soon(partial(clients[0].consume, self.name, partial(_credit, credits), group=self.name))
                async with crew.working():
                    operators = [(0.15, self._race, clients[0]), (0.15, self._contradict, clients[1])]
                    await self.run_with_readers(clients, [(0.5, self.read, clients[1])], operators)
                async with crew.working():  # these only answer checks
                    await self.cluster.retry("every transaction to be decided", self._is_decided)
                await self.cluster.retry("every credit to be made", self._is_credited)

    def _teller_options(self):
        return {
            "topic": self.name,
            "debits": str(self._debits),
            "transfers": 0 if self.stopping else self.rng.randint(*_TRANSFERS_PER_LIFE),
            "death": next(self._deaths),
            "timeouts_s": [self.some_timeout_s() for _ in range(4)],
        }

    async def _race(self, client):
        """Decide open transfers of nothing, whatever their tellers are about to say."""
        with suppress(mqcluster.Unavailable):
            for info in await self.open_transactions(client):
                if not amount_of(value := value_of(info.message.body)):
                    await self._decide(client, self.rng.choice(bank.DECISIONS), value, info.id)

    async def _contradict(self, client):
        recent = [op for op in self.history.ops[-_RECENT_OPS:] if op.workload == self.name]
        if decided := [op for op in recent if op.kind in bank.DECISIONS and op.outcome == OK]:
            op = self.rng.choice(decided)
            await self._decide(client, bank.opposite(op.kind), op.values[0], op.details["id"])

    async def _decide(self, client, kind, value, transaction_id):
        decide = client.admin.commit_transaction if kind == "commit" else client.admin.rollback_transaction
        with self.history.attempt(self.name, "operator", kind, [value], id=transaction_id):
            await decide(transaction_id)

    async def _is_decided(self):
        admin = self.cluster.client.admin
        for info in (undecided := await self.open_transactions(self.cluster.client)):
            if info.state == "parked":
                await admin.resume_transaction(info.id)
        return not undecided

    async def _is_credited(self):
        return not (await self.cluster.client.admin.group(self.name)).lag

    async def finish(self):
        await self.cluster.retry("the open transactions", self._audit)
        await super().finish()

    async def _audit(self):
        still_open = [value_of(info.message.body) for info in await self.open_transactions(self.cluster.client)]
        self.history.begin(
            self.name, "suite", "audit", open=still_open, **read_books(self._debits, self._credits)
        ).finish()
        return True


def _credit(ledger, message):
    value = value_of(message.body)
    ledger.claim(message.id, value, amount_of(value))
