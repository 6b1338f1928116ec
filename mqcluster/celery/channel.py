"""The AMQP methods that kombu calls on a channel."""

import itertools
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

import amqp
from amqp.protocol import queue_declare_ok_t
from kombu.exceptions import ChannelError
from kombu.message import Message
from kombu.transport.base import StdChannel

from mqcluster import blocking
from mqcluster.celery.bindings import Binding
from mqcluster.celery.consumers import Consumer, WorkConsumer
from mqcluster.celery.envelope import Envelope
from mqcluster.celery.feed import Delivery, Feed

if TYPE_CHECKING:
    from mqcluster.celery.transport import Connection

EXCHANGE_TYPES = frozenset({"direct", "topic", "fanout"})
_DEDUP_KEY = "mqcluster_dedup_key"
# Celery passes every option of a call as a property, whatever its value. As on RabbitMQ, only AMQP's own are sent.
_SENT_PROPERTIES = frozenset(name for name, _ in amqp.Message.PROPERTIES) | {_DEDUP_KEY}


class Unacknowledged(NamedTuple):
    """A message that has been delivered, and the consumer that got it."""

    consumer: Consumer
    delivery: Delivery


class Channel(StdChannel):  # type: ignore[misc]
    """Its consumers, and the messages that they hold. Closing it gives those back."""

    def __init__(self, connection: "Connection") -> None:
        self.connection = connection
        self.closed = False
        self._host = connection.host
        self._prefetch_count = 0
        self._consumers: dict[str, Consumer] = {}
        self._cancelled: set[Consumer] = set()  # that may still hold messages
        self._unacknowledged: dict[int, Unacknowledged] = {}
        self._delivery_tags = itertools.count(1)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.connection.channels.remove(self)
            for consumer_tag in list(self._consumers):
                self.basic_cancel(consumer_tag)
            self._unacknowledged.clear()
            self._close_cancelled_consumers()

    # Exchanges and queues

    def exchange_declare(self, exchange: str, type: str = "direct", passive: bool = False, **_: object) -> None:
        if type not in EXCHANGE_TYPES:
            raise ChannelError(f"the exchange {exchange!r} has the type {type!r}. Use direct, topic or fanout.")
        if not passive:
            self._host.exchange_types[exchange] = type

    def queue_declare(
        self, queue: str = "", passive: bool = False, exclusive: bool = False, auto_delete: bool = False, **_: object
    ) -> queue_declare_ok_t:
        queue = queue or f"amq.gen-{uuid.uuid4()}"
        if passive:
            try:
                return queue_declare_ok_t(queue, self._host.count(queue), 0)
            except blocking.NotFound as error:
                raise ChannelError(f"NOT_FOUND - no queue {queue!r}", (50, 10), "Queue.declare", 404) from error
        if exclusive or auto_delete:
            self._host.declare_temporary_queue(queue)
            if exclusive:
                self.connection.exclusive_queues.add(queue)
        else:
            self._host.declare_work_queue(queue)
        return queue_declare_ok_t(queue, 0, 0)

    def queue_bind(self, queue: str, exchange: str, routing_key: str = "", **_: object) -> None:
        self._host.bind(self._binding(queue, exchange, routing_key))

    def queue_unbind(self, queue: str, exchange: str, routing_key: str = "", **_: object) -> None:
        self._host.unbind(self._binding(queue, exchange, routing_key))

    def _binding(self, queue: str, exchange: str, key: str) -> Binding:
        return Binding(queue, exchange, self._host.exchange_types.get(exchange, "direct"), key or "")

    def queue_purge(self, queue: str, **_: object) -> int:
        with suppress(blocking.NotFound):
            return self._host.purge(queue)
        return 0

    def queue_delete(self, queue: str, if_empty: bool = False, **_: object) -> None:
        if not (if_empty and self._host.count(queue)):
            self._host.delete(queue)

    def after_reply_message_received(self, queue: str) -> None:
        self._host.drop_temporary_queue(queue)

    # Publishing

    def prepare_message(
        self,
        body: bytes | str,
        priority: int | None,
        content_type: str | None,
        content_encoding: str | None,
        headers: dict[str, Any],
        properties: dict[str, Any],
    ) -> Envelope:
        # When kombu repeats a publish whose outcome was unknown, it passes the same `properties` again.
        properties.setdefault(_DEDUP_KEY, uuid.uuid4().hex)
        properties["priority"] = priority
        data = body.encode() if isinstance(body, str) else body
        sent = {name: value for name, value in properties.items() if name in _SENT_PROPERTIES}
        return Envelope(data, content_type, content_encoding, headers, sent)

    def basic_publish(
        self, envelope: Envelope, exchange: str, routing_key: str, timeout: float | None = None, **_: object
    ) -> None:
        envelope.exchange, envelope.routing_key = exchange or "", routing_key or ""
        self._host.publish(envelope, envelope.properties.pop(_DEDUP_KEY), timeout)

    # Consuming

    def basic_qos(self, prefetch_size: int = 0, prefetch_count: int = 0, apply_global: bool = False) -> None:
        self._prefetch_count = prefetch_count
        for consumer in self._consumers.values():
            consumer.set_prefetch(prefetch_count)

    def basic_consume(
        self, queue: str, no_ack: bool, callback: Callable[[Message], object], consumer_tag: str, **_: object
    ) -> None:
        temporary = self._host.temporary_queue(queue)
        # Tasks are shared even through a queue that is declared `auto_delete`, as a worker's direct one is.
        if temporary is not None and (no_ack or temporary.is_broadcast):
            consumer = Consumer(temporary.feed, callback, no_ack)
        else:
            consumer = WorkConsumer(Feed(queue), callback, no_ack)
            consumer.set_prefetch(self._prefetch_count)
            consumer.feed.follow(self._host.join(queue))
        self._consumers[consumer_tag] = consumer
        consumer.feed.wake = self.connection.wake
        self.connection.wake()

    def basic_cancel(self, consumer_tag: str) -> None:
        if (consumer := self._consumers.pop(consumer_tag, None)) is not None:
            self._cancelled.add(consumer)
            consumer.cancel()
            self._close_cancelled_consumers()

    def basic_get(self, queue: str, no_ack: bool = False, **_: object) -> Message | None:
        temporary = self._host.temporary_queue(queue)
        if temporary is None:
            raise ChannelError(f"the work queue {queue!r} cannot be polled with `get`. Read it with a `Consumer`.")
        delivery = temporary.feed.take()
        if delivery is None:
            return None
        return self._as_delivered(Consumer(temporary.feed, lambda message: None, no_ack), delivery)

    def deliver(self) -> bool:
        """Give each consumer its next message, and return whether any had one."""
        delivered = False
        for consumer in list(self._consumers.values()):
            if (delivery := consumer.feed.take()) is not None:
                delivered = True
                consumer.callback(self._as_delivered(consumer, delivery))
        return delivered

    def _as_delivered(self, consumer: Consumer, delivery: Delivery) -> Message:
        delivery_tag = next(self._delivery_tags)
        if consumer.no_ack:
            consumer.acknowledge(delivery)
        else:
            self._unacknowledged[delivery_tag] = Unacknowledged(consumer, delivery)
        envelope = delivery.envelope
        return Message(
            envelope.body,
            delivery_tag,
            envelope.content_type,
            envelope.content_encoding,
            delivery_info={
                "exchange": envelope.exchange,
                "routing_key": envelope.routing_key,
                "redelivered": delivery.message.attempt > 1,
            },
            properties=envelope.properties,
            headers=envelope.headers,
            channel=self,
        )

    def basic_ack(self, delivery_tag: int, multiple: bool = False) -> None:
        tags = [tag for tag in list(self._unacknowledged) if tag <= delivery_tag] if multiple else [delivery_tag]
        for tag in tags:
            if (held := self._unacknowledged.pop(tag, None)) is not None:
                held.consumer.acknowledge(held.delivery)
        self._close_cancelled_consumers()

    def basic_reject(self, delivery_tag: int, requeue: bool = False) -> None:
        if (held := self._unacknowledged.pop(delivery_tag, None)) is not None:
            settle = held.consumer.requeue if requeue else held.consumer.reject
            settle(held.delivery)
        self._close_cancelled_consumers()

    def _close_cancelled_consumers(self) -> None:
        if self._cancelled:
            holding = {held.consumer for held in list(self._unacknowledged.values())}
            for consumer in self._cancelled - holding:
                self._cancelled.discard(consumer)
                consumer.close()
