"""Run a range of seeds: PYTHONPATH=tests python -m simulation 0 2000"""

import gc
import time
import traceback
from collections import Counter

import click
from simulation.commands import never_seen
from simulation.run import simulate


@click.command()
@click.argument("first", type=int)
@click.argument("stop", type=int)
def main(first, stop):
    """Simulate the seeds from FIRST up to, but not including, STOP."""
    gc.freeze()
    gc.set_threshold(200_000)  # about once a seed
    totals, failed = Counter(), []
    for seed in range(first, stop):
        try:
            totals += simulate(seed).totals
        except Exception:  # noqa: BLE001 - reported with its seed, and in the exit status
            failed.append(seed)
            click.echo(f"seed {seed}: {traceback.format_exc(limit=-6, chain=False)}")
    click.echo(f"{stop - first:,} seeds in {time.process_time():.0f} s of CPU; failed: {failed or 'none'}")
    for name, total in sorted(totals.items()):
        click.echo(f"{total:>10,} {name}")
    if not failed:
        click.echo(f"Never seen: {', '.join(never_seen(totals)) or 'nothing'}")
    raise SystemExit(bool(failed))


main()
