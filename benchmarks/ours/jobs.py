"""Jobs through worker processes, and a group of many members."""

import gc
import random
import resource
import time

import trio

import mqcluster
from benchmarks.bench import TOPIC, expect, percentiles_ms
from benchmarks.ours.group import POLL_S, on_group, settled
from benchmarks.workers.running import EMPTY_JOBS, PROCESSES, running_worker

_GROUP = "workers"
_THREADS = 7
_SLOTS = PROCESSES * _THREADS
_SLOW_JOBS = 400
_MEMBERS = 2000


def _worker(bench, group, handler, topic, *options):
    arguments = ["--servers", group.servers, "--topic", topic, "--group", _GROUP, "--processes", PROCESSES, *options]
    return running_worker(bench, "mqcluster", "worker", f"benchmarks.workers.handlers:{handler}", *arguments)


async def _store(client, topic, bodies):
    async with client.producer() as producer:
        await producer.put_many(topic, bodies)


@on_group
async def empty_jobs(bench, group, client):
    count = bench.count(EMPTY_JOBS)
    await _store(client, TOPIC, [b"{}"] * count)
    with _worker(bench, group, "empty", TOPIC) as worker:
        return {"rate": await trio.to_thread.run_sync(worker.backlog_rate, count)}


@on_group
async def slow_jobs(bench, group, client):
    """The figures cover the time from the sending of the jobs until the last of them starts."""
    await client.admin.create_topic("slow", 1)
    rng = random.Random(0)
    lengths_s = [bench.seconds(rng.uniform(0.1, 6)) for _ in range(_SLOW_JOBS)]

    async def until_done(count):
        await trio.to_thread.run_sync(worker.wait_for_jobs, count, lambda record: record.read_bytes().count(b"\n"))

    with _worker(bench, group, "sleep", "slow", "--concurrency", _THREADS) as worker:
        warm_up = [str(bench.seconds(2))] * (2 * _SLOTS)
        await _store(client, "slow", warm_up)
        await until_done(len(warm_up))
        sent_at = time.monotonic()
        await _store(client, "slow", list(map(str, lengths_s)))
        await until_done(len(warm_up) + _SLOW_JOBS)
        lines = worker.record.read_text().splitlines()[len(warm_up) :]
    expect("jobs done", len(lines), _SLOW_JOBS)
    spans = [tuple(map(float, line.split())) for line in lines]
    starts, ends = sorted(start for start, _ in spans), sorted(end for _, end in spans)
    busy_s = sum(min(end, starts[-1]) - start for start, end in spans)
    # Once all slots are taken, each start follows from one end, in the same order.
    gaps_s = [start - end for start, end in zip(starts[_SLOTS:], ends, strict=False)]
    return {"idle": 100 - 100 * busy_s / (_SLOTS * (starts[-1] - sent_at)), "gap p99": percentiles_ms(gaps_s)["p99"]}


@on_group
async def many_members(bench, group, client):
    """Each has its own client. All join at once, and then all leave at once."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gc.disable()  # one process stands in for all, and a collection would stall them together
    bench.callback(gc.enable)
    await client.admin.update_group(_GROUP, topic=TOPIC, tags="*")
    term = (await settled(client)).term
    join, leave, close = trio.Event(), trio.Event(), trio.Event()

    async def member(task_status):
        async with mqcluster.connect(group.servers) as own:
            task_status.started()
            await join.wait()
            async with own.subscribe(TOPIC, group=_GROUP):
                await leave.wait()
            await close.wait()

    async def seconds_until(event, members):
        start = time.perf_counter()
        event.set()
        while len((await client.admin.group(_GROUP)).feeds[0].members) != members:  # noqa: ASYNC110
            await trio.sleep(5 * POLL_S)
        return time.perf_counter() - start

    async with trio.open_nursery() as nursery:
        for _ in range(count := bench.count(_MEMBERS)):
            await nursery.start(member)
        settling_s = max(await seconds_until(join, count), await seconds_until(leave, 0))
        close.set()
    gc.enable()
    return {"elections": (await settled(client)).term - term, "settling": settling_s}


@on_group
async def celery(bench, group, client):
    from benchmarks.workers import celery_rates  # the other rows do not need Celery

    return await trio.to_thread.run_sync(celery_rates.measure, bench, f"mqcluster://{group.servers}")
