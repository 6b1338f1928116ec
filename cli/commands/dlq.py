"""`mqcluster dlq`: listing, redriving and purging dead letters."""

import click

from mqcluster.cli.io.listing import show_pages
from mqcluster.cli.io.terminal import counted, one_line, say
from mqcluster.cli.options import MEMBER, TOPIC, examples, group_argument, json_option, yes_option
from mqcluster.cli.runtime.running import ask, client_command
from mqcluster.client.client import Client
from mqcluster.client.json_forms import dead_letter_json

_id_option = click.option("--id", "message_id", metavar="ID", help="Only this message. By default, all.")


@click.group(epilog=examples("mqcluster dlq list billing", "mqcluster dlq redrive billing"))
def dlq() -> None:
    """Look after a group's dead letters: the messages that have used up their retries."""


@dlq.command("list", epilog=examples("mqcluster dlq list billing --json > dead.jsonl"))
@group_argument
@json_option
@client_command
async def list_letters(client: Client, name: str, as_json: bool) -> None:
    """List the dead letters, each with its last error. --json has their bodies too, one object a line."""
    pages = client.admin.dead_letter_pages(name)
    columns = ("id", "topic", "attempt", "died_at", "error")
    await show_pages(pages, dead_letter_json, columns, as_json=as_json, if_empty=f"Group {name} has no dead letters.")


@dlq.command(epilog=examples("mqcluster dlq redrive billing --id 5f3a9c0e00000000000001b4"))
@group_argument
@_id_option
@click.option("--topic", type=TOPIC, help="Only the letters of this topic.")
@click.option("--member", type=MEMBER, help="Only the letters of this broadcast member.")
@client_command
async def redrive(client: Client, name: str, message_id: str | None, topic: str | None, member: str | None) -> None:
    """Deliver dead letters again, to this group alone, from attempt 1."""
    count = await client.admin.redrive(name, message_id, topic=topic, broadcast=member)
    say(f"Redrove {counted(count, 'dead letter')} to group {name}.")


@dlq.command(epilog=examples("mqcluster dlq purge billing --yes"))
@group_argument
@_id_option
@yes_option
@client_command
async def purge(client: Client, name: str, message_id: str | None, yes: bool) -> None:
    """Delete dead letters."""
    count = sum(subscription.dead_letters for subscription in (await client.admin.group(name)).feeds)
    which = f"the {counted(count, 'dead letter')}" if message_id is None else f"dead letter {one_line(message_id)}"
    await ask(f"Delete {which} of group {name}?", yes=yes)
    say(f"Deleted {counted(await client.admin.purge(name, message_id), 'dead letter')} of group {name}.")
