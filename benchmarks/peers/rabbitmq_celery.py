"""Celery on RabbitMQ's quorum queues."""

from contextlib import contextmanager

from benchmarks.peers.rabbitmq_cluster import RabbitMq
from benchmarks.workers import celery_rates


@contextmanager
def _cluster(bench):
    with bench.scratch() as root, RabbitMq(root) as cluster:
        yield cluster


def rates(bench):
    # A queue's leader is the node that declares it, so the clients talk to the leader.
    return celery_rates.measure(bench, f"amqp://{bench.shared(_cluster).address(0, 'Python')}")
