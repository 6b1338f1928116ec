"""The most that the scheduler is given at once."""

import trio

from benchmarks.bench import expect
from benchmarks.stress.case import case
from benchmarks.stress.tools import for_each, until
from mqcluster.protocol.limits import MAX_BATCH_MESSAGES
from mqcluster.protocol.recurrence import MAX_SCHEDULED_BYTES, MAX_SCHEDULES

_POLL_S = 0.1
_ENCODING_BYTES = 16
_PROPERTIES = {f"name{number}": "value" for number in range(8)}


async def _until_nothing_waits(client):
    while any(lane.waiting for lane in await client.admin.schedule_status()):  # noqa: ASYNC110 - no event says so
        await trio.sleep(_POLL_S)


async def _expect_released(client, count):
    await _until_nothing_waits(client)
    expect("released messages", (await client.admin.topic("due")).messages, count)


@case("100,000 timers with distinct due times are sent and released")
async def distinct_due_times(scene):
    count = scene.bench.count(MAX_BATCH_MESSAGES)
    async with scene.client.producer() as producer:
        for number in range(count):
            await producer.put("due", b"", queue=0, delay=1 + number % 997 / 1000)
    await _expect_released(scene.client, count)


@case("A delayed batch of 100,000 messages with 8 properties each is released without the one that was cancelled")
async def cancel_in_largest_batch(scene):
    bodies = [b""] * scene.bench.count(MAX_BATCH_MESSAGES)
    receipts = await scene.client.send_batch("due", bodies, properties=_PROPERTIES, delay=3)
    await scene.client.cancel(receipts[0].id)
    await _expect_released(scene.client, len(bodies) - 1)


@case("10,000 delayed transactions begin together, and commit together")
async def crowd_of_transactions(scene):
    count = scene.bench.count(10_000)

    async def transact():
        async with scene.client.transaction("due", b"", producer_group="shop", queue=0, delay=1):
            pass

    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(transact)
    await _expect_released(scene.client, count)


@case("A topic with 10,000 delayed batches is deleted")
async def delete_many_timers(scene):
    await for_each(range(scene.bench.count(10_000)), lambda _: scene.client.send_batch("due", [b""], delay=3600))
    await scene.client.admin.delete_topic("due")
    await _until_nothing_waits(scene.client)


@case("10,000 schedules send 8 KiB every 100 ms. Then their topic has no room for 6 s, and is deleted")
async def most_schedules(scene):
    admin = scene.client.admin
    count = scene.bench.count(MAX_SCHEDULES)
    body = bytes(MAX_SCHEDULED_BYTES - _ENCODING_BYTES)
    await admin.create_topic("due")
    await admin.update_group("absent", topic="due", tags="*")
    await for_each(range(count), lambda number: admin.add_schedule(f"s{number}", "due", body, every=0.1))

    async def has_had_two_rounds():
        return (await admin.topic("due")).messages >= 2 * count

    await until(has_had_two_rounds)
    await admin.update_topic("due", retention_size="1KiB")
    await trio.sleep(scene.bench.seconds(6))  # in which the leader tries them all again
    expect("whether it refuses sends", (await admin.topic("due")).shares[0].usage.refuses_sends, True)
    await admin.delete_topic("due")
    expect("the schedules that are left", await admin.schedules(), [])
