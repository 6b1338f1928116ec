"""`mqcluster consume`: printing a topic's messages, or running a command for each."""

import gc
import math
from typing import Any, cast

import click
import trio

from mqcluster.cli.io.terminal import counted
from mqcluster.cli.options import DURATION, GROUP, MEMBER, START, TOPIC, check_one_filter, examples, filter_options
from mqcluster.cli.runtime.allocator import reuse_blocks_up_to
from mqcluster.cli.runtime.consume_loop import ConsumeRun
from mqcluster.cli.runtime.running import server_options
from mqcluster.cli.runtime.signals import Drain, until_signalled
from mqcluster.client.client import connect
from mqcluster.client.consumer.options import DEFAULT_DRAIN_S, ReadOptions
from mqcluster.protocol.errors import Unavailable
from mqcluster.protocol.limits import MIB

# A reply's messages all exist at once. At the usual threshold they would start collections that free nothing.
_GC_THRESHOLD = 200_000
# Each command holds three descriptors, of the 1,024 that a process usually may have.
_MAX_CONCURRENCY = 256


@click.command(
    epilog=examples(
        "mqcluster consume orders --from latest",
        "mqcluster consume orders --format jsonl --idle 2s > orders.jsonl",
        "mqcluster consume orders --group audit --tags 'paid || refunded' --ordered",
        "mqcluster consume orders --group billing --concurrency 8 --exec './bill \"$MQCLUSTER_MESSAGE_ID\"'",
    )
)
@click.argument("topics", metavar="TOPIC...", type=TOPIC, nargs=-1, required=True)
@click.option("--group", type=GROUP, help="Share the messages with this group's other members, and keep its place.")
@filter_options
@click.option(
    "--from",
    "start",
    type=START,
    help="earliest (default), latest, or an ISO 8601 time. A group's stored position wins.",
)
@click.option("--ordered", is_flag=True, help="Take one message at a time for each shard key, and retry it in place.")
@click.option("--broadcast", type=MEMBER, help="Get all of the group's messages, under this member's own position.")
@click.option("--live", is_flag=True, help="As --broadcast, but from now on and only for as long as it is connected.")
@click.option("--lease", type=DURATION, help="How long it keeps a group's messages while it is paused. By default 5m.")
@click.option("--count", type=click.IntRange(0), metavar="N", help="Stop after taking exactly this many messages.")
@click.option("--idle", type=DURATION, help="Stop after this long connected and caught up.")
@click.option(
    "--format",
    "output_format",
    type=click.Choice(["lines", "jsonl"]),
    help="lines (default): each body and a newline. jsonl: one object a line, with every field.",
)
@click.option(
    "--exec",
    "command",
    metavar="COMMAND",
    help="Run this in the shell for each message, with the body on stdin and the rest in MQCLUSTER_MESSAGE_*.",
)
@click.option(
    "--concurrency",
    type=click.IntRange(1, _MAX_CONCURRENCY),
    default=1,
    metavar="N",
    help="With --group and --exec: how many commands may run at once. By default 1.",
)
@click.option("--drain-timeout", type=DURATION, help="Cut commands short this long after SIGTERM. By default, never.")
@server_options
def consume(
    topics: tuple[str, ...],
    group: str | None,
    count: int | None,
    output_format: str | None,
    command: str | None,
    concurrency: int,
    drain_timeout: float | None,
    servers: tuple[str, ...],
    **options: Any,
) -> None:
    """Print the messages of TOPIC, and wait for more.

    With --group, a message is acknowledged once it is written to stdout, or once --exec exits 0. Any other status
    is a retry. A group can read several topics, and prefers the earlier. Without --group it only reads.
    """
    check_one_filter(options["tags"], options["where"])
    if command is not None and output_format is not None:
        raise click.UsageError("--exec and --format were given together, but --exec prints nothing. Give one.")
    if command is not None and not command.strip():
        raise click.UsageError("--exec is empty, and would acknowledge every message unhandled. Give a command.")
    if concurrency > 1 and (command is None or group is None):
        raise click.UsageError("--concurrency runs commands for a group. Give --exec and --group too.")
    if len(topics) > 1 and group is None:
        raise click.UsageError("only a consumer group can read several topics. Give --group too, or one topic.")
    if options["lease"] is None:
        del options["lease"]
    if options.pop("live"):
        if options["broadcast"] is not None or group is None:
            raise click.UsageError(
                "--live makes a member of a group that has no name. Give --group, and no --broadcast."
            )
        options["broadcast"] = True
    if options["broadcast"] is not None and group is None:
        raise click.UsageError("--broadcast names a member of a group. Give --group too.")
    if drain_timeout is None:  # a pipe that nobody reads must not keep it for ever
        drain_timeout = DEFAULT_DRAIN_S if command is None else math.inf
    reader = ConsumeRun(topics, cast(ReadOptions, options), count, Drain(drain_timeout))
    jsonl = output_format == "jsonl"

    async def run() -> None:
        async with until_signalled(reader.drain) as scope, connect(servers, timeout=options["timeout"]) as client:
            if group is not None and command is not None:
                await reader.execute_in_group(client, group, command, concurrency)
            elif group is not None:
                await reader.print_in_group(client, group, jsonl=jsonl)
            elif command is not None:
                await reader.execute_without_group(client, command)
            else:
                await reader.print_without_group(client, jsonl=jsonl)
        if group is not None and reader.drain.finished and not scope.cancelled_caught:
            interrupted = count not in (None, reader.taken)  # the group keeps its place, so nothing else is left undone
        else:
            # A signal is the only way to end an open-ended read, so only then is it not a failure.
            open_ended = count is None and options["idle"] is None
            interrupted = (scope.cancelled_caught or reader.drain.begun) and not open_ended
        if interrupted:
            raise click.Abort

    gc.set_threshold(_GC_THRESHOLD)
    reuse_blocks_up_to(16 * MIB)
    try:
        trio.run(run)
    except Unavailable as error:
        if not reader.taken:
            raise
        progress = f"it stopped after {counted(reader.taken, 'message')}"
        raise Unavailable(str(error).replace("nothing was done", progress)) from None
