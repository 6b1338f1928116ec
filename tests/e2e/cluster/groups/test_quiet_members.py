"""The slow tests that go with tests/cluster/groups/test_quiet_members.py."""

import subprocess
import sys
import time

import trio

import mqcluster
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.protocol.groups import LEASE_S
from mqcluster.protocol.net.address import free_addresses


def test_a_handler_that_blocks_its_thread_keeps_its_lease_through_a_failover(tmp_path):
    deliveries = []

    async def first(group):
        async with mqcluster.connect(group.servers) as client:
            await client.admin.create_topic("t", 1)
            await client.send("t", b"slow")
            leader = (await client.admin.status())[0].leader

            def block(message):
                deliveries.append("first")
                command = [
                    sys.executable,
                    "-m",
                    "mqcluster",
                    "consume",
                    "t",
                    "--group",
                    "g",
                    "--servers",
                    group.servers,
                ]
                with subprocess.Popen(command, stdout=subprocess.PIPE) as rival:
                    time.sleep(2)
                    group.kill(leader)
                    time.sleep(LEASE_S + 2)
                    rival.terminate()
                    deliveries.extend(rival.stdout)

            await client.consume("t", block, group="g", idle=0.2, timeout=5)
            assert (await client.admin.group("g")).lag == 0

    with LocalGroup(tmp_path, free_addresses(3)) as group:
        trio.run(first, group)
    assert deliveries == ["first"]
