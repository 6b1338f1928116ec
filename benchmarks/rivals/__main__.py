"""The command: python -m benchmarks.rivals."""

import importlib
import json
import sys
from importlib.metadata import version
from pathlib import Path

import click

from benchmarks.bench import BenchError
from benchmarks.command import EXISTING_FILE, open_bench, records_option, run_options
from benchmarks.peers.isolation import exec_isolated, is_isolated
from benchmarks.records import read_records
from benchmarks.report import describe_run
from benchmarks.rivals import table
from benchmarks.rivals.contest import compete
from benchmarks.rivals.ours import Machine, Ours
from benchmarks.rivals.rows import GATEWAY, MACHINE, OURS, RIVALS, ROWS, SUSTAINED_S
from mqcluster.cli.bench.inputs import made_up_orders

_ALL = (OURS, MACHINE, GATEWAY, *RIVALS)
_ROWS = {row.name: row for row in ROWS}
_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)


def load(module):
    try:
        return importlib.import_module(f"benchmarks.rivals.{module}")
    except ModuleNotFoundError as error:
        raise click.ClickException(f"{error}. Run with `uv run --group bench`.") from None


def enter(systems):
    """Return each system's class. If there are peers, install them, and start again in a network namespace."""
    classes = {OURS: Ours, MACHINE: Machine}
    if peers := [system for system in systems if system not in classes]:
        classes |= load("entrants").ENTRANTS
        if not is_isolated():
            for peer in peers:
                try:
                    classes[peer].install()
                except BenchError as error:  # it fails again at its turn, and the others are still measured
                    click.echo(f"{peer} cannot be installed: {error}", err=True)
            exec_isolated(sys.orig_argv)
    return {system: classes[system] for system in systems}


def merged(files):
    """For each system and job, a later file's samples replace an earlier one's."""
    document = {"runs": [], "versions": {}, "results": {}}
    for file in files:
        try:
            earlier = json.loads(file.read_bytes())
            document["runs"] += earlier["runs"]
            document["versions"] |= earlier["versions"]
            for system, jobs in earlier["results"].items():
                document["results"].setdefault(system, {}).update(jobs)
        except (ValueError, KeyError, TypeError, AttributeError):
            raise click.UsageError(f"{file} was not written by this command's --json.") from None
    return document


@click.command(epilog=f"Rows: {', '.join(_ROWS)}")
@click.argument("names", nargs=-1, type=click.Choice(list(_ROWS)), metavar="[ROW]...")
@click.option(
    "--only",
    "systems",
    multiple=True,
    type=click.Choice([*_ALL, "none"], case_sensitive=False),
    help="Measure only this. May be repeated.",
)
@run_options
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    default=SUSTAINED_S,
    show_default=True,
    help="How long a sample lasts, and half of that of `dedup`. With 0 it is a burst, and deferred work is left out.",
)
@records_option
@click.option("--merge", multiple=True, type=EXISTING_FILE, help="Start from this --json file. May be repeated.")
@click.option(
    "--json", "json_file", type=_FILE, help="Write every sample to this file, even if the run is interrupted."
)
@click.option("--chart", type=_FILE, help="Write a chart to this .svg file.")
def main(names, systems, runs, scale, parent, seconds, records, merge, json_file, chart):
    """Measure mqcluster beside Kafka, RocketMQ, RabbitMQ and NATS, and print a Markdown table.

    Exits 1 if a measurement in the table failed, whatever the verdicts.
    """
    if chart and chart.suffix != ".svg":
        raise click.UsageError("the chart is SVG. Give --chart a name that ends in .svg.")
    for file in filter(None, (json_file, chart)):
        file.parent.mkdir(parents=True, exist_ok=True)
    draw = chart and load("chart").draw
    document = merged(merge)
    jobs = {_ROWS[name].job for name in names or _ROWS}
    results = document["results"]
    source = f" Records: {records[0].name if records else 'made-up orders'}." if "records" in jobs else ""
    length = f" Samples of {seconds:g} s." if seconds else " Samples are bursts."
    records = read_records(*records) if records else made_up_orders()
    classes = enter([system for system in _ALL if system in (systems or _ALL)])
    if classes:
        document["runs"].append(describe_run(runs, scale) + length + source)
    try:
        with open_bench(parent, runs, scale) as bench:
            for system, contestant in classes.items():
                document["versions"][system] = version(OURS) if system == OURS else contestant.version
                compete(contestant(bench, records, seconds), system, jobs, results)
    finally:
        if json_file:
            json_file.write_text(json.dumps(document, indent=1) + "\n")
    rows = [row for row in ROWS if any(row.job in by_job for by_job in results.values())]
    caption = "\n".join(dict.fromkeys(document["runs"]))
    click.echo(f"{caption}\n\n{table.markdown(rows, results, document['versions'])}")
    if chart:
        draw(rows, results, caption, chart)
    cells = (cell for by_job in results.values() for cells in by_job.values() for cell in cells.values())
    sys.exit(1 if any(isinstance(cell, str) for cell in cells) else 0)


if __name__ == "__main__":
    main()
