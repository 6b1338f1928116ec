"""AMQP's queues and exchanges, made of topics and consumer groups."""

import math
import threading
from contextlib import suppress
from functools import cached_property

from kombu.exceptions import ChannelError

from mqcluster import blocking
from mqcluster.celery.bindings import ROUTING_KEY_PROPERTY, Binding, BindingTable
from mqcluster.celery.envelope import Envelope
from mqcluster.celery.names import Names
from mqcluster.celery.temporary_queue import TemporaryQueue

_TEMPORARY_QUEUES = ""  # in a binding or a route, in place of a queue's name: all that read the exchange's topic
_EXCHANGE_RETENTION = "1h"


class VirtualHost:
    """What all of a process's connections to one virtual host share: a client, and what they have declared."""

    def __init__(self, client: blocking.Client, name: str) -> None:
        self.client = client
        self.exchange_types = {"": "direct"}
        self._names = Names(name)
        self._lock = threading.RLock()
        self._created_topics: set[str] = set()
        self._work_queues: set[str] = set()
        self._temporary_queues: dict[str, TemporaryQueue] = {}

    @cached_property
    def _bindings(self) -> BindingTable:
        self._create_topic(self._names.bindings, retention="forever")
        return BindingTable(self.client, self._names.bindings)

    def temporary_queue(self, queue: str) -> TemporaryQueue | None:
        return self._temporary_queues.get(queue)

    def declare_temporary_queue(self, queue: str) -> None:
        with self._lock:
            if queue not in self._temporary_queues:
                self._temporary_queues[queue] = TemporaryQueue(queue, self._read_exchange)

    def drop_temporary_queue(self, queue: str) -> None:
        if (dropped := self._temporary_queues.pop(queue, None)) is not None:
            dropped.feed.close()

    def declare_work_queue(self, queue: str) -> None:
        """Make its group too, so that tasks are kept for it even before a worker has ever run."""
        if queue not in self._work_queues:
            for topic in self._names.lanes(queue):
                self._create_topic(topic)
                self.client.admin.update_group(self._names.group(queue), topic=topic, tags="*")
            self._bindings.add(Binding(queue, exchange="", exchange_type="direct", key=queue))
            self._work_queues.add(queue)

    def join(self, queue: str) -> blocking.Subscription:
        self.declare_work_queue(queue)
        return self.client.subscribe(self._names.lanes(queue), group=self._names.group(queue), lease=math.inf)

    def bind(self, binding: Binding) -> None:
        temporary = self.temporary_queue(binding.queue)
        if temporary is None:
            self._bindings.add(binding)
        else:
            with self._lock:
                temporary.bind(binding)
            if binding.exchange_type == "fanout":  # Celery's senders do not declare the exchange of a broadcast
                self._bindings.add(binding._replace(queue=_TEMPORARY_QUEUES, key=""))

    def unbind(self, binding: Binding) -> None:
        temporary = self.temporary_queue(binding.queue)
        if temporary is None:
            self._bindings.remove(binding)
        else:
            temporary.unbind(binding)

    def count(self, queue: str) -> int:
        """Return how many messages are due and not yet acknowledged. Raises `NotFound` if there is no such queue."""
        temporary = self.temporary_queue(queue)
        return self.client.admin.group(self._names.group(queue)).lag if temporary is None else temporary.feed.count()

    def purge(self, queue: str) -> int:
        if (temporary := self.temporary_queue(queue)) is not None:
            return len(temporary.feed.clear())
        count = self.count(queue)
        for topic in self._names.lanes(queue):
            self.client.admin.reset_group(self._names.group(queue), topic, "latest")
        return count

    def delete(self, queue: str) -> None:
        if queue in self._temporary_queues:
            self.drop_temporary_queue(queue)
            return
        with suppress(blocking.NotFound):
            self.client.admin.delete_group(self._names.group(queue))
        for binding in self._bindings.of_queue(queue):
            self._bindings.remove(binding)
        for topic in self._names.lanes(queue):
            with suppress(blocking.NotFound):
                self.client.admin.delete_topic(topic)
            self._created_topics.discard(topic)
        self._work_queues.discard(queue)

    def publish(self, envelope: Envelope, dedup_key: str, timeout_s: float | None) -> None:
        """Store the message in each work queue that it is for, and where temporary queues can read it."""
        if not (queues := self._queues_for(envelope)):
            raise ChannelError(
                f"no queue is bound to the exchange {envelope.exchange!r} for the routing key "
                f"{envelope.routing_key!r}, so the task would be lost. Start a worker with one, or give queue=."
            )
        is_task = envelope.task_name is not None
        body = envelope.encode()
        for queue in queues:
            self.client.send(
                self._topic_for(queue, envelope),
                body,
                tag=envelope.task_name,
                keys=[str(envelope.headers.get("id"))] if is_task else None,
                properties={ROUTING_KEY_PROPERTY: envelope.routing_key},
                deliver_at=envelope.eta,
                dedup_key=dedup_key if is_task or queue != _TEMPORARY_QUEUES else None,
                timeout=timeout_s,
            )

    def _queues_for(self, envelope: Envelope) -> set[str]:
        """A sender cannot know of temporary queues. So all but a task goes where they can read it."""
        exchange, routing_key = envelope.exchange, envelope.routing_key
        is_task = envelope.task_name is not None
        if not exchange:
            is_for_work_queue = is_task or routing_key in self._work_queues or self._bindings.queues("", routing_key)
            return {routing_key if is_for_work_queue else _TEMPORARY_QUEUES}
        queues = self._bindings.queues(exchange, routing_key)
        if not is_task:
            return queues | {_TEMPORARY_QUEUES}
        return queues or self._bindings.queues(exchange, routing_key, up_to_date=True)

    def _topic_for(self, queue: str, envelope: Envelope) -> str:
        if queue == _TEMPORARY_QUEUES:
            return self._exchange_topic(envelope.exchange)
        self.declare_work_queue(queue)
        return self._names.lane(queue, envelope.priority)

    def _read_exchange(self, binding: Binding) -> blocking.Subscription:
        topic = self._exchange_topic(binding.exchange)
        return self.client.subscribe(topic, start="latest", where=binding.broker_filter)

    def _exchange_topic(self, exchange: str) -> str:
        topic = self._names.exchange(exchange)
        self._create_topic(topic, retention=_EXCHANGE_RETENTION)
        return topic

    def _create_topic(self, topic: str, retention: str | None = None) -> None:
        if topic not in self._created_topics:
            with suppress(blocking.Conflict):  # an operator has changed it since
                self.client.admin.create_topic(topic, 1, retention=retention)
            self._created_topics.add(topic)
