"""Transactions and request-reply."""

import statistics
import time
from functools import partial

import trio

from benchmarks.bench import TOPIC, bodies_for, body_pool, expect, percentiles_ms, time_each
from benchmarks.ours.group import expect_stored, on_group, settled
from benchmarks.ours.memory import largest_mb
from benchmarks.ours.sending import in_tasks
from mqcluster.cli.bench import workloads
from mqcluster.cli.bench.workloads import commit
from mqcluster.protocol.util.tasks import background

_TASKS = 64
_ROUNDS = 5


@on_group
async def committing(bench, group, client):
    """Transactions and plain sends take turns, since a machine's speed drifts over the length of a run."""
    rates = {"commit": [], "send": []}
    stored = 0
    for name, send in (("commit", partial(commit, client)), ("send", client.send)) * _ROUNDS:
        count, elapsed_s = await workloads.in_tasks([send] * _TASKS, TOPIC, bench.seconds(0.5))
        rates[name].append(count / elapsed_s)
        stored += count
    await expect_stored(client, stored)
    return {name: statistics.median(samples) for name, samples in rates.items()}


@on_group
async def request(bench, group, client):
    async with background() as nursery:
        nursery.start_soon(partial(client.respond, TOPIC, lambda message: message.body, group="echo"))
        expect("the reply", await client.request(TOPIC, b"ready?"), b"ready?")
        return percentiles_ms(await time_each(partial(client.request, TOPIC), bodies_for(100, bench.seconds(1.5))))


@on_group
async def undecided(bench, group, client):
    """Memory and the rate of ordinary sends: with no undecided transactions, a tenth of them, and all."""
    count = bench.count(100_000)
    body = body_pool(100)[0][0]
    results = {}
    made = 0

    async def leave_undecided(until):
        nonlocal made
        while made < until:
            made += 1
            async with client.transaction("halves", body, producer_group="bench", shard_key=str(made)) as transaction:
                transaction.defer()

    await in_tasks(bench, _TASKS, client.send)
    for name, until in (("none", 0), ("a tenth", count // 10), ("all", count)):
        async with trio.open_nursery() as nursery:
            for _ in range(_TASKS):
                nursery.start_soon(leave_undecided, until)
        await settled(client)
        results[f"rate with {name}"] = (await in_tasks(bench, _TASKS, client.send))[1]
        results[f"MB with {name}"] = largest_mb(group)
    start = time.perf_counter()
    expect("undecided transactions", len(await client.admin.transactions()), count)
    return results | {"seconds to list": time.perf_counter() - start}
