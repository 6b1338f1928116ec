"""`mqcluster dashboard`: printing a link that logs in to the dashboard."""

import click

from mqcluster.cli.io.terminal import show, show_json
from mqcluster.cli.options import checked, examples, json_option, parse_seconds
from mqcluster.cli.runtime.running import client_command
from mqcluster.client.admin.dashboard import DEFAULT_LINK_LIFETIME_S
from mqcluster.client.client import Client
from mqcluster.protocol.errors import NotFound
from mqcluster.protocol.limits import check_link_lifetime


@click.command(epilog=examples("mqcluster dashboard", "mqcluster dashboard --valid-for 7d --credentials oncall.toml"))
@click.option(
    "--valid-for",
    type=checked("duration", parse_seconds, check_link_lifetime),
    default=f"{DEFAULT_LINK_LIFETIME_S / 3600:g}h",
    show_default=True,
    help="When the login ends, if its broker has not stopped by then.",
)
@json_option
@client_command
async def dashboard(client: Client, valid_for: float, as_json: bool) -> None:
    """Print a link that logs in to the dashboard with your rights. Keep it secret. --json has one for each broker."""
    if not (links := await client.admin.dashboard_links(valid_for)):
        raise NotFound("no broker that answers serves the dashboard. Start one with: mqcluster join --http HOST:PORT")
    if as_json:
        show_json({"links": links})
    else:
        show(next(iter(links.values())))
