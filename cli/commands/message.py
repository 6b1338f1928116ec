"""`mqcluster message`: finding, tracing and cancelling messages."""

import json
from contextlib import aclosing, suppress
from datetime import datetime

import click

from mqcluster.cli.io.streams import write_stdout
from mqcluster.cli.io.terminal import counted, format_size, format_table, one_line, printable, say
from mqcluster.cli.options import TEXT, TIME, TOPIC, examples, json_option, yes_option
from mqcluster.cli.runtime.running import ask_at_terminal, client_command
from mqcluster.client.admin.lookup import GroupProgress, MessageStory
from mqcluster.client.client import Client
from mqcluster.client.json_forms import trace_json
from mqcluster.protocol.traces import STORED
from mqcluster.protocol.util.times import format_time

_FIND = "mqcluster message find orders --key o-42"
_SHOW = "mqcluster message show 5f3a9c0e00000000000001b4"
_CANCEL = "mqcluster message cancel 5f3a9c0e00000000000001b4"
_READABLE_LIMIT = 100
_PREVIEW_BYTES = 200


@click.group(epilog=examples(_FIND, _SHOW, _CANCEL))
def message() -> None:
    """Find a message and see what became of it, or cancel it."""


@message.command(epilog=examples(_FIND, f"{_FIND} --since 2030-01-31T09:00 --json"))
@click.argument("topic", type=TOPIC)
@click.option("--key", type=TEXT, required=True, help="One of the message's keys, or its shard key.")
@click.option("--since", type=TIME, help="Only messages that were stored at or after this time.")
@click.option(
    "--limit", type=click.IntRange(1), help=f"At most this many. By default {_READABLE_LIMIT}, or all with --json."
)
@json_option
@client_command
async def find(client: Client, topic: str, key: str, since: datetime | None, limit: int | None, as_json: bool) -> None:
    """Find the messages with a key, oldest first, and tell what became of each."""
    if limit is None and not as_json:
        limit = _READABLE_LIMIT
    wanted = None if limit is None else limit + 1  # one more tells whether there are others
    count = 0
    with suppress(BrokenPipeError):
        async with aclosing(client.admin.message_pages(topic, key, since=since, limit=wanted)) as pages:
            async for page in pages:
                for trace in page:
                    if count == limit:
                        say(f"Stopped after {counted(count, 'message')}. There are more: give --limit or --since.")
                        return
                    text = _as_json(trace) if as_json else _as_text(trace)
                    if count and not as_json:
                        text = f"\n{text}"
                    await write_stdout(text.encode())
                    count += 1
        if not count:
            say(f"No message of topic {topic} has the key {key!r}.")


@message.command(epilog=examples(_SHOW))
@click.argument("message_id", metavar="ID")
@json_option
@client_command
async def show(client: Client, message_id: str, as_json: bool) -> None:
    """Show a message, by the id in its receipt, and tell what became of it."""
    trace = await client.admin.show_message(message_id)
    text = _as_json(trace) if as_json else _as_text(trace)
    with suppress(BrokenPipeError):
        await write_stdout(text.encode())


@message.command(epilog=examples(_CANCEL))
@click.argument("message_id", metavar="ID")
@yes_option
@client_command
async def cancel(client: Client, message_id: str, yes: bool) -> None:
    """Cancel a delayed message.

    If this succeeds, the message is never delivered. It fails if the message is already in its queue.
    """
    await ask_at_terminal(f"Cancel message {printable(message_id)}?", yes=yes)
    await client.cancel(message_id)
    say(f"Message {message_id} is cancelled.")


def _as_json(trace: MessageStory) -> str:
    return json.dumps(trace_json(trace)) + "\n"


def _as_text(trace: MessageStory) -> str:
    traced = trace.message
    stored = trace.state == STORED
    place = f"{traced.topic}, broker group {traced.broker_group}, queue {traced.queue}"
    fields = {
        "Topic": f"{place}, offset {traced.offset}" if stored else place,
        "Sent": format_time(trace.sent_at),
        "Transaction": trace.producer_group and f"of producer group {trace.producer_group}",
        "Due": traced.due_at and format_time(traced.due_at),
        "Stored": stored and traced.stored_at != trace.sent_at and format_time(traced.stored_at),
        "Tag": traced.tag,
        "Keys": ", ".join(traced.keys),
        "Shard key": traced.shard_key,
        "Properties": ", ".join(f"{name}={value}" for name, value in traced.properties.items()),
        "Body": _preview(traced.body),
    }
    lines = [f"{name:<12} {one_line(str(value))}" for name, value in fields.items() if value]
    if trace.groups:
        lines += format_table(("GROUP", "STATE", "FAILURES", "LAST ERROR"), map(_as_row, trace.groups))
    elif stored:
        lines.append("No consumer group reads this topic.")
    return f"Message {traced.id}: {trace.state}\n" + "".join(f"  {line}\n" for line in lines)


def _preview(body: bytes) -> str:
    text = body[:_PREVIEW_BYTES].decode(errors="surrogateescape") or "(empty)"
    return f"{text}... ({format_size(len(body))}; --json has it all)" if len(body) > _PREVIEW_BYTES else text


def _as_row(progress: GroupProgress) -> tuple[object, ...]:
    name = progress.group if progress.broadcast is None else f"{progress.group} ({progress.broadcast})"
    state = progress.state
    if progress.member is not None:
        state += f" at {progress.member}"
    elif progress.retry_at is not None:
        state += f" at {format_time(progress.retry_at)}"
    return name, state, progress.failures, progress.error
