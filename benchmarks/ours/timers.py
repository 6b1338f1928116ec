"""Delayed messages: scheduling, releasing a backlog, lateness, and many waiting."""

import itertools
import os
import random
import signal
import time
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import trio

from benchmarks.bench import GB, TOPIC, bodies_for, chunks_of, expect, once, paced, percentiles_ms, time_each
from benchmarks.ours.failover import time_failover_ms
from benchmarks.ours.group import POLL_S, expect_stored, on_group, settled
from benchmarks.ours.memory import largest_mb
from mqcluster.protocol.util.tasks import background

_HOUR_LEVEL = 17
_HOUR_S = 3600
_AHEAD_S = 24 * _HOUR_S
_LEVEL_BACKLOG = 200_000
_LEAST_BACKLOG = 50_000  # at any scale, it must outlast the client's reconnecting
_TIMERS_PER_S = 5000


def _bodies(size_bytes, count):
    return itertools.chain.from_iterable(chunks_of(size_bytes, count))


async def _waiting(client):
    return sum(lane.waiting for lane in await client.admin.schedule_status())


async def _schedule_level(client, count):
    async with client.producer() as producer:
        for body in _bodies(1024, count):
            await producer.put(TOPIC, body, delay_level=_HOUR_LEVEL)


async def _schedule_distinct(client, count):
    """Give each message a millisecond of its own, in random order. Return the rate."""
    first = datetime.now(UTC) + timedelta(seconds=_HOUR_S)
    dues = [first + timedelta(milliseconds=number) for number in range(count)]
    random.Random(0).shuffle(dues)
    bodies = _bodies(100, count)
    start = time.perf_counter()
    async with client.producer() as producer:
        for body, due in zip(bodies, dues, strict=True):
            await producer.put(TOPIC, body, deliver_at=due)
    return count / (time.perf_counter() - start)


async def _make_due(group, client, count):
    """Restart the group a day ahead, as if it had been down while every timer came due."""
    expect("timers waiting", await _waiting(client), count)
    await settled(client)
    group.stop(*group.addresses)
    path = os.pathsep.join(filter(None, (str(Path(__file__).with_name("clock_ahead")), os.environ.get("PYTHONPATH"))))
    with mock.patch.dict(os.environ, PYTHONPATH=path, BENCH_CLOCK_AHEAD_S=str(_AHEAD_S)):
        for address in group.addresses:
            group.start(address)


async def _until_released(client):
    while await _waiting(client):  # noqa: ASYNC110 - the state is in another process
        await trio.sleep(POLL_S)


async def _release_rate(group, client, count):
    await _make_due(group, client, count)
    await _until_released(client)
    end = time.time() + _AHEAD_S
    await expect_stored(client, count)
    # Releasing starts before a client can have reconnected, so the start is taken from the first message.
    async with client.subscribe(TOPIC) as messages:
        return count / (end - (await anext(messages)).stored_at.timestamp())


@on_group
async def level_backlog(bench, group, client):
    count = bench.count(_LEVEL_BACKLOG)
    await _schedule_level(client, count)
    return {"release": await _release_rate(group, client, count)}


@on_group
async def distinct_backlog(bench, group, client):
    count = bench.count(1_000_000)
    return {"schedule": await _schedule_distinct(client, count), "release": await _release_rate(group, client, count)}


@on_group
async def sends_in_backlog(bench, group, client, kind):
    count = max(bench.count(_LEVEL_BACKLOG), _LEAST_BACKLOG)
    released = trio.Event()
    await {"level": _schedule_level, "distinct": _schedule_distinct}[kind](client, count)
    await _make_due(group, client, count)
    backlog = await _waiting(client)  # it also waits out the election
    expect("a backlog left when the client has reconnected", backlog > 0, True)

    async def watch():
        await _until_released(client)
        released.set()

    async with background() as nursery:
        nursery.start_soon(watch)
        bodies = itertools.takewhile(lambda _: not released.is_set(), bodies_for(100, _HOUR_S))
        times_s = await time_each(partial(client.send, TOPIC), bodies)
    await expect_stored(client, count + len(times_s))
    return {**percentiles_ms(times_s), "sends": len(times_s), "backlog at the first send": backlog}


@on_group
async def lateness(bench, group, client):
    """Each timer is sent half a second before it is due, so scheduling and releasing go on together."""
    count = bench.count(3 * _TIMERS_PER_S)
    late_s = []
    bodies = _bodies(100, count)

    async def schedule():
        first = datetime.now(UTC) + timedelta(seconds=0.5)
        async with client.producer() as producer:
            async for number in paced(count, _TIMERS_PER_S, trio.sleep):
                await producer.put(TOPIC, next(bodies), deliver_at=first + timedelta(seconds=number / _TIMERS_PER_S))

    async with client.subscribe(TOPIC, idle=5) as messages, trio.open_nursery() as nursery:
        nursery.start_soon(schedule)
        async for message in messages:
            late_s.append(time.time() - message.due_at.timestamp())
            if len(late_s) == count:
                break
    expect("timers received", len(late_s), count)
    return {**percentiles_ms(late_s), "least": min(late_s) * 1000}


@once
@on_group
async def ten_million(bench, group, client):
    bench.need_space(5 * GB)
    count = bench.count(10_000_000)
    failovers = range(bench.runs + 2)
    rng = random.Random(0)
    results = {"idle MB": largest_mb(group)}
    results["idle ms"] = [await time_failover_ms(group, client, signal.SIGKILL) for _ in failovers]
    async with client.producer() as producer:
        for body in _bodies(100, count):
            await producer.put(TOPIC, body, delay=_HOUR_S + rng.random() * _AHEAD_S)
    await settled(client)
    results["waiting MB"] = largest_mb(group)
    results["waiting ms"] = [await time_failover_ms(group, client, signal.SIGKILL) for _ in failovers]
    expect("timers waiting", await _waiting(client), count)
    return results
