"""What the commands share."""

import os
import signal
import tempfile
from contextlib import contextmanager
from pathlib import Path

import click

from benchmarks.bench import CACHE_DIR, Bench

EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)

records_option = click.option(
    "--records",
    type=(EXISTING_FILE, str, str),
    metavar="FILE KEY TAG",
    help="JSON lines to send in place of made-up orders, and the fields that hold the key and the tag.",
)


def run_options(command):
    runs = click.option(
        "--runs", type=click.IntRange(1), default=3, show_default=True, help="Times to take each measurement."
    )
    scale = click.option(
        "--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Multiply sizes and durations."
    )
    parent = click.option(
        "--dir",
        "parent",
        type=click.Path(file_okay=False, writable=True, path_type=Path),
        default=CACHE_DIR,
        help="A directory on the disk to measure. Default: ~/.cache/mqcluster-bench.",
    )
    return runs(scale(parent(command)))


@contextmanager
def open_bench(parent, runs, scale):
    # Either signal stops the brokers and deletes their data. The event loops unwind cleanly only from SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="run-", dir=parent.absolute()) as root:
        os.environ["XDG_CONFIG_HOME"] = root
        with Bench(Path(root), runs, scale) as bench:
            yield bench


def select(names, suites, kind):
    """Return the rows or cases that are named, each once. A suite's name stands for all that are in it."""
    choices = {each.name: [each] for suite in suites.values() for each in suite} | suites
    selected = []
    for name in names:
        if name not in choices:
            raise click.UsageError(f"there is no {kind} or suite {name!r}. --help lists them.")
        selected += choices[name]
    return list(dict.fromkeys(selected))
