"""`--config`: a file that sets what flags and variables have not."""

import difflib
import functools
import logging
import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from mqcluster.cli.config.file import ConfigError, Entry, Options, fold, read_text
from mqcluster.cli.io.logs import flush_log, log_options, start_logging
from mqcluster.cli.options import setting

logger = logging.getLogger("mqcluster.config")

Callback = Callable[..., None]
_KEY_AT_START = re.compile(r"""[\s\[]*("[^"]*"|'[^']*'|[\w-]+)\s*[=.\]]""")


def configurable(*, broker_conf: bool = False) -> Callable[[Callback], Callback]:
    """Add --config, with a TOML key for each `setting` of the command, and start the log as the settings say.

    Put it below the command's options. With `broker_conf`, a file not named *.toml is read as RocketMQ's.
    """
    formats = "A *.toml file, or a RocketMQ broker.conf." if broker_conf else "A TOML file."

    def decorate(body: Callback) -> Callback:
        @setting(
            "--config",
            type=click.Path(dir_okay=False, path_type=Path),
            help=f"{formats} Flags and variables beat it.",
        )
        @log_options
        @functools.wraps(body)
        def callback(config: Path | None, **values: Any) -> None:
            options = Options(click.get_current_context(), values)
            notes = []
            if config is not None:
                notes = _apply(config, options, is_toml=not broker_conf or config.suffix.lower() == ".toml")
            start_logging(values.pop("log_level"), values.pop("log_format"), is_server=True)
            for note in notes:
                logger.warning("%s", note)
            try:
                body(**values)
            finally:
                flush_log()  # before the command's last words

        return callback

    return decorate


def _apply(path: Path, options: Options, *, is_toml: bool) -> list[str]:
    """Set `options` from the file, and return the warnings to log."""
    text = read_text(path)
    if not text.strip():
        return [f"{path} is empty, so it sets nothing"]
    if is_toml:
        _apply_toml(_parse_toml(path, text), options)
        return []
    from mqcluster.cli.config.broker_conf import apply_broker_conf

    return apply_broker_conf(path, text, options)


def _apply_toml(entries: list[Entry], options: Options) -> None:
    seen: dict[str, Entry] = {}
    for entry in entries:
        if not options.has(entry.key):
            raise entry.error(_explain_unknown(entry, options))
        first = seen.setdefault(fold(entry.key), entry)
        if first is not entry:
            raise entry.error(f"line {first.line} sets this too, as {first.key}. Keep one of them.")
        options.set(entry.key, entry.value, entry)


def _explain_unknown(entry: Entry, options: Options) -> str:
    if isinstance(entry.value, dict):
        return "the file has no tables. Put each key at the top level."
    close = difflib.get_close_matches(entry.key[:60].lower(), options.keys, n=1)
    return "unknown key. " + (f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(options.keys)}.")


def _parse_toml(path: Path, text: str) -> list[Entry]:
    lines = text.split("\n")
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # Before Python 3.14, only the message has the line.
        place = re.search(r"at line (\d+)", str(error))
        number = int(place[1]) if place else text.rstrip().count("\n") + 1
        entry = Entry(path, number, _key_in(lines[number - 1]) or "this line", None)
        raise entry.error(f'not valid TOML: {error}. Write each setting once, like retention = "72h".') from None
    except (ValueError, RecursionError):
        raise ConfigError(f"{path} has a number that is too long, or lists nested too deep. Correct it.") from None
    numbers = {_key_in(line): number for number, line in reversed(list(enumerate(lines, 1)))}
    return [Entry(path, numbers.get(key, 1), key, value) for key, value in table.items()]


def _key_in(line: str) -> str | None:
    match = _KEY_AT_START.match(line)
    return match[1].strip("\"'") if match else None
