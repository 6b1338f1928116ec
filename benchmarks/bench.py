"""What every measurement is given, and the workloads that all brokers share."""

import math
import os
import shutil
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mqcluster.cli.bench.inputs import (
    CHUNK_MESSAGES,
    TAGS,
    bodies_for,
    body_pool,
    chunks_for,
    chunks_of,
    during,
    percentiles_ms,
)

__all__ = ["bodies_for", "body_pool", "chunks_for", "chunks_of", "during", "percentiles_ms"]  # passed on

CACHE_DIR = Path.home() / ".cache" / "mqcluster-bench"
MB = 10**6
GB = 10**9
TOPIC = "bench"

# A (shard key, tag) for each message of a chunk.
LABELS = [(f"key-{number}", TAGS[number % len(TAGS)]) for number in range(CHUNK_MESSAGES)]


class BenchError(Exception):
    """A measurement cannot be made, or its result cannot be trusted."""


class Bench(ExitStack):
    """One run's sizes and scratch space. What a measurement enters here is closed with it."""

    def __init__(self, root, runs, scale):
        super().__init__()
        self.root = root
        self.runs = runs
        self.scale = scale
        self._shared = {}

    def count(self, full):
        return math.ceil(full * self.scale)

    def seconds(self, full):
        return full * self.scale

    def shared(self, service):
        """Enter `service(bench)` on first use, and keep it until the last measurement."""
        if service not in self._shared:
            self._shared[service] = self.enter_context(service(self))
        return self._shared[service]

    @contextmanager
    def scratch(self):
        try:
            with tempfile.TemporaryDirectory(dir=self.root) as path:
                yield Path(path)
        finally:
            os.sync()  # so the next measurement does not pay for this one's deletions

    def need_space(self, full_bytes):
        needed_bytes = self.count(full_bytes) + GB
        free_bytes = shutil.disk_usage(self.root).free
        if free_bytes < needed_bytes:
            raise BenchError(
                f"this needs {needed_bytes / GB:.0f} GB in {self.root.parent}, which has {free_bytes / GB:.0f} GB "
                "free. Choose another disk with --dir, or lower --scale."
            )


def once(measure):
    """Mark a measurement that is too long to repeat. It takes several samples itself where that is cheap."""
    measure.once = True
    return measure


def expect(what, found, wanted):
    if found != wanted:
        raise BenchError(f"{what}: expected {wanted}, found {found}")


async def paced(count, per_second, sleep):
    """Yield `count` numbers on a fixed timetable, catching up after any delay."""
    start = time.perf_counter()
    for number in range(count):
        if (early_s := start + number / per_second - time.perf_counter()) > 0:
            await sleep(early_s)
        yield number


async def time_each(send, bodies):
    """Await `send(body)` for one body at a time, and return the seconds that each took."""
    times_s = []
    for body in bodies:
        start = time.perf_counter()
        await send(body)
        times_s.append(time.perf_counter() - start)
    return times_s
