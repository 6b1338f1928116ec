"""Each peer: its cluster, and its native and Python clients."""

from benchmarks.peers import kafka_cluster, nats_cluster, rabbitmq_cluster, rocketmq_cluster
from benchmarks.rivals.drivers.process import go_driver, java_driver, python_driver
from benchmarks.rivals.gateway import Gateway
from benchmarks.rivals.peer import Peer
from benchmarks.rivals.rows import GATEWAY
from mqcluster.cli.bench.workloads import TASKS


class Kafka(Peer):
    version, cluster_type, clients = kafka_cluster.VERSION, kafka_cluster.Kafka, ("Java", "Python")
    warm_up, rehearsal, committers = (2, 0), 4, TASKS
    offsets_per_commit = 2  # the message, and the marker

    @staticmethod
    def install():
        return java_driver("Kafka", kafka_cluster.install(), kafka_cluster.QUIET), python_driver("kafka")


class RocketMq(Peer):
    version, cluster_type, clients = rocketmq_cluster.VERSION, rocketmq_cluster.RocketMq, ("Java", "Python")
    warm_up, rehearsal = (2, 1), 4  # Python's requests warm the proxy

    @staticmethod
    def install():
        return java_driver("RocketMq", rocketmq_cluster.install()), python_driver("rocketmq")


class RabbitMq(Peer):
    version, cluster_type, clients = rabbitmq_cluster.VERSION, rabbitmq_cluster.RabbitMq, ("Java", "Python")
    warm_up, rehearsal, committers = (0.5, 0), 1, TASKS

    @staticmethod
    def install():
        rabbitmq_cluster.install()
        return java_driver("RabbitMq", rabbitmq_cluster.install_client()), python_driver("rabbitmq")


class Nats(Peer):
    version, cluster_type, clients = nats_cluster.VERSION.removeprefix("v"), nats_cluster.Nats, ("Go", "Python")
    warm_up = (0, 0)

    @staticmethod
    def install():
        nats_cluster.install()
        return go_driver(), python_driver("nats")


ENTRANTS = {"Kafka": Kafka, "RocketMQ": RocketMq, "RabbitMQ": RabbitMq, "NATS": Nats, GATEWAY: Gateway}
