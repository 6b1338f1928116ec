"""A configuration file's text, its entries, and the errors that point at them."""

import io
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import click

from mqcluster.cli.io.terminal import one_line
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.limits import KIB

_MAX_FILE_BYTES = 256 * KIB


class ConfigError(click.ClickException):
    """A mistake in a configuration file. It exits as wrong usage does, but does not suggest --help."""

    exit_code = 2

    def __init__(self, message: str) -> None:
        super().__init__(one_line(message))


class Entry(NamedTuple):
    """One key and its value, with the place where the file has them."""

    path: Path
    line: int
    key: str
    value: Any  # text in a broker.conf, and any TOML value otherwise

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}: {self.key:.60}"

    def error(self, reason: object) -> ConfigError:
        return ConfigError(f"{self}: {reason}")


def fold(key: str) -> str:
    """Return one spelling for `data-dir`, `data_dir` and `DataDir`."""
    return key.lower().replace("-", "").replace("_", "")


def read_text(path: Path) -> str:
    """Read a configuration file. Bytes that are not UTF-8 are kept, since they do no harm in a comment."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ConfigError(f"{path} is over the limit of {_MAX_FILE_BYTES // KIB} KiB. Is it the right file?")
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "surrogateescape").read()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}. Check --config and MQCLUSTER_CONFIG.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not text. Save it as UTF-8.") from None


class Options:
    """The options of a running command that a file may set: those that have a variable."""

    def __init__(self, context: click.Context, values: dict[str, Any]) -> None:
        self.values = values
        self._context = context
        self._by_key = {
            fold(param.opts[0]): param for param in context.command.params if param.envvar and param.name in values
        }

    @property
    def keys(self) -> list[str]:
        return [param.opts[0].removeprefix("--") for param in self._by_key.values()]

    def has(self, key: str) -> bool:
        return fold(key) in self._by_key

    def is_given(self, key: str) -> bool:
        """Whether a flag or a variable has set it."""
        source = self._context.get_parameter_source(self._by_key[fold(key)].name or "")
        return source is not click.core.ParameterSource.DEFAULT

    def set(self, key: str, value: object, entry: Entry) -> None:
        """Read `value` as the flag would be read, and use it unless a flag or a variable has set the option."""
        param = self._by_key[fold(key)]
        try:
            parsed = param.process_value(self._context, _as_typed(param, value, entry.path.parent))
        except click.BadParameter as error:
            raise entry.error(error.message) from None
        except InvalidRequest as error:
            raise entry.error(error) from None
        except UnicodeEncodeError as error:
            raise entry.error(f"this locale's file names are {error.encoding}. Set LC_ALL=C.UTF-8.") from None
        if not self.is_given(key):
            self.values[param.name or ""] = parsed


def _as_typed(param: click.Parameter, value: object, folder: Path) -> str | list[str]:
    """Return what would be typed after the flag."""
    if isinstance(param.type, click.Path):
        if not (isinstance(value, str) and value.strip() and value.isprintable()):
            raise InvalidRequest(f"{value!r:.60} is not a path. Write it as text, with / between folders, in UTF-8.")
        return str(folder / os.path.expanduser(value))
    items = value if isinstance(value, list) else [value]
    kinds = (str, bool, int) if isinstance(param.type, click.types.BoolParamType) else (str, int, float)
    if not all(type(item) in kinds for item in items):
        raise InvalidRequest(f"{value!r:.60} is the wrong kind of value. Write what {param.opts[0]} takes, in quotes.")
    return list(map(str, items)) if param.multiple else ",".join(map(str, items))
