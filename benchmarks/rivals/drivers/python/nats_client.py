"""NATS JetStream through nats-py's core calls, which are faster than its JetStream ones."""

import asyncio
import base64
import time

import nats

from benchmarks.bench import BenchError
from benchmarks.peers.nats_publish import Window
from benchmarks.rivals.drivers.python.client import BaseClient, PushedReader

_WINDOW = 16_000
_WINDOW_BYTES = 16_000_000
_BATCH = 2000


class Client(BaseClient):
    """Sends to JetStream, and opens readers."""

    @staticmethod
    def numbered(topic, number):
        return f"{topic}.{number}"

    @staticmethod
    def label(topic, body, key, tag):
        """The subject has the tag and the key, in base64, since it cannot hold every character."""
        tag, key = (base64.b64encode((text or "").encode()).decode() for text in (tag, key))
        return f"{topic}._{tag}._{key}", body, None, None

    async def open(self):
        self._nc = await nats.connect(self.address, allow_reconnect=False)
        self._window = await Window(self._nc).__aenter__()
        self._sent = 0
        return self

    async def send(self, topic, body, headers=None):
        answer = await self._nc.request(topic, body, timeout=0.1 if self.mode == "failover" else 60, headers=headers)
        if not answer.data.startswith(b'{"stream"'):
            raise BenchError(f"NATS refused a message: {answer.data}")

    async def put(self, chunk, due_ms=None):
        publish = self._nc.publish
        inbox = self._window.inbox
        if due_ms:  # each schedule needs a subject of its own
            schedule = time.strftime("@at %Y-%m-%dT%H:%M:%SZ", time.gmtime(due_ms / 1000))
            for number, (topic, body, _, _) in enumerate(chunk, self._sent):
                headers = {"Nats-Schedule": schedule, "Nats-Schedule-Target": topic}
                await publish(f"{topic}.{number}", body, inbox, headers)
        else:
            for topic, body, _, _ in chunk:
                await publish(topic, body, inbox)
        self._sent += len(chunk)
        await self._window.wait_for(self._sent - min(_WINDOW, _WINDOW_BYTES // len(body)))

    async def put_unique(self, topic, bodies, ids):
        for body, unique in zip(bodies, ids, strict=True):
            await self._nc.publish(topic, body, self._window.inbox, {"Nats-Msg-Id": unique})
        self._sent += len(bodies)
        await self._window.wait_for(self._sent - _WINDOW)

    async def send_order(self, topic, body, key, order_id):
        await self.send(f"{topic}.{key}", body, {"Nats-Msg-Id": order_id})

    async def watch(self, topic, group, handler):
        await self._nc.jetstream().add_consumer(topic, durable_name=group, max_ack_pending=20_000)
        return await Reader().open(await nats.connect(self.address, allow_reconnect=False), topic, group, handler)

    async def flush(self):
        await self._window.wait_for(self._sent)

    async def subscribe(self, topic):
        return await Reader().open(await nats.connect(self.address, allow_reconnect=False), topic)

    async def close(self):
        await self._nc.close()


class Reader(PushedReader):
    """It sends pull requests ahead, to the durable consumer that was made with the stream."""

    async def open(self, nc, topic, group=None, handler=None):
        self._group = group or topic
        self._handler = handler
        self._nc = nc
        self._topic = topic
        self._inbox = nc.new_inbox()
        self._read = 0
        await nc.subscribe(self._inbox, cb=self._take)
        await self._pull(4 * _BATCH)
        return self

    async def _pull(self, count):
        await self._nc.publish(f"$JS.API.CONSUMER.MSG.NEXT.{self._topic}.{self._group}", b"%d" % count, self._inbox)

    async def _take(self, message):
        if self._handler:
            self._handler(message.data)
        await message.ack()
        self.read_bytes += len(message.data)
        self._read += 1
        if self._read % _BATCH == 0:
            await self._pull(_BATCH)

    async def settle(self):
        js = self._nc.jetstream()
        while (await js.consumer_info(self._topic, self._group)).num_ack_pending:  # noqa: ASYNC110 - on the server
            await asyncio.sleep(0.002)

    async def close(self):
        await self._nc.close()
