"""The `mqcluster` command: finding a subcommand, and turning its failure into a message and a status."""

import gc
import io
import os
import sys
import traceback
from importlib import import_module
from typing import TYPE_CHECKING, Any

import click

from mqcluster.cli.terminal import printable
from mqcluster.protocol.errors import Error, InvalidRequest

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# For each command, its module and its summary. A module is imported only when its command runs,
# so `--help` needs neither trio nor the broker.
_SECTIONS = {
    "Run brokers": {
        "demo": ("demo", "Send through three brokers, kill the leader, and check the result."),
        "dev": ("dev", "Run a local group to develop against."),
        "join": ("join", "Run one broker."),
        "namesrv": ("namesrv", "Run a name server, for a cluster of several groups."),
    },
    "Send and read": {
        "produce": ("produce", "Send messages from arguments, a file or stdin."),
        "consume": ("consume", "Print a topic's messages, or run a command for each."),
        "worker": ("worker", "Call a Python function for each message, in several processes."),
        "relay": ("relay", "Send the messages in a database's outbox."),
        "request": ("request", "Send a request, and print its reply."),
        "topic": ("topics", "Create, resize, list, show and delete topics."),
        "group": ("groups", "Show and change consumer groups."),
        "dlq": ("dead_letters", "List, redrive and purge a group's dead letters."),
        "txn": ("transactions", "List and decide open transactions."),
        "message": ("messages", "Cancel a delayed message."),
        "schedule": ("schedule", "Show delayed messages, and set the delay levels."),
    },
    "Control access": {
        "access": ("access", "Make and rotate a cluster's certificates."),
        "user": ("users", "Add users, and change their rights and secrets."),
    },
    "Look after brokers": {
        "status": ("status", "Show or watch the leader and the brokers."),
        "dashboard": ("dashboard", "Print a link that logs in to the dashboard."),
        "routes": ("admin", "Show where each topic is."),
        "clients": ("admin", "Show the live producers and consumers."),
        "transfer": ("admin", "Make a broker the leader."),
        "leave": ("admin", "Remove a broker from its group."),
        "scrub": ("admin", "Have every broker check and repair its data."),
        "bench": ("bench", "Time a cluster, on topics of its own."),
        "backup": ("backup", "Save a running broker group to a file."),
        "restore": ("backup", "Make a new broker group from a backup."),
        "verify": ("offline", "Check a stopped broker's data directory."),
        "recover": ("offline", "Start a group again from one broker's data."),
    },
}
_MODULES = {name: module for section in _SECTIONS.values() for name, (module, _) in section.items()}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        # What modules define is never garbage, and searching it slows both the start and the exit.
        gc.disable()
        command: click.Command = getattr(import_module(f"mqcluster.cli.{_MODULES[cmd_name]}"), cmd_name)
        gc.freeze()
        gc.enable()
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list["CompletionItem"]:
        """Unlike click's own, this imports no command."""
        from click.shell_completion import CompletionItem

        summaries = {name: summary for section in _SECTIONS.values() for name, (_, summary) in section.items()}
        names = [CompletionItem(name, help=text) for name, text in summaries.items() if name.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(8), summary) for name, (_, summary) in commands.items()])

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
