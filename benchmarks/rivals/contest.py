"""Taking the samples, one broker at a time.

The results are {system: {job: {client: cell}}}. A cell is {key: samples}, or a string that says why there are none.
"""

import os
import time
import traceback
from functools import partial
from pathlib import Path

import click

from benchmarks.bench import GB, BenchError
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


def _sample(contestant, job, client, share=1):
    contestant.bench.need_space(4 * GB)
    os.sync()  # so this does not pay for what the last one left unsynced
    _wait_for_calm(contestant.bench.seconds(_CALM_PATIENCE_S))
    seconds = contestant.bench.seconds(job.seconds) * share
    if job.verb == "memory":
        return {"MB": contestant.peak_mb(job, seconds)}
    return contestant.run(job, client, seconds)


def _run_job(contestant, what, job):
    cells = {}
    if job.verb == "failover":
        for _ in range(contestant.bench.runs):
            if isinstance(times_ms := _attempt(what, partial(contestant.fail_over, job)), str):
                return {"": times_ms}
            for client, time_ms in times_ms.items():
                _add(cells, client, {"ms": time_ms})
        return cells
    if contestant.rehearsal and job.verb not in _NOT_WARMED and job.kind != "unsynced":
        _attempt(f"{what}, rehearsal", partial(_sample, contestant, job, contestant.clients[0], contestant.rehearsal))
    for client in ("",) if job.verb == "memory" else contestant.clients:
        for _ in range(contestant.bench.runs):
            _add(cells, client, _attempt(f"{what} {client}", partial(_sample, contestant, job, client)))
            if isinstance(cells[client], str):
                break
    return cells


def _warm_up(contestant, system, jobs):
    for name, job in jobs.items():
        if job.verb not in _NOT_WARMED:
            for client, share in zip(contestant.clients, contestant.warm_up, strict=True):
                if share:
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
                unsynced = _run_job(contestant, f"{UNSYNCED}: {name}", job._replace(kind="unsynced"))
                results.setdefault(UNSYNCED, {})[name] = unsynced
