"""Many groups, wide groups, and groups that acknowledge out of order or fail everything."""

import trio

from benchmarks.bench import expect
from benchmarks.stress.case import case
from benchmarks.stress.tools import GROUP, TOPIC, bare_connection, for_each, lag_of, leader_of, read, take, until
from mqcluster.protocol.groups import EVERYTHING, LEAVING, MAX_PREFETCH, STAYING, JoinInfo, StreamRanges
from mqcluster.protocol.limits import MAX_BATCH_MESSAGES, MAX_ERROR_CHARS, MAX_QUEUES
from mqcluster.protocol.requests.members import Acknowledge, Heartbeat, Poll


@case("A topic with 5,000 groups grows from 4 to 64 queues, is listed, shrinks and is deleted")
async def many_groups(scene):
    admin = scene.client.admin
    await admin.create_topic(TOPIC, 4)
    names = [f"group-{number}" for number in range(scene.bench.count(5000))]
    await for_each(names, lambda name: admin.update_group(name, topic=TOPIC, tags="*"))
    await admin.update_topic(TOPIC, 64)
    await scene.client.send(TOPIC, b"new", queue=3)
    groups = await admin.groups()
    expect("groups with 64 queues", sum(len(group.feeds[0].queues) == 64 for group in groups), len(names))
    expect("the lag of all", sum(group.lag for group in groups), len(names))
    await admin.update_topic(TOPIC, 4)
    await admin.delete_topic(TOPIC)
    expect("the last group's subscriptions", len((await admin.group(names[-1])).feeds), 0)


@case("A group on 160 topics of 1,024 queues is listed, shown, reset and deleted")
async def wide_group(scene):
    admin = scene.client.admin
    topics = [f"topic-{number}" for number in range(scene.bench.count(160))]
    for topic in topics:
        await admin.create_topic(topic, MAX_QUEUES)
        await admin.update_group(GROUP, topic=topic, tags="*")
        await admin.reset_group(GROUP, topic, "earliest")
    expect("the groups", [group.name for group in await admin.groups()], [GROUP])
    shown = await admin.group(GROUP)
    expect("its queues", sum(len(feed.queues) for feed in shown.feeds), len(topics) * MAX_QUEUES)
    await admin.delete_group(GROUP)
    expect("the groups that are left", await admin.groups(), [])


async def leave_holes(scene, first_holes, more_holes):
    """Acknowledge every other message, in two requests. Between them, fill 200 holes one at a time."""
    async with bare_connection(await leader_of(scene)) as connection:
        join = JoinInfo(GROUP, TOPIC, "", "bare", *EVERYTHING, 0, STAYING)
        joined = await connection.ask(Heartbeat(join))
        member = (joined.subscription_id, "bare", joined.session)
        epoch = (await connection.ask(Poll(*member, 1, 1, 0.0))).leased[0].epoch

        async def acknowledge(bounds):
            """An acknowledgement counts whether or not its messages were leased."""
            reply = await connection.ask(Acknowledge(*member, late_acks=(StreamRanges(0, epoch, tuple(bounds)),)))
            expect("whether it was postponed", reply.is_postponed, False)
            await connection.ask(Heartbeat(join, joined.session))

        await acknowledge(range(1, 2 * first_holes + 1))
        filled = range(0, 2 * first_holes, 1000)
        for offset in filled:
            await acknowledge((offset, offset + 1))
        await acknowledge(range(2 * first_holes + 1, 2 * (first_holes + more_holes) + 1))
        await acknowledge(range(1, 2 * min(scene.bench.count(200_000), first_holes + more_holes) + 1))  # a repeat
        await connection.ask(Heartbeat(join._replace(state=LEAVING)))
        return sorted(set(range(0, 2 * (first_holes + more_holes), 2)).difference(filled))


@case("An ack with 100,000 holes, 200 small ones, and two full frames. Then the holes are read, reset and deleted")
async def holes(scene):
    client = scene.client
    first_holes = scene.bench.count(100_000)
    more_holes = scene.bench.count(209_000)  # which fill a frame. It holds 340,000 ranges only if their offsets are low
    count = 2 * (first_holes + more_holes)
    await client.admin.create_topic(TOPIC, 1)
    for start in range(0, count, MAX_BATCH_MESSAGES):
        await client.send_batch(TOPIC, [b""] * min(MAX_BATCH_MESSAGES, count - start))
    left = await leave_holes(scene, first_holes, more_holes)
    expect("the lag", await lag_of(client), len(left))
    offsets = [message.offset for message in await read(client, first_holes, group=GROUP)]
    expect("that the next member got the first holes", offsets == left[:first_holes], True)
    expect("the lag after that", await lag_of(client), len(left) - first_holes)
    await client.admin.reset_group(GROUP, TOPIC, "earliest")
    expect("the lag after a reset", await lag_of(client), count)
    await client.admin.delete_group(GROUP)


@case("1,024 queues are filled, and shared by 256 members that come and go. Then they are reset and deleted")
async def most_queues(scene):
    client = scene.client
    await client.admin.create_topic(TOPIC, MAX_QUEUES)
    count = scene.bench.count(100 * MAX_QUEUES)
    async with client.producer() as producer:
        for number in range(count):
            await producer.put(TOPIC, b"body", queue=number % MAX_QUEUES)
    (first,) = await read(client, 1)
    handled = set()
    async with trio.open_nursery() as nursery:
        for _ in range(scene.bench.count(256)):
            nursery.start_soon(lambda: client.consume(TOPIC, lambda message: handled.add(message.id), group=GROUP))

        async def is_drained():
            return len(handled) == count and await lag_of(client) == 0

        await until(is_drained)
        nursery.cancel_scope.cancel()
    await client.admin.reset_group(GROUP, TOPIC, first.stored_at)
    expect("the lag after a reset", await lag_of(client), count)
    await client.admin.delete_topic(TOPIC)


@case("65,536 messages in flight all fail with the longest error. The dead letters are listed, redriven and purged")
async def largest_prefetch(scene):
    client = scene.client
    count = scene.bench.count(MAX_PREFETCH)
    await client.admin.create_topic(TOPIC)
    await client.admin.update_group(GROUP, max_retries=0)
    await client.send_batch(TOPIC, [b"body"] * count)
    async with client.subscribe(TOPIC, group=GROUP, prefetch=MAX_PREFETCH) as subscription:
        for message in await take(subscription, count):
            message.retry("e" * MAX_ERROR_CHARS)
        await subscription.commit()
    expect("dead letters", sum([len(page) async for page in client.admin.dead_letter_pages(GROUP)]), count)
    expect("redriven letters", await client.admin.redrive(GROUP), count)
    async with client.subscribe(TOPIC, group=GROUP, prefetch=MAX_PREFETCH) as subscription:
        for message in await take(subscription, count // 8):
            message.retry()
    expect("purged letters", await client.admin.purge(GROUP), count // 8)
