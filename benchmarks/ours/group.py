"""A fresh group of three brokers for each measurement."""

import functools

import trio

import mqcluster
from benchmarks.bench import TOPIC, expect
from mqcluster.cli.bench import workloads
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.protocol.net.address import free_addresses

POLL_S = 0.01
_GIVE_UP_S = 900


def on_group(measure):
    """Make a measurement of `async def measure(bench, group, client, *arguments)`. The topic exists and is empty."""

    async def connected(bench, group, arguments):
        with trio.fail_after(_GIVE_UP_S * max(1, bench.scale)):
            async with mqcluster.connect(group.servers) as client:
                await client.admin.create_topic(TOPIC)
                await settled(client)
                return await measure(bench, group, client, *arguments)

    @functools.wraps(measure)
    def run(bench, *arguments):
        with bench.scratch() as root, LocalGroup(root, free_addresses(3)) as group:
            try:
                return trio.run(connected, bench, group, arguments)
            except Exception as error:
                for log_file in root.glob("*.log"):
                    error.add_note(f"{log_file.name} ends:\n{log_file.read_text()[-1500:]}")
                raise
            finally:
                group.kill(*group.processes)

    return run


async def settled(client, brokers=3):
    """Wait until that many brokers vote and have the whole log, and return the group's status."""
    while True:
        (status,) = await client.admin.status()
        current = [member for member in status.members if member.role in ("leader", "follower") and member.lag == 0]
        if len(current) == len(status.members) == brokers:
            return status
        await trio.sleep(POLL_S)


async def expect_stored(client, count):
    expect("messages in the topic", (await client.admin.topic(TOPIC)).messages, count)


async def put_all(client, chunks):
    """Pipeline plain messages. Return how many were acknowledged, and in how many seconds."""
    return await workloads.put_all(client, TOPIC, chunks)
