"""The command: python -m benchmarks.stress."""

import json
import sys

import click
import msgspec

from benchmarks.command import open_bench, run_options, select
from benchmarks.report import describe_machine, format_table
from benchmarks.stress.case import find_cases
from benchmarks.stress.outcome import FLOOR_MS, GOAL_MS, HEADINGS
from benchmarks.stress.running import run_case

SUITES = {suite: cases for suite, cases in find_cases().items() if cases}
_LISTING = "\n\n".join(f"{suite}: {', '.join(case.name for case in cases)}" for suite, cases in SUITES.items())


@click.command(epilog=_LISTING, context_settings={"default_map": {"runs": 1}})
@click.argument("names", nargs=-1, metavar="[CASE or SUITE]...")
@run_options
@click.option("--json", "json_file", type=click.File("w", lazy=False), help="Also write every wait to this file.")
def main(names, runs, scale, parent, json_file):
    """Run each case beside a bystander, and print a Markdown table. Without names, run them all.

    Exits 1 if any run of any case misses the floor.
    """
    cases = select(names or SUITES, SUITES, "case")
    lines = []
    outcomes = {case.name: [] for case in cases}
    with open_bench(parent, runs, scale) as bench:
        for case in cases * runs:
            outcome = run_case(bench, case)
            outcomes[case.name].append(outcome)
            lines.append((case.name, case.title, *outcome.cells()))
            click.echo(" | ".join((case.name, *outcome.cells())), err=True)
    targets = f"Floor: a right result, no election, and no wait over {FLOOR_MS} ms. Goal: no wait over {GOAL_MS} ms."
    warning = "" if scale == 1 else f" At scale {scale:g}, the cases stop short of their limits."
    click.echo(f"{describe_machine()}. {targets}{warning}\n\n{format_table(HEADINGS, lines)}")
    if json_file:
        json.dump(msgspec.to_builtins(outcomes), json_file)
    sys.exit(0 if all(outcome.meets_floor for each in outcomes.values() for outcome in each) else 1)


if __name__ == "__main__":
    main()
