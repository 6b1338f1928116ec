"""The `mqcluster` command: finding a subcommand, and turning its failure into a message and a status."""

import gc
import io
import os
import sys
import traceback
from contextlib import nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click

from mqcluster.cli.io.terminal import printable
from mqcluster.cli.runtime.imports import hidden
from mqcluster.protocol.errors import Error, InvalidRequest
from mqcluster.protocol.util.platforms import refuse_on_windows

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# Each command's summary, by the section of `--help`. A module in commands/ is imported only when its command runs,
# so `--help` needs neither trio nor the broker.
_SECTIONS = {
    "Run brokers": {
        "demo": "Send through three brokers, kill the leader, and check the result.",
        "dev": "Run a local group to develop against.",
        "join": "Run one broker.",
        "namesrv": "Run a name server, for a cluster of several groups.",
    },
    "Send and read": {
        "produce": "Send messages from arguments, a file or stdin.",
        "consume": "Print a topic's messages, or run a command for each.",
        "worker": "Call a Python function for each message, in several processes.",
        "relay": "Send the messages in a database's outbox.",
        "request": "Send a request, and print its reply.",
        "topic": "Create, resize, list, show and delete topics.",
        "group": "Show and change consumer groups.",
        "dlq": "List, redrive and purge a group's dead letters.",
        "txn": "List and decide open transactions.",
        "message": "Find, trace and cancel messages.",
        "schedule": "Send recurring messages, show delayed ones, and set the delay levels.",
    },
    "Control access": {
        "access": "Make and rotate a cluster's certificates.",
        "user": "Add users, and change their rights and secrets.",
    },
    "Look after brokers": {
        "status": "Show or watch the leader and the brokers.",
        "dashboard": "Print a link that logs in to the dashboard.",
        "routes": "Show where each topic is.",
        "clients": "Show the live producers and consumers.",
        "transfer": "Make a broker the leader.",
        "leave": "Remove a broker from its group.",
        "scrub": "Have every broker check and repair its data.",
        "bench": "Time a cluster, on topics of its own.",
        "backup": "Save a running broker group to a file.",
        "restore": "Make a new broker group from a backup.",
        "verify": "Check a stopped broker's data directory.",
        "recover": "Start a group again from one broker's data.",
    },
}
_SUMMARIES = {name: summary for section in _SECTIONS.values() for name, summary in section.items()}
# These run servers or groups of processes, or work on a server's files.
_NOT_ON_WINDOWS = (*_SECTIONS["Run brokers"], *_SECTIONS["Control access"], "worker", "restore", "verify", "recover")


class _Commands(click.Group):
    """The top-level group. It imports a command only to run it, and turns any failure into a message."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_SUMMARIES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _SUMMARIES:
            return None
        if cmd_name in _NOT_ON_WINDOWS:
            refuse_on_windows(f"`mqcluster {cmd_name}`")
        # What a module defines is never garbage, and having the collector search it slows the start and the exit.
        gc.disable()
        # pysyncobj loads cryptography if it can, for an encryption that we never use. That costs a server 2 MB.
        with hidden("cryptography") if cmd_name in ("join", "namesrv") else nullcontext():
            command: click.Command = getattr(import_module(f"mqcluster.cli.commands.{cmd_name}"), cmd_name)
        gc.freeze()
        gc.enable()
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        """Unlike click's own, this imports no command."""
        from click.shell_completion import CompletionItem

        names = [CompletionItem(name, help=text) for name, text in _SUMMARIES.items() if name.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(8), summary) for name, summary in commands.items()])

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (click.exceptions.Exit, BrokenPipeError):
            raise
        except (Exception, BaseExceptionGroup) as error:
            if os.environ.get("MQCLUSTER_TRACEBACK"):
                raise
            raise _explain(error) from None


def _explain(error: BaseException) -> click.ClickException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, click.ClickException):
        return error
    if isinstance(error, click.Abort | KeyboardInterrupt):
        return click.ClickException("interrupted.")
    if isinstance(error, Error | OSError):
        failure = click.UsageError if isinstance(error, InvalidRequest) else click.ClickException
        return failure(printable(str(error)))
    place = traceback.extract_tb(error.__traceback__)[-1]
    return click.ClickException(
        f"a bug in mqcluster: {error!r} at {place.filename}:{place.lineno}. "
        "Please report it; MQCLUSTER_TRACEBACK=1 shows more."
    )


@click.group(
    "mqcluster",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="\b\nTo begin, run `mqcluster dev`, and then in another terminal:\n"
    "  mqcluster produce greetings hello\n  mqcluster consume greetings",
)
@click.version_option(package_name="mqcluster")
def main() -> None:
    """A message broker on a Raft-replicated log. Each command has its own --help."""
    # As on stderr, a character that the locale lacks is shown as an escape.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
