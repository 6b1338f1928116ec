"""Processes that run empty jobs as members of one of Kafka's share groups. Arguments: SERVERS TOPIC PROCESSES."""

import multiprocessing
import sys

from confluent_kafka import KafkaException, ShareConsumer

from benchmarks.workers.handlers import empty


def work(servers, topic):
    """Each poll acknowledges the messages of the one before, so none is acknowledged before its job has run."""
    settings = {"bootstrap.servers": servers, "group.id": topic, "socket.nagle.disable": True}
    with ShareConsumer(settings | {"enable.metrics.push": False, "max.poll.records": 1000}) as consumer:
        consumer.subscribe([topic])
        while True:
            for message in consumer.poll():
                if message.error():
                    raise KafkaException(message.error())
                empty(message.value())


if __name__ == "__main__":
    servers, topic, processes = sys.argv[1:]
    for _ in range(int(processes)):
        multiprocessing.Process(target=work, args=(servers, topic)).start()
