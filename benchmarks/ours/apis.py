"""The same work through trio, asyncio and blocking, and how soon a program or a test can start."""

import asyncio
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial

import trio

import mqcluster
from benchmarks.bench import LABELS, TOPIC, bodies_for, chunks_for, chunks_of, expect, percentiles_ms, time_each
from benchmarks.ours.group import on_group, put_all, settled
from mqcluster import aio, blocking

# The APIs take short turns, since a machine's speed drifts by more than they differ.
_SEND_S = 0.4
_ROUNDS = 5
_STARTS = 5
_FIXTURE = """
import tempfile, time, pytest
began = time.perf_counter()
from mqcluster.testing import Brokers
with tempfile.TemporaryDirectory() as folder, Brokers(folder) as brokers:
    brokers.client.send("t", b"")
    print(time.perf_counter() - began)
"""


class Tally:
    """A handler that ends its consumer after the last message."""

    def __init__(self, count):
        self.left_bytes = count * 100
        self.stop = None

    def handle(self, message):
        self.left_bytes -= len(message.body)
        if not self.left_bytes:
            self.stop()

    async def handle_async(self, message):
        self.left_bytes -= len(message.body)
        if not self.left_bytes:
            self.stop()


async def _put(client, seconds):
    async with client.producer() as producer:
        for chunk in chunks_for(100, seconds):
            for body in chunk:
                await producer.put(TOPIC, body)
    return producer.stored


def _put_blocking(client, seconds):
    with client.producer() as producer:
        for chunk in chunks_for(100, seconds):
            for body in chunk:
                producer.put(TOPIC, body)
    return producer.stored


async def _keyed(client, seconds):
    async with client.producer() as producer:
        for chunk in chunks_for(100, seconds):
            for body, (key, tag) in zip(chunk, LABELS, strict=True):
                await producer.put(TOPIC, body, shard_key=key, tag=tag)
    return producer.stored


def _keyed_blocking(client, seconds):
    with client.producer() as producer:
        for chunk in chunks_for(100, seconds):
            for body, (key, tag) in zip(chunk, LABELS, strict=True):
                producer.put(TOPIC, body, shard_key=key, tag=tag)
    return producer.stored


async def _send(client, seconds):
    return await time_each(partial(client.send, TOPIC), bodies_for(100, seconds))


def _send_blocking(client, seconds):
    times_s = []
    for body in bodies_for(100, seconds):
        start = time.perf_counter()
        client.send(TOPIC, body)
        times_s.append(time.perf_counter() - start)
    return times_s


async def _read(client, count, group):
    left_bytes = count * 100
    async with client.subscribe(TOPIC, group=group) as messages:
        async for message in messages:
            message.ack()
            if not (left_bytes := left_bytes - len(message.body)):
                return count
    return 0


def _read_blocking(client, count, group):
    left_bytes = count * 100
    with client.subscribe(TOPIC, group=group) as messages:
        for message in messages:
            message.ack()
            if not (left_bytes := left_bytes - len(message.body)):
                return count
    return 0


async def _handle(client, count, group):
    tally = Tally(count)
    if isinstance(client, aio.Client):
        tally.stop = (task := asyncio.create_task(client.consume(TOPIC, tally.handle_async, group=group))).cancel
        await asyncio.wait([task])
    else:
        with trio.CancelScope() as scope:
            tally.stop = scope.cancel
            await client.consume(TOPIC, tally.handle_async, group=group)
    return count - tally.left_bytes // 100


def _handle_blocking(client, count, group):
    tally = Tally(count)
    tally.stop = client.close
    client.consume(TOPIC, tally.handle, group=group)
    return count - tally.left_bytes // 100


async def _through(api, servers, work, *arguments):
    """Return the work's result, and the seconds that it took."""

    async def run(module):
        async with module.connect(servers) as client:
            await client.admin.topic(TOPIC)
            start = time.perf_counter()
            return await work(client, *arguments), time.perf_counter() - start

    def run_blocking():
        with blocking.connect(servers) as client:
            client.admin.topic(TOPIC)
            start = time.perf_counter()
            return globals()[f"{work.__name__}_blocking"](client, *arguments), time.perf_counter() - start

    if api == "trio":
        return await run(mqcluster)
    return await trio.to_thread.run_sync(run_blocking if api == "blocking" else lambda: asyncio.run(run(aio)))


APIS = ("trio", "aio", "blocking")


@on_group
async def sending(bench, group, client):
    figures = defaultdict(list)
    stored = 0
    for name, work in (("send", _send), ("put", _put), ("keyed", _keyed)):
        for api in APIS * _ROUNDS:
            result, elapsed_s = await _through(api, group.servers, work, bench.seconds(_SEND_S))
            stored += len(result) if work is _send else result
            figures[f"{name}, {api}"].append(percentiles_ms(result)["p50"] if work is _send else result / elapsed_s)
    expect("messages in the topic", (await client.admin.topic(TOPIC)).messages, stored)
    return {key: statistics.median(samples) for key, samples in figures.items()}


@on_group
async def reading(bench, group, client):
    count, _ = await put_all(client, chunks_of(100, bench.count(500_000)))
    await settled(client)
    figures = defaultdict(list)
    for name, work in (("read", _read), ("ack", _read), ("handle", _handle)):
        for turn, api in enumerate(APIS * _ROUNDS):
            consumers = None if name == "read" else f"{name}-{turn}"
            read, elapsed_s = await _through(api, group.servers, work, count, consumers)
            expect("messages read", read, count)
            expect("the lag", consumers and (await client.admin.group(consumers)).lag, consumers and 0)
            figures[f"{name}, {api}"].append(count / elapsed_s)
    return {key: statistics.median(samples) for key, samples in figures.items()}


def starting(bench):
    def time_ms(*arguments):
        start = time.perf_counter()
        printed = subprocess.run([sys.executable, *arguments], check=True, capture_output=True).stdout
        return 1000 * (float(printed) if _FIXTURE in arguments else time.perf_counter() - start)

    programs = {"fixture": ("-c", _FIXTURE), "help": ("-m", "mqcluster", "--help")}
    programs |= {name: ("-c", f"import {name}") for name in ("mqcluster", "mqcluster.aio", "mqcluster.blocking")}
    return {name: statistics.median(time_ms(*program) for _ in range(_STARTS)) for name, program in programs.items()}
