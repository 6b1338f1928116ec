"""`mqcluster schedule`: recurring messages, the delayed messages that wait, and the delay levels."""

import os
from collections.abc import AsyncGenerator
from typing import Any

import click

from mqcluster.cli.io.listing import show_pages
from mqcluster.cli.io.terminal import counted, say, show_json, show_table
from mqcluster.cli.options import DURATION, TEXT, TOPIC, Parsed, examples, json_option, label_options, name_of
from mqcluster.cli.runtime.running import client_command
from mqcluster.client.client import Client
from mqcluster.client.json_forms import delay_level_json, message_json, schedule_json
from mqcluster.client.message import Message
from mqcluster.protocol.delays import check_delay
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.util.durations import parse_levels_ms
from mqcluster.protocol.util.times import format_time

_PAGE_MESSAGES = 500


def _parse_levels(text: str) -> tuple[int, ...]:
    levels_ms = parse_levels_ms(text)
    if not levels_ms or 0 in levels_ms:
        raise InvalidRequest(f"{text!r:.60} is not a list of delays above zero. Write it like '1s 5s 2d'.")
    check_delay("a level", max(levels_ms))
    return levels_ms


_name_argument = click.argument("name", type=name_of("schedule"))
_NIGHTLY = "mqcluster schedule add nightly reports 'build' --cron '0 3 * * *' --tz Europe/Berlin"


@click.group(epilog=examples(_NIGHTLY, "mqcluster schedule status", "mqcluster schedule set-levels '1s 5s 2d'"))
def schedule() -> None:
    """Send recurring messages, inspect delayed ones, and set the delay levels."""


@schedule.command(epilog=examples(_NIGHTLY, "mqcluster schedule add pulse ticks '' --every 1s"))
@_name_argument
@click.argument("topic", type=TOPIC)
@click.argument("body")
@click.option("--cron", type=TEXT, metavar="EXPRESSION", help="Minute, hour, day, month and weekday, in quotes.")
@click.option("--tz", type=TEXT, metavar="ZONE", help="The time zone of --cron. By default UTC.")
@click.option("--every", type=DURATION, help="An interval, counted from now.")
@label_options
@json_option
@client_command
async def add(
    client: Client, body: str, properties: tuple[tuple[str, str], ...], as_json: bool, **options: Any
) -> None:
    """Have BODY sent to TOPIC again and again. Adding a NAME that exists changes it."""
    if (options["cron"] is None) == (options["every"] is None):
        raise click.UsageError("a schedule needs either --cron or --every. Give one of the two.")
    info = await client.admin.add_schedule(body=os.fsencode(body), properties=dict(properties), **options)
    if as_json:
        show_json(schedule_json(info))
    else:
        when = "" if info.next_at is None else f", next at {format_time(info.next_at)}"
        say(f"Schedule {info.name} sends to {info.topic}{when}.")


@schedule.command("list", epilog=examples("mqcluster schedule list --json"))
@json_option
@client_command
async def list_schedules(client: Client, as_json: bool) -> None:
    """List the recurring messages. --json has their bodies too."""
    schedules = [schedule_json(info) for info in await client.admin.schedules()]
    if as_json:
        show_json({"schedules": schedules})
    elif schedules:
        rows = [
            (each["name"], each["topic"], _describe_times(each), each["next_at"], each["last_at"], each["fired"])
            for each in schedules
        ]
        show_table(("NAME", "TOPIC", "WHEN", "NEXT", "LAST", "SENT"), rows)
    else:
        say("There are no schedules. Add one with: mqcluster schedule add")


def _describe_times(fields: dict[str, Any]) -> str:
    return f"every {fields['every']}" if fields["every"] else f"{fields['cron']} ({fields['tz']})"


@schedule.command(epilog=examples("mqcluster schedule remove nightly"))
@_name_argument
@client_command
async def remove(client: Client, name: str) -> None:
    """Stop a recurring message."""
    await client.admin.remove_schedule(name)
    say(f"Removed schedule {name}.")


@schedule.command(epilog=examples("mqcluster schedule waiting timeouts --limit 20"))
@click.argument("topic", type=TOPIC, required=False)
@click.option("--limit", type=click.IntRange(min=1), default=100, metavar="N", help="By default 100.")
@json_option
@client_command
async def waiting(client: Client, topic: str | None, limit: int, as_json: bool) -> None:
    """List the delayed messages that are due next, in TOPIC or in all. --json has their bodies too."""

    async def pages() -> AsyncGenerator[list[Message], None]:
        page: list[Message] = []
        for listed in range(0, limit, _PAGE_MESSAGES):
            wanted = min(_PAGE_MESSAGES, limit - listed)
            page = await client.admin.delayed_messages(topic, limit=wanted, after=page[-1] if page else None)
            yield page
            if len(page) < wanted:
                return

    columns = ("id", "due_at", "topic", "queue", "tag")
    await show_pages(pages(), message_json, columns, as_json=as_json, if_empty="No delayed message waits.")


@schedule.command(epilog=examples("mqcluster schedule status --json"))
@json_option
@client_command
async def status(client: Client, as_json: bool) -> None:
    """Show what each delay level has released, and what waits.

    The row `exact` holds the messages that were sent with --delay or --at.
    """
    levels = [delay_level_json(lane) for lane in await client.admin.schedule_status()]
    if as_json:
        show_json({"levels": levels})
    else:
        rows = [
            (level["level"] or "exact", level["delay"], level["released"], level["waiting"], level["next_due"])
            for level in levels
        ]
        show_table(("LEVEL", "DELAY", "RELEASED", "WAITING", "NEXT DUE"), rows)


# Unknown options pass, so that '-1s' is refused as a negative delay.
@schedule.command(
    context_settings={"ignore_unknown_options": True}, epilog=examples("mqcluster schedule set-levels '1s 5s 2d'")
)
@click.argument("levels", type=Parsed("levels", _parse_levels), nargs=-1, required=True)
@client_command
async def set_levels(client: Client, levels: tuple[tuple[int, ...], ...]) -> None:
    """Replace the list of delay levels.

    Messages that already wait keep their due times.
    """
    levels_s = [level_ms / 1000 for argument in levels for level_ms in argument]
    await client.admin.set_levels(levels_s)
    say(f"The list now has {counted(len(levels_s), 'delay level')}.")
