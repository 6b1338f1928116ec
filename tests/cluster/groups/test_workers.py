"""Consumers in real processes, which die or are told to stop."""

import signal
import subprocess
import sys

import pytest
import trio
from support import PATIENCE_S

from tests.cluster.groups.members import feed, fill, numbers, owed, until_feed

WORKER = """
import os, signal, sys, trio, mqcluster

async def die(message):
    await trio.sleep(0.001)
    if message.body == b"4":
        os._exit(9)

async def terminate(message):
    os.kill(os.getpid(), signal.SIGTERM)
    await trio.sleep(0.2)

async def main(address, handler, concurrency, ordered):
    async with mqcluster.connect(address) as client:
        await client.consume(
            "t", globals()[handler], group="g", concurrency=int(concurrency), ordered=ordered == "True", idle=0.3
        )

trio.run(main, *sys.argv[1:])
"""


async def run_worker(broker, *arguments):
    command = [sys.executable, "-P", "-c", WORKER, broker.address, *map(str, arguments)]
    with trio.fail_after(PATIENCE_S):
        return (await trio.run_process(command, stdin=subprocess.DEVNULL, check=False)).returncode


async def until_only_4_is_dead(client, work):
    """Return how many workers died. The first death names no culprit; each later one is a failure."""
    await fill(client, 10)
    await client.admin.update_group("g", max_retries=1, retry_delays=[0])
    deaths = 0
    while (await client.admin.group("g")).lag or not deaths:
        deaths += await work() != 0
        await until_feed(client, lambda info: not info.members)
        assert deaths < 6
    (letter,) = await client.admin.dead_letters("g")
    assert (numbers([letter.message]), letter.message.attempt) == ([4], 2)
    assert "worker died" in letter.error
    return deaths


@pytest.mark.parametrize(("concurrency", "ordered"), [(10, False), (1, True)])
async def test_of_ten_fetched_only_the_one_that_kills_its_worker_dies(broker, client, concurrency, ordered):
    assert await until_only_4_is_dead(client, lambda: run_worker(broker, "die", concurrency, ordered)) >= 3


@pytest.mark.parametrize("death", [ValueError(), SystemExit(1)])
async def test_an_exception_that_ends_the_block_counts_as_a_death(client, death):
    async def work():
        try:
            async with client.subscribe("t", group="g", idle=0.1) as subscription:
                async for message in subscription:
                    if message.body == b"4":
                        raise death
                    message.ack()
        except type(death):
            return 1
        return 0

    assert await until_only_4_is_dead(client, work) >= 3


async def test_sigterm_drains_and_then_ends_the_process(broker, client):
    await fill(client, 3)
    assert await run_worker(broker, "terminate", 1, False) == -signal.SIGTERM
    assert (await feed(client)).members == ()
    assert await owed(client) == [1, 2]
