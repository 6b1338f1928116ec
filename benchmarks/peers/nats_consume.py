"""Consuming from NATS JetStream. Where nats-py offers several ways, each is measured."""

import asyncio
import json
import time

from nats.js.api import AckPolicy, ConsumerConfig

from benchmarks.bench import TOPIC, body_pool, chunks_of, expect, paced, percentiles_ms
from benchmarks.peers.nats_cluster import POLL_S, expect_stored, on_stream
from benchmarks.peers.nats_publish import Window, publish_raw

_BACKLOG = 60_000
_BATCH = 2000
_ACKS_PENDING = 20_000  # the default of 1,000 would hold NATS back


class Tally:
    """Counts what is read. Its two handlers are the callbacks that nats-py calls."""

    def __init__(self, count):
        self.count = count
        self.read = 0
        self.read_bytes = 0
        self.done = asyncio.Event()

    async def take(self, message):
        self.read += 1
        self.read_bytes += len(message.data)
        if self.read == self.count:
            self.done.set()

    async def take_and_ack(self, message):
        await message.ack()
        await self.take(message)


async def _add_durable(nc, name, **settings):
    """Create a replicated consumer with explicit acks, led by the server that the client is connected to."""
    js = nc.jetstream()
    here = (await nc.jetstream().stream_info(TOPIC)).cluster.leader
    await js.add_consumer(
        TOPIC, durable_name=name, ack_policy=AckPolicy.EXPLICIT, max_ack_pending=_ACKS_PENDING, **settings
    )
    while (await js.consumer_info(TOPIC, name)).cluster.leader != here:
        placement = json.dumps({"placement": {"preferred": here}}).encode()
        await nc.request(f"$JS.API.CONSUMER.LEADER.STEPDOWN.{TOPIC}.{name}", placement, timeout=5)
        await asyncio.sleep(5 * POLL_S)


async def _add_ephemeral(nc, name):
    """Create the cheapest consumer there is: no acks, one replica, its state in memory."""
    config = ConsumerConfig(name=name, ack_policy=AckPolicy.NONE, num_replicas=1, mem_storage=True)
    await nc.jetstream().add_consumer(TOPIC, config)


async def _add_durable_push(nc, name):
    await _add_durable(nc, name, deliver_subject=nc.new_inbox())


async def _add_nothing(nc, name):
    """An ordered consumer is made by subscribing."""


async def _ordered_push(nc, name, tally, handle):
    await nc.jetstream().subscribe(TOPIC, stream=TOPIC, cb=handle, ordered_consumer=True)
    await tally.done.wait()


async def _push(nc, name, tally, handle):
    await nc.jetstream().subscribe(TOPIC, stream=TOPIC, durable=name, cb=handle, manual_ack=True)
    await tally.done.wait()


async def _fetch(nc, name, tally, handle):
    subscription = await nc.jetstream().pull_subscribe_bind(name, TOPIC)
    while left := tally.count - tally.read:
        for message in await subscription.fetch(min(_BATCH, left), timeout=30):
            await handle(message)


async def _raw_pull(nc, name, tally, handle):
    """Pull requests sent ahead by hand, with a callback on their inbox. It spares `fetch`'s wait per message."""
    inbox = nc.new_inbox()
    asked = 0
    await nc.subscribe(inbox, cb=handle)
    while asked < tally.count:
        if asked - tally.read < 4 * _BATCH:
            batch = min(_BATCH, tally.count - asked)
            await nc.publish(f"$JS.API.CONSUMER.MSG.NEXT.{TOPIC}.{name}", b"%d" % batch, inbox)
            asked += batch
        else:
            await asyncio.sleep(0.005)
    await tally.done.wait()


async def _rates(nc, count, ways, acks):
    """Fill the stream, and read all of it in each way. With acks, the clock runs until the server has them all."""
    await expect_stored(nc, await publish_raw(nc, chunks_of(100, count)))
    js = nc.jetstream()
    rates = {}
    for number, (way, (add_consumer, read)) in enumerate(ways.items()):
        name = f"reader{number}"
        tally = Tally(count)
        await add_consumer(nc, name)
        start = time.perf_counter()
        await read(nc, name, tally, tally.take_and_ack if acks else tally.take)
        while acks and (await js.consumer_info(TOPIC, name)).num_ack_pending:  # noqa: ASYNC110 - it is on the server
            await asyncio.sleep(0.005)
        rates[way] = count / (time.perf_counter() - start)
        expect(f"bytes read by {way}", tally.read_bytes, count * 100)
    return rates


def without_acks(bench):
    ways = {
        "ordered push": (_add_nothing, _ordered_push),
        "fetch": (_add_ephemeral, _fetch),
        "raw pull": (_add_ephemeral, _raw_pull),
    }
    return on_stream(bench, _rates, bench.count(_BACKLOG), ways, False)


_CALLBACK_WAYS = {"push": (_add_durable_push, _push), "raw pull": (_add_durable, _raw_pull)}


def with_acks(bench):
    return on_stream(bench, _rates, bench.count(_BACKLOG), {"fetch": (_add_durable, _fetch), **_CALLBACK_WAYS}, True)


def with_handler(bench):
    return on_stream(bench, _rates, bench.count(_BACKLOG), _CALLBACK_WAYS, True)


def send_to_handler(bench):
    """Publish 1,000 messages a second, and time each until a durable consumer's callback has it. Return the p50."""
    count = bench.count(2000)
    body = body_pool(100)[0][0]

    async def measure(nc, add_consumer, read):
        tally = Tally(count)
        sent_at = []
        times_s = []

        async def handle(message):
            times_s.append(time.perf_counter() - sent_at[tally.read])
            await tally.take_and_ack(message)

        await add_consumer(nc, "reader")
        async with Window(nc) as window, asyncio.TaskGroup() as tasks:
            tasks.create_task(read(nc, "reader", tally, handle))
            await asyncio.sleep(2 * POLL_S)  # it is waiting before the first message is sent
            async for _ in paced(count, 1000, asyncio.sleep):
                sent_at.append(time.perf_counter())
                await nc.publish(TOPIC, body, window.inbox)
            await window.wait_for(count)
        return percentiles_ms(times_s)["p50"]

    return {name: on_stream(bench, measure, *way) for name, way in _CALLBACK_WAYS.items()}
