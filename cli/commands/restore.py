"""`mqcluster restore`: making a new broker group from a backup."""

import shlex
from pathlib import Path

import click

from mqcluster.cli.io.terminal import Progress, say
from mqcluster.cli.options import ADDRESS, examples, name_of
from mqcluster.cluster.recovery import restore as restoring
from mqcluster.protocol.net.address import DEFAULT_ADDRESS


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
