"""The topics that every run with retention has besides, so that the log is thinned around messages that stay."""

from contextlib import suppress
from functools import partial
from random import Random

import mqcluster
from faultsuite.checkers import queues
from faultsuite.checkers.lookups import LOOK_UP_CHECKERS
from faultsuite.workloads.messages import TopicWorkload
from mqcluster.protocol.util.tasks import background

_BULK = Random(0).randbytes(24 * 1024)


class _KeptWorkload(TopicWorkload):
    """Sends a few messages, none of which retention may delete. So the final read must find them all."""

    checkers = (*queues.QUEUE_CHECKERS, *LOOK_UP_CHECKERS)
    resizable = False
    is_archived = False

    async def run(self, clients):
        writers = [(0.1, self.send, clients[0], "sender"), (1, self.send, clients[-1], "batcher", 100)]
        await self.run_with_readers(clients, [(1, partial(self.read, replies=1), clients[0])], writers)


class ForeverWorkload(_KeptWorkload):
    """A topic that is kept for ever."""

    name = "forever"

    async def prepare(self):
        await super().prepare()
        await self.cluster.client.admin.update_topic(self.name, retention="forever")


class AbandonedWorkload(_KeptWorkload):
    """A topic whose messages have expired, but are owed to a group that never reads. Bulk that expires lies between."""

    name = "abandoned"

    async def prepare(self):
        await super().prepare()
        await self.make_known("abandoner")
        await self.cluster.client.admin.create_topic("bulk", retention=0.1)
        # These are large enough to stay where they are, so the bulk between them leaves gaps until they expire too.
        await self.cluster.client.admin.create_topic("islands", retention=4)

    async def run(self, clients):
        async with background() as nursery:
            nursery.start_soon(self.repeat, 0.08, self._send_bulk, clients[0], "bulk")
            nursery.start_soon(self.repeat, 0.25, self._send_bulk, clients[0], "islands")
            await super().run(clients)

    async def _send_bulk(self, client, topic):
        with suppress(mqcluster.Refused, mqcluster.UnknownOutcome):
            await client.send(topic, _BULK, timeout=self.timeout_s)


MIXED_RETENTIONS = (ForeverWorkload, AbandonedWorkload)
