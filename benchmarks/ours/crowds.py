"""Many topics, and many consumers that have nothing to do."""

import gc
import itertools
import os
import random
import resource
import time
from pathlib import Path

import trio

import mqcluster
from benchmarks.bench import TOPIC, chunks_for, expect, once
from benchmarks.ours.group import on_group, settled

_BUSY_TOPICS = 100
_TOPICS = 10_000
_CONSUMERS = 2000
_AT_ONCE = 100
# Members go idle after 10 s without a message. Their long polls end every 60 s, so that is a whole cycle.
_SETTLING_S = 13
_WATCHING_S = 60


async def create_topics(client, names):
    names = iter(names)

    async def create():
        for name in names:
            await client.admin.create_topic(name)

    async with trio.open_nursery() as nursery:
        for _ in range(_AT_ONCE):
            nursery.start_soon(create)


async def _put_round(bench, client, topics):
    for topic in topics:
        await client.send(topic, b"")
    start = time.perf_counter()
    turns = itertools.cycle(topics)
    async with client.producer() as producer:
        for chunk in chunks_for(100, bench.seconds(1.5)):
            for body, topic in zip(chunk, turns, strict=False):
                await producer.put(topic, body)
    return producer.stored, time.perf_counter() - start


@on_group
async def topics(bench, group, client):
    names = [f"topic-{number:05}" for number in range(max(bench.count(_TOPICS), _BUSY_TOPICS))]
    busy = names[:: len(names) // _BUSY_TOPICS][:_BUSY_TOPICS]
    rates = {}
    stored = 0
    shuffled = random.Random(0).sample(names, len(names))
    for key, new, used in (("few", busy, busy), ("many", names, busy), ("all", (), shuffled)):
        await create_topics(client, new)
        await trio.sleep(bench.seconds(1.5))  # for the checkpoint
        count, elapsed_s = await _put_round(bench, client, used)
        rates[key] = count / elapsed_s
        stored = stored + count + len(used)
    expect("messages in the topics", sum(topic.messages for topic in await client.admin.topics()), stored)
    return rates


def cpu_s(pid):
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


async def _percent_of_a_core(group, seconds):
    """Return what the three brokers use together."""
    before = sum(cpu_s(process.pid) for process in group.processes.values())
    await trio.sleep(seconds)
    return (sum(cpu_s(process.pid) for process in group.processes.values()) - before) / seconds * 100


@once
@on_group
async def idle_consumers(bench, group, client):
    """Each has its own client, so its own connections, and is the only member of its group."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    # One process stands in for 2,000. A collection over all their objects would stall every one of them together.
    gc.disable()
    bench.callback(gc.enable)
    without = await _percent_of_a_core(group, bench.seconds(5))
    term = (await settled(client)).term
    readers = []
    async with trio.open_nursery() as nursery:

        async def consume(name, task_status):
            async with mqcluster.connect(group.servers) as own, own.subscribe(TOPIC, group=name) as messages:
                task_status.started()
                (await anext(messages)).ack()
                readers.append(name)

        for number in range(count := bench.count(_CONSUMERS)):
            await nursery.start(consume, f"group-{number}")
        await trio.sleep(bench.seconds(_SETTLING_S))
        with_them = await _percent_of_a_core(group, bench.seconds(_WATCHING_S))
        expect("the term", (await settled(client)).term, term)
        await client.send(TOPIC, b"wake up")
    gc.enable()
    expect("the term", (await settled(client)).term, term)
    expect("consumers that got the message", len(readers), count)
    return {"added": max(with_them - without, 0), "without": without}
