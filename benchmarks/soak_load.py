"""The soak's load. Whatever it leaves waiting, it takes away in time, so that what is owed stays level."""

from collections import deque
from functools import partial
from itertools import count

import trio

import mqcluster

_BULK = [bytes(16_000)] * 25
_LONG_TIMERS = 30  # each waits for as many seconds, through several truncations of the log
_KINDS = (
    *("MB sent", "messages handled", "retries", "dead letters", "timers released", "long timers cancelled"),
    *("commits", "checks", "repeats refused", "passing topics and clients"),
)


class Load:
    """Sends plain, delayed and transactional messages without end, and consumes them."""

    def __init__(self, client, servers):
        self.counts = dict.fromkeys(_KINDS, 0)
        self.remembered = 0  # things that the brokers keep in mind for an hour
        self._client = client
        self._servers = servers
        self._long_timers = deque()
        self._numbers = count()

    async def run(self, task_status):
        client = self._client
        for topic in ("bulk", "orders"):
            await client.admin.create_topic(topic)
        await client.admin.update_group("billing", max_retries=1, retry_delays=[0.5])
        await client.admin.update_group("idle", topic="orders", tags="never")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(client.consume, "orders", self._handle, group="billing"))
            nursery.start_soon(client.answer_checks, "shop", self._check)
            for pause_s, step in (
                (0.25, self._send_bulk),
                (0.2, self._send_order),
                (1, self._send_timers),
                (1, self._transact),
                (2, self._come_and_go),
                (30, self._purge),
            ):
                nursery.start_soon(self._repeat, pause_s, step)
            task_status.started()

    async def _repeat(self, pause_s, step):
        while True:
            await trio.sleep(pause_s)
            await step(next(self._numbers))

    async def _handle(self, message):
        self.counts["messages handled"] += 1
        self.counts["timers released"] += message.body == b"timer"
        self.counts["retries"] += message.attempt > 1
        if message.body == b"dead" or (message.body == b"flaky" and message.attempt == 1):
            message.retry()

    async def _check(self, message):
        self.counts["checks"] += 1
        return mqcluster.Decision.COMMIT

    async def _send_bulk(self, number):
        await self._client.send_batch("bulk", _BULK)
        self.counts["MB sent"] += len(_BULK) * len(_BULK[0]) / 1e6

    async def _send_order(self, number):
        body = {0: b"dead", 1: b"flaky"}.get(number % 7, b"order")
        receipt = await self._client.send("orders", body, tag="paid", keys=[str(number)], dedup_key=str(number // 4))
        self.counts["repeats refused"] += receipt.duplicate

    async def _send_timers(self, number):
        await self._client.send("orders", b"timer", delay=2)
        self._long_timers.append(await self._client.send("orders", b"long", delay=86_400))
        if len(self._long_timers) > _LONG_TIMERS:
            await self._client.cancel(self._long_timers.popleft().id)
            self.counts["long timers cancelled"] += 1
            self.remembered += 1

    async def _transact(self, number):
        async with self._client.transaction("orders", b"transfer", producer_group="shop") as transaction:
            if number % 3:
                self.counts["commits"] += 1
            else:
                transaction.defer()
        self.remembered += 1

    async def _come_and_go(self, number):
        name = f"passing-{number}"
        async with mqcluster.connect(self._servers) as client:
            await client.send(name, b"hello")
            await client.send(name, b"never", delay=86_400)
            async with client.subscribe(name, group=name) as messages:
                (await anext(messages)).ack()
            await client.admin.delete_topic(name)
            await client.admin.delete_group(name)
        self.counts["passing topics and clients"] += 1
        self.remembered += 1

    async def _purge(self, number):
        self.counts["dead letters"] += await self._client.admin.purge("billing")
