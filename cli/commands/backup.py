"""`mqcluster backup`: saving a running broker group to a file."""

from functools import partial
from pathlib import Path

import click

from mqcluster.cli.io.terminal import Progress, format_size, say, show_json
from mqcluster.cli.options import examples, json_option, name_of
from mqcluster.cli.runtime.running import client_command
from mqcluster.client.client import Client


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
