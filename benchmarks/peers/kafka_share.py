"""Empty jobs through one of Kafka's share groups, from confluent-kafka."""

import uuid
from contextlib import contextmanager

from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic

from benchmarks.bench import expect
from benchmarks.peers.kafka_cluster import Kafka
from benchmarks.workers.running import EMPTY_JOBS, PROCESSES, running_worker

_CLIENT = {"enable.metrics.push": False, "log_level": 3}  # errors only
_PARTITIONS = 4
# A member is given whole batches, so large ones would leave most members without work.
_BATCH_MESSAGES = 1000
_WARM_UP_ROUNDS = 2  # for Java's compiler
_STORE_S = 120


@contextmanager
def _warm_cluster(bench):
    with bench.scratch() as root, Kafka(root) as cluster:
        servers = cluster.address(0, "Python")
        for _ in range(_WARM_UP_ROUNDS):
            _measure(bench, servers)
        yield servers


def _create(servers, name):
    """Make a topic, and a group of the same name that starts at its first message."""
    admin = AdminClient(_CLIENT | {"bootstrap.servers": servers})
    admin.create_topics([NewTopic(name, _PARTITIONS, 3)])[name].result()
    start = ConfigEntry("share.auto.offset.reset", "earliest", incremental_operation=AlterConfigOpType.SET)
    group = ConfigResource("group", name, incremental_configs=[start])
    admin.incremental_alter_configs([group])[group].result()


def _store(servers, topic, count):
    settings = _CLIENT | {"bootstrap.servers": servers, "enable.idempotence": True}
    batching = {"batch.num.messages": _BATCH_MESSAGES, "linger.ms": 100, "queue.buffering.max.messages": count}
    producer = Producer(settings | batching | {"delivery.report.only.error": True})
    for number in range(count):
        producer.produce(topic, b"{}", partition=number % _PARTITIONS)
    expect("messages left unsent", producer.flush(_STORE_S), 0)


def _measure(bench, servers):
    topic = f"bench-{uuid.uuid4().hex}"
    count = bench.count(EMPTY_JOBS)
    _create(servers, topic)
    _store(servers, topic, count)
    command = ["benchmarks.workers.kafka_share_worker", servers, topic, PROCESSES]
    with running_worker(bench, *command) as worker:
        return worker.backlog_rate(count)


def empty_jobs(bench):
    return {"rate": _measure(bench, bench.shared(_warm_cluster))}
