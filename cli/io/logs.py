"""The log of a command that runs for long: lines for people, or JSON for programs, on stderr."""

import functools
import json
import logging
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import click

from mqcluster.cli.io.terminal import one_line, printable
from mqcluster.cli.options import setting
from mqcluster.protocol.util.background_log import BackgroundHandler
from mqcluster.protocol.util.times import format_time


def _time_of(record: logging.LogRecord) -> str:
    return format_time(datetime.fromtimestamp(record.created, UTC))


class _TextFormatter(logging.Formatter):
    """Writes a record as a line, and indents its traceback, so that no text in it can pass for another record."""

    def format(self, record: logging.LogRecord) -> str:
        text = f"{_time_of(record)} {record.levelname} {one_line(record.getMessage())}"
        if record.exc_info:
            text += f"\n{printable(self.formatException(record.exc_info))}".replace("\n", "\n    ")
        return text


class _JsonFormatter(logging.Formatter):
    """Writes each record as one JSON object."""

    def format(self, record: logging.LogRecord) -> str:
        level = record.levelname.lower()
        message = record.getMessage()
        fields = {"time": _time_of(record), "level": level, "logger": record.name, "message": message}
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields)


_FORMATTERS = {"text": _TextFormatter, "json": _JsonFormatter}


def start_logging(log_level: str, log_format: str, *, is_server: bool = False) -> None:
    """A server drops lines rather than wait for stderr. Other commands wait, and lose none."""
    handler = BackgroundHandler() if is_server else logging.StreamHandler()
    handler.setFormatter(_FORMATTERS[log_format]())
    logging.basicConfig(level=log_level.upper(), handlers=[handler], force=True)
    logging.captureWarnings(True)


def flush_log() -> None:
    for handler in logging.getLogger().handlers:
        handler.flush()


def log_options(callback: Callable[..., None]) -> Callable[..., None]:
    """Add --log-level and --log-format. The callback gets both."""
    levels = click.Choice(("debug", "info", "warning", "error"), case_sensitive=False)
    formats = click.Choice(tuple(_FORMATTERS), case_sensitive=False)
    level = setting("--log-level", type=levels, default="info", help="The least that is logged.")
    format_ = setting("--log-format", type=formats, default="text", help="With json, each line is one object.")
    return level(format_(callback))


def logged(body: Callable[..., None]) -> Callable[..., None]:
    """Add --log-level and --log-format, and start the log before `body` runs. Put it below the command's options."""

    @log_options
    @functools.wraps(body)
    def callback(log_level: str, log_format: str, **arguments: Any) -> None:
        start_logging(log_level, log_format)
        body(**arguments)

    return callback
