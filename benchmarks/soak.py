"""A soak: three brokers with short retention under a light mixed load. `python -m benchmarks.soak --help`."""

import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click
import trio

import mqcluster
from benchmarks import soak_mixed
from benchmarks.bench import MB
from benchmarks.ours.memory import memory_mb
from benchmarks.soak_load import Load
from mqcluster.cli.io.terminal import format_table
from mqcluster.cli.options import DURATION
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.protocol.limits import PRODUCER_MEMORY_MS
from mqcluster.protocol.net.address import free_addresses
from mqcluster.protocol.util.tasks import background
from mqcluster.storage.leaves import STATE_FILE
from mqcluster.storage.segments import SEGMENT_BYTES

_OPTIONS = ("--retention=10s", "--dedup-window=10s", "--transaction-timeout=1s")
_SAMPLE_S = 1
_REPORT_EVERY = 60
# A producer, a decision or a cancel is remembered for an hour, in two rows and their share of a page.
_REMEMBERED_BYTES = 400


class Sample(NamedTuple):
    """The largest of the three brokers' figures."""

    log_mb: float
    files_mb: float
    state_mb: float
    memory_mb: float
    descriptors: int


def _files_mb(paths):
    total = 0
    for path in paths:
        try:
            total += path.stat().st_size
        except FileNotFoundError:  # it has just been freed
            continue
    return total / MB


async def _sample(group, client):
    (status,) = await client.admin.status()
    folders = list(map(group.data_dir, group.addresses))
    processes = group.processes.values()
    return Sample(
        status.log_bytes / MB,
        max(_files_mb(path for path in folder.iterdir() if STATE_FILE not in path.name) for folder in folders),
        max(_files_mb([folder / STATE_FILE]) for folder in folders),
        max(map(memory_mb, processes)),
        max(len(os.listdir(f"/proc/{process.pid}/fd")) for process in processes),
    )


def judge(samples, remembered):
    """Yield (figure, in the middle third, in the last third, the most allowed there)."""
    third = len(samples) // 3
    middle, last = (Sample(*zip(*part, strict=True)) for part in (samples[-2 * third : -third], samples[-third:]))
    hour = PRODUCER_MEMORY_MS // 1000 // _SAMPLE_S
    remembered_mb = (remembered[:hour][-1] - remembered[: len(samples) - third][:hour][-1]) * _REMEMBERED_BYTES / MB
    for name, field, summary, slack in (
        ("Retained log, MB", "log_mb", statistics.median, lambda before: before / 4),
        ("Log files, MB", "files_mb", max, lambda before: SEGMENT_BYTES / MB),
        ("State store, MB", "state_mb", max, lambda before: 0.25 + remembered_mb),
        ("Memory, MB", "memory_mb", statistics.median, lambda before: before / 20),
        ("File descriptors", "descriptors", statistics.median, lambda before: 3),
    ):
        before = summary(getattr(middle, field))
        yield name, before, summary(getattr(last, field)), before + slack(before)


async def _soak(group, duration_s):
    samples = []
    remembered = []
    async with mqcluster.connect(group.servers) as client, background() as nursery:
        load = Load(client, group.servers)
        await nursery.start(load.run)
        for second in range(1, int(duration_s / _SAMPLE_S) + 1):
            await trio.sleep(_SAMPLE_S)
            if ended := [address for address, process in group.processes.items() if process.poll() is not None]:
                raise click.ClickException(group.describe_end(ended[0]))
            samples.append(await _sample(group, client))
            remembered.append(load.remembered)
            if not second % _REPORT_EVERY:
                figures = ", ".join(f"{name} {value:.1f}" for name, value in samples[-1]._asdict().items())
                click.echo(f"{second * _SAMPLE_S:>5} s: {figures}", err=True)
    return list(judge(samples, remembered)), load.counts


@click.command()
@click.option("--duration", type=DURATION, default="20m", show_default=True, help="At least 2m, or 45s with --mixed.")
@click.option("--mixed", is_flag=True, help="Give the topics different retentions, and judge what freeing them costs.")
@click.option("--dir", "folder", type=click.Path(exists=True, file_okay=False), help="Where the data goes; up to 4 GB.")
def main(duration, mixed, folder):
    """Check that disk use, memory and file descriptors stay within bounds. It exits 1 if one does not."""
    if duration < (45 if mixed else 120):
        raise click.BadParameter("several segments must fill. Give 2m or more.", param_hint="--duration")
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="mqcluster-soak-", dir=folder) as root:
        os.environ["XDG_CONFIG_HOME"] = root
        with LocalGroup(Path(root), free_addresses(3), () if mixed else _OPTIONS) as group:
            results = trio.run(soak_mixed.soak if mixed else _soak, group, duration)
        tracebacks = [path.name for path in Path(root).glob("*.log") if "Traceback" in path.read_text()]
    problems = soak_mixed.report(results) if mixed else _report(*results)
    problems += [f"{name} has a traceback" for name in tracebacks]
    click.echo(f"The load and the brokers took {sum(os.times()[:4]) / (time.monotonic() - started):.0%} of a core.")
    click.echo(f"Failed: {'; '.join(problems)}." if problems else "Every floor holds." if mixed else "Flat.")
    raise SystemExit(bool(problems))


def _report(figures, counts):
    """Print the figures, and return the problems."""
    rows = [
        (name, *(f"{v:.2f}" for v in values), "GROWS" if values[1] > values[2] else "flat") for name, *values in figures
    ]
    click.echo("\n".join(format_table(("", "MIDDLE THIRD", "LAST THIRD", "ALLOWED", ""), rows)))
    click.echo(", ".join(f"{count:,.0f} {name}" for name, count in counts.items()))
    problems = [f"{row[0]} grows" for row in rows if row[-1] != "flat"]
    return problems + [f"there were no {name}" for name, count in counts.items() if not count]


if __name__ == "__main__":
    main()
