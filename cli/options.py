"""The kinds of value that options take, and the options that commands share."""

import re
from collections.abc import Callable
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import click

from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.limits import check_name
from mqcluster.protocol.net.address import parse_address, parse_addresses, parse_servers
from mqcluster.protocol.util.durations import parse_duration_ms
from mqcluster.protocol.util.sizes import parse_size_bytes
from mqcluster.protocol.util.times import in_local_zone

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """A value that a function reads. Its refusal becomes a usage error that names the option."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except InvalidRequest as error:
            self.fail(str(error), param, ctx)


def parse_seconds(text: str) -> float:
    return parse_duration_ms(text) / 1000


def parse_time(text: str) -> datetime:
    try:
        moment = datetime.fromisoformat(text.strip().upper())
    except ValueError:
        raise InvalidRequest(
            f"{text!r:.60} is not a time. Write it like 2030-01-31T09:00 (local) or 2030-01-31T09:00:00Z."
        ) from None
    return moment if moment.tzinfo else in_local_zone("the time", moment)


def _parse_text(text: str) -> str:
    """Read as UTF-8 the bytes that the locale has no characters for, which under LC_ALL=C is all but ASCII."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise InvalidRequest(f"{text!r:.60} is not UTF-8. Convert it, or set LC_ALL to its locale.") from None


def checked(name: str, parse: Callable[[str], T], check: Callable[[T], None]) -> Parsed:
    """Return a kind of value that is parsed and then checked. A refusal by either names the option."""

    def parse_and_check(text: str) -> T:
        value = parse(text)
        check(value)
        return value

    return Parsed(name, parse_and_check)


def parse_count(text: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text.strip()):
        raise InvalidRequest(f"{text!r:.60} is not a whole number. Write digits alone.")
    return int(text)


def _parse_start(text: str) -> str | datetime:
    try:
        return text if text in ("earliest", "latest") else parse_time(text)
    except InvalidRequest as error:
        raise InvalidRequest(f"{error} Or give earliest or latest.") from None


def _parse_property(text: str) -> tuple[str, str]:
    name, equals, value = _parse_text(text).partition("=")
    if not (name and equals):
        raise InvalidRequest(f"{text!r:.60} is not a property. Write NAME=VALUE.")
    return name, value


def name_of(kind: str) -> Parsed:
    """Return the kind of value for the name of a topic, a group or the like."""
    return checked(kind.split()[-1], str, partial(check_name, kind))


ADDRESS = Parsed("host:port", parse_address)
ADDRESSES = Parsed("host:port,...", parse_addresses)
SERVERS = Parsed("host:port,...", lambda text: tuple(map(str, parse_servers(text))))
DURATION = Parsed("duration", parse_seconds)
GROUP = name_of("group")
MEMBER = name_of("broadcast member")
SIZE = Parsed("size", parse_size_bytes)
START = Parsed("start", _parse_start)
TEXT = Parsed("text", _parse_text)
TIME = Parsed("time", parse_time)
TOPIC = name_of("topic")

group_argument = click.argument("name", metavar="GROUP", type=GROUP)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
folder_option = click.option(
    "--dir",
    "path",
    type=click.Path(file_okay=False, path_type=Path),
    default="access",
    envvar="MQCLUSTER_ACCESS_DIR",
    show_default=True,
    show_envvar=True,
    help="The folder with the cluster's certificates and users.",
)


def setting(name: str, *names: str, **attributes: Any) -> Callable[[F], F]:
    """An option that its MQCLUSTER_* variable can also set."""
    variable = "MQCLUSTER_" + name.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return click.option(name, *names, envvar=variable, show_envvar=True, show_default=True, **attributes)


def label_options(callback: F) -> F:
    tag = click.option("--tag", type=TEXT, help="The tag, which consumers can filter by.")
    keys = click.option("--key", "keys", type=TEXT, multiple=True, help="A key for look-up. May be repeated.")
    pair = Parsed("name=value", _parse_property)
    properties = click.option("--property", "properties", type=pair, multiple=True, help="May be repeated.")
    return tag(keys(properties(callback)))


def attribute_options(callback: F) -> F:
    shard_key = click.option("--shard-key", type=TEXT, help="Messages with one shard key stay in order.")
    return label_options(shard_key(callback))


def filter_options(callback: F) -> F:
    tags = click.option("--tags", type=TEXT, help="Only messages with one of these tags, such as 'paid || refunded'.")
    where = click.option(
        "--where", type=TEXT, metavar="SQL", help="Only those that meet this condition on properties and TAGS."
    )
    return tags(where(callback))


def check_one_filter(tags: str | None, where: str | None) -> None:
    if tags is not None and where is not None:
        raise click.UsageError("--tags and --where were given together. Give one; a condition can test TAGS too.")


def examples(*lines: str) -> str:
    """Return an epilog that click does not rewrap."""
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)
