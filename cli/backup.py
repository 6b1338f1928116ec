"""`backup` and `restore`."""

import shlex
from functools import partial
from pathlib import Path

import click

from mqcluster.cli.options import ADDRESS, examples, json_option, name_of
from mqcluster.cli.running import client_command
from mqcluster.cli.terminal import Progress, format_size, say, show_json
from mqcluster.client.client import Client
from mqcluster.cluster.recovery import restore as restoring
from mqcluster.protocol.net.address import DEFAULT_ADDRESS


@click.command(epilog=examples("mqcluster backup monday.backup", "mqcluster backup east.backup --broker-group east"))
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--broker-group", type=name_of("broker group"), metavar="NAME", help="Needed if there are several.")
@click.option("--overwrite", is_flag=True, help="Replace FILE if it exists, once the new backup is complete.")
@json_option
@client_command
async def backup(client: Client, file: Path, broker_group: str | None, overwrite: bool, as_json: bool) -> None:
    """Save a running broker group to FILE: its messages, offsets, timers, transactions and dead letters.

    It holds all that was acknowledged before the command began. It needs admin rights on all topics.
    """
    with Progress() as progress:
        info = await client.admin.backup(
            file,
            broker_group=broker_group,
            overwrite=overwrite,
            on_progress=partial(progress.show_bytes, "Saving"),
        )
    if as_json:
        show_json(info._asdict())
    say(f"Saved group {info.broker_group!r} to {file} ({format_size(info.size_bytes)}).")


@click.command(
    epilog=examples("mqcluster restore monday.backup --data-dir restored", "mqcluster restore monday.backup --check")
)
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--data-dir", type=click.Path(file_okay=False, path_type=Path), help="A new or empty directory.")
@click.option("--listen", type=ADDRESS, default=DEFAULT_ADDRESS, show_default=True, help="The broker's address.")
@click.option("--broker-group", type=name_of("broker group"), metavar="NAME", help="By default it keeps its name.")
@click.option("--check", is_flag=True, help="Only check the backup.")
def restore(file: Path, data_dir: Path | None, listen: str, broker_group: str | None, check: bool) -> None:
    """Make the first broker of a new group from the backup in FILE.

    A backup that is cut off or damaged is refused before anything is written.
    """
    if check == (data_dir is not None):
        raise click.UsageError("give either --data-dir, to restore, or --check.")
    if not file.is_file():
        raise click.UsageError(f"{file} is not a regular file, and a backup is read twice. Save it to one first.")
    try:
        with file.open("rb") as source, Progress() as progress:
            if data_dir is None:
                restoring.check_backup(source, progress.show_bytes)
                say(f"{file} is sound.")
                return
            name = restoring.restore(source, data_dir, listen, progress.show_bytes, broker_group)
    except OSError as error:
        raise click.ClickException(f"{error}. Nothing was restored. Check the file and the disk.") from None
    say(f"Restored group {name!r}.")
    say(f"Start it with: mqcluster join --listen {listen} --data-dir {shlex.quote(str(data_dir))}")
    say(f"To grow the group, start each new broker with an empty directory, --peers {listen} and its --broker-group.")
