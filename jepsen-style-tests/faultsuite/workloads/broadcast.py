"""Broadcast members that come and go, each of which must get every message."""

from contextlib import suppress
from functools import partial

import mqcluster
from faultsuite.breakages.groups import BROADCAST_BREAKAGES
from faultsuite.checkers import broadcast, queues
from faultsuite.checkers.lookups import LOOK_UP_CHECKERS
from faultsuite.values import from_message
from faultsuite.workloads.messages import TopicWorkload

_MOST_RECEIVES_PER_LIFE = 20
_IDLE_S = 0.5


class BroadcastWorkload(TopicWorkload):
    """The group has its topic's name. A member ends some of its lives with messages in hand."""

    name = "broadcast"
    checkers = (*queues.QUEUE_CHECKERS, broadcast.missed, broadcast.redelivered, *LOOK_UP_CHECKERS)
    breakages = BROADCAST_BREAKAGES
    warm_up_operations = 30

    async def prepare(self):
        await super().prepare()
        await self._catch_up()  # retention keeps nothing for a member that it has not heard of

    async def run(self, clients):
        members = [(0.3, self._live_once, *pair) for pair in zip(clients, broadcast.MEMBERS, strict=True)]
        await self.run_with_readers(clients, members, [(0.15, self._send_some, clients[0])])

    async def _send_some(self, client):
        await self.send(client, "sender", self.rng.choice([1, 1, 4]))

    async def _live_once(self, client, member):
        with suppress(mqcluster.Unavailable, mqcluster.UnknownOutcome):
            async with client.subscribe(self.name, group=self.name, broadcast=member) as subscription:
                for _ in range(self.rng.randint(1, _MOST_RECEIVES_PER_LIFE)):
                    await self._handle(subscription, member, await self._receive(subscription, member))
                if self.rng.random() < 0.5:
                    await self._receive(subscription, member)

    async def _receive(self, subscription, member):
        op = self.history.begin(self.name, member, "deliver")
        messages = await subscription.receive()
        op.placed = list(map(from_message, messages))
        op.finish()
        return messages

    async def _handle(self, subscription, member, messages):
        with self.history.attempt(self.name, member, "commit", [from_message(each).value for each in messages]):
            for message in messages:
                message.ack()
            try:
                await subscription.commit()
            except mqcluster.Conflict as conflict:  # it does not say which were refused
                raise mqcluster.UnknownOutcome(str(conflict)) from None

    async def _catch_up(self):
        for member in broadcast.MEMBERS:
            await self.cluster.retry(f"{member} to have no lag", partial(self._read_to_the_end, member))

    async def _read_to_the_end(self, member):
        client = self.cluster.client
        async with client.subscribe(self.name, group=self.name, broadcast=member, idle=_IDLE_S) as subscription:
            while messages := await self._receive(subscription, member):
                await self._handle(subscription, member, messages)
        return not any(each.lag for each in (await client.admin.group(self.name)).feeds if each.broadcast == member)

    async def finish(self):
        await self._catch_up()
        await super().finish()
