"""`mqcluster schedule`: showing delayed messages, and setting the delay levels."""

import click

from mqcluster.cli.io.terminal import counted, say, show_json, show_table
from mqcluster.cli.options import Parsed, examples, json_option
from mqcluster.cli.runtime.running import client_command
from mqcluster.client.client import Client
from mqcluster.client.json_forms import delay_level_json
from mqcluster.protocol.delays import check_delay
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.util.durations import parse_levels_ms


def _parse_levels(text: str) -> tuple[int, ...]:
    levels_ms = parse_levels_ms(text)
    if not levels_ms or 0 in levels_ms:
        raise InvalidRequest(f"{text!r:.60} is not a list of delays above zero. Write it like '1s 5s 2d'.")
    check_delay("a level", max(levels_ms))
    return levels_ms


@click.group(epilog=examples("mqcluster schedule status", "mqcluster schedule set-levels '1s 5s 2d'"))
def schedule() -> None:
    """Inspect delayed messages, and set the delay levels."""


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
