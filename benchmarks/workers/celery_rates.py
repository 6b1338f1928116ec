"""Celery's rates on a broker."""

import time
import uuid

from benchmarks.workers.celery_app import make_app
from benchmarks.workers.running import PROCESSES, running_worker

_TASKS = 10_000


def measure(bench, broker):
    """One process sends a backlog, waiting for each task to be stored. Then a prefork worker runs it."""
    count, queue = bench.count(_TASKS), f"bench-{uuid.uuid4().hex}"
    with make_app(broker, queue) as app:
        task = app.tasks["empty"]
        task.delay()
        start = time.perf_counter()
        for _ in range(count):
            task.delay()
        sending_s = time.perf_counter() - start
    command = ["celery", "-A", "benchmarks.workers.celery_app", "worker", "--concurrency", PROCESSES]
    with running_worker(bench, *command, BENCH_BROKER=broker, BENCH_QUEUE=queue) as worker:
        return {"sent": count / sending_s, "run": worker.backlog_rate(count + 1)}
