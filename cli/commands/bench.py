"""`mqcluster bench`: timing a cluster."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

import click

from mqcluster.cli.bench import workloads
from mqcluster.cli.bench.inputs import BODY_BYTES, made_up_orders
from mqcluster.cli.bench.workloads import TASKS, Figures, Trial, own_topics
from mqcluster.cli.io.terminal import Progress, show_json, show_table
from mqcluster.cli.options import DURATION, SIZE, examples, json_option
from mqcluster.cli.runtime.running import client_command
from mqcluster.client.client import Client
from mqcluster.protocol.limits import MAX_BODY_BYTES, MIB

_TOPICS = 1000
_LONGEST_S = 600
_HIGHEST_RATE = 10_000


class _Load(NamedTuple):
    """The values of --size and --rate."""

    size_bytes: int
    per_second: int


class _Workload(NamedTuple):
    """One row of the benchmark."""

    description: str
    run: Callable[[Trial, _Load], Awaitable[Figures]]


_WORKLOADS = {
    "put": _Workload("Pipelined sends of --size", lambda trial, load: workloads.pipelined(trial, load.size_bytes)),
    "records": _Workload(
        "Pipelined JSON with keys and tags", lambda trial, load: workloads.keyed(trial, made_up_orders())
    ),
    "send": _Workload(
        "One send at a time, at --rate", lambda trial, load: workloads.one_at_a_time(trial, load.per_second)
    ),
    "tasks": _Workload(f"{TASKS} tasks awaiting sends", lambda trial, load: workloads.awaited(trial)),
    "consume": _Workload("Reading a backlog, with acks", lambda trial, load: workloads.consume(trial)),
    "together": _Workload("Sending and reading at once", lambda trial, load: workloads.together(trial)),
    "transactions": _Workload(f"{TASKS} tasks committing", lambda trial, load: workloads.transactions(trial)),
    "release": _Workload("Timers that come due together", lambda trial, load: workloads.release(trial)),
    "topics": _Workload(
        f"Pipelined sends over {_TOPICS:,} topics", lambda trial, load: workloads.spread(trial, _TOPICS)
    ),
}
_DEFAULT = ("put", "send", "tasks", "consume")
_LISTING = "\b\nWorkloads:\n" + "\n".join(f"  {name:14}{each.description}" for name, each in _WORKLOADS.items())


@click.command(epilog=f"{_LISTING}\n\n{examples('mqcluster bench', 'mqcluster bench put --size 1KiB --duration 10s')}")
@click.argument("names", nargs=-1, type=click.Choice(list(_WORKLOADS)), metavar="[WORKLOAD]...")
@click.option("--duration", type=DURATION, default="2s", show_default=True, help="How long each workload sends.")
@click.option("--size", type=SIZE, default=str(BODY_BYTES), show_default=True, help="The size of a body in put.")
@click.option(
    "--rate", type=click.IntRange(1, _HIGHEST_RATE), default=200, show_default=True, help="Sends a second in send."
)
@json_option
@client_command
async def bench(client: Client, names: tuple[str, ...], duration: float, size: int, rate: int, as_json: bool) -> None:
    """Time a cluster. By default the workloads are put, send, tasks and consume.

    Each has topics of its own, which are deleted afterwards. The load is real: it slows other clients, and what it
    writes, up to hundreds of MB a second, stays on the brokers' disks until retention removes it.
    """
    if not 0 < duration <= _LONGEST_S:
        raise click.BadParameter(f"it must be from 1ms to {_LONGEST_S // 60}m.", param_hint="--duration")
    if not 0 < size <= MAX_BODY_BYTES:
        raise click.BadParameter(f"it must be from 1 byte to {MAX_BODY_BYTES // MIB}MiB.", param_hint="--size")
    results = {}
    with Progress() as progress:
        for name in dict.fromkeys(names or _DEFAULT):
            progress.update(f"Running {name}", now=True)
            async with own_topics(client) as (topic,):
                results[name] = await _WORKLOADS[name].run(Trial(client, topic, duration), _Load(size, rate))
    if as_json:
        show_json(results)
    else:
        rows = [(name, _describe(figures), _WORKLOADS[name].description) for name, figures in results.items()]
        show_table(("WORKLOAD", "RESULT", "WHAT"), rows)


def _describe(figures: Figures) -> str:
    if "rate" in figures:
        return f"{figures['rate']:,.0f} msg/s"
    return ", ".join(f"{rank} {time_ms:,.2f} ms" for rank, time_ms in figures.items())
