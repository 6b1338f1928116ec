"""The soak of mixed retentions: a topic kept for ever, one with an abandoned group, and a heavy one kept 10 s."""

import statistics
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click
import trio

import mqcluster
from benchmarks.bench import MB, expect
from benchmarks.ours.memory import memory_mb
from mqcluster.cli.io.terminal import format_table
from mqcluster.protocol.util.tasks import background
from mqcluster.storage.segments import SEGMENT_BYTES

_SHORT_S = 10
_CALM_S = 10
_SMALL_PAUSE_S = 0.02
# The segment that is being written, two that are ready for use, and two in which most has yet to expire or be thinned.
_ALLOWANCE_BYTES = 5 * SEGMENT_BYTES
# Each is a topic, how many sends it gets in a second, and the bodies of one.
_STREAMS = (
    ("heavy", 20, [bytes(4000)] * 64),
    ("forever", 20, [bytes(1000)] * 4),
    ("forever", 2, [bytes(1000)] * 100),
    ("abandoned", 20, [bytes(1000)] * 4),
    ("abandoned", 2, [bytes(1000)] * 100),
)


class Sample(NamedTuple):
    """What is still needed, and the largest of the three brokers' figures."""

    live_bytes: float
    disk_bytes: int
    memory_mb: float


class Figure(NamedTuple):
    """A line of the result. It must be under its floor."""

    name: str
    value: float
    floor: float | None = None
    goal: float | None = None

    @property
    def fails(self):
        return self.floor is not None and self.value >= self.floor


class _Load:
    """Sends without end, and remembers how much, and how long each small send took."""

    def __init__(self):
        self.sent_bytes = Counter()
        self.sent_messages = Counter()
        self.latencies_s = []

    async def stream(self, client, topic, per_s, bodies):
        due = trio.current_time()
        while True:
            await client.send_batch(topic, bodies)
            self.sent_bytes[topic] += sum(map(len, bodies))
            self.sent_messages[topic] += len(bodies)
            due += 1 / per_s
            await trio.sleep_until(due)

    async def send_small(self, client):
        while True:
            started = time.perf_counter()
            await client.send("small", bytes(100))
            self.latencies_s.append(time.perf_counter() - started)
            self.sent_bytes["small"] += 100
            await trio.sleep(_SMALL_PAUSE_S)

    def take_p99_ms(self):
        latencies_s, self.latencies_s = self.latencies_s, []
        return statistics.quantiles(latencies_s, n=100, method="inclusive")[-1] * 1000


def _disk_bytes(folder):
    total = 0
    for path in folder.iterdir():
        with suppress(FileNotFoundError):  # it has just been freed
            total += path.stat().st_blocks * 512
    return total


def _written_bytes(process):
    fields = dict(line.split(": ") for line in Path(f"/proc/{process.pid}/io").read_text().splitlines())
    return int(fields["write_bytes"])


async def _watch(group, load, duration_s):
    samples = []
    heavy_bytes = [0] * _SHORT_S  # at each second
    for second in range(1, int(duration_s) + 1):
        await trio.sleep(1)
        if ended := [address for address, process in group.processes.items() if process.poll() is not None]:
            raise click.ClickException(group.describe_end(ended[0]))
        live_bytes = load.sent_bytes.total() - heavy_bytes[-_SHORT_S]
        heavy_bytes.append(load.sent_bytes["heavy"])
        disk_bytes = max(_disk_bytes(group.data_dir(address)) for address in group.addresses)
        samples.append(Sample(live_bytes, disk_bytes, max(map(memory_mb, group.processes.values()))))
        if not second % 60:
            figures = (
                f"live {live_bytes / MB:.0f} MB, disk {disk_bytes / MB:.0f} MB, memory {samples[-1].memory_mb:.1f} MB"
            )
            click.echo(f"{second:>5} s: {figures}", err=True)
    return samples


async def _expect_all_kept(client, load):
    for topic in ("forever", "abandoned"):
        async with client.subscribe(topic, start="earliest", idle=1) as messages:
            count = 0
            while batch := await messages.receive():
                count += len(batch)
        expect(f"that no message of {topic} is missing", count >= load.sent_messages[topic], True)


async def soak(group, duration_s):
    """Return the figures."""
    load = _Load()
    async with mqcluster.connect(group.servers) as client, mqcluster.connect(group.servers) as small:
        for topic, retention in {"forever": "forever", "abandoned": _SHORT_S, "heavy": None, "small": None}.items():
            await client.admin.create_topic(topic, retention=retention)
        await client.admin.update_group("debug", topic="abandoned", tags="*")
        await small.send("small", b"first")
        async with background() as nursery:
            nursery.start_soon(load.send_small, small)
            await trio.sleep(_CALM_S)
            calm_ms = load.take_p99_ms()
            written_before = [_written_bytes(process) for process in group.processes.values()]
            for stream in _STREAMS:
                nursery.start_soon(partial(load.stream, client, *stream))
            await trio.sleep(_CALM_S)
            loaded_ms = load.take_p99_ms()
            await client.admin.update_topic("heavy", retention=_SHORT_S)
            samples = await _watch(group, load, duration_s)
        written = [_written_bytes(process) for process in group.processes.values()]
        await _expect_all_kept(client, load)
    written_bytes = max(after - before for before, after in zip(written_before, written, strict=True))
    third = len(samples) // 3
    middle, last = (Sample(*zip(*part, strict=True)) for part in (samples[-2 * third : -third], samples[-third:]))
    soak_ms = load.take_p99_ms()
    return [
        Figure("Sent, MB", load.sent_bytes.total() / MB),
        Figure("Live at the end, MB", samples[-1].live_bytes / MB),
        Figure("Disk at most, MB", max(sample.disk_bytes for sample in samples) / MB),
        Figure(
            f"Disk less {_ALLOWANCE_BYTES // 2**20} MiB, by live bytes, at worst",
            max(max(0, sample.disk_bytes - _ALLOWANCE_BYTES) / sample.live_bytes for sample in samples),
            floor=2,
            goal=1.3,
        ),
        Figure("Bytes written, by bytes sent", written_bytes / load.sent_bytes.total(), floor=2, goal=1.2),
        Figure(
            "Memory, last third by middle",
            statistics.median(last.memory_mb) / statistics.median(middle.memory_mb),
            1.05,
        ),
        Figure("Small sender's p99 when calm, ms", calm_ms),
        Figure("  under the load, with nothing expiring, ms", loaded_ms),
        Figure("  in the soak, ms", soak_ms),
        Figure("  in the soak, by calm", soak_ms / calm_ms, floor=2),
    ]


def report(figures):
    """Print the figures, and return the problems."""
    rows = [
        (f.name, f"{f.value:.2f}", f.floor and f"{f.floor:g}", f.goal and f"{f.goal:g}", "FAILS" * f.fails)
        for f in figures
    ]
    click.echo("\n".join(format_table(("", "FIGURE", "FLOOR", "GOAL", ""), rows)))
    return [f"{figure.name.strip()} is {figure.value:.2f}" for figure in figures if figure.fails]
