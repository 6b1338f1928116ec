"""Some of the scenarios again, with `namesrvAddr` naming only a name server."""

import subprocess
import sys
from dataclasses import replace

import pytest
import trio
from e2e.rocketmq_clients.programs import VERSIONS
from e2e.rocketmq_clients.targets import REAL, mqcluster_brokers
from support import until_all_follow

import mqcluster
from benchmarks.peers.cluster import TIED
from mqcluster.protocol.net.address import free_addresses

pytestmark = pytest.mark.skipif(REAL, reason="RocketMQ always has a name server")

SCENARIOS = (
    "Routes.routeAndCluster",
    "Routes.unknownTopic",
    "Routes.firstSendCreatesTopic",
    "Routes.unsupportedRequest",
    "Retrying.deadLetterAfterLastRetry",
    "Mqadmin.updateTopicInCluster",
    "Mqadmin.topicList",
)


@pytest.fixture(scope="module")
def target(module_secret, tmp_path_factory):
    listen, gateway = free_addresses(2)
    command = [sys.executable, "-m", "mqcluster", "namesrv", "--listen", listen, "--rocketmq", gateway]
    with subprocess.Popen([*TIED, *command, "--rocketmq-anonymous"]) as name_server:
        try:
            with mqcluster_brokers(tmp_path_factory.mktemp("brokers"), "--namesrv", listen) as target:
                trio.run(until_registered, listen)
                yield replace(target, name_servers=gateway)
        finally:
            name_server.kill()


async def until_registered(name_server):
    async with mqcluster.connect(name_server) as client:
        await until_all_follow(client)


@pytest.mark.parametrize("case", [(version, name, "json") for name in SCENARIOS for version in VERSIONS], ids="-".join)
def test_scenario(runs, case):
    runs[case].expect_pass()
