"""The commands that look after a running cluster."""

import click
import trio

from mqcluster.cli.options import ADDRESS, examples, json_option, yes_option
from mqcluster.cli.running import ask_at_terminal, client_command
from mqcluster.cli.terminal import Progress, format_size, say, show_json, show_table
from mqcluster.client.client import Client
from mqcluster.protocol.util.tasks import background


@click.command(epilog=examples("mqcluster transfer 127.0.0.1:9401"))
@click.argument("address", type=ADDRESS)
@client_command
async def transfer(client: Client, address: str) -> None:
    """Make the broker at ADDRESS the leader."""
    await client.admin.transfer(address)
    say(f"{address} is the leader.")


@click.command(epilog=examples("mqcluster leave 127.0.0.1:9402"))
@click.argument("address", type=ADDRESS)
@yes_option
@client_command
async def leave(client: Client, address: str, yes: bool) -> None:
    """Remove the broker at ADDRESS from its group. If it is running, it stops."""
    await ask_at_terminal(f"Remove {address} from its group?", yes=yes)
    await client.admin.leave(address)
    say(f"{address} has left the group.")


@click.command(epilog=examples("mqcluster scrub --json"))
@json_option
@client_command
async def scrub(client: Client, as_json: bool) -> None:
    """Have every broker check its data now, and return when all damage is repaired.

    REPAIRS counts from the broker's start.
    """

    async def tick(progress: Progress) -> None:
        while True:
            await trio.sleep(1)
            progress.update("The brokers are checking their data")

    with Progress() as progress:
        async with background() as nursery:
            nursery.start_soon(tick, progress)
            reports = await client.admin.scrub()
    if as_json:
        show_json({"brokers": [report._asdict() for report in reports]})
    else:
        rows = [(report.address, format_size(report.checked_bytes), report.repairs) for report in reports]
        show_table(("ADDRESS", "CHECKED", "REPAIRS"), rows)


@click.command(epilog=examples("mqcluster routes --servers 127.0.0.1:9876"))
@json_option
@client_command
async def routes(client: Client, as_json: bool) -> None:
    """Show each topic's broker groups, leaders and queue counts, as the name servers among --servers have them.

    Without a name server, the leaders answer.
    """
    found = await client.admin.routes()
    if as_json:
        show_json({"routes": [route._asdict() for route in found]})
    else:
        show_table(("TOPIC", "BROKER GROUP", "LEADER", "WRITTEN", "READ"), found)


@click.command(epilog=examples("mqcluster clients --json"))
@json_option
@client_command
async def clients(client: Client, as_json: bool) -> None:
    """Show the live producers, and the members of consumer groups."""
    found = await client.admin.clients()
    if as_json:
        show_json({"clients": [info._asdict() for info in found]})
    else:
        show_table(("KIND", "NAME", "GROUP", "TOPIC", "BROKER GROUPS"), [(*c[:4], " ".join(c[4])) for c in found])
