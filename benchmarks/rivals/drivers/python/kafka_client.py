"""Kafka through confluent-kafka, which wraps librdkafka."""

import asyncio
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

from confluent_kafka import Consumer, KafkaException, Producer

from benchmarks.rivals.drivers.python.client import BaseClient

_THREADS = ThreadPoolExecutor(128)
_COMMIT_S = 0.1
_COMMON = {"enable.metrics.push": False, "socket.nagle.disable": True, "retry.backoff.ms": 10}
_PIPELINED = {
    "linger.ms": 5,
    "queue.buffering.max.messages": 500_000,
    "queue.buffering.max.kbytes": 64 << 10,
    "delivery.report.only.error": True,
}
_MODES = {
    "pipelined": _PIPELINED,
    "spread": _PIPELINED | {"linger.ms": 100},
    "awaited": {"linger.ms": 0},
    "transactional": {"linger.ms": 0, "delivery.report.only.error": True},
    "failover": {
        "linger.ms": 0,
        "socket.timeout.ms": 500,
        "request.timeout.ms": 500,
        "retry.backoff.max.ms": 50,
        "reconnect.backoff.max.ms": 100,
        "topic.metadata.refresh.interval.ms": 100,
    },
}


def _in_thread(function, *arguments):
    return asyncio.get_running_loop().run_in_executor(_THREADS, function, *arguments)


class Client(BaseClient):
    """Sends to Kafka, and opens readers."""

    @staticmethod
    def label(topic, body, key, tag):
        return topic, body, key, [("tag", tag.encode())] if tag else []

    async def open(self):
        self._failure = None
        self._reports = []
        self._closed = False
        settings = {"bootstrap.servers": self.address, "acks": "all", "enable.idempotence": True}
        if self.mode == "transactional":
            settings["transactional.id"] = str(uuid.uuid4())
        self._producer = Producer(_COMMON | _MODES[self.mode] | settings | {"on_delivery": self._note_failure})
        if self.mode == "transactional":
            await _in_thread(self._producer.init_transactions)
        elif self.mode in ("awaited", "failover"):
            threading.Thread(target=self._pass_reports, args=[asyncio.get_running_loop()], daemon=True).start()
        return self

    def _note_failure(self, error, message):
        self._failure = self._failure or error

    def _pass_reports(self, loop):
        def finish(reports):
            for outcome, error in reports:
                outcome.set_result(error)

        while not self._closed:
            if self._producer.poll(0.2):
                loop.call_soon_threadsafe(finish, self._reports)
                self._reports = []

    async def send(self, topic, body, key=None):
        outcome = asyncio.get_running_loop().create_future()
        self._producer.produce(topic, body, key, on_delivery=lambda error, _: self._reports.append((outcome, error)))
        if error := await outcome:
            raise KafkaException(error)

    async def send_order(self, topic, body, key, order_id):
        """Kafka drops only the repeats that this producer makes by itself, so it has no use for the id."""
        await self.send(topic, body, key)

    async def watch(self, topic, group, handler):
        return Watcher(self.address, topic, group, handler)

    async def put(self, chunk):
        produce = self._producer.produce
        for topic, body, key, headers in chunk:
            while True:
                try:
                    if headers is None:
                        produce(topic, body)
                    else:
                        produce(topic, body, key, headers=headers)
                    break
                except BufferError:
                    self._producer.poll(0)  # failed messages keep their room until they are reported
                    await asyncio.sleep(0.002)

    async def flush(self):
        await _in_thread(self._producer.flush)
        if self._failure:
            raise KafkaException(self._failure)

    async def commit(self, topic, body):
        def transact():
            self._producer.begin_transaction()
            self._producer.produce(topic, body)
            self._producer.commit_transaction()

        await _in_thread(transact)

    async def subscribe(self, topic):
        return Reader(self.address, topic, topic)

    async def close(self):
        self._closed = True
        if self.mode not in ("awaited", "failover"):
            await _in_thread(self._producer.close)


class Reader:
    """Reads a Kafka topic in a consumer group."""

    def __init__(self, address, topic, group):
        settings = {
            "bootstrap.servers": address,
            "group.id": group,
            "auto.offset.reset": "earliest",
            "enable.auto.commit": False,
            "max.partition.fetch.bytes": 4 << 20,
            "fetch.queue.backoff.ms": 5,  # by default, it stops for a second whenever its queue is full
        }
        self._consumer = Consumer(_COMMON | settings)
        self._consumer.subscribe([topic])

    async def poll(self):
        def read():
            read_bytes = sum(len(message.value()) for message in self._consumer.consume(10_000, 0.01))
            if read_bytes:
                self._consumer.commit()
            return read_bytes

        return await _in_thread(read)

    async def settle(self):
        await _in_thread(self._consumer.committed, self._consumer.assignment())

    async def close(self):
        await _in_thread(self._consumer.close)


class Watcher(Reader):
    """Handles each message as soon as it comes. It commits ten times a second, since each commit is a synced write."""

    def __init__(self, address, topic, group, handler):
        super().__init__(address, topic, group)
        self._handler = handler

    async def poll(self):
        def read():
            end = time.monotonic() + _COMMIT_S
            count = 0
            while (left_s := end - time.monotonic()) > 0 and (message := self._consumer.poll(left_s)) is not None:
                if not message.error():
                    self._handler(message.value())
                    count += 1
            if count:
                self._consumer.commit()

        await _in_thread(read)
