"""Pipelined and awaited sends."""

from functools import partial

from benchmarks.bench import LABELS, MB, TOPIC, bodies_for, chunks_for, percentiles_ms, time_each
from benchmarks.ours.group import expect_stored, on_group, put_all
from mqcluster.cli.bench import workloads

_SEND_S = 1.5


@on_group
async def pipelined(bench, group, client, size_bytes):
    count, elapsed_s = await put_all(client, chunks_for(size_bytes, bench.seconds(_SEND_S)))
    await expect_stored(client, count)
    return {"rate": count / elapsed_s, "MB/s": count * size_bytes / MB / elapsed_s}


@on_group
async def keyed(bench, group, client):
    keys, tags = zip(*LABELS, strict=True)
    chunks = (zip(chunk, keys, tags, strict=True) for chunk in chunks_for(100, bench.seconds(_SEND_S)))
    count, elapsed_s = await workloads.put_records(client, TOPIC, chunks)
    await expect_stored(client, count)
    return {"rate": count / elapsed_s}


@on_group
async def one_at_a_time(bench, group, client):
    times_s = await time_each(partial(client.send, TOPIC), bodies_for(100, bench.seconds(_SEND_S)))
    await expect_stored(client, len(times_s))
    return percentiles_ms(times_s)


async def in_tasks(bench, tasks, send):
    """Have each task await `send(topic, body)` again and again. Return how many finished, and their rate."""
    count, elapsed_s = await workloads.in_tasks([send] * tasks, TOPIC, bench.seconds(_SEND_S))
    return count, count / elapsed_s


@on_group
async def concurrent(bench, group, client, tasks):
    count, rate = await in_tasks(bench, tasks, client.send)
    await expect_stored(client, count)
    return {"rate": rate}
