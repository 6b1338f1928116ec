"""The bank's transfers again, through an outbox and an inbox. Each child debits, relays and credits."""

from contextlib import closing
from itertools import cycle

import sqlalchemy as sa
import trio

from faultsuite.checkers import bank
from faultsuite.children.clerk import DEATHS, INBOX, OUTBOX, open_database
from faultsuite.children.crew import Crew
from faultsuite.children.ledger import Ledger, read_books
from faultsuite.nemeses.clients import pause_clients
from faultsuite.workloads.messages import TopicWorkload

_TRANSFERS_PER_LIFE = (10, 60)


class OutboxWorkload(TopicWorkload):
    """Runs the clerks, whose transfers go through an outbox and an inbox."""

    name = "outbox"
    checkers = (bank.conserved,)
    nemeses = (pause_clients,)

    async def prepare(self):
        await super().prepare()
        # Clerks die at random, which must not make a dead letter of the message in hand.
        await self.cluster.client.admin.update_group(self.name, max_retries=1000, retry_delays=[0])
        await self.make_known(self.name)
        self._paths = {name: str(self.cluster.folder / f"outbox-{name}.sqlite") for name in ("debits", "credits")}
        self._deaths = cycle(DEATHS)
        for path, balance, box in zip(self._paths.values(), (bank.OPENING_BALANCE, 0), (OUTBOX, INBOX), strict=True):
            with closing(Ledger(path)) as ledger:
                ledger.create(balance)
            box.create(open_database(path))

    async def run(self, clients):
        crew = Crew(self, "faultsuite.children.clerk", self._clerk_options)
        async with crew.working():
            await self.repeat(0.1, trio.lowlevel.checkpoint)
        async with crew.working():  # these only relay and credit
            await self.cluster.retry("every credit to be made", self._is_credited)

    def _clerk_options(self):
        transfers = 0 if self.stopping else self.rng.randint(*_TRANSFERS_PER_LIFE)
        return {"topic": self.name, **self._paths, "transfers": transfers, "death": next(self._deaths)}

    async def _is_credited(self):
        with open_database(self._paths["debits"]).connect() as connection:
            waiting = connection.scalar(sa.select(sa.func.count()).select_from(OUTBOX.table))
        group = await self.cluster.client.admin.group(self.name)
        return not waiting and group.feeds and not group.lag

    async def finish(self):
        self.history.begin(self.name, "suite", "audit", **read_books(*self._paths.values())).finish()
