"""Running a command's async part: its signals, and its client."""

import functools
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import click
import trio

from mqcluster.cli.io.streams import read_stdin
from mqcluster.cli.options import DURATION, SERVERS, setting
from mqcluster.client.client import Client, connect
from mqcluster.client.consumer.options import DEFAULT_DRAIN_S
from mqcluster.protocol.net.address import DEFAULT_ADDRESS
from mqcluster.protocol.util.tasks import background

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ANSWER_BYTES = 100


class Drain:
    """Lets the work in hand finish after a SIGTERM."""

    def __init__(self, limit_s: float = DEFAULT_DRAIN_S) -> None:
        self._limit_s = limit_s
        self.begun = False
        self.finished = False  # it began, and the work ended in time
        self._scope: trio.CancelScope | None = None  # of the block that `allowed` is running
        self._stop_taking: Callable[[], None] = lambda: None

    @contextmanager
    def allowed(self, stop_taking: Callable[[], None] = lambda: None) -> Iterator[None]:
        """In this block, the first SIGTERM calls `stop_taking`, and cancels the block only some time later."""
        with trio.CancelScope() as scope:
            self._scope = scope
            self._stop_taking = stop_taking
            try:
                yield
                self.finished = self.begun
            finally:
                self._scope = None

    def begin(self) -> bool:
        """Return False if there is nothing to wait for, or if it has been asked before."""
        if self.begun or self._scope is None:
            return False
        self.begun = True
        self._scope.deadline = trio.current_time() + self._limit_s
        self._stop_taking()
        return True


@asynccontextmanager
async def until_signalled(drain: Drain | None = None) -> AsyncIterator[trio.CancelScope]:
    """Cancel the block on SIGINT or SIGTERM. The scope's `cancelled_caught` tells whether that happened."""
    scope = trio.CancelScope()

    async def watch(signals: AsyncIterator[int]) -> None:
        async for number in signals:
            is_draining = number == signal.SIGTERM and drain is not None and drain.begin()
            if not is_draining:
                scope.cancel()

    with trio.open_signal_receiver(*STOP_SIGNALS) as signals:
        async with background() as nursery:
            nursery.start_soon(watch, signals)
            with scope:
                yield scope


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
