"""What one client feels while another works the brokers hard. The other runs in a process of its own."""

import math
import os
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import trio

from benchmarks.bench import MB, TOPIC, bodies_for, body_pool, expect, percentiles_ms, time_each
from benchmarks.ours.crowds import create_topics
from benchmarks.ours.group import on_group, put_all, settled

_PROBE_S = 2
_COLD_BYTES = 1000 * MB
_OTHER = """
import os, sys, trio, mqcluster

async def scan(client):
    async with client.subscribe(sys.argv[3], idle=0) as messages:
        while got := await messages.receive():
            done(sum([len(message.body) for message in got]))
    sys.exit("the scan ended before the measurement did")

async def flood(client):
    body = os.urandom(1024)
    start = trio.current_time()
    async with client.producer() as producer:
        while True:
            await trio.sleep_until(start + total / float(sys.argv[4]))
            await producer.put_many("flood", [body] * 1000)
            done(1024 * 1000)

async def listing(client):
    while True:
        done(len(await client.admin.topics()))

def done(amount):
    global total
    if not total:
        print(flush=True)
    total += amount

async def main():
    async with mqcluster.connect(sys.argv[2]) as client, trio.open_nursery() as nursery:
        nursery.start_soon(globals()[sys.argv[1]], client)
        await trio.to_thread.run_sync(sys.stdin.readline, abandon_on_cancel=True)
        print(total, flush=True)
        os._exit(0)

total = 0
trio.run(main)
"""


@contextmanager
def _other(job, group, figures, most_mb_per_s):
    command = [sys.executable, "-c", _OTHER, job, group.servers, TOPIC, str(most_mb_per_s * MB)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        start = trio.current_time()
        yield
        elapsed_s = trio.current_time() - start
        total = process.communicate(b"\n")[0]
    expect("the other client's exit status", process.returncode, 0)
    figures["its rate"] = int(total) / elapsed_s
    figures["its MB/s"] = figures["its rate"] / MB


async def beside(job, bench, group, client, probe, most_mb_per_s=math.inf, warm_up_s=0):
    async def p99():
        return percentiles_ms(await time_each(probe, bodies_for(100, bench.seconds(_PROBE_S))))["p99"]

    await client.send("probe", b"")
    term = (await settled(client)).term
    figures = {"alone": await p99()}
    with _other(job, group, figures, most_mb_per_s):
        await trio.sleep(warm_up_s)
        figures["beside"] = await p99()
    expect("the term", (await client.admin.status())[0].term, term)
    return figures


@on_group
async def cold_scan(bench, group, client):
    chunk = body_pool(1024)[0]
    await put_all(client, [chunk] * (max(bench.count(_COLD_BYTES), 200 * MB) // (1024 * len(chunk))))
    await settled(client)
    await trio.sleep(bench.seconds(1.5))
    for path in group.root.glob("*/*.log"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return await beside("scan", bench, group, client, partial(client.send, "probe"))


@on_group
async def listing(bench, group, client):
    await create_topics(client, [f"topic-{number}" for number in range(bench.count(10_000))])
    return await beside("listing", bench, group, client, partial(client.send, "probe"))


@on_group
async def flood(bench, group, client):
    """A send would wait its turn in the one log, so the probe is a read."""
    return await beside("flood", bench, group, client, lambda _: client.admin.topic("probe"))
