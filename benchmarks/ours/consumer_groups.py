"""Consumer groups: acknowledging, handlers, members that come and go, many groups, and filters."""

import struct
import time
from collections import defaultdict
from functools import partial
from typing import NamedTuple

import trio

import mqcluster
from benchmarks.bench import LABELS, TOPIC, body_pool, chunks_of, expect, paced, percentiles_ms
from benchmarks.ours.group import on_group, put_all, settled
from mqcluster.protocol.util.tasks import background

_STAMP = struct.Struct("<d")
_QUEUES = 4
_WATCH_S = 0.3  # how long after a join or a leave a delay is put down to it


async def _read_and_ack(client, group, count, topic=TOPIC, **options):
    """Leaving the block commits, so the time runs until the broker has every acknowledgement."""
    read = read_bytes = 0
    async with client.subscribe(topic, group=group, idle=30, **options) as messages:
        async for message in messages:
            read += 1
            read_bytes += len(message.body)
            message.ack()
            if read == count:
                break
    expect("bytes read", read_bytes, count * 100)


async def _expect_no_lag(client, group):
    expect("the group's lag", (await client.admin.group(group)).lag, 0)


@on_group
async def acknowledge(bench, group, client):
    count, _ = await put_all(client, chunks_of(100, bench.count(2_000_000)))
    await settled(client)
    start = time.perf_counter()
    await _read_and_ack(client, "readers", count)
    elapsed_s = time.perf_counter() - start
    await _expect_no_lag(client, "readers")
    return {"rate": count / elapsed_s}


@on_group
async def handlers(bench, group, client):
    async with client.producer() as producer:
        for chunk in chunks_of(100, bench.count(500_000)):
            for body, (key, tag) in zip(chunk, LABELS, strict=False):
                await producer.put(TOPIC, body, shard_key=key, tag=tag)
    await settled(client)
    return {name: await _handle_all(client, name, producer.stored) for name in ("plain", "ordered")}


async def _handle_all(client, name, count):
    read = read_bytes = 0

    async def handle(message):
        nonlocal read, read_bytes
        read += 1
        read_bytes += len(message.body)
        if read == count:
            scope.cancel()

    start = time.perf_counter()
    with trio.CancelScope() as scope:
        await client.consume(TOPIC, handle, group=name, ordered=name == "ordered")
    elapsed_s = time.perf_counter() - start
    expect("bytes handled", read_bytes, count * 100)
    await _expect_no_lag(client, name)
    return count / elapsed_s


def _stamped():
    return _STAMP.pack(time.perf_counter()) + body_pool(100)[0][0][_STAMP.size :]


@on_group
async def send_to_handler(bench, group, client):
    count = bench.count(2000)
    times_s = []
    done = trio.Event()

    async def handle(message):
        times_s.append(time.perf_counter() - _STAMP.unpack_from(message.body)[0])
        if len(times_s) == count:
            done.set()

    async with background() as nursery:
        nursery.start_soon(partial(client.consume, TOPIC, handle, group="readers"))
        await trio.sleep(0.2)
        async with client.producer() as producer:
            async for _ in paced(count, 1000, trio.sleep):
                await producer.put(TOPIC, _stamped())
        await done.wait()
    return percentiles_ms(times_s)


class _Handled(NamedTuple):
    """A message that reached a handler."""

    sent_at: float
    member: int
    waited_s: float


@on_group
async def join_and_leave(bench, group, client):
    """Every queue gets a message every 2 ms while a second member joins and leaves. A pause is the longest wait."""
    seen = []

    def handle(member, message):
        sent_at = _STAMP.unpack_from(message.body)[0]
        seen.append(_Handled(sent_at, member, time.perf_counter() - sent_at))

    async def keep_sending():
        async with client.producer() as producer:
            async for _ in paced(10**9, 500, trio.sleep):
                for queue in range(_QUEUES):
                    await producer.put(TOPIC, _stamped(), queue=queue)

    async def watch(event):
        windows.append((event, time.perf_counter()))
        await trio.sleep(_WATCH_S)

    windows = []
    async with mqcluster.connect(group.servers) as second, background() as nursery:
        nursery.start_soon(partial(client.consume, TOPIC, partial(handle, 1), group="readers"))
        nursery.start_soon(keep_sending)
        await trio.sleep(_WATCH_S)
        for _ in range(max(1, bench.count(4))):
            await watch("nothing")
            async with background() as joined:
                joined.start_soon(partial(second.consume, TOPIC, partial(handle, 2), group="readers"))
                await watch("join")
                windows.append(("leave", time.perf_counter()))
            await trio.sleep(_WATCH_S)
    return _pauses_ms(seen, windows)


def _pauses_ms(seen, windows):
    pauses = defaultdict(list)
    for event, start in windows:
        around = [each for each in seen if start - 0.02 <= each.sent_at < start + _WATCH_S - 0.05]
        if event == "join":
            expect("the members that had messages after a join", {each.member for each in around}, {1, 2})
        pauses["calm" if event == "nothing" else "change"].append(max(each.waited_s for each in around) * 1000)
    return pauses


@on_group
async def many_groups(bench, group, client):
    """The rate of deliveries, when 20 and then 200 groups read one topic at once."""
    count, _ = await put_all(client, chunks_of(100, bench.count(10_000)))
    rates = {}
    for groups in (20, 200):
        start = time.perf_counter()
        async with trio.open_nursery() as nursery:
            for number in range(groups):
                nursery.start_soon(_read_and_ack, client, f"of-{groups}-{number}", count)
        rates[f"{groups} groups"] = groups * count / (time.perf_counter() - start)
    return rates


@on_group
async def one_percent(bench, group, client):
    """The rate of stored messages passed over, for a filter that matches one in a hundred, at two sizes."""
    rates = {}
    for size, count in (("small", bench.count(1000) * 100), ("large", bench.count(1000) * 1000)):
        async with client.producer() as producer:
            for chunk in chunks_of(100, count):
                for number, body in enumerate(chunk):
                    await producer.put(size, body, tag=f"t{number % 100}")
        for kind, options in (("tags", {"tags": "t99"}), ("sql", {"where": "TAGS = 't99'"})):
            start = time.perf_counter()
            await _read_and_ack(client, kind, count // 100, size, **options)
            rates[f"{kind}, {size}"] = count / (time.perf_counter() - start)
    return rates
