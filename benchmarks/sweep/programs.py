"""What a program does with each feature. Each is written once with `await`, and returns how many items it handled.

A program's `items` are (body, key, tag), and a group has its topic's name.
"""

from opentelemetry.sdk.trace import TracerProvider

from mqcluster import tracing

_BATCH_MESSAGES = 100
_IDLE_S = 0.01


async def put(client, topic, items):
    async with client.producer() as producer:
        for body, _, _ in items:
            await producer.put(topic, body)
    return producer.stored


async def put_traced(client, topic, items):
    """Every span is recorded, and none is exported."""
    tracing.instrument(TracerProvider(shutdown_on_exit=False))
    try:
        return await put(client, topic, items)
    finally:
        tracing.uninstrument()


async def put_text(client, topic, items):
    async with client.producer() as producer:
        for body, _, _ in items:
            await producer.put(topic, body.decode())
    return producer.stored


async def put_with(client, topic, items, options):
    async with client.producer() as producer:
        for number, (body, key, tag) in enumerate(items):
            await producer.put(topic, body, **options(number, key, tag))
    return producer.stored


async def put_lists(client, topic, items):
    bodies, keys, tags = map(list, zip(*items, strict=True))
    dedup_keys = list(map(str, range(len(items))))
    async with client.producer() as producer:
        await producer.put_many(topic, bodies, tags=tags, shard_keys=keys, dedup_keys=dedup_keys)
    return producer.stored


async def put_for_receipts(client, topic, items):
    ids = set()
    async with client.producer() as producer:
        for body, _, _ in items:
            await producer.put(topic, body, on_done=lambda handle: ids.add(handle.result().id))
    return len(ids)


async def send_batches(client, topic, items):
    count = 0
    for start in range(0, len(items), _BATCH_MESSAGES):
        count += len(await client.send_batch(topic, [body for body, _, _ in items[start : start + _BATCH_MESSAGES]]))
    return count


async def send(client, topic, items):
    return len({(await client.send(topic, body, shard_key=key, tag=tag)).id for body, key, tag in items})


async def commit(client, topic, items):
    for body, key, _ in items:
        async with client.transaction(topic, body, producer_group=topic, shard_key=key):
            pass
    return (await client.admin.topic(topic)).messages


async def cancel(client, topic, items):
    for body, _, _ in items:
        await client.cancel((await client.send(topic, body, delay=3600)).id)
    return len(items)


async def schedule(client, topic, items):
    for body, _, _ in items:
        await client.admin.add_schedule(topic, topic, body[:1000], cron="0 3 * * *", tz="Europe/Berlin")
        await client.admin.remove_schedule(topic)
    return len(items)


async def request(client, topic, items):
    return sum([(await client.request(topic, body)).body == body for body, _, _ in items])


async def read(client, topic, items, **options):
    count = 0
    async with client.subscribe(topic, **options) as messages:
        async for message in messages:
            message.ack()
            if (count := count + 1) == len(items):
                break
    return count


async def read_fields(client, topic, items):
    count = 0
    async with client.subscribe(topic, idle=0) as messages:
        async for message in messages:
            count += None not in (message.id, message.keys, message.properties["n"], message.stored_at, message.offset)
    return count


async def read_some(client, topic, items, **options):
    async with client.subscribe(topic, idle=0, **options) as messages:
        found = len([message async for message in messages])
    return len(items) if found else 0


async def handle(client, topic, items, **options):
    sizes = []

    async def note(message):
        sizes.append(len(message.body))

    await client.consume(topic, note, group=topic, idle=_IDLE_S, **options)
    return len(sizes)


async def fail(client, topic, items):
    await client.admin.update_group(topic, max_retries=0)
    async with client.subscribe(topic, group=topic, idle=_IDLE_S) as messages:
        async for message in messages:
            message.retry()
    return (await client.admin.group(topic)).feeds[0].dead_letters


async def list_dead_letters(client, topic, items):
    return len(await client.admin.dead_letters(topic))


async def redrive(client, topic, items):
    return await client.admin.redrive(topic)


async def find(client, topic, items):
    keys = [key for _, key, _ in items if key]
    for key in keys:
        if not await client.admin.find_messages(topic, key):
            return 0
    return len(items)
