"""What the programs run against: three mqcluster brokers, or real RocketMQ with the same delays."""

import os
import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field

from support import PATIENCE_S

from benchmarks.peers import rocketmq_cluster
from mqcluster import blocking
from mqcluster.cli.local_group import LocalGroup
from mqcluster.protocol.address import free_addresses

REAL = os.environ.get("ROCKETMQ_TARGET") == "real"
# RocketMQ's first retry waits for level 3.
_LEVELS = "1s 3s 1s 1s 1s"


@dataclass
class Target:
    name_servers: str
    brokers: int
    client_properties: dict = field(default_factory=dict)
    secrets: dict = field(default_factory=dict)
    group: "Gateways | None" = None


class Gateways(LocalGroup):
    """Three brokers, each with its own port for RocketMQ's protocol."""

    def __init__(self, root, options):
        addresses = free_addresses(6)
        super().__init__(root, addresses[:3])
        self.gateways, self._shared = dict(zip(addresses[:3], addresses[3:], strict=True)), options

    def start(self, address):
        self._options = [*self._shared, "--rocketmq", self.gateways[address]]
        super().start(address)

    def connect(self):
        return blocking.connect(self.servers, timeout=PATIENCE_S)


@contextmanager
def mqcluster_brokers(root):
    options = ["--delay-levels", _LEVELS, "--transaction-timeout", "1s", "--transaction-check-interval", "1s"]
    options += ["--transaction-check-max", "255", "--rocketmq-anonymous"]
    with Gateways(root, options) as group:
        with group.connect() as client:
            client.admin.topics()
        yield Target(";".join(group.gateways.values()), 3, group=group)
    for address in group.addresses:
        shutil.rmtree(group.data_dir(address))


@contextmanager
def real_rocketmq(root):
    settings = {
        "brokerClusterName": "DefaultCluster",
        "messageDelayLevel": _LEVELS,
        "transactionTimeOut": 1000,
        "transactionCheckInterval": 1000,
        "transactionCheckMax": 255,
        "enablePropertyFilter": "true",
        "timerPrecisionMs": 100,
        "mappedFileSizeCommitLog": 64 << 20,
    }
    with rocketmq_cluster.RocketMq(root, replicated=False, **settings):
        yield Target(rocketmq_cluster.NAME_SERVER, 1)
    shutil.rmtree(root / "0" / "store")
