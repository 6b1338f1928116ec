"""One process of `mqcluster worker`."""

import asyncio
import multiprocessing
import os
import signal
import sys
from contextlib import ExitStack
from ctypes import c_byte
from typing import Any, Final

import click
import trio

from mqcluster.cli.io.logs import start_logging
from mqcluster.cli.io.terminal import printable
from mqcluster.cli.runtime.user_code import is_async, load_handler, wants_client
from mqcluster.cli.runtime.worker_hooks import process_hooks, with_message_hooks
from mqcluster.client import client as core
from mqcluster.client.bridge import aio, blocking
from mqcluster.client.consumer import termination
from mqcluster.protocol.errors import Error, InvalidRequest

# Statuses after which another process would do no better. A handler is unlikely to exit with either.
FAILED: Final = 113
MISUSED: Final = 112


def serve(
    handler_loaded: c_byte,
    process_group: int,
    *,
    handler: str,
    hooks: tuple[str, ...],
    on_trio: bool,
    servers: tuple[str, ...],
    timeout: float,
    log_level: str,
    log_format: str,
    **options: Any,
) -> None:
    """Load the handler and consume with it, on the kind of client that it needs."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor gets it too
    _join(process_group)
    termination.supervised.set()
    start_logging(log_level, log_format)
    try:
        with ExitStack() as stack:
            all_hooks = stack.enter_context(process_hooks(hooks))
            termination.before_ending.append(stack.close)
            function = load_handler(handler)
            if on_trio and not is_async(function):
                raise InvalidRequest(f"--trio is for an async handler, and {handler} is not one. Leave it out.")

            def consume(client: Any) -> Any:
                handler_loaded.value = True
                handle = (lambda message: function(message, client)) if wants_client(function) else function
                hooked = with_message_hooks(handle, all_hooks, is_async=is_async(function))
                return client.consume(handler=hooked, **options)

            async def run(api: Any) -> None:
                async with api.connect(servers, timeout=timeout) as client:
                    await consume(client)

            if on_trio:
                trio.run(run, core)
            elif is_async(function):
                asyncio.run(run(aio))
            else:
                with blocking.connect(servers, timeout=timeout) as client:
                    consume(client)
    except Error as error:
        click.echo(f"Error: {printable(str(error))}", err=True)
        sys.exit(MISUSED if isinstance(error, InvalidRequest) else FAILED)


def _join(process_group: int) -> None:
    """Enter the group that is killed when this process or its supervisor ends. What a handler starts is in it too."""
    os.setpgid(0, process_group)
    # It is no longer in a terminal's foreground, where writing could otherwise stop it, and reading would.
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    signal.signal(signal.SIGTTIN, signal.SIG_IGN)
    supervisor = multiprocessing.parent_process()
    if supervisor is None or not supervisor.is_alive():  # the group may have been killed before this one was in it
        sys.exit(FAILED)
