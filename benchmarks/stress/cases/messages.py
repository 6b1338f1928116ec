"""Messages, batches, names, delays and filters that are as large as they may be."""

import random
import time
from datetime import timedelta

import trio

import mqcluster
from benchmarks.bench import expect
from benchmarks.stress.case import case
from benchmarks.stress.tools import TOPIC, expect_refusal, for_each, read, send_keyed_batch, take
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.cluster.filters.sql import MAX_DEPTH
from mqcluster.protocol.delays import MAX_LEVELS
from mqcluster.protocol.limits import (
    MAX_ATTRIBUTE_BYTES,
    MAX_BATCH_BYTES,
    MAX_BATCH_MESSAGES,
    MAX_BODY_BYTES,
    MAX_BROKERS,
    MAX_FILTER_BYTES,
    MAX_KEY_BYTES,
)
from mqcluster.protocol.net.address import free_addresses

_LONGEST_NAME = 127
_TEN_YEARS = timedelta(days=3652)


def largest_body(bench):
    return random.Random(0).randbytes(bench.count(MAX_BODY_BYTES))


def fullest_batch(bench):
    """Return the most bodies that a batch can have, which together are as large as it can be."""
    size_bytes, spare = divmod(MAX_BATCH_BYTES, MAX_BATCH_MESSAGES)
    return [b"%0*d" % (size_bytes + (number < spare), number) for number in range(bench.count(MAX_BATCH_MESSAGES))]


async def expect_bodies(client, bodies, **options):
    found = [message.body for message in await read(client, len(bodies), **options)]
    expect("that the bodies came back unchanged", found == bodies, True)


@case("A batch of 100,000 keyed messages with 8 properties each, and a look-up of its last key")
async def keyed_batch(scene):
    count = await send_keyed_batch(scene)
    found = await scene.client.admin.find_messages(TOPIC, f"key-{count - 1}")
    expect("messages with the last key", len(found), 1)


@case("That batch, of which a group reads 10,000 messages with `prefetch=10`")
async def small_prefetch(scene):
    count = await send_keyed_batch(scene) // 10
    start = time.perf_counter()
    await expect_bodies(scene.client, [b"%d" % number for number in range(count)], group="g", prefetch=10)
    return f"{(time.perf_counter() - start) / count * 1000:.2f} ms a message"


@case("Bodies of 4 MiB: plain, delayed, in a transaction, retried, dead and redriven")
async def largest_bodies(scene):
    client = scene.client
    body = largest_body(scene.bench)
    await expect_refusal("a byte more", mqcluster.LimitExceeded, client.send(TOPIC, bytes(MAX_BODY_BYTES + 1)))
    for _ in range(4):
        await client.send(TOPIC, body)
        await client.send(TOPIC, body, delay=0.1)
        async with client.transaction(TOPIC, body, producer_group="p"):
            pass
    await client.admin.update_group("g", max_retries=1, retry_delays=[0.1])
    async with client.subscribe(TOPIC, group="g") as subscription:
        for _ in range(2 * 12):
            (await anext(subscription)).retry()
    expect("redriven letters", await client.admin.redrive("g"), 12)
    await expect_bodies(client, [body] * 12, group="g")


@case("Batches of 16 MiB and 100,000 messages: plain, compressed and delayed")
async def largest_batches(scene):
    client = scene.client
    bodies = fullest_batch(scene.bench)
    too_many = [b""] * (MAX_BATCH_MESSAGES + 1)
    await expect_refusal("a message more", mqcluster.LimitExceeded, client.send_batch(TOPIC, too_many))
    await client.send_batch("plain", bodies)
    async with mqcluster.connect(scene.group.servers, compress=True) as compressing:
        await compressing.send_batch("compressed", bodies)
    await client.send_batch("delayed", bodies, delay=0.1)
    for topic in ("plain", "compressed", "delayed"):
        await expect_bodies(client, bodies, topic=topic, group="g")


@case(
    "A group of 7 brokers takes that batch, and bodies of 4 MiB",
    brokers=lambda bench, root: LocalGroup(root, free_addresses(MAX_BROKERS)),
)
async def most_brokers(scene):
    for bodies in (fullest_batch(scene.bench), [largest_body(scene.bench)] * 4):
        topic = f"batch-of-{len(bodies)}"
        await scene.client.send_batch(topic, bodies)
        await expect_bodies(scene.client, bodies, topic=topic)


@case("Full batches whose messages have 32 KiB of attributes: as a tag, as 2,048 keys and as 2,048 properties")
async def largest_attributes(scene):
    client = scene.client
    words = [f"{number:016}" for number in range(MAX_ATTRIBUTE_BYTES // 16)]
    forms = {"tag": "t" * MAX_ATTRIBUTE_BYTES, "keys": words, "properties": {word[8:]: word[8:] for word in words}}
    bodies = [b""] * scene.bench.count(370)  # with their encoding, about as many as fit
    for name, value in forms.items():
        await client.send_batch(name, bodies, **{name: value})
        last = (await read(client, len(bodies), topic=name, group="g"))[-1]
        expect(f"the length of the last message's {name}", len(getattr(last, name)), len(value))
    expect("messages with the last key", len(await client.admin.find_messages("keys", words[-1], limit=3)), 3)


@case("20,000 messages with shard keys and deduplication keys of 1 KiB, sent twice, under the longest names")
async def longest_keys(scene):
    topic, group, member = (letter * _LONGEST_NAME for letter in "tgm")
    keys = [f"{number:0{MAX_KEY_BYTES}}" for number in range(scene.bench.count(20_000))]
    for _ in range(2):
        async with scene.client.producer() as producer:
            for key in keys:
                await producer.put(topic, b"", shard_key=key, dedup_key=key)
    expect("stored messages", (await scene.client.admin.topic(topic)).messages, len(keys))
    messages = await read(scene.client, len(keys), topic=topic, group=group, broadcast=member, ordered=True)
    expect("that every key came", sorted(message.shard_key for message in messages) == keys, True)


@case("500,000 deduplication keys, and then 100,000 of them again in random order, among as many new ones")
async def repeated_keys(scene):
    keys = list(map(str, range(scene.bench.count(500_000))))
    mixed = [key for old in random.Random(0).sample(keys, len(keys) // 5) for key in (old, f"new {old}")]
    async with scene.client.producer() as producer:
        for some in (keys, mixed):
            await producer.put_many("keys", [b""] * len(some), dedup_keys=some)
    expect("repeats", producer.duplicates, len(mixed) // 2)
    expect("stored messages", (await scene.client.admin.topic("keys")).messages, len(keys) + len(mixed) // 2)


@case("1,000 delay levels with timers in each, 1,000 retry delays, and a full batch that is due in 10 years")
async def longest_delays(scene):
    client = scene.client
    delays_s = [level / 1000 for level in range(1, MAX_LEVELS + 1)]
    await client.admin.set_levels(delays_s)
    await client.admin.update_group("g", max_retries=1_000_000, retry_delays=delays_s)
    receipts = await client.send_batch(TOPIC, fullest_batch(scene.bench), delay=_TEN_YEARS)
    await client.cancel(receipts[-1].id)
    levels = [*range(1, MAX_LEVELS + 1)] * scene.bench.count(5)
    await for_each(levels, lambda level: client.send(TOPIC, b"", delay_level=level), at_once=MAX_LEVELS)
    async with client.subscribe(TOPIC, group="g") as subscription:
        for message in await take(subscription, len(levels)):
            message.retry()
        expect("the attempts", {message.attempt for message in await take(subscription, len(levels))}, {2})
    expect("waiting timers", sum(lane.waiting for lane in await client.admin.schedule_status()), len(receipts) - 1)


def longest_filter(prefix, term, last, suffix=""):
    """Join as many terms as fit, of which only the last can be true."""
    text = prefix
    for number in range(MAX_FILTER_BYTES):
        if len(text + term.format(number) + last + suffix) > MAX_FILTER_BYTES:
            break
        text += term.format(number)
    return text + last + suffix


@case("Filters of 4 KiB, nested 32 deep, over the keyed batch and over properties of 32 KiB")
async def longest_filters(scene):
    client = scene.client
    count = await send_keyed_batch(scene)
    where = longest_filter("(" * MAX_DEPTH, "p1 = -{} OR ", "p0 = 999", ")" * MAX_DEPTH)
    await expect_bodies(client, [b"%d" % number for number in range(999, count, 1000)], where=where, group="g")
    await expect_bodies(client, [b"0"], tags=longest_filter("", "t{} || ", "tag"))
    text = "a" * (MAX_ATTRIBUTE_BYTES - 2)
    await client.send_batch("long", [b"no"] * scene.bench.count(100), properties={"p": text}, queue=0)
    await client.send("long", b"yes", properties={"p": text + "b"}, queue=0)
    await expect_bodies(client, [b"yes"], topic="long", where=longest_filter("", "p LIKE '%a_{}%' OR ", "p LIKE '%b'"))


@case("10 callers each wait for 5 replies of 4 MiB, which is more than the leader keeps for one or for all")
async def largest_replies(scene):
    body = largest_body(scene.bench)

    async def ask(client, request):
        expect("that the reply is unchanged", (await client.request(TOPIC, request)).body == body, True)

    async def call(_):
        async with mqcluster.connect(scene.group.servers) as client:
            await for_each([body, b"", b"", b"", b""], lambda request: ask(client, request))

    await scene.client.admin.create_topic(TOPIC)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: scene.client.respond(TOPIC, lambda _: body, group="g", concurrency=50))
        await for_each(range(10), call)
        nursery.cancel_scope.cancel()
