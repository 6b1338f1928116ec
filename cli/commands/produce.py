"""`mqcluster produce`: sending messages from arguments, a file or stdin."""

import gzip
import os
import sys
from contextlib import ExitStack
from datetime import datetime
from io import BufferedIOBase
from typing import Any, cast

import click
import trio

from mqcluster.cli.io.lines import GivenLines, LineReader
from mqcluster.cli.io.templates import Template
from mqcluster.cli.io.terminal import Progress, printable, say
from mqcluster.cli.options import TEXT, TIME, TOPIC, Parsed, attribute_options, examples, parse_seconds, parse_time
from mqcluster.cli.runtime.produce_loop import ProduceRun
from mqcluster.cli.runtime.running import server_options
from mqcluster.cli.runtime.signals import until_signalled
from mqcluster.client.client import connect
from mqcluster.client.producer.records import make_record
from mqcluster.protocol.delays import check_delay
from mqcluster.protocol.errors import Error, InvalidRequest
from mqcluster.protocol.util.clock import current_clock


def _parse_delay(text: str) -> float:
    delay_s = parse_seconds(text)
    check_delay("the delay", round(delay_s * 1000))
    return delay_s


def _parse_level(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 20):
        raise InvalidRequest(f"{text!r:.60} is not a delay level. Give a whole number, 0 or more.")
    return int(text)


def _parse_due_time(text: str) -> datetime:
    due = parse_time(text)
    check_delay("the time", round((due.timestamp() - current_clock().wall()) * 1000))
    return due


@click.command(
    epilog=examples(
        "mqcluster produce orders 'order 42 paid' --tag paid --shard-key o-42",
        "mqcluster produce timeouts o-42 --delay 30m --json",
        "mqcluster produce orders --file orders.jsonl.gz --shard-key-field customer",
        "mqcluster consume a --format jsonl --idle 1s | mqcluster produce b --format jsonl",
    )
)
@click.argument("topic", type=TOPIC)
@click.argument("bodies", metavar="[BODY]...", nargs=-1)
@click.option("--file", "path", type=click.Path(dir_okay=False, exists=True, allow_dash=True), help="May be .gz.")
@click.option(
    "--format",
    "input_format",
    type=click.Choice(["lines", "jsonl"]),
    default="lines",
    help="lines (default): each line is a body. jsonl: objects as `consume` prints them.",
)
@attribute_options
@click.option(
    "--dedup-key", type=TEXT, metavar="KEY", help="Make a rerun safe. Lines that were sent under KEY are skipped."
)
@click.option(
    "--tag-field", type=TEXT, metavar="FIELD", help="Take the tag from this field of each line, read as JSON."
)
@click.option("--key-field", type=TEXT, metavar="FIELD", help="The same for a key, or a list of keys.")
@click.option("--shard-key-field", type=TEXT, metavar="FIELD", help="The same for the shard key.")
@click.option("--delay", type=Parsed("duration", _parse_delay), help="Deliver after this long, such as 90s or 1h30m.")
@click.option("--delay-level", type=Parsed("n", _parse_level), help="Deliver after this level's delay.")
@click.option("--at", "deliver_at", type=Parsed(TIME.name, _parse_due_time), help="Deliver at this ISO 8601 time.")
@click.option("--compress", is_flag=True, help="Send and store the bodies of each batch with Zstandard.")
@click.option("--json", "as_json", is_flag=True, help="Print one receipt a line.")
@server_options
def produce(
    topic: str,
    bodies: tuple[str, ...],
    path: str | None,
    compress: bool,
    as_json: bool,
    servers: tuple[str, ...],
    timeout: float,
    **options: Any,
) -> None:
    """Send each BODY to TOPIC, or else each line of --file or of stdin.

    It exits 0 only when every message is stored on a majority of brokers. Otherwise it says which lines are.
    """
    if bodies and path is not None:
        raise click.UsageError("BODY and --file were given together. Give one of them.")
    template = _make_template(**options)
    typed = not bodies and path in (None, "-") and sys.stdin.isatty()
    if typed:
        say("Type one message a line, and end with Ctrl-D.")
    with ExitStack() as stack:
        source: LineReader | GivenLines
        if bodies:
            source = GivenLines([os.fsencode(body) for body in bodies])
        else:
            opener = gzip.open if (path or "").lower().endswith(".gz") else click.open_file
            file = stack.enter_context(opener(path or "-", "rb"))
            source = LineReader(cast(BufferedIOBase, file), template.limit_bytes)
        run = ProduceRun(topic, source, template, as_json)
        try:
            with Progress(wanted=not typed and not (as_json and sys.stdout.isatty())) as progress:
                trio.run(_send, run, servers, timeout, compress, progress)
        except (Error, OSError) as error:
            raise click.ClickException(printable(f"{error}\n{run.describe_failure()}")) from None
    say(run.describe_success())
    for field in sorted(template.unseen_fields):
        say(f"Warning: no line had a value in the field {field!r}. Check its spelling.")


async def _send(
    run: ProduceRun, servers: tuple[str, ...], timeout_s: float, compress: bool, progress: Progress
) -> None:
    async with until_signalled() as scope, connect(servers, timeout=timeout_s, compress=compress) as client:
        await run.send_all(client, progress)
    if scope.cancelled_caught:
        raise Error("interrupted.")


def _make_template(
    input_format: str,
    dedup_key: str | None,
    tag_field: str | None,
    key_field: str | None,
    shard_key_field: str | None,
    **given: Any,
) -> Template:
    delays = {"--delay": "delay", "--delay-level": "delay_level", "--at": "deliver_at"}
    ways = [flag for flag, name in delays.items() if given[name] is not None]
    if len(ways) > 1:
        raise click.UsageError(f"{' and '.join(ways)} were given together, but a message has one due time. Give one.")
    shared = {name: value for name, value in given.items() if value not in (None, ())}
    if "properties" in shared:
        shared["properties"] = dict(shared["properties"])
    # Check the options on an empty message, so that a bad one is reported as wrong usage and not blamed on line 1.
    checked: Any = {"properties": shared.get("properties"), "dedup_key": dedup_key}
    make_record(b"", given["tag"], given["keys"], given["shard_key"], checked)
    fields = {"tag": tag_field, "keys": key_field, "shard_key": shard_key_field}
    named = {name: field for name, field in fields.items() if field is not None}
    return Template(shared, named, dedup_key, input_format == "jsonl")
