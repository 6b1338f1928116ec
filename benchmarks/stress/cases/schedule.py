"""The most that the scheduler is given at once."""

import trio

from benchmarks.bench import expect
from benchmarks.stress.case import case
from mqcluster.protocol.limits import MAX_BATCH_MESSAGES

_POLL_S = 0.1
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
    async with scene.client.producer() as producer:
        for number in range(scene.bench.count(10_000)):
            await producer.put("due", b"", delay=3600, dedup_key=str(number))  # which gives each its own batch
    await scene.client.admin.delete_topic("due")
    await _until_nothing_waits(scene.client)
