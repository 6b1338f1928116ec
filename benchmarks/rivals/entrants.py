"""Each peer: its cluster, and its native and Python clients."""

from benchmarks.peers import kafka_cluster, nats_cluster, rabbitmq_cluster, rocketmq_cluster
from benchmarks.rivals.drivers.process import go_driver, java_driver, python_driver
from benchmarks.rivals.gateway import Gateway
from benchmarks.rivals.peer import Peer
from benchmarks.rivals.rows import GATEWAY
from mqcluster.cli.bench.workloads import TASKS


class Kafka(Peer):
    """Kafka's cluster and clients in the contest."""

    version = kafka_cluster.VERSION
    cluster_type = kafka_cluster.Kafka
    clients = ("Java", "Python")
    warm_up = (2, 0)
    rehearsal = 4
    committers = TASKS
    offsets_per_commit = 2  # the message, and the marker

    @staticmethod
    def install():
        return java_driver("Kafka", kafka_cluster.install(), kafka_cluster.QUIET), python_driver("kafka")


class RocketMq(Peer):
    """RocketMQ's cluster and clients in the contest."""

    version = rocketmq_cluster.VERSION
    cluster_type = rocketmq_cluster.RocketMq
    clients = ("Java", "Python")
    warm_up = (2, 1)  # Python's requests warm the proxy
    rehearsal = 4

    @staticmethod
    def install():
        return java_driver("RocketMq", rocketmq_cluster.install()), python_driver("rocketmq")


class RabbitMq(Peer):
    """RabbitMQ's cluster and clients in the contest."""

    version = rabbitmq_cluster.VERSION
    cluster_type = rabbitmq_cluster.RabbitMq
    clients = ("Java", "Python")
    warm_up = (0.5, 0)
    rehearsal = 1
    counts_only_what_is_kept = True
    committers = TASKS

    @staticmethod
    def install():
        rabbitmq_cluster.install()
        return java_driver("RabbitMq", rabbitmq_cluster.install_client()), python_driver("rabbitmq")


class Nats(Peer):
    """NATS's cluster and clients in the contest."""

    version = nats_cluster.VERSION.removeprefix("v")
    cluster_type = nats_cluster.Nats
    clients = ("Go", "Python")
    warm_up = (0, 0)

    @staticmethod
    def install():
        nats_cluster.install()
        return go_driver(), python_driver("nats")


ENTRANTS = {"Kafka": Kafka, "RocketMQ": RocketMq, "RabbitMQ": RabbitMq, "NATS": Nats, GATEWAY: Gateway}
