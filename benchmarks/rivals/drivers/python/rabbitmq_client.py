"""RabbitMQ through pika's asyncio adapter."""

import asyncio
from functools import partial

import pika
from pika.adapters.asyncio_connection import AsyncioConnection

from benchmarks.bench import BenchError
from benchmarks.rivals.drivers.python.client import BaseClient, PushedReader

_PERSISTENT = pika.BasicProperties(delivery_mode=pika.DeliveryMode.Persistent)
_WINDOW_BYTES = 8 << 20
_REQUEST_BYTES = 2000
_PREFETCH = 2000
_ACK_EVERY = 250
_EXCHANGE = "amq.direct"


def _call(method, keyword="callback"):
    result = asyncio.get_running_loop().create_future()
    method(**{keyword: result.set_result})
    return result


async def _open_channel(address):
    connection = await _call(partial(AsyncioConnection, pika.URLParameters(f"amqp://{address}")), "on_open_callback")
    return await _call(connection.channel, "on_open_callback")


class Client(BaseClient):
    """Sends to RabbitMQ with confirms, and opens readers."""

    @staticmethod
    def label(topic, body, key, tag):
        return topic, body, pika.BasicProperties(delivery_mode=2, correlation_id=key, type=tag), None

    async def open(self):
        await self._use(await _open_channel(self.address))
        return self

    async def _use(self, channel):
        self._channel = channel
        self._sent = 0
        self._confirmed = 0
        self._ahead = set()
        self._waiting = {}
        self._refusal = None
        if self.mode == "transactional":
            await _call(channel.tx_select)
        else:
            await _call(partial(channel.confirm_delivery, self._on_confirm))

    def _on_confirm(self, frame):
        if frame.channel_number != self._channel.channel_number:
            return
        confirm = frame.method
        if isinstance(confirm, pika.spec.Basic.Nack):
            self._refusal = confirm
        self._ahead.add(confirm.delivery_tag)
        while self._confirmed + 1 in self._ahead or (confirm.multiple and self._confirmed < confirm.delivery_tag):
            self._confirmed += 1
            self._ahead.discard(self._confirmed)
            if waiting := self._waiting.pop(self._confirmed, None):
                waiting.set_result(None)

    async def _wait_for(self, number):
        if number > self._confirmed:
            await self._waiting.setdefault(number, asyncio.get_running_loop().create_future())
        if refusal := self._refusal:
            self._refusal = None
            raise BenchError(f"RabbitMQ refused a message: {refusal}")

    async def send(self, topic, body):
        self._channel.basic_publish("", topic, body, _PERSISTENT)
        self._sent += 1
        if self.mode != "failover":
            return await self._wait_for(self._sent)
        try:
            return await asyncio.wait_for(self._wait_for(self._sent), 0.5)
        except TimeoutError:  # a channel waits a minute on a frozen leader, and a new one looks the leader up again
            self._waiting.clear()
            await self._use(await _call(self._channel.connection.channel, "on_open_callback"))
            raise

    async def send_order(self, topic, body, key, order_id):
        """A quorum queue does not deduplicate, so the id only travels."""
        properties = pika.BasicProperties(delivery_mode=2, correlation_id=key, message_id=order_id)
        self._channel.basic_publish(_EXCHANGE, topic, body, properties)
        self._sent += 1
        await self._wait_for(self._sent)

    async def watch(self, topic, group, handler):
        """Each group has a quorum queue of its own, which goes when it has been unused for a while."""
        channel = await _open_channel(self.address)
        arguments = {"x-queue-type": "quorum", "x-queue-leader-locator": "client-local", "x-expires": 10_000}
        await _call(partial(channel.queue_declare, group, durable=True, arguments=arguments))
        await _call(partial(channel.queue_bind, group, _EXCHANGE, topic))
        await _call(partial(channel.basic_qos, prefetch_count=_PREFETCH))
        return Reader(channel, group, handler)

    async def put(self, chunk):
        for topic, body, properties, _ in chunk:
            self._channel.basic_publish("", topic, body, properties or _PERSISTENT)
        self._sent += len(chunk)
        await self._wait_for(self._sent - _WINDOW_BYTES // (len(body) + _REQUEST_BYTES))

    async def flush(self):
        await self._wait_for(self._sent)

    async def commit(self, topic, body):
        self._channel.basic_publish("", topic, body, _PERSISTENT)
        await _call(self._channel.tx_commit)

    async def subscribe(self, topic):
        channel = await _open_channel(self.address)
        await _call(partial(channel.basic_qos, prefetch_count=_PREFETCH))
        return Reader(channel, topic)

    async def close(self):
        self._channel.connection.close()


class Reader(PushedReader):
    """Takes the messages that RabbitMQ pushes, and acknowledges them."""

    def __init__(self, channel, topic, handler=None):
        self._channel = channel
        self._handler = handler
        self._topic = topic
        self._last = 0
        channel.basic_consume(topic, self._take)

    def _take(self, channel, delivery, properties, body):
        if self._handler:
            self._handler(body)
        self.read_bytes += len(body)
        self._last = delivery.delivery_tag
        if self._last % _ACK_EVERY == 0:
            channel.basic_ack(self._last, multiple=True)

    async def settle(self):
        if self._last % _ACK_EVERY:
            self._channel.basic_ack(self._last, multiple=True)
        await _call(partial(self._channel.queue_declare, self._topic, passive=True))

    async def close(self):
        self._channel.connection.close()
