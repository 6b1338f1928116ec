"""`mqcluster routes`: showing where each topic is."""

import click

from mqcluster.cli.io.terminal import show_json, show_table
from mqcluster.cli.options import examples, json_option
from mqcluster.cli.runtime.running import client_command
from mqcluster.client.client import Client


@click.command(epilog=examples("mqcluster routes --servers 127.0.0.1:9876"))
@json_option
@client_command
async def routes(client: Client, as_json: bool) -> None:
    """Show each topic's broker groups, leaders and queue counts, as the name servers among --servers have them.

    Without a name server, the leaders answer.
    """
    rows = await client.admin.routes()
    if as_json:
        show_json({"routes": [route._asdict() for route in rows]})
    else:
        show_table(("TOPIC", "BROKER GROUP", "LEADER", "WRITTEN", "READ"), rows)
