"""One process of `mqcluster worker`."""

import asyncio
import inspect
import multiprocessing
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable
from ctypes import c_byte
from importlib import import_module
from typing import Any, Final

import click
import trio

from mqcluster.cli.io.logs import start_logging
from mqcluster.cli.io.terminal import printable
from mqcluster.client import client as core
from mqcluster.client.bridge import aio, blocking
from mqcluster.client.consumer import termination
from mqcluster.protocol.errors import Error, InvalidRequest, Refused

# Statuses after which another process would do no better. A handler is unlikely to exit with either.
FAILED: Final = 113
MISUSED: Final = 112


def serve(
    handler_loaded: c_byte,
    process_group: int,
    *,
    handler: str,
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
        function = _load(handler)
        is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        if on_trio and not is_async:
            raise InvalidRequest(f"--trio is for an async handler, and {handler} is not one. Leave it out.")

        def consume(client: Any) -> Any:
            handler_loaded.value = True
            return client.consume(handler=_with_client(function, client), **options)

        async def run(api: Any) -> None:
            async with api.connect(servers, timeout=timeout) as client:
                await consume(client)

        if on_trio:
            trio.run(run, core)
        elif is_async:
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


def _load(name: str) -> Callable[..., Any]:
    if not re.fullmatch(r"[\w.]+:[\w.]+", name):
        raise InvalidRequest(
            f"{name!r:.100} does not name a handler. Write MODULE:FUNCTION, as in shop.billing:handle."
        )
    sys.path.insert(0, os.getcwd())
    module, _, attribute = name.partition(":")
    try:
        import_module(module)
    except Exception as error:  # noqa: BLE001 - it is the program's own
        if not (isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")):
            traceback.print_exc()
            raise Refused(f"importing {module} failed, as shown above.") from None
        raise InvalidRequest(f"there is no module {module!r}. Run this in its directory, or install it.") from None
    function: Any = sys.modules[module]
    for part in attribute.split("."):
        function = getattr(function, part, None)
    if not callable(function):
        raise InvalidRequest(f"module {module!r} has no function {attribute!r}. Check the name after the colon.")
    if _required_parameters(function) > 2 or not inspect.signature(function).parameters:
        raise InvalidRequest(f"{name} must take a message, or a message and a client.")
    return function  # type: ignore[no-any-return]


def _required_parameters(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return sum(each.default is each.empty and each.kind not in variadic for each in parameters)


def _with_client(function: Callable[..., Any], client: object) -> Callable[..., Any]:
    wants_client = _required_parameters(function) == 2 or list(inspect.signature(function).parameters)[1:2] == [
        "client"
    ]
    return (lambda message: function(message, client)) if wants_client else function
