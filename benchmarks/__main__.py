"""The command: python -m benchmarks."""

import json
import pkgutil
import sys
import time
import traceback

import click

from benchmarks import report
from benchmarks.bench import GB, BenchError
from benchmarks.command import open_bench, run_options, select
from benchmarks.rows import DEFAULT_SUITES, SUITES

_LISTING = "\n\n".join(f"{suite}: {', '.join(row.name for row in rows)}" for suite, rows in SUITES.items())


def load(measurement):
    try:
        return pkgutil.resolve_name(f"benchmarks.{measurement.function}")
    except ModuleNotFoundError as error:
        raise click.ClickException(f"{error}. Run with `uv run --group bench`, or pass --no-peers.") from None


def take_samples(bench, functions):
    """Take the measurements in turn in each run, so that a slow minute falls on both sides of a ratio."""
    samples = {}
    failed = set()
    for run in range(bench.runs):
        for measurement, function in functions.items():
            if measurement in failed or (run and getattr(function, "once", False)):
                continue
            click.echo(f"run {run + 1}: {measurement} ", err=True, nl=False)
            start = time.perf_counter()
            try:
                bench.need_space(4 * GB)
                results = function(bench, *measurement.arguments)
            except Exception as error:  # noqa: BLE001 - reported, and the other rows are still worth having
                click.echo(f"failed: {error if isinstance(error, BenchError) else traceback.format_exc()}", err=True)
                failed.add(measurement)
                samples.pop(measurement, None)
                continue
            click.echo(f"({time.perf_counter() - start:.1f} s)", err=True)
            for key, value in results.items():
                values = value if isinstance(value, list) else [value]
                samples.setdefault(measurement, {}).setdefault(key, []).extend(values)
    return samples, failed


@click.command(epilog=_LISTING)
@click.argument("names", nargs=-1, metavar="[ROW or SUITE]...")
@run_options
@click.option("--json", "json_file", type=click.File("w", lazy=False), help="Also write every sample to this file.")
@click.option("--no-peers", is_flag=True, help="Leave out the other brokers.")
def main(names, runs, scale, json_file, parent, no_peers):
    """Measure mqcluster and print a Markdown table. Without names, run the core suite.

    Exits 1 if a measurement fails, whatever the verdicts.
    """
    rows = select(names or DEFAULT_SUITES, SUITES, "row")
    measurements = [figure.measurement for row in rows for figure in (row.ours, row.reference) if figure]
    functions = {m: load(m) for m in measurements if not (no_peers and m.function.startswith("peers."))}
    with open_bench(parent, runs, scale) as bench:
        samples, failed = take_samples(bench, functions)
    description = report.describe_run(runs, scale)
    click.echo(f"{description}\n\n{report.markdown(rows, samples)}")
    if json_file:
        json.dump({"run": description, **report.document(rows, samples)}, json_file, indent=2)
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
