"""Size limits that delete much at once, or all the time."""

from benchmarks.bench import MB, expect
from benchmarks.stress.case import case
from benchmarks.stress.tools import TOPIC, until
from mqcluster.protocol.limits import MAX_QUEUES, MIB


@case("200,000 small batches in 1,024 queues get a size limit of 1 MiB, and then 300 MB more are sent")
async def size_limit(scene):
    client = scene.client
    await client.admin.create_topic(TOPIC, MAX_QUEUES)
    async with client.producer() as producer:
        for number in range(scene.bench.count(200_000)):
            await producer.put(TOPIC, b"small", queue=number % MAX_QUEUES)
            if number % MAX_QUEUES == 0:
                await producer.flush()  # so that each is a batch

    async def is_within():
        return (await client.admin.topic(TOPIC)).shares[0].usage.size_bytes <= MIB

    await client.admin.update_topic(TOPIC, retention_size=MIB)
    await until(is_within)
    for _ in range(scene.bench.count(3000)):
        await client.send(TOPIC, bytes(MB // 10))
    await until(is_within)
    info = await client.admin.topic(TOPIC)
    expect("messages kept or deleted", info.messages + info.shares[0].usage.deleted_early, sum(info.end_offsets))
