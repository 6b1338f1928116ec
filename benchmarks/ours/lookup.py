"""Sends with keys, and finding messages by them."""

import random
import time
from itertools import count

from benchmarks.bench import TOPIC, chunks_for, chunks_of, expect, once, percentiles_ms
from benchmarks.ours.group import expect_stored, on_group, settled
from benchmarks.ours.memory import peaks_mb

_SEND_S = 1.5
_LOOKUPS = 300


async def put_with_keys(client, chunks):
    """Give each message a key of its own, its number. Return how many were acknowledged, and in how many seconds."""
    numbers = count()
    start = time.perf_counter()
    async with client.producer() as producer:
        for chunk in chunks:
            for body, number in zip(chunk, numbers, strict=False):
                await producer.put(TOPIC, body, keys=[f"order-{number}"])
    await expect_stored(client, producer.stored)
    return producer.stored, time.perf_counter() - start


async def find(client, number):
    """Return the one message with this number, and the seconds that it took."""
    start = time.perf_counter()
    traces = await client.admin.find_messages(TOPIC, f"order-{number}")
    elapsed_s = time.perf_counter() - start
    expect("the keys that were found", [trace.message.keys for trace in traces], [[f"order-{number}"]])
    return traces[0].message, elapsed_s


@on_group
async def pipelined(bench, group, client):
    stored, elapsed_s = await put_with_keys(client, chunks_for(100, bench.seconds(_SEND_S)))
    await find(client, stored - 1)
    return {"rate": stored / elapsed_s}


@once
@on_group
async def ten_million(bench, group, client):
    """The times are the caller's, so they include the round trips as well as the broker's work."""
    await client.admin.update_group("billing", topic=TOPIC, tags="*")
    async with peaks_mb(group) as peaks:
        stored, elapsed_s = await put_with_keys(client, chunks_of(100, bench.count(10_000_000)))
        _, first_s = await find(client, stored - 1)
        status = await settled(client)
        successor = next(member.address for member in status.members if member.address != status.leader)
        await client.admin.transfer(successor)
        _, failover_s = await find(client, stored - 1)
    finding_s = []
    showing_s = []
    for number in random.Random(0).choices(range(stored), k=_LOOKUPS):
        message, found_s = await find(client, number)
        start = time.perf_counter()
        expect("the body that was shown", (await client.admin.show_message(message.id)).message.body, message.body)
        showing_s.append(time.perf_counter() - start)
        finding_s.append(found_s)
    return percentiles_ms(finding_s) | {
        "show p50": percentiles_ms(showing_s)["p50"],
        "indexed rate": stored / (elapsed_s + first_s),
        "first s": first_s,
        "failover s": failover_s,
        "MB": max(peaks.values()),
    }
