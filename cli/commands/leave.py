"""`mqcluster leave`: removing a broker from its group."""

import click

from mqcluster.cli.io.terminal import say
from mqcluster.cli.options import ADDRESS, examples, yes_option
from mqcluster.cli.runtime.running import ask_at_terminal, client_command
from mqcluster.client.client import Client


@click.command(epilog=examples("mqcluster leave 127.0.0.1:9402"))
@click.argument("address", type=ADDRESS)
@yes_option
@client_command
async def leave(client: Client, address: str, yes: bool) -> None:
    """Remove the broker at ADDRESS from its group. If it is running, it stops."""
    await ask_at_terminal(f"Remove {address} from its group?", yes=yes)
    await client.admin.leave(address)
    say(f"{address} has left the group.")
