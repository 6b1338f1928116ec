"""`mqcluster worker`: supervising the processes that run a handler."""

import logging
import math
import multiprocessing
import signal
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from typing import Any

import click

from mqcluster.cli.io.logs import log_options, start_logging
from mqcluster.cli.options import DURATION, GROUP, MEMBER, START, TOPIC, check_one_filter, examples, filter_options
from mqcluster.cli.runtime.process_group import ProcessGroup
from mqcluster.cli.runtime.running import STOP_SIGNALS, server_options
from mqcluster.cli.runtime.worker_process import FAILED, MISUSED, serve
from mqcluster.protocol.util.clock import current_clock

logger = logging.getLogger("mqcluster.worker")

_POLL_S = 0.1
_RESTART_S = 1.0
_INTERRUPTED_S = 0.7
_LEAVING_S = 5.0

# Each worker process, and the group that holds it and all that it has started.
_Running = dict[BaseProcess, ProcessGroup]


@click.command(
    epilog=examples(
        "mqcluster worker shop.billing:handle --topic orders --group billing",
        "mqcluster worker shipping:ship --topic orders --group shipping --ordered --processes 4 --concurrency 8",
    )
)
@click.argument("handler", metavar="MODULE:HANDLER")
@click.option("--topic", type=TOPIC, required=True, help="The topic to read.")
@click.option("--group", type=GROUP, required=True, help="The consumer group, which shares out its queues.")
@filter_options
@click.option("--from", "start", type=START, default="earliest", help="For a new group: earliest, latest or a time.")
@click.option("--ordered", is_flag=True, help="Take one message at a time for each shard key, and retry it in place.")
@click.option("--broadcast", type=MEMBER, help="Get all of the group's messages, under this member's own position.")
@click.option("--processes", type=click.IntRange(1, 1024), default=1, metavar="N", help="By default 1.")
@click.option("--concurrency", type=click.IntRange(1, 4096), default=1, metavar="N", help="Handlers in each process.")
@click.option("--drain-timeout", type=DURATION, help="Cut handlers short this long after SIGTERM. By default, never.")
@click.option("--idle", type=DURATION, help="Stop after this long connected and caught up.")
@click.option("--trio", "on_trio", is_flag=True, help="Run an async handler on trio, not asyncio.")
@click.option("--hooks", multiple=True, metavar="MODULE[:OBJECT]", help="Code to run around each process and message.")
@server_options
@log_options
def worker(processes: int, **options: Any) -> None:
    """Call a Python function for each message. Returning acknowledges it, and raising retries it.

    The function takes the message, and may take a client as well. It may be async. Its module is looked for in
    the working directory first. A process that dies is replaced.

    SIGTERM lets running handlers finish. A second one, or Ctrl-C, cuts them short.
    """
    check_one_filter(options["tags"], options["where"])
    if options["drain_timeout"] is None:
        options["drain_timeout"] = math.inf
    start_logging(options["log_level"], options["log_format"])
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: signals.append(number))
    running: _Running = {}
    try:
        status = _supervise(running, processes, options, signals)
    finally:
        _stop(running, options["drain_timeout"] + _LEAVING_S, signals)
    raise click.exceptions.Exit(status)


def _supervise(running: _Running, wanted: int, options: dict[str, Any], signals: list[int]) -> int:
    """Keep the processes running, and return the exit status.

    The others start only when the first has loaded the handler and connected, so that a mistake is reported once.
    """
    context = multiprocessing.get_context("spawn")
    start_at = 0.0
    handler_loaded = context.RawValue("b", False)
    while wanted and not signals:
        while len(running) < (wanted if handler_loaded.value else 1) and current_clock().monotonic() >= start_at:
            group = ProcessGroup()
            process: BaseProcess = context.Process(target=serve, args=(handler_loaded, group.id), kwargs=options)
            process.start()
            running[process] = group
        wait([process.sentinel for process in running], _POLL_S)
        for process in _remove_ended(running):
            if process.exitcode == 0 and options["idle"] is not None:
                wanted -= 1
            elif process.exitcode in (FAILED, MISUSED) or not (handler_loaded.value or signals):
                return 2 if process.exitcode == MISUSED else 1
            elif not signals:
                logger.warning(
                    "worker process %d ended with status %d; starting another", process.pid, process.exitcode
                )
                start_at = current_clock().monotonic() + _RESTART_S
    return 0


def _remove_ended(running: _Running) -> list[BaseProcess]:
    """Return the processes that have ended, and kill whatever they have left running."""
    ended = [process for process in running if process.exitcode is not None]
    for process in ended:
        running.pop(process).kill()
    return ended


def _stop(running: _Running, patience_s: float, signals: list[int]) -> None:
    """Ask the processes to stop, and kill those that outlast `patience_s`. Ctrl-C or a second signal shortens it."""
    began = current_clock().monotonic()
    if signals == [signal.SIGTERM]:
        logger.info("stopping once the running handlers have finished. A second SIGTERM cuts them short")
    for process in running:
        process.terminate()
    while running:
        wait([process.sentinel for process in running], _POLL_S)
        _remove_ended(running)
        hurried = signal.SIGINT in signals or len(signals) > 1
        if current_clock().monotonic() > began + (_INTERRUPTED_S if hurried else patience_s):
            for process in running:
                logger.warning(
                    "%s; killing worker process %d. Unfinished messages will come again",
                    "told to stop at once" if hurried else "the time to drain is up",
                    process.pid,
                )
                process.kill()
                process.join()
