"""Taking the samples, one broker at a time.

The results are {system: {job: {client: cell}}}. A cell is {key: samples}, or a string that says why there are none.
"""

import math
import os
import time
import traceback
from functools import partial
from pathlib import Path

import click

from benchmarks.bench import GB, BenchError
from benchmarks.ours.crowds import cpu_s
from benchmarks.rivals.rows import JOBS, LEFT_OUT, UNSYNCED

_NOT_WARMED = ("start", "memory", "failover", "spread")
_CALM_S = 0.2
_CALM_PATIENCE_S = 2
_CALM_CORES = 0.4


def _attempt(what, action):
    """Return what `action` returns, or a string that says why it failed."""
    click.echo(f"{what} ", err=True, nl=False)
    start = time.perf_counter()
    try:
        result = action()
    except Exception as error:  # noqa: BLE001 - reported, and the other rows are still worth having
        click.echo(f"failed: {error if isinstance(error, BenchError) else traceback.format_exc()}", err=True)
        return f"failed: {str(error) or repr(error)}"
    click.echo(f"({time.perf_counter() - start:.1f} s) {result}", err=True)
    return result


def _add(cells, client, figures):
    """One failure voids a cell, so that no median is of the lucky runs alone."""
    if isinstance(figures, str):
        cells[client] = figures
    else:
        for key, sample in figures.items():
            cells.setdefault(client, {}).setdefault(key, []).append(sample)


def _wait_for_calm(patience_s):
    """Brokers go on indexing, compiling and deleting after a load, which the next sample should not pay for."""

    def idle_s():
        return int(Path("/proc/stat").read_text().split()[4]) / os.sysconf("SC_CLK_TCK")

    for _ in range(int(patience_s / _CALM_S)):
        before_s = idle_s()
        time.sleep(_CALM_S)
        if idle_s() - before_s > _CALM_S * (os.cpu_count() - _CALM_CORES):
            return


def _time_deferred_work(brokers, patience_s):
    """Return for how long the brokers stay busy, now that their load has ended."""

    def used_s():
        return sum(cpu_s(process.pid) for process in brokers)

    for waited_s in range(math.ceil(patience_s)):  # whole seconds, since such work may start after a short rest
        before_s = used_s()
        time.sleep(min(1, patience_s))
        if used_s() - before_s < _CALM_CORES * min(1, patience_s):
            return waited_s
    return patience_s


def _sample(contestant, job, client, share=None):
    """With a `share` of a burst, it is only for warming up."""
    bench = contestant.bench
    is_sustained = share is None and contestant.sustained_s and job.can_be_sustained
    bench.need_space((20 if is_sustained else 4) * GB)
    os.sync()  # so this does not pay for what the last one left unsynced
    _wait_for_calm(bench.seconds(_CALM_PATIENCE_S))
    if is_sustained:
        return _sustained_sample(contestant, job, client)
    seconds = bench.seconds(job.seconds) * (share or 1)
    if job.verb == "memory":
        return {"MB": contestant.peak_mb(job, seconds)}
    return contestant.run(job, client, seconds)


def _sustained_sample(contestant, job, client):
    """The time for which the brokers stay busy afterwards counts against a rate of storing."""
    seconds = contestant.bench.seconds(contestant.sustained_s) * (2 if job.verb == "dedup" else 1)
    figures = contestant.run(job, client, seconds)
    if "rate" in figures and job.verb != "consume" and (brokers := contestant.brokers()):
        figures["deferred s"] = _time_deferred_work(brokers, seconds)
        figures["rate"] *= seconds / (seconds + figures["deferred s"])
    return figures


def _run_job(contestant, what, job):
    cells = {}
    if job.verb == "failover":
        for _ in range(contestant.bench.runs):
            if isinstance(times_ms := _attempt(what, partial(contestant.fail_over, job)), str):
                return {"": times_ms}
            for client, time_ms in times_ms.items():
                _add(cells, client, {"ms": time_ms})
        return cells
    clients = contestant.clients_for(job)
    if contestant.rehearsal and job.verb not in _NOT_WARMED and not job.kind.startswith("unsynced"):
        _attempt(f"{what}, rehearsal", partial(_sample, contestant, job, clients[0], contestant.rehearsal))
    for client in clients:
        for _ in range(contestant.bench.runs):
            _add(cells, client, _attempt(f"{what} {client}", partial(_sample, contestant, job, client)))
            if isinstance(cells[client], str):
                break
    return cells


def _warm_up(contestant, system, jobs):
    for name, job in jobs.items():
        if job.verb not in _NOT_WARMED:
            for client, share in zip(contestant.clients, contestant.warm_up, strict=True):
                if share and client in contestant.clients_for(job):
                    _attempt(f"{system}: warming up {name} {client}", partial(_sample, contestant, job, client, share))


def compete(contestant, system, names, results):
    """Start the contestant, and add its samples to `results` as they come."""
    jobs = {name: job for name, job in JOBS.items() if name in names and name not in LEFT_OUT.get(system, ())}
    if not jobs:
        return
    with contestant:
        started = _attempt(f"{system}: start", contestant.start)
        if isinstance(started, str):
            results.setdefault(system, {}).update({name: {"": started} for name in jobs})
            return
        _warm_up(contestant, system, jobs)
        for name, job in jobs.items():
            if name == "start":
                cells = {"": {key: [sample] for key, sample in started.items()}}
            else:
                cells = _run_job(contestant, f"{system}: {name}", job)
            results.setdefault(system, {})[name] = cells
            if system == "Kafka" and name not in LEFT_OUT[UNSYNCED]:
                unsynced = _run_job(contestant, f"{UNSYNCED}: {name}", job._replace(kind=f"unsynced-{job.kind}"))
                results.setdefault(UNSYNCED, {})[name] = unsynced
