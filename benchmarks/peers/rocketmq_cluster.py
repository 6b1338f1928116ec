"""RocketMQ in controller mode: a name server with the controller in it, three brokers, and a proxy if asked for.

DLedger mode is not used, since it ignores SYNC_FLUSH and acknowledges before any broker has synced.
"""

import json
import os
import subprocess

from benchmarks.peers.cluster import NODES, Cluster, write_properties
from benchmarks.peers.install import from_maven
from benchmarks.peers.isolation import require_isolation

VERSION = "5.5.1"
NAME_SERVER = "127.0.0.1:9876"
PROXY = "127.0.0.1:8081"
BROKER_PORTS = [10911, 10921, 10931]
_CONTROLLER_PORT = 9878

# Its start script's options, less the 8 GB of heap that it touches at once: three of those would not fit.
_JVM = [
    "-Xmx2g",
    "-XX:+UseG1GC",
    "-XX:G1HeapRegionSize=16m",
    "-XX:G1ReservePercent=25",
    "-XX:InitiatingHeapOccupancyPercent=30",
    "-XX:SoftRefLRUPolicyMSPerMB=0",
    "-XX:MaxDirectMemorySize=15g",
    "--add-opens=java.base/java.nio=ALL-UNNAMED",
    "--add-opens=java.base/sun.nio.ch=ALL-UNNAMED",
    "--add-opens=java.base/jdk.internal.ref=ALL-UNNAMED",
]
_ON_LOOPBACK = {"bindAddress": "127.0.0.1", "brokerIP1": "127.0.0.1", "brokerIP2": "127.0.0.1"}
_REPLICATED = {
    "enableControllerMode": "true",
    "controllerAddr": f"127.0.0.1:{_CONTROLLER_PORT}",
    "totalReplicas": 3,
    "inSyncReplicas": 2,
    "minInSyncReplicas": 2,
}
_TUNED = {
    # Queue under load, where the default refuses whatever has waited 200 ms.
    "waitTimeMillsInSendQueue": 30_000,
    "osPageCacheBusyTimeOutMills": 30_000,
    "slaveTimeout": 30_000,
    "syncFlushTimeout": 30_000,
    # The defaults move 32 KiB to a slave, and 32 messages to a consumer, at a time.
    "haTransferBatchSize": 1 << 20,
    "maxTransferCountOnMessageInMemory": 1024,
    "maxTransferBytesOnMessageInMemory": 1 << 20,
    # An idle slave joins a new master's in-sync set only on a heartbeat, by default 5 s apart.
    "haSendHeartbeatInterval": 200,
    # A slave learns where to copy from when it registers. This is the shortest period allowed.
    "registerNameServerPeriod": 10_000,
    # By default, old files are deleted only at 4 in the morning.
    "deleteWhen": ";".join(f"{hour:02}" for hour in range(24)),
    # Each of these threads waits for one timer's flush at a time.
    "timerPutMessageThreadNum": 32,
}


def install():
    """Return the class path of the servers, the Java client and the admin tools."""
    parts = ("broker", "namesrv", "proxy", "tools")
    return from_maven("rocketmq", *(f"org.apache.rocketmq:rocketmq-{part}:{VERSION}" for part in parts))


def install_grpc_client():
    return from_maven("rocketmq-grpc-client", "org.apache.rocketmq:rocketmq-client-java:5.2.2")


def mqadmin(root, command):
    """Run one of RocketMQ's admin commands, and return what it prints. It exits with 0 even if it fails."""
    java = ["java", f"-Duser.home={root}", "-cp", install(), "org.apache.rocketmq.tools.command.MQAdminStartup"]
    return subprocess.check_output(
        [*java, *command.split(), "-n", NAME_SERVER],
        env=os.environ | {"ROCKETMQ_HOME": str(root)},
        stderr=subprocess.STDOUT,
        text=True,
    )


class RocketMq(Cluster):
    """With `replicated=False` it is one broker, which starts sooner. `settings` go into each broker.conf."""

    def __init__(self, root, replicated=True, **settings):
        self._class_path = install()  # first, since nothing can be downloaded from inside the namespace
        require_isolation()
        super().__init__(root)
        self._nodes = NODES if replicated else NODES[:1]
        self._settings = _TUNED | (_REPLICATED if replicated else {}) | settings

    def launch(self):
        settings = {
            "bindAddress": "127.0.0.1",
            "listenPort": 9876,
            "enableControllerInNamesrv": str(len(self._nodes) > 1).lower(),
            "controllerDLegerGroup": "bench",
            "controllerDLegerPeers": f"n0-127.0.0.1:{_CONTROLLER_PORT}",
            "controllerDLegerSelfId": "n0",
        }
        self._java("namesrv", "namesrv.NamesrvStartup", "-c", write_properties(self.root / "namesrv.conf", settings))
        self.wait_for_port("namesrv", 9876)
        for node in self._nodes:
            self.start(node)
        for node in self._nodes:
            self.wait_for_port(node, self.port(node))

    def port(self, node):
        return BROKER_PORTS[node]

    def address(self, node, client):
        if client != "Python":
            return NAME_SERVER
        if "proxy" not in self.processes:
            self.start_proxy()
        return PROXY

    def start(self, node):
        settings = {
            "brokerClusterName": "bench",
            "brokerName": "bench",
            "namesrvAddr": NAME_SERVER,
            "listenPort": BROKER_PORTS[node],
            "haListenPort": BROKER_PORTS[node] + 1,
            "flushDiskType": "SYNC_FLUSH",
        }
        config = write_properties(self.root / f"{node}.conf", _ON_LOOPBACK | settings | self._settings)
        self._java(node, "broker.BrokerStartup", "-c", config)

    def start_proxy(self):
        """The gRPC clients, Python's among them, reach the brokers only through this."""
        settings = {
            "proxyMode": "cluster",
            "rocketMQClusterName": "bench",
            "namesrvAddr": NAME_SERVER,
            "localServeAddr": "127.0.0.1",
            "remotingAccessAddr": "127.0.0.1",
            "topicRouteServiceCacheRefreshSeconds": 1,
        }
        config = self.root / "proxy.json"
        config.write_text(json.dumps(settings))
        self._java("proxy", "proxy.ProxyStartup", "-pc", config)
        self.wait_for_port("proxy", 8081)

    def _java(self, name, main, *arguments):
        home = self.root / str(name)  # its store and its logs go under user.home
        home.mkdir(exist_ok=True)
        command = ["java", *_JVM, f"-Duser.home={home}", "-cp", self._class_path, f"org.apache.rocketmq.{main}"]
        self.spawn(name, [*command, *arguments], {"ROCKETMQ_HOME": str(home), "NAMESRV_ADDR": NAME_SERVER})
