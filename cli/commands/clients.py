"""`mqcluster clients`: listing the live producers and consumers."""

import click

from mqcluster.cli.io.terminal import show_json, show_table
from mqcluster.cli.options import examples, json_option
from mqcluster.cli.runtime.running import client_command
from mqcluster.client.client import Client


@click.command(epilog=examples("mqcluster clients --json"))
@json_option
@client_command
async def clients(client: Client, as_json: bool) -> None:
    """Show the live producers, and the members of consumer groups."""
    infos = await client.admin.clients()
    if as_json:
        show_json({"clients": [info._asdict() for info in infos]})
    else:
        rows = [(info.kind, info.name, info.group, info.topic, " ".join(info.broker_groups)) for info in infos]
        show_table(("KIND", "NAME", "GROUP", "TOPIC", "BROKER GROUPS"), rows)
