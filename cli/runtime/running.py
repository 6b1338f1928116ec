"""Running a command's async part with a client, and asking before a step that cannot be undone."""

import functools
import os
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import click
import trio

from mqcluster.cli.io.streams import read_stdin
from mqcluster.cli.options import DURATION, SERVERS, setting
from mqcluster.cli.runtime.signals import until_signalled
from mqcluster.client.client import Client, connect
from mqcluster.protocol.net.address import DEFAULT_ADDRESS

_ANSWER_BYTES = 100


def run_with_client(servers: tuple[str, ...], timeout_s: float, body: Callable[[Client], Awaitable[None]]) -> None:
    async def run() -> None:
        async with until_signalled() as scope, connect(servers, timeout=timeout_s) as client:
            await body(client)
        if scope.cancelled_caught:
            raise click.Abort

    trio.run(run)


def client_command(body: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Turn `async def body(client, ...)` into a command's callback, with the options of a client.

    Put it below the command's own options.
    """

    @server_options
    @functools.wraps(body)
    def callback(servers: tuple[str, ...], timeout: float, **arguments: Any) -> None:
        run_with_client(servers, timeout, functools.partial(body, **arguments))

    return callback


def server_options(callback: Callable[..., None]) -> Callable[..., None]:
    servers = setting("--servers", type=SERVERS, default=DEFAULT_ADDRESS, help="Any brokers or name servers.")
    timeout = setting("--timeout", type=DURATION, default="30s", help="How long a request may take, with failovers.")
    return servers(timeout(credentials_option(callback)))


def _use_credentials(context: click.Context, option: click.Parameter, path: str | None) -> None:
    """Make it the default of every connection that the command opens, and of what --exec runs."""
    if path:
        os.environ["MQCLUSTER_CREDENTIALS"] = os.path.abspath(path)


credentials_option = setting(
    "--credentials",
    metavar="PATH",
    expose_value=False,
    callback=_use_credentials,
    help="For servers with TLS: a user's file, or the servers' folder.",
)


async def ask_at_terminal(question: str, *, yes: bool) -> None:
    """Ask a person before a step that scripts take routinely."""
    await ask(question, yes=yes or not sys.stdin.isatty())


async def ask(question: str, *, yes: bool) -> None:
    """Ask before a step that destroys data. A script must say --yes."""
    if not yes:
        click.echo(f"{question} [y/N]: ", err=True, nl=False)
        if (await read_stdin(_ANSWER_BYTES, one_line=True)).strip().lower() not in (b"y", b"yes"):
            raise click.ClickException("nothing was changed. To go ahead, answer y or give --yes.")
