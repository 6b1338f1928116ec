"""The command: python -m benchmarks.versions."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks.command import records_option, run_options, select
from benchmarks.figures import summarise
from benchmarks.report import describe_run, format_figure, format_number, format_table
from benchmarks.versions.rows import SUITES, floor_of

_HERE = Path(__file__).absolute().parent
_LISTING = "\n\n".join(f"{suite}: {', '.join(row.name for row in rows)}" for suite, rows in SUITES.items())
_DESCRIBE = """
import importlib.metadata, json, mqcluster, sys
print(json.dumps([importlib.metadata.version("mqcluster"), sys.version, mqcluster.__file__]))
"""


class Version(NamedTuple):
    """An installed mqcluster, and the checkout that it is installed from."""

    number: str
    python: Path
    checkout: Path


def find_version(python):
    described = subprocess.run([python, "-P", "-c", _DESCRIBE], capture_output=True, text=True, check=False)
    if described.returncode:
        raise click.UsageError(f"{python} cannot import mqcluster. Install a checkout there with `pip install -e`.")
    number, interpreter, package_file = json.loads(described.stdout)
    checkout = Path(package_file).parents[1]
    if not (checkout / "benchmarks").is_dir():
        raise click.UsageError(f"{python} has mqcluster without its benchmarks. Install it with `pip install -e`.")
    if interpreter != sys.version:
        raise click.UsageError(f"{python} is Python {interpreter}, and this is {sys.version}. Use one build for both.")
    return Version(number, python.absolute(), checkout)


def take_sample(version, measurement, options):
    """Return {key: samples} from a process of its own, or None if that failed."""
    with tempfile.NamedTemporaryFile() as output:
        order = json.dumps(measurement._asdict() | options | {"output": output.name}, default=str)
        ended = subprocess.run(
            [version.python, "-P", _HERE / "sample.py", order],
            cwd=version.checkout,
            env=os.environ | {"PYTHONPATH": str(version.checkout)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        if ended.returncode:
            click.echo(f"failed:\n{ended.stdout}", err=True)
            return None
        return {key: value if isinstance(value, list) else [value] for key, value in json.load(output).items()}


def take_samples(versions, measurements, runs, options):
    """Return each version's samples, and the measurements that failed. Who goes first changes with each run."""
    samples = [{} for _ in versions]
    failed = set()
    for run in range(runs):
        for measurement in measurements:
            for version, own in list(zip(versions, samples, strict=True))[:: -1 if run % 2 else 1]:
                if measurement in failed:
                    break
                click.echo(f"run {run + 1}: {measurement} on {version.number} ", err=True, nl=False)
                start = time.perf_counter()
                if (results := take_sample(version, measurement, options)) is None:
                    failed.add(measurement)
                    break
                click.echo(f"({time.perf_counter() - start:.1f} s) {results}", err=True)
                for key, values in results.items():
                    own.setdefault(measurement, {}).setdefault(key, []).extend(values)
    return samples, failed


def compare(row, these, others, other_version):
    """Return the cells of the row's line."""
    this, other = (summarise(row, row.ours, samples) for samples in (these, others))
    floor = floor_of(row, other_version)
    better, worse = (this, other) if row.more_is_better else (other, this)
    lead = ""
    verdict = "not measured"
    if this and other:
        lead = f"{format_number(better.median / worse.median)}x" if worse.median else ""
        verdict = "meets floor" if better.median >= floor * worse.median else "MISSES FLOOR"
    figures = [format_figure(row, row.ours, summary) for summary in (this, other)]
    return row.name, row.title, *figures, lead, f"{format_number(floor)}x", verdict


@click.command(epilog=_LISTING)
@click.argument("python", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("names", nargs=-1, required=True, metavar="ROW or SUITE...")
@run_options
@records_option
@click.option("--json", "json_file", type=click.File("w", lazy=False), help="Also write every sample to this file.")
def main(python, names, runs, scale, parent, records, json_file):
    """Measure this mqcluster and the one that PYTHON has, in turns, and print a Markdown table.

    Exits 1 if a measurement fails, whatever the verdicts.
    """
    rows = select(names, SUITES, "row")
    this, other = versions = [find_version(Path(sys.executable)), find_version(python)]
    options = {
        "scale": scale,
        "parent": parent.absolute(),
        "records": records and (records[0].absolute(), *records[1:]),
    }
    samples, failed = take_samples(versions, dict.fromkeys(row.ours.measurement for row in rows), runs, options)
    these, others = ({key: value for key, value in own.items() if key not in failed} for own in samples)
    headings = ("Row", "What", this.number, other.number, "Lead", "Floor", "Verdict")
    table = format_table(headings, [compare(row, these, others, other.number) for row in rows])
    description = describe_run(runs, scale)
    click.echo(f"{description}\n\n{table}")
    if json_file:
        named = [{str(measurement): by_key for measurement, by_key in own.items()} for own in (these, others)]
        json.dump({"run": description, "versions": [this.number, other.number], "samples": named}, json_file, indent=2)
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
