"""The commands for a stopped broker's data directory: `verify` and `recover`."""

import shlex
from pathlib import Path

import click
import trio

from mqcluster.cli.options import ADDRESS, examples, json_option, yes_option
from mqcluster.cli.running import credentials_option
from mqcluster.cli.terminal import Progress, counted, format_size, say, show, show_json
from mqcluster.cluster.recovery import recover as recovery
from mqcluster.storage.directory import lock_directory
from mqcluster.storage.recovery import Verdict
from mqcluster.storage.segments import SEGMENT_BYTES, segment_name
from mqcluster.storage.verify import Findings, check_data_directory, examine, hold_unchanged

_data_dir_argument = click.argument("data_dir", type=click.Path(path_type=Path))


@click.command(epilog=examples("mqcluster verify mqcluster-data"))
@_data_dir_argument
@json_option
def verify(data_dir: Path, as_json: bool) -> None:
    """Check every checksum in a stopped broker's DATA_DIR, and change nothing. It exits 1 if it finds damage."""
    with hold_unchanged(data_dir) as disk, Progress() as progress:
        findings = examine(disk, progress.show_bytes)
    parts = {"identity": _identity(findings), "state": _state(findings), "log": _log(findings)}
    if as_json:
        sound = findings.sound
        counts = {"sound_entries": sound.index, "sound_bytes": sound.end, "written_bytes": findings.written_bytes}
        show_json({"damaged": findings.damaged, **parts, **counts, "last_term": sound.term})
    else:
        for name, verdict in parts.items():
            show(f"{name.capitalize():<10}{verdict}")
    if findings.damaged:
        raise click.ClickException(f"{data_dir} is damaged. {_advice(findings, data_dir)}")
    say(f"{data_dir} is sound.")


def _identity(findings: Findings) -> str:
    if findings.identity is None:
        return "DAMAGED: the identity file is missing, or both of its copies fail their checksum"
    if findings.damaged_identity_copies:
        return "DAMAGED: one of the identity file's two copies fails its checksum"
    if findings.unfinished:
        return "DAMAGED: a recovery or a restore did not finish"
    if not findings.identity.group_id:
        return "sound: in no group yet"
    return f"sound: group {findings.identity.group_name!r} of {', '.join(findings.identity.peers)}"


def _state(findings: Findings) -> str:
    if findings.state_damage:
        return f"DAMAGED: {findings.state_damage}"
    return "none yet" if findings.checkpoint is None else f"sound, up to entry {findings.checkpoint.index:,}"


def _log(findings: Findings) -> str:
    sound = findings.sound
    entries = f"{counted(sound.index, 'entry', 'entries')} ({format_size(sound.end)}, last term {sound.term})"
    if findings.log_start is None:
        return "not checked: its start is gone, and only the state store knows where retention cut it"
    if findings.log_start:
        entries = f"{format_size(sound.end - findings.log_start)} up to entry {sound.index:,} (last term {sound.term})"
    if findings.hole is not None:
        return f"DAMAGED in the record at {_place(findings.hole)}, before the state store's checkpoint"
    if findings.log_damaged:
        return (
            f"DAMAGED in the record at {_place(sound.end)}. Sound before it: {entries}. "
            f"From there on: {format_size(findings.written_bytes - sound.end)}"
        )
    torn = "; it ends in a torn write, as after a crash, which the next start cuts off"
    return f"sound: {entries}" + (torn if findings.tail is Verdict.TORN else "")


def _place(address: int) -> str:
    offset = address % SEGMENT_BYTES
    return f"byte {offset:,} of {segment_name(address - offset)}"


def _advice(findings: Findings, data_dir: Path) -> str:
    command = f"mqcluster recover {shlex.quote(str(data_dir))}"
    if findings.unfinished:
        return f"Empty it and restore again, or finish the recovery with: {command}"
    if findings.identity is not None and not findings.state_damage and not findings.log_damaged:
        return "Nothing is lost. Start the broker, and it writes the identity file again."
    saved = "every sound entry"
    if findings.hole is not None:
        saved = "what follows the damage"
    elif findings.log_damaged:
        saved = f"the {counted(findings.sound.index, 'entry', 'entries')} before the damage"
    last_resort = f"save {saved} with: {command}" if findings.sound.index else "only a backup can help."
    if len(recovery.known_peers(findings)) > 1:
        return f"Start the broker, and it repairs itself from its peers. If they are gone for good, {last_resort}"
    return f"It has no peer to repair it from, so {last_resort}"


@click.command(epilog=examples("mqcluster recover mqcluster-data", "mqcluster recover b1 --listen 127.0.0.1:9400"))
@_data_dir_argument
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
    if plan.log_start:
        say(
            f"  Kept: the state store, and the log up to entry {kept.index:,} "
            f"({format_size(kept.end - plan.log_start)})."
        )
    else:
        say(f"  Kept: {counted(kept.index, 'log entry', 'log entries')} ({format_size(kept.end)}).")
    if plan.hole is not None:
        say(f"  Lost: the queues' messages up to the last damage, read or not. The first is at {_place(plan.hole)}.")
        say("  Delayed messages, open transactions and dead letters are kept, unless they are damaged themselves.")
    if plan.rebuilds:
        say("  The state store will be rebuilt from them.")
    if findings.written_bytes > kept.end:
        say(f"  Lost: the {format_size(findings.written_bytes - kept.end)} of log from the first damage on.")
    elif plan.cuts:
        say("  Lost: a torn write at the end of the log.")
    if plan.cuts or plan.hole is not None:
        say("  What is cut will be saved aside.")
    if plan.others:
        say(f"  Lost: whatever only {', '.join(plan.others)} stored. Wipe their data before they start again.")
    if plan.others or plan.cuts:
        say("  A delayed message whose release or cancellation is lost will be released (again).")
    elif plan.hole is None:
        say("  Lost: nothing.")
    say("  The group gets a new id, so running clients must connect again.")
