"""`mqcluster transfer`: making a broker the leader."""

import click

from mqcluster.cli.io.terminal import say
from mqcluster.cli.options import ADDRESS, examples
from mqcluster.cli.runtime.running import client_command
from mqcluster.client.client import Client


@click.command(epilog=examples("mqcluster transfer 127.0.0.1:9401"))
@click.argument("address", type=ADDRESS)
@client_command
async def transfer(client: Client, address: str) -> None:
    """Make the broker at ADDRESS the leader."""
    await client.admin.transfer(address)
    say(f"{address} is the leader.")
