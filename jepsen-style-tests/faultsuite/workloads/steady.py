"""A sender, a reader and a group's member that never give up, each with connections of its own.

The other workloads' calls time out and their children are replaced, which would hide a client that is stuck.
"""

from faultsuite.breakages.stalls import STALL_BREAKAGES
from faultsuite.checkers import queues, stalls
from faultsuite.checkers.lookups import LOOK_UP_CHECKERS
from faultsuite.cluster import CLIENTS
from faultsuite.nemeses.stalls import stall_links
from faultsuite.values import from_message
from faultsuite.workloads.messages import TopicWorkload

_PAUSE_S = 0.2


class SteadyWorkload(TopicWorkload):
    """The suite's own client sends too, so that the consumers' pauses do not include the sender's."""

    name = "steady"
    checkers = (*queues.QUEUE_CHECKERS, stalls.stalled, *LOOK_UP_CHECKERS)
    breakages = STALL_BREAKAGES
    nemeses = (stall_links,)
    warm_up_operations = 10

    async def prepare(self):
        await super().prepare()
        await self.make_known(self.name)

    def some_timeout_s(self):
        return self.cluster.patience_s

    async def run(self, clients):
        async with (
            self.cluster.connect_as(CLIENTS[0]) as sender,
            self.cluster.connect_as(CLIENTS[0]) as reader,
            self.cluster.connect_as(CLIENTS[1]) as member,
        ):
            readers = [(_PAUSE_S, self.read, reader), (_PAUSE_S, self._consume, member)]
            writers = [
                (_PAUSE_S, self.send, sender, stalls.SENDER),
                (_PAUSE_S, self.send, self.cluster.client, "suite"),
            ]
            await self.run_with_readers([self.cluster.client], readers, writers)

    async def _consume(self, client):
        async with client.subscribe(self.name, group=self.name) as subscription:
            # One at a time, each would cost a round trip whenever the suite's own loop is slow.
            while messages := await subscription.receive():
                for message in messages:
                    op = self.history.begin(self.name, "member", "deliver")
                    op.placed = [from_message(message)]
                    op.finish()
                    message.ack()
