"""Long runs with a key on each message, which show whether the rate falls as the keys pile up."""

import inspect
import itertools
import os
import time

from benchmarks.bench import TOPIC, chunks_for, expect
from benchmarks.ours.group import on_group
from benchmarks.ours.memory import peaks_mb

DEDUP_S = 60
_LOOKUP_S = 40
_END_S = 10  # the rate of the last so many seconds is set against that of the first
_KEY_BYTES = 16


def random_keys(count):
    """Return keys like `uuid4().hex`."""
    return os.urandom(count * _KEY_BYTES).hex(" ", _KEY_BYTES).split()


async def put_for(client, topic, seconds, name, values_for):
    """Pipeline messages that each have an option `name`, through the fastest call that this version has.

    `values_for(count)` gives the values. Return the messages stored, and the rates: of all, and of each end.
    """
    stored_at = []
    start = time.perf_counter()
    async with client.producer() as producer:
        takes_lists = len(inspect.signature(producer.put_many).parameters) > 2
        for bodies in chunks_for(100, seconds):
            values = values_for(len(bodies))
            if takes_lists:
                await producer.put_many(topic, bodies, **{name.removesuffix("s") + "s": values})
            else:
                for body, value in zip(bodies, values, strict=True):
                    await producer.put(topic, body, **{name: value})
            stored_at.append((time.perf_counter() - start, producer.stored))
    elapsed_s = time.perf_counter() - start
    stored_at = [(0, 0), *stored_at, (elapsed_s, producer.stored)]
    end_s = min(_END_S, seconds / 4)
    first_s, first = next((at_s, count) for at_s, count in stored_at if at_s >= end_s and count)
    last_s, last = next((at_s, n) for at_s, n in reversed(stored_at) if at_s <= elapsed_s - end_s)
    return producer.stored, {
        "rate": producer.stored / elapsed_s,
        "first": first / first_s,
        "last": (producer.stored - last) / (elapsed_s - last_s),
    }


async def put_deduplicated(client, topic, seconds):
    stored, rates = await put_for(client, topic, seconds, "dedup_key", random_keys)
    expect("messages stored", sum((await client.admin.topic(topic)).end_offsets), stored)
    return rates


@on_group
async def deduplicated(bench, group, client):
    async with peaks_mb(group) as peaks:
        rates = await put_deduplicated(client, TOPIC, bench.seconds(DEDUP_S))
    return rates | {"MB": max(peaks.values())}


@on_group
async def indexed(bench, group, client):
    """The whole rate counts the time until the leader's index has the last key."""
    numbers = itertools.count()

    def keys_for(count):
        return [(f"order-{number}",) for number in itertools.islice(numbers, count)]

    start = time.perf_counter()
    stored, rates = await put_for(client, TOPIC, bench.seconds(_LOOKUP_S), "keys", keys_for)
    expect("messages with the last key", len(await client.admin.find_messages(TOPIC, f"order-{stored - 1}")), 1)
    return rates | {"rate": stored / (time.perf_counter() - start)}
