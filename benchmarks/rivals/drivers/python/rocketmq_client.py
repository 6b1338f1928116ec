"""RocketMQ through Apache's Python client, which speaks gRPC to a proxy and has no batches."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import rocketmq

from benchmarks.rivals.drivers.python.client import BaseClient

_THREADS = ThreadPoolExecutor(64)
_WINDOW = 256
_RECEIVES = 4
_RECEIVE_MESSAGES = 32  # the most that a broker allows
_INVISIBLE_S = 60


def _in_thread(function, *arguments):
    return asyncio.get_running_loop().run_in_executor(_THREADS, function, *arguments)


def _message(topic, body, key=None, tag=None, due_ms=None):
    message = rocketmq.Message()
    message.topic = topic
    message.body = body
    if key:
        message.keys = key
    if tag:
        message.tag = tag
    if due_ms:
        message.delivery_timestamp = due_ms // 1000
    return message


class _Committing(rocketmq.TransactionChecker):
    """Answers every back-check with a commit."""

    def check(self, message):
        return rocketmq.TransactionResolution.COMMIT


class Client(BaseClient):
    """Sends to RocketMQ, and opens readers."""

    async def open(self):
        timeout_s = 1 if self.mode == "failover" else 60
        self._settings = rocketmq.ClientConfiguration(self.address, rocketmq.Credentials(), request_timeout=timeout_s)
        self._producer = rocketmq.Producer(self._settings, checker=_Committing())
        self._unanswered = []
        await _in_thread(self._producer.startup)
        return self

    async def send(self, topic, body):
        await asyncio.wrap_future(self._producer.send_async(_message(topic, body)))

    async def send_order(self, topic, body, key, order_id):
        """RocketMQ does not deduplicate, so it has no use for the id."""
        await asyncio.wrap_future(self._producer.send_async(_message(topic, body, key)))

    async def put(self, chunk, due_ms=None):
        for item in chunk:
            self._unanswered.append(self._producer.send_async(_message(*item, due_ms)))
            if len(self._unanswered) == _WINDOW:
                await self._wait_for(_WINDOW // 4)

    async def _wait_for(self, count):
        oldest = self._unanswered[:count]
        self._unanswered = self._unanswered[count:]
        await _in_thread(lambda: [answer.result() for answer in oldest])

    async def flush(self):
        await self._wait_for(_WINDOW)

    async def commit(self, topic, body):
        def transact():
            transaction = self._producer.begin_transaction()
            self._producer.send(_message(topic, body), transaction)
            transaction.commit()

        await _in_thread(transact)

    async def subscribe(self, topic):
        return await self.watch(topic, topic, None)

    async def watch(self, topic, group, handler):
        consumer = rocketmq.SimpleConsumer(self._settings, group, {topic: rocketmq.FilterExpression()}, 5)
        await _in_thread(consumer.startup)
        await asyncio.sleep(0.5)  # `startup` returns before the proxy has its settings, and a receive would fail
        return Reader(consumer, handler)

    async def close(self):
        await _in_thread(self._producer.shutdown)


class Reader:
    """Reads a RocketMQ topic in a consumer group."""

    def __init__(self, consumer, handler):
        self._handler = handler
        self._consumer = consumer
        self._receives = set()
        self._acks = []

    async def poll(self):
        while len(self._receives) < _RECEIVES:
            self._receives.add(asyncio.wrap_future(self._consumer.receive_async(_RECEIVE_MESSAGES, _INVISIBLE_S)))
        done, self._receives = await asyncio.wait(self._receives, timeout=0.005, return_when=asyncio.FIRST_COMPLETED)
        messages = [message for receive in done for message in receive.result() or ()]
        for message in messages if self._handler else ():
            self._handler(message.body)
        self._acks += map(self._consumer._ack_async, messages)  # the public one drops the future
        return sum(len(message.body) for message in messages)

    async def settle(self):
        for ack in self._acks:
            while not ack.done():  # noqa: ASYNC110 - it is an asyncio future, but another thread finishes it
                await asyncio.sleep(0.001)
            ack.result()

    async def close(self):
        await _in_thread(self._consumer.shutdown)
