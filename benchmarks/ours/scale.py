"""What 100,000 topics and 100 broker groups cost."""

import resource
import subprocess
import sys
import time
from contextlib import AsyncExitStack, contextmanager

import trio

import mqcluster
from benchmarks.bench import MB, expect, once
from benchmarks.ours.crowds import cpu_s, create_topics
from benchmarks.ours.group import POLL_S
from benchmarks.ours.memory import memory_mb
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.cluster.broker import open_broker
from mqcluster.cluster.settings import Settings
from mqcluster.protocol.net.address import free_addresses

_WATCHING_S = 10


@contextmanager
def _name_server():
    (address,) = free_addresses(1)
    command = [sys.executable, "-m", "mqcluster", "namesrv", "--listen", address, "--stop-with-stdin"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        yield address, process


async def _topics(bench, group, address, server):
    count = bench.count(100_000)
    async with mqcluster.connect(address) as client:
        await create_topics(client, [f"topic-{number}" for number in range(count)])
        await trio.sleep(2)
        start = time.perf_counter()
        expect("topics", len(await client.admin.topics()), count)
        listing_s = time.perf_counter() - start
        expect("routes", len(await client.admin.routes()), count)
    (broker,) = group.processes.values()
    state_mb = sum(path.stat().st_size for path in group.root.glob("*/state.db")) / MB
    return {"broker MB": memory_mb(broker), "state MB": state_mb, "server MB": memory_mb(server), "list s": listing_s}


@once
def topics(bench):
    """In a group of one, since every replica holds the same."""
    with (
        bench.scratch() as root,
        _name_server() as (address, server),
        LocalGroup(root, free_addresses(1), ["--namesrv", address]) as group,
    ):
        return trio.run(_topics, bench, group, address, server)


async def _groups(bench, root, address, server):
    count = max(bench.count(100), 2)
    async with AsyncExitStack() as stack:
        for number in range(count):
            options = {"listen": "127.0.0.1:0", "broker_group": f"group-{number}", "namesrv": (address,)}
            await stack.enter_async_context(open_broker(Settings(root / str(number), **options)))
        client = await stack.enter_async_context(mqcluster.connect(address))
        while len(await client.admin.status()) < count:  # noqa: ASYNC110
            await trio.sleep(POLL_S)
        await trio.sleep(bench.seconds(_WATCHING_S))
        before_s = cpu_s(server.pid)
        await trio.sleep(bench.seconds(_WATCHING_S))
        return {
            "server %": (cpu_s(server.pid) - before_s) / bench.seconds(_WATCHING_S) * 100,
            "server MB": memory_mb(server),
        }


@once
def groups(bench):
    """Each is one broker in this process, so only the name server's figures mean anything."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with bench.scratch() as root, _name_server() as (address, server):
        return trio.run(_groups, bench, root, address, server)
