"""Many members of consumer groups, and members that hold or pass over many messages."""

from functools import partial

import trio

import mqcluster
from benchmarks.bench import expect
from benchmarks.stress.case import case
from benchmarks.stress.tools import GROUP, TOPIC, for_each, lag_of, read, take, until
from mqcluster.protocol.groups import MAX_PREFETCH
from mqcluster.protocol.limits import MAX_BATCH_MESSAGES, MAX_QUEUES
from mqcluster.protocol.util.tasks import background

_MAX_CONCURRENCY = 4096
_MAX_TOPICS = 64


@case("2,000 members join one group on 512 queues, take a job each, and all leave at once")
async def most_members(scene):
    client = scene.client
    count = scene.bench.count(2000)
    await client.admin.create_topic(TOPIC, 512)
    await client.send_batch(TOPIC, [b"job"] * count)
    running = set()
    all_are_running = trio.Event()

    async def work():
        async with client.subscribe(TOPIC, group=GROUP) as subscription:
            message = await anext(subscription)
            running.add(message.id)
            if len(running) == count:
                all_are_running.set()
            await all_are_running.wait()
            message.ack()

    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(work)
    (subscription,) = (await client.admin.group(GROUP)).feeds
    expect("the lag and the members", (subscription.lag, subscription.members), (0, ()))


@case("4,096 handlers run at once, and end in any order")
async def most_handlers(scene):
    client = scene.client
    count = scene.bench.count(10 * _MAX_CONCURRENCY)
    await client.send_batch(TOPIC, [b"body"] * count)
    await client.admin.update_group(GROUP, topic=TOPIC, tags="*")

    async def handle(message):
        await trio.sleep(message.offset * 7919 % 500 / 1000)

    async def is_drained():
        return await lag_of(client) == 0

    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: client.consume(TOPIC, handle, group=GROUP, concurrency=_MAX_CONCURRENCY))
        await until(is_drained)
        nursery.cancel_scope.cancel()


@case("Two members each run 4,096 long jobs, which are sent one at a time")
async def long_jobs(scene):
    client = scene.client
    concurrency = scene.bench.count(_MAX_CONCURRENCY)
    await client.admin.create_topic(TOPIC, 1)
    started = trio.Semaphore(0)
    may_end = trio.Event()

    async def handle(message):
        started.release()
        await may_end.wait()

    async def is_drained():
        return await lag_of(client) == 0

    async with background() as nursery:
        for _ in range(2):
            nursery.start_soon(partial(client.consume, TOPIC, handle, group=GROUP, concurrency=concurrency))
        for _ in range(2 * concurrency):
            await client.send(TOPIC, b"job")
            await started.acquire()
        await trio.sleep(scene.bench.seconds(2))
        expect("held messages", sum((await client.admin.group(GROUP)).feeds[0].held), 2 * concurrency)
        may_end.set()
        await until(is_drained)


@case("A member holds 65,536 messages, acknowledges every third, gives every third back, and leaves with the rest")
async def scattered_leases(scene):
    client = scene.client
    count = scene.bench.count(MAX_PREFETCH)
    await client.send_batch(TOPIC, [b"job"] * count)
    async with client.subscribe(TOPIC, group=GROUP, prefetch=MAX_PREFETCH) as subscription:
        messages = await take(subscription, count)
        for message in messages[::3]:
            message.ack()
        for message in messages[1::3]:
            message.release()
        await subscription.commit()
    left = count - len(messages[::3])
    expect("the messages of the next member", len({each.id for each in await read(client, left, group=GROUP)}), left)
    expect("the lag", await lag_of(client), 0)


@case("An ordered group with a filter passes over 2 million compressed messages, of which one in 100,000 matches")
async def filtered_in_order(scene):
    batch_count = scene.bench.count(20)
    other = mqcluster.Outgoing(b"other")
    batch = [*[other] * (MAX_BATCH_MESSAGES - 1), mqcluster.Outgoing(b"wanted", tag="b")]
    async with mqcluster.connect(scene.group.servers, compress=True) as compressing:
        for number in range(batch_count):
            await compressing.send_batch(TOPIC, [other] * MAX_BATCH_MESSAGES if number < batch_count // 2 else batch)
    wanted = batch_count - batch_count // 2
    messages = await read(scene.client, wanted, group=GROUP, tags="b", ordered=True)
    expect("the bodies", [message.body for message in messages], [b"wanted"] * wanted)


@case("A topic grows from 64 to 1,024 queues while 1,000 groups are reading it")
async def live_groups(scene):
    client = scene.client
    count = scene.bench.count(1000)
    await client.admin.create_topic(TOPIC, 64)
    async with client.producer() as producer:
        for queue in range(64):
            await producer.put(TOPIC, b"before", queue=queue)
    handled = []

    async def all_have(messages):
        return len(handled) == count * messages

    async with background() as nursery:
        for number in range(count):
            nursery.start_soon(partial(client.consume, TOPIC, handled.append, group=f"group-{number}"))
        await until(partial(all_have, 64))
        await client.admin.update_topic(TOPIC, MAX_QUEUES)
        await client.send(TOPIC, b"after", queue=MAX_QUEUES - 1)
        await until(partial(all_have, 65))


@case("One consumer reads 64 topics of 1,024 queues")
async def most_topics(scene):
    client = scene.client
    topics = [f"topic-{number}" for number in range(scene.bench.count(_MAX_TOPICS))]
    await for_each(topics, lambda topic: client.admin.create_topic(topic, MAX_QUEUES))
    await for_each(topics, lambda topic: client.send_batch(topic, [b"job"] * 100))
    messages = await read(client, 100 * len(topics), topic=topics, group=GROUP)
    expect("the topics", {message.topic for message in messages}, set(topics))
    expect("the lag", await lag_of(client), 0)
