"""One sample of one version. It is run as a script by that version's Python, in that version's checkout.

A version is measured by its own benchmarks, which know its fastest calls. It borrows the modules of `benchmarks.ours`
that it lacks from this checkout, so those import only public names, `benchmarks.bench` and `benchmarks.ours.group`.
"""

import json
import pkgutil
import sys
from pathlib import Path

import benchmarks.ours
from benchmarks.command import open_bench
from benchmarks.records import read_records
from benchmarks.rivals import contest, ours, rows

_OWN_MEASUREMENTS = Path(__file__).parents[1] / "ours"


def rivals_job(bench, name):
    """Do what `benchmarks.rivals` does for mqcluster in one job, on a new group."""
    results = {}
    contest.compete(ours.Ours(bench, bench.records), rows.OURS, {name}, results)
    cell = results[rows.OURS][name][""]
    if isinstance(cell, str):
        sys.exit(cell)
    return cell


def _records(given):
    if given is None:
        return pkgutil.resolve_name("benchmarks.rivals.__main__:made_up_orders")()
    path, key_field, tag_field = given
    return read_records(Path(path), key_field, tag_field)


def main(function, arguments, scale, parent, records, output):
    benchmarks.ours.__path__.append(str(_OWN_MEASUREMENTS))
    measure = rivals_job if function == "rivals" else pkgutil.resolve_name(f"benchmarks.{function}")
    with open_bench(Path(parent), 1, scale) as bench:
        bench.records = _records(records)
        Path(output).write_text(json.dumps(measure(bench, *arguments)))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
