"""What the programs run against: three mqcluster brokers, or real RocketMQ with the same delays."""

import os
import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field

import trio
from support import until, until_all_follow

import mqcluster
from benchmarks.peers import rocketmq_cluster
from benchmarks.peers.rocketmq_cluster import mqadmin
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.protocol.net.address import free_addresses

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
        self.gateways = dict(zip(addresses[:3], addresses[3:], strict=True))
        own_options = {address: ["--rocketmq", gateway] for address, gateway in self.gateways.items()}
        super().__init__(root, addresses[:3], options, own_options)


async def _until_ready(group, credentials):
    async with mqcluster.connect(group.servers, credentials=credentials) as client:
        await until_all_follow(client)


@contextmanager
def mqcluster_brokers(root, *more_options, operator=None):
    """With an `Operator`, they take only its users."""
    options = ["--delay-levels", _LEVELS, "--transaction-timeout", "1s", "--transaction-check-interval", "1s"]
    options += ["--transaction-check-max", "255", *more_options]
    options += ["--credentials", operator.server] if operator else ["--rocketmq-anonymous"]
    with Gateways(root, options) as group:
        trio.run(_until_ready, group, operator and operator.file_of("admin"))
        yield Target(";".join(group.gateways.values()), 3, group=group)
    for address in group.addresses:
        shutil.rmtree(group.data_dir(address))


@contextmanager
def real_rocketmq(root, **more_settings):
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
    with rocketmq_cluster.RocketMq(root, replicated=False, **settings, **more_settings):
        # The broker registers with the name server some seconds after its port opens.
        trio.run(until, lambda: "queueDatas" in mqadmin(root, "topicRoute -t TBW102"))
        yield Target(rocketmq_cluster.NAME_SERVER, 1)
    shutil.rmtree(root / "0" / "store")
