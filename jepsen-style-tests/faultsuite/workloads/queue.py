"""Plain messages: awaited sends, batches, pipelined producers with shard keys, repeated keys, and readers."""

import time
from collections import deque
from datetime import UTC, datetime

from faultsuite.breakages.core import CORE_BREAKAGES
from faultsuite.checkers import queues
from faultsuite.checkers.lookups import LOOK_UP_CHECKERS
from faultsuite.workloads.messages import TopicWorkload

_SHARD_KEYS = "abcdefg"


class QueueWorkload(TopicWorkload):
    """Sends plain messages in each way that the library has, and reads them back."""

    name = "queue"
    checkers = (*queues.QUEUE_CHECKERS, *LOOK_UP_CHECKERS)
    breakages = CORE_BREAKAGES
    resizable = False  # shard keys and deduplication keys would move

    async def run(self, clients):
        self._recent_keys = deque(maxlen=20)
        self._began = time.time()
        readers = [(1.5, self._read_old, clients[0])]
        writers = []
        for number, client in enumerate(clients):
            readers.append((0.5, self.read, client))
            writers += [
                (0.04, self.send, client, f"sender-{number}"),
                (0.15, self._send_batch, client, f"batcher-{number}"),
                (0.1, self._send_with_key, client, f"repeater-{number}"),
                (0.05, self.pipeline, client, 0.1, self._burst),
            ]
        await self.run_with_readers(clients, readers, writers)

    async def _send_batch(self, client, process):
        await self.send(client, process, self.rng.randint(2, 10))

    async def _send_with_key(self, client, process):
        if not self._recent_keys or self.rng.random() < 0.5:
            self._recent_keys.append(self.unique("key"))
        await self.send(client, process, dedup_key=self.rng.choice(self._recent_keys))

    def _burst(self):
        return [{"shard_key": self.rng.choice(_SHARD_KEYS)} for _ in range(self.rng.randint(1, 8))]

    async def _read_old(self, client):
        """Read from some earlier time, where damage to cold files would show."""
        start = datetime.fromtimestamp(self.rng.uniform(self._began, time.time()), UTC)
        await self.read(client, start=start, replies=1, queues=[self.rng.randrange(4)])
