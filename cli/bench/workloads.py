"""The workloads that `mqcluster bench` and the benchmarks share. Each needs an empty topic, and checks its count."""

import itertools
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import trio

from mqcluster.cli.bench.inputs import (
    BODY_BYTES,
    Record,
    bodies_for,
    body_pool,
    chunks_for,
    in_chunks,
    percentiles_ms,
    time_on_timetable,
)
from mqcluster.client.client import Client
from mqcluster.client.consumer.subscription import Subscription
from mqcluster.protocol.errors import Error, NotFound
from mqcluster.protocol.util.clock import current_clock

TASKS = 64
_IDLE_S = 30
# How long after the last timer is sent they are all due.
_TIMER_LEAD_S = 1.5

Figures = dict[str, float]  # "rate" in messages a second, or "p50" and "p99" in milliseconds


class Trial(NamedTuple):
    """One run of a workload: where it sends, and for how long."""

    client: Client
    topic: str  # also the name of the consumer group, and of the producer group
    seconds: float


class Timed(NamedTuple):
    """How many messages were sent, and how long that took."""

    messages: int
    seconds: float


@asynccontextmanager
async def own_topics(client: Client, count: int = 1, queues: int | None = None) -> AsyncIterator[list[str]]:
    """Create topics with new names. However the block ends, delete them, and a group named like the first."""
    prefix = f"bench-{secrets.token_hex(8)}"
    topics = list[str]()
    try:
        for number in range(count):
            topics.append(f"{prefix}-{number}")
            with trio.CancelScope(shield=True):  # or it might be created after it was deleted
                await client.admin.create_topic(topics[-1], queues)
            await trio.lowlevel.checkpoint()
        yield topics
    finally:
        with trio.CancelScope(shield=True):
            try:
                for topic in topics:
                    with suppress(NotFound):
                        await client.admin.delete_topic(topic)
                with suppress(NotFound):
                    await client.admin.delete_group(topics[0])
            except Error as error:
                raise Error(f"{error} Delete any topic or group that is left with the name {prefix}-*.") from None


def _expect(what: str, actual: int, wanted: int) -> None:
    if actual != wanted:
        raise Error(f"{what}: expected {wanted:,}, found {actual:,}. The figures cannot be trusted.")


async def _checked_rate(client: Client, topics: Sequence[str], sent: Timed) -> Figures:
    stored = [sum((await client.admin.topic(topic)).end_offsets) for topic in topics]  # some may be past retention
    _expect("messages stored", sum(stored), sent.messages)
    return {"rate": sent.messages / sent.seconds}


async def put_all(client: Client, topic: str, chunks: Iterable[Iterable[bytes]]) -> Timed:
    start = time.perf_counter()
    async with client.producer() as producer:
        for chunk in chunks:
            for body in chunk:
                await producer.put(topic, body)
    return Timed(producer.stored, time.perf_counter() - start)


async def put_records(client: Client, topic: str, chunks: Iterable[Iterable[Record]]) -> Timed:
    start = time.perf_counter()
    async with client.producer() as producer:
        for chunk in chunks:
            for body, key, tag in chunk:
                await producer.put(topic, body, shard_key=key, tag=tag)
    return Timed(producer.stored, time.perf_counter() - start)


async def put_columns(client: Client, topic: str, chunks: Iterable[Sequence[Record]]) -> Timed:
    """Turning the records into lists is part of the time."""
    start = time.perf_counter()
    async with client.producer() as producer:
        for chunk in chunks:
            bodies, keys, tags = [list(map(itemgetter(field), chunk)) for field in range(3)]
            await producer.put_many(topic, bodies, shard_keys=keys, tags=tags)
    return Timed(producer.stored, time.perf_counter() - start)


async def in_tasks(sends: Iterable[Callable[[str, bytes], Awaitable[object]]], topic: str, seconds: float) -> Timed:
    """Give each of `sends` a task, which awaits `send(topic, body)` again and again."""
    count = 0

    async def keep_sending(send: Callable[[str, bytes], Awaitable[object]], bodies: Iterable[bytes]) -> None:
        nonlocal count
        for body in bodies:
            await send(topic, body)
            count += 1

    async with trio.open_nursery() as nursery:
        for send in sends:
            nursery.start_soon(keep_sending, send, bodies_for(BODY_BYTES, seconds))
        start = time.perf_counter()
    return Timed(count, time.perf_counter() - start)


async def commit(client: Client, topic: str, body: bytes) -> None:
    async with client.transaction(topic, body, producer_group=topic):
        pass


async def pipelined(trial: Trial, size_bytes: int) -> Figures:
    client, topic, seconds = trial
    return await _checked_rate(client, [topic], await put_all(client, topic, chunks_for(size_bytes, seconds)))


async def keyed(trial: Trial, records: Sequence[Record]) -> Figures:
    client, topic, seconds = trial
    return await _checked_rate(client, [topic], await put_columns(client, topic, in_chunks(records, seconds)))


async def spread(trial: Trial, count: int) -> Figures:
    """Pipeline each message to the next of `count` topics, which have one queue each."""
    client, _, seconds = trial
    chunks = chunks_for(BODY_BYTES, seconds)
    async with own_topics(client, count, queues=1) as topics:
        async with client.producer() as producer:
            for topic in topics:  # the routes are looked up before the clock starts
                await producer.put(topic, b"")
            await producer.flush()
            start = time.perf_counter()
            round_robin = itertools.cycle(topics)
            for chunk in chunks:
                for body, topic in zip(chunk, round_robin, strict=False):
                    await producer.put(topic, body)
        elapsed_s = time.perf_counter() - start
        await _checked_rate(client, topics, Timed(producer.stored, elapsed_s))
    return {"rate": (producer.stored - count) / elapsed_s}


async def one_at_a_time(trial: Trial, per_second: float) -> Figures:
    client, topic, seconds = trial
    await client.send(topic, b"")  # the route is looked up before the clock starts
    times_s = await time_on_timetable(partial(client.send, topic), per_second, seconds, trio.sleep)
    await _checked_rate(client, [topic], Timed(len(times_s) + 1, seconds))
    return percentiles_ms(times_s)


async def awaited(trial: Trial, clients: Sequence[Client] = ()) -> Figures:
    """Send from a task for each of `clients`, or else from many that share one client."""
    client, topic, seconds = trial
    sends = [each.send for each in clients or [client] * TASKS]
    return await _checked_rate(client, [topic], await in_tasks(sends, topic, seconds))


async def transactions(trial: Trial) -> Figures:
    client, topic, seconds = trial
    return await _checked_rate(client, [topic], await in_tasks([partial(commit, client)] * TASKS, topic, seconds))


class _Reader:
    """Reads and acknowledges `total` messages. Until that is set, it reads whatever comes."""

    def __init__(self, total: int = 0) -> None:
        self.total = total
        self.first_at = 0.0
        self.done_at = 0.0

    async def read(self, messages: Subscription) -> None:
        read = read_bytes = 0
        while batch := await messages.receive_batch():
            self.first_at = self.first_at or time.perf_counter()
            read_bytes += sum(map(len, batch.bodies))
            batch.ack()
            read += len(batch)
            if read == self.total:
                break
        await messages.commit()
        self.done_at = time.perf_counter()
        _expect("bytes read", read_bytes, self.total * BODY_BYTES)


async def _read_backlog(trial: Trial, count: int) -> Figures:
    """The clock starts at the first message, since joining a group takes some brokers seconds."""
    reader = _Reader(count)
    async with trial.client.subscribe(trial.topic, group=trial.topic, idle=_IDLE_S) as messages:
        await reader.read(messages)
    _expect("the group's lag", (await trial.client.admin.group(trial.topic)).lag, 0)
    return {"rate": count / (reader.done_at - reader.first_at)}


async def consume(trial: Trial) -> Figures:
    client, topic, seconds = trial
    return await _read_backlog(trial, (await put_all(client, topic, chunks_for(BODY_BYTES, seconds))).messages)


async def together(trial: Trial) -> Figures:
    """Pipeline while a group reads. The time runs until the last message is read and acknowledged."""
    client, topic, seconds = trial
    reader = _Reader()
    chunks = chunks_for(BODY_BYTES, seconds)
    async with client.subscribe(topic, group=topic, idle=_IDLE_S) as messages, trio.open_nursery() as nursery:
        nursery.start_soon(reader.read, messages)
        start = time.perf_counter()
        reader.total = (await put_all(client, topic, chunks)).messages + 1
        await client.send(topic, body_pool(BODY_BYTES)[0][0])  # wakes the reader, if it has caught up
    return {"rate": reader.total / (reader.done_at - start)}


async def release(trial: Trial) -> Figures:
    """Send timers that are all due at one moment, and time their arrival from the first to the last."""
    client, topic, seconds = trial
    chunks = chunks_for(BODY_BYTES, seconds)
    due = current_clock().now() + timedelta(seconds=seconds + _TIMER_LEAD_S)
    async with client.producer() as producer:
        for chunk in chunks:
            for body in chunk:
                await producer.put(topic, body, deliver_at=due)
    if (await client.admin.topic(topic)).messages:
        raise Error("the timers came due before all were stored. The cluster is too busy, or this clock is behind.")
    return await _read_backlog(trial, producer.stored)
