"""The command: `python jepsen-style-tests --help`."""

import logging
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import click
import trio

from faultsuite.cluster import PAUSE_LIMIT_S
from faultsuite.run import BREAKAGES, Plan, available_nemeses, run
from faultsuite.seams.hosts import is_isolated, isolate
from faultsuite.seams.sqlite import can_intercept_sqlite
from faultsuite.workloads import WORKLOADS, workloads_for

_NEMESES = ["mix", "none", *available_nemeses(WORKLOADS, retention=True, groups=2)]
_DEFAULT_DURATION_S = 60
_SECONDS = click.FloatRange(0, min_open=True)


def _names(choices):
    def split(context, parameter, text):
        return tuple(dict.fromkeys(click.Choice(choices)(n.strip(), parameter, context) for n in text.split(",")))

    return split


@click.command(context_settings={"show_default": True}, epilog=f"Nemeses: {', '.join(_NEMESES)}.")
@click.option("--seed", default=1, help="Chooses the faults and the operations.")
@click.option("--duration", type=_SECONDS, help=f"Seconds of faults: {_DEFAULT_DURATION_S}, unless --faults is given.")
@click.option("--faults", type=click.IntRange(1), help="Stop after this many faults.")
@click.option("--workload", default="all", callback=_names(["all", *WORKLOADS]), help=f"Of {', '.join(WORKLOADS)}.")
@click.option("--nemesis", default="mix", callback=_names(_NEMESES), help="One or more, with commas.")
@click.option("--brokers", default=3, type=click.IntRange(3, 6), help="The group's size; churn adds one at times.")
@click.option("--breakage", type=click.Choice(list(BREAKAGES)), help="Break the product on purpose.")
@click.option("--retention", is_flag=True, help="Truncate the log all through the run.")
@click.option("--groups", default=1, type=click.IntRange(1, 4), help="Broker groups. Several get two name servers.")
@click.option("--namespaces", is_flag=True, help="Give each server a network namespace, with TLS and nftables.")
@click.option(
    "--pause-limit",
    "pause_limit_s",
    default=PAUSE_LIMIT_S,
    type=_SECONDS,
    help="Seconds within which clients must go on under stall-links.",
)
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="By default a new one in fault-runs/.")
def main(seed, duration, faults, workload, nemesis, brokers, out, **options):
    """Run real brokers under faults, and check their promises. Exits 1 if any is broken."""
    folder = out or Path("fault-runs", f"{time.strftime('%Y%m%d-%H%M%S')}-seed-{seed}-{os.getpid()}")
    if folder.exists() and any(folder.iterdir()):
        raise click.BadParameter(f"{folder} is not empty. Choose a new folder.", param_hint="--out")
    possible = workloads_for(options["groups"])
    workloads = possible if "all" in workload else workload
    if absent := set(workloads) - set(possible):
        raise click.BadParameter(f"{', '.join(sorted(absent))} needs --groups 2.", param_hint="--workload")
    if absent := set(nemesis) - {"mix", "none", *available_nemeses(workloads, options["retention"], options["groups"])}:
        needs = "--retention, --groups 2 or another --workload"
        raise click.BadParameter(f"{', '.join(sorted(absent))} needs {needs}.", param_hint="--nemesis")
    if options["namespaces"] and not is_isolated():
        if missing := [tool for tool in ("unshare", "nsenter", "ip", "nft") if not shutil.which(tool)]:
            raise click.UsageError(
                f"--namespaces needs {', '.join(missing)}. Install util-linux, iproute2 and nftables."
            )
        isolate()
    duration_s = duration or (None if faults else _DEFAULT_DURATION_S)
    plan = Plan(folder, seed, workloads, nemesis, brokers, duration_s, faults, **options)
    logging.getLogger("mqcluster").setLevel(logging.ERROR)  # the clients would warn of every fault
    if not can_intercept_sqlite():
        click.echo("This Python hides SQLite's functions, so disk faults spare the state store.", err=True)
    click.echo(f"Running in {folder}", err=True)
    # SIGTERM unwinds as Ctrl-C does, which keeps the history. A shell starts background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    summary = None
    with tempfile.TemporaryDirectory() as config:
        os.environ["XDG_CONFIG_HOME"] = config
        try:
            summary = trio.run(run, plan)
        except* KeyboardInterrupt:
            click.echo(f"Interrupted, with no verdict. The history so far is in {folder}.", err=True)
    if summary is None:
        sys.exit(130)
    click.echo(f"{summary}\nReport: {folder / 'report.html'}")
    sys.exit(0 if summary.valid else 1)
