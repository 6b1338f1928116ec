"""`mqcluster scrub`: having every broker check and repair its data."""

import click
import trio

from mqcluster.cli.io.terminal import Progress, format_size, show_json, show_table
from mqcluster.cli.options import examples, json_option
from mqcluster.cli.runtime.running import client_command
from mqcluster.client.client import Client
from mqcluster.protocol.util.tasks import background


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
