"""mqcluster behind its RocketMQ gateway, driven by the Java program that drives RocketMQ."""

import sys
from importlib.metadata import version

from benchmarks.bench import BenchError
from benchmarks.peers import rocketmq_cluster
from benchmarks.peers.cluster import NODES, Cluster
from benchmarks.rivals.drivers.process import java_driver
from benchmarks.rivals.peer import Peer
from mqcluster import Error, blocking

_ADDRESSES = [f"127.0.0.1:{9400 + node}" for node in NODES]


class _Brokers(Cluster):
    """mqcluster's brokers with their RocketMQ gateways, started as a peer's cluster is."""

    def start(self, node):
        command = [sys.executable, "-P", "-m", "mqcluster", "join", "--broker-group", "bench", "--data-dir", str(node)]
        command += ["--listen", _ADDRESSES[node], "--peers", ",".join(_ADDRESSES)]
        self.spawn(node, [*command, "--rocketmq", self.address(node, "Java"), "--rocketmq-anonymous"])

    def port(self, node):
        return rocketmq_cluster.BROKER_PORTS[node]


class Gateway(Peer):
    """The contestant that is mqcluster under RocketMQ's Java client."""

    version = version("mqcluster")
    cluster_type = _Brokers
    clients = ("Java",)
    warm_up = (2,)
    rehearsal = 2

    @staticmethod
    def install():
        return (java_driver("RocketMq", rocketmq_cluster.install()),)

    def _admin(self, verb, node, topic, *rest):
        """The driver's own way asks RocketMQ's controller."""
        if verb in ("hold", "resume"):
            return super()._admin(verb, node, topic, *rest)
        try:
            with blocking.connect(_ADDRESSES) as client:
                if verb == "leader":
                    return [_ADDRESSES.index(client.admin.status()[0].leader)]
                if verb == "stored":
                    return [sum(client.admin.topic(topic).end_offsets)]
                return {"create": client.admin.create_topic, "delete": client.admin.delete_topic}[verb](topic)
        except Error as error:
            raise BenchError(str(error)) from None
