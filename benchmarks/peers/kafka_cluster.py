"""Three Kafka nodes, each a broker and a KRaft controller, that sync every append."""

from benchmarks.peers.cluster import NODES, Cluster, write_properties
from benchmarks.peers.install import from_maven, run_tool

VERSION = "4.4.0"
_CLUSTER_ID = "bWVhc3VyZWQtYmVzaWRlLQ"
_PORTS = [9092, 9192, 9292]  # each node's controller has the next

QUIET = "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"
# The options of its start script, which also opens JMX.
_JVM = [
    "-Xms1G",
    "-Xmx1G",
    "-XX:+UseG1GC",
    "-XX:MaxGCPauseMillis=20",
    "-XX:InitiatingHeapOccupancyPercent=35",
    "-XX:+ExplicitGCInvokesConcurrent",
    "-XX:MaxInlineLevel=15",
]
_SETTINGS = {
    "process.roles": "broker,controller",
    "controller.listener.names": "CONTROLLER",
    "controller.quorum.voters": ",".join(f"{node}@127.0.0.1:{_PORTS[node] + 1}" for node in NODES),
    "min.insync.replicas": 2,
    "log.flush.interval.messages": 1,
    "auto.create.topics.enable": "false",
    "group.initial.rebalance.delay.ms": 0,
    # The default of 50 gives each follower more files to sync.
    "offsets.topic.num.partitions": 3,
    "transaction.state.log.num.partitions": 3,
    "share.coordinator.state.topic.num.partitions": 3,
    # So that a share group's members get their partitions at once, and not over 5 s or more.
    "group.share.min.heartbeat.interval.ms": 500,
    "group.share.heartbeat.interval.ms": 500,
    # How many of a partition's messages a share group may have in flight. This is the most, and the default is 2,000.
    "group.share.max.partition.max.record.locks": 10_000,
    "group.share.partition.max.record.locks": 10_000,
    "log.segment.delete.delay.ms": 0,
    "log.retention.check.interval.ms": 5000,  # by default 5 minutes, so that no sample would meet retention
    "log.initial.task.delay.ms": 5000,
    # The kernel sizes the socket buffers. The defaults fix them at 100 and 64 KiB.
    "socket.send.buffer.bytes": -1,
    "socket.receive.buffer.bytes": -1,
    "replica.socket.receive.buffer.bytes": -1,
    "replica.fetch.max.bytes": 8 << 20,
    # By default, a follower that asks a new leader too soon waits a second.
    "replica.fetch.backoff.ms": 50,
}


def install():
    """Return the class path of the server and the Java client."""
    return from_maven("kafka", f"org.apache.kafka:kafka_2.13:{VERSION}", "org.slf4j:slf4j-simple:1.7.36")


class Kafka(Cluster):
    """Configures and starts the Kafka nodes."""

    def __init__(self, root):
        super().__init__(root)
        self._java = ["java", QUIET, "-cp", install()]
        for node in NODES:
            client = f"PLAINTEXT://127.0.0.1:{_PORTS[node]}"
            listeners = f"{client},CONTROLLER://127.0.0.1:{_PORTS[node] + 1}"
            own = {"node.id": node, "log.dirs": root / str(node), "listeners": listeners}
            config = write_properties(root / f"{node}.conf", _SETTINGS | own | {"advertised.listeners": listeners})
            tool = "-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool"
            run_tool(*self._java, *tool, "format", "-t", _CLUSTER_ID, "-c", config)

    def start(self, node):
        self.spawn(node, [*self._java, *_JVM, "kafka.Kafka", self.root / f"{node}.conf"])

    def port(self, node):
        return _PORTS[node]

    def address(self, node, client):
        return ",".join(f"127.0.0.1:{port}" for port in _PORTS)
