"""An operator who redrives or purges all of a group's dead letters, while most of them die again."""

import trio

import mqcluster
from faultsuite.breakages.redrive import REDRIVE_BREAKAGES
from faultsuite.checkers import redrive
from faultsuite.checkers.redrive import PURGE, REDRIVE
from faultsuite.nemeses.redrive import interrupt_purge, interrupt_redrive
from faultsuite.values import body_of, value_of
from faultsuite.workloads.workload import Workload
from mqcluster.client.consumer.in_flight import batch_of
from mqcluster.protocol.groups import is_retries
from mqcluster.protocol.util.tasks import background

_FEW_LETTERS = 20
_LATECOMERS = 5
_CURE_ODDS = 0.1
_PAUSE_S = 1


class RedriveWorkload(Workload):
    """The topic and the group have the workload's name. The group has no retries, so each failure is a death.

    The operator is the first client. All else is done by the suite's own, whose links never suffer.
    """

    name = "redrive"
    checkers = (redrive.acted_once, redrive.acted_on_others, redrive.miscounted)
    breakages = REDRIVE_BREAKAGES
    nemeses = (interrupt_redrive, interrupt_purge)
    warm_up_operations = 0

    async def prepare(self):
        self.turn = trio.Lock()  # held from `stock_up` until the listing that follows a request
        # A request begins at a different moment in each broker group, so the topic keeps to one.
        self.broker_group = self.cluster.groups[-1]
        self._admin = self.cluster.client.admin
        self._listed = 0
        self._redelivery = None  # one operation holds all that has come since the latest request began
        await self._admin.create_topic(self.name, 2, broker_group=self.broker_group.name)
        await self._admin.update_group(self.name, max_retries=0, topic=self.name, tags="*")

    async def archive(self, task_status):
        """Dead letters outlive retention, and there is no final read."""
        task_status.started()

    async def run(self, clients):
        self._operator = clients[0]
        async with background() as nursery:
            nursery.start_soon(self._fail_most)
            await self.repeat(_PAUSE_S, self._operate)

    async def finish(self):
        """Each request has had its listing."""

    async def _operate(self):
        """A nemesis leaves many letters. To keep redriving those would starve the other workloads."""
        async with self.turn:
            await self.stock_up(_FEW_LETTERS)
            kind = PURGE if self._listed > 2 * _FEW_LETTERS else self.rng.choice([REDRIVE, REDRIVE, PURGE])
            await self.request(kind, self.add_latecomers)

    async def _fail_most(self):
        async with self.cluster.client.subscribe(self.name, group=self.name) as subscription:
            # One at a time, each would cost a round trip whenever the suite's own loop is slow.
            while messages := await subscription.receive():
                for message in messages:
                    is_redriven = is_retries(batch_of(message).stream)
                    if is_redriven:
                        self._note_redelivery(message)
                    if is_redriven and self.rng.random() < _CURE_ODDS:
                        message.ack()
                    else:
                        message.retry("failed on purpose")

    def _note_redelivery(self, message):
        if self._redelivery is None:
            self._redelivery = self.history.begin(self.name, "member", "redelivery", places=[])
            self._redelivery.finish()
        self._redelivery.values.append(value_of(message.body))
        self._redelivery.details["places"].append(f"{message.queue}/{message.position}")

    async def stock_up(self, count):
        """Have at least this many dead letters, and list them."""

        async def has_enough():
            if self._listed < count:
                await self._send("stock", count - self._listed)
                await self._list()
            return self._listed >= count

        await self.cluster.retry("enough dead letters", has_enough)

    async def request(self, kind, meanwhile):
        """Make one request, call `meanwhile` as soon as it has visibly begun, and list what is left."""
        answered = trio.Event()
        self._redelivery = None

        async def ask():
            with self.history.attempt(self.name, self.unique("request"), kind) as op:
                op.details["count"] = await getattr(self._operator.admin, kind)(self.name)
            answered.set()

        async def has_begun():
            return (
                self._redelivery or answered.is_set() or (await self._subscription_info()).dead_letters < self._listed
            )

        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask)
            await self.cluster.retry(f"a {kind} to begin", has_begun)
            await meanwhile()
        await self._list()

    async def add_latecomers(self):
        """Return when some new messages have died, and all that was redriven so far is settled."""
        await self._send("latecomers", _LATECOMERS)
        await self._until_settled()

    async def _send(self, kind, count):
        values = [self.unique(self.name) for _ in range(count)]
        with self.history.attempt(self.name, "suite", kind, values):
            await self.cluster.client.send_batch(self.name, map(body_of, values))

    async def _list(self):
        async def list_letters():
            values = [value_of(letter.message.body) for letter in await self._admin.dead_letters(self.name)]
            return self.history.begin(self.name, "suite", "list", values)

        await self._until_settled()
        listing = await self.cluster.retry("the dead letters", list_letters)
        listing.finish()
        self._listed = len(listing.values)

    async def _until_settled(self):
        async def is_settled():
            return (await self._subscription_info()).lag == 0

        await self.cluster.retry(f"{self.name} to have no lag", is_settled)

    async def _subscription_info(self):
        if not (subscriptions := (await self._admin.group(self.name)).feeds):
            raise mqcluster.Unavailable(f"no name server lists {self.broker_group.name}")
        return subscriptions[0]
