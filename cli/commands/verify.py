"""`mqcluster verify`: checking a stopped broker's data directory."""

import shlex
from pathlib import Path

import click

from mqcluster.cli.io.terminal import Progress, counted, format_size, say, show, show_json
from mqcluster.cli.options import examples, json_option
from mqcluster.cluster.recovery import recover as recovery
from mqcluster.storage.recovery import Verdict
from mqcluster.storage.segments import SEGMENT_BYTES, segment_name
from mqcluster.storage.verify import Findings, examine, hold_unchanged


@click.command(epilog=examples("mqcluster verify mqcluster-data"))
@click.argument("data_dir", type=click.Path(path_type=Path))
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
        size = format_size(findings.gaps.kept_bytes(0, sound.end))
        entries = f"{size} up to entry {sound.index:,} (last term {sound.term})"
    if findings.hole is not None:
        return f"DAMAGED in the record at {describe_address(findings.hole)}, before the state store's checkpoint"
    if findings.log_damaged:
        return (
            f"DAMAGED in the record at {describe_address(sound.end)}. Sound before it: {entries}. "
            f"From there on: {format_size(findings.written_bytes - sound.end)}"
        )
    torn = "; it ends in a torn write, as after a crash, which the next start cuts off"
    return f"sound: {entries}" + (torn if findings.tail is Verdict.TORN else "")


def describe_address(address: int) -> str:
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
