"""`mqcluster worker`: calling a Python function for each message, in several processes."""

import math
from typing import Any

import click
import trio

from mqcluster.cli.io.logs import log_options, start_logging
from mqcluster.cli.options import DURATION, GROUP, MEMBER, START, TOPIC, check_one_filter, examples, filter_options
from mqcluster.cli.runtime.running import server_options
from mqcluster.cli.worker.channel import ProcessSettings
from mqcluster.cli.worker.supervisor import Supervisor

_MOST_HANDLERS = 4096


@click.command(
    epilog=examples(
        "mqcluster worker shop.billing:handle --topic orders --group billing",
        "mqcluster worker shipping:ship --topic orders --group shipping --ordered --processes 4 --concurrency 8",
        "mqcluster worker jobs:run --topic urgent --topic bulk --group jobs --processes 8 --time-limit 5m",
    )
)
@click.argument("handler", metavar="MODULE:HANDLER")
@click.option(
    "--topic", "topics", type=TOPIC, required=True, multiple=True, help="If repeated, the earlier goes first."
)
@click.option("--group", type=GROUP, required=True, help="The consumer group, which shares out the messages.")
@filter_options
@click.option("--from", "start", type=START, default="earliest", help="For a new group: earliest, latest or a time.")
@click.option("--ordered", is_flag=True, help="Take one message at a time for each shard key, and retry it in place.")
@click.option("--broadcast", type=MEMBER, help="Get all of the group's messages, under this member's own position.")
@click.option("--processes", type=click.IntRange(1, 1024), default=1, metavar="N", help="By default 1.")
@click.option("--concurrency", type=click.IntRange(1, 4096), default=1, metavar="N", help="Handlers in each process.")
@click.option("--time-limit", type=DURATION, help="Stop a job that runs longer, as a failed attempt.")
@click.option("--drain-timeout", type=DURATION, help="Cut handlers short this long after SIGTERM. By default, never.")
@click.option("--idle", type=DURATION, help="Stop after this long connected and caught up.")
@click.option("--trio", "on_trio", is_flag=True, help="Run an async handler on trio, not asyncio.")
@click.option("--hooks", multiple=True, metavar="MODULE[:OBJECT]", help="Code to run around each process and message.")
@server_options
@log_options
def worker(topics: tuple[str, ...], processes: int, time_limit: float | None, **options: Any) -> None:
    """Call a Python function for each message. Returning acknowledges it, and raising retries it.

    The function takes the message, and may take a client as well. It may be async. Its module is looked for in
    the working directory first. A process that dies is replaced.

    SIGTERM lets running handlers finish. A second one, or Ctrl-C, cuts them short.
    """
    check_one_filter(options["tags"], options["where"])
    settings = ProcessSettings(*(options.pop(field) for field in ProcessSettings._fields))
    if processes * settings.concurrency > _MOST_HANDLERS:
        raise click.UsageError(
            f"--processes times --concurrency is over the limit of {_MOST_HANDLERS:,}. Run several workers instead."
        )
    if time_limit == 0:
        raise click.UsageError("--time-limit is zero, which no job could meet. Give a longer one, or leave it out.")
    if options["drain_timeout"] is None:
        options["drain_timeout"] = math.inf
    options["topic"] = topics[0] if len(topics) == 1 else list(topics)
    start_logging(settings.log_level, settings.log_format)
    trio.run(Supervisor(settings, processes, time_limit or math.inf, options).run)
