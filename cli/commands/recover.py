"""`mqcluster recover`: starting a group again from one stopped broker's data."""

import shlex
from pathlib import Path

import click
import trio

from mqcluster.cli.commands.verify import describe_address
from mqcluster.cli.io.terminal import Progress, counted, format_size, say
from mqcluster.cli.options import ADDRESS, examples, yes_option
from mqcluster.cli.runtime.running import credentials_option
from mqcluster.cluster.recovery import recover as recovery
from mqcluster.storage.directory import lock_directory
from mqcluster.storage.verify import Findings, check_data_directory, examine


@click.command(epilog=examples("mqcluster recover mqcluster-data", "mqcluster recover b1 --listen 127.0.0.1:9400"))
@click.argument("data_dir", type=click.Path(path_type=Path))
@click.option("--listen", type=ADDRESS, help="The address that the broker will have. By default it keeps its own.")
@credentials_option
@yes_option
def recover(data_dir: Path, listen: str | None, yes: bool) -> None:
    """Make the stopped broker in DATA_DIR the only member of its group.

    This is the last resort for a group whose majority is gone for good, or a damaged group of one.
    It may lose acknowledged messages. It says what it will keep, and asks first.
    """
    check_data_directory(data_dir)
    with lock_directory(data_dir) as disk:
        with Progress() as progress:
            findings = examine(disk, progress.show_bytes)
        plan = recovery.make_plan(disk, findings, listen)
        trio.run(recovery.refuse_if_group_lives, plan)
        _describe(plan, findings)
        if not yes and not _agreed():
            raise click.ClickException("nothing was changed. To recover, answer y, or give --yes.")
        try:
            with Progress() as progress:
                aside = recovery.recover(disk, plan, progress.show_bytes)
        except (KeyboardInterrupt, OSError) as error:
            why = str(error) or "interrupted"
            raise click.ClickException(f"{why}. Run the recovery again before you start the broker.") from None
    if aside is not None:
        say(f"The bytes that were cut are in {aside}.")
    say(f"Recovered. Start it with: mqcluster join --listen {plan.address} --data-dir {shlex.quote(str(data_dir))}")
    say(f"To grow the group again, start each new broker with an empty directory and --peers {plan.address}.")


def _agreed() -> bool:
    try:
        return click.confirm("Recover?", err=True)
    except click.Abort:
        say("")
        return False


def _describe(plan: recovery.Plan, findings: Findings) -> None:
    kept = plan.kept
    say(f"The broker at {plan.address} will be the only member of group {plan.configuration.group_name!r}.")
    if plan.gaps.log_start:
        say(
            f"  Kept: the state store, and the log up to entry {kept.index:,} "
            f"({format_size(plan.gaps.kept_bytes(0, kept.end))})."
        )
    else:
        say(f"  Kept: {counted(kept.index, 'log entry', 'log entries')} ({format_size(kept.end)}).")
    if plan.committed_end < kept.end:
        unconfirmed = format_size(kept.end - plan.committed_end)
        say(f"  The last {unconfirmed} of log may not have reached a majority, so any messages there get new ids.")
    if plan.hole is not None:
        say(
            f"  Lost: each queue's messages up to its last damaged one, read or not. "
            f"The first damage is at {describe_address(plan.hole)}."
        )
        say("  Delayed messages, open transactions and dead letters are kept, unless they are damaged themselves.")
    if plan.rebuilds_state:
        say("  The state store will be rebuilt from the log.")
    if findings.written_bytes > kept.end:
        say(f"  Lost: the {format_size(findings.written_bytes - kept.end)} of log from the first damage on.")
    elif plan.truncates_tail:
        say("  Lost: a torn write at the end of the log.")
    if plan.truncates_tail or plan.hole is not None:
        say("  What is cut will be saved aside.")
    if plan.others:
        say(f"  Lost: whatever only {', '.join(plan.others)} stored. Wipe their data before they start again.")
    if plan.others or plan.truncates_tail:
        say("  A delayed message whose release or cancellation is lost will be released (again).")
    elif plan.hole is None:
        say("  Lost: nothing.")
    say("  The group gets a new id, so running clients must connect again.")
