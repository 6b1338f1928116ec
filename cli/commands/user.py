"""`mqcluster user`: adding users, changing their rights and quotas, and rotating their secrets."""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import trio

from mqcluster.cli.io.terminal import format_size, say, show_json, show_table
from mqcluster.cli.options import F, Parsed, examples, folder_option, json_option, yes_option
from mqcluster.cli.runtime.running import ask
from mqcluster.cluster.auth.access_folder import new_secret, open_folder
from mqcluster.cluster.auth.quota import RATES, UNLIMITED, Quota, parse_limit, parse_quota
from mqcluster.cluster.auth.users import User, check_pattern, check_user_name
from mqcluster.protocol.auth.rights import GRANTABLE_RIGHTS, Right
from mqcluster.protocol.errors import Conflict, NotFound

Patterns = tuple[str, ...]

_name_argument = click.argument("name", type=Parsed("name", check_user_name))
_MEANINGS = {
    Right.PRODUCE: "Send to these topics.",
    Right.CONSUME: "Read these topics.",
    Right.ADMIN: "Both, and manage them and their groups; with '*', the brokers too.",
}
_LIMITS = {
    "send_rate": "Bytes a second that its clients may send, such as 10MiB. Past that they are slowed.",
    "read_rate": "Bytes a second that they may read.",
    "connections": "Clients that it may have at once.",
    "topics": "Topics that it may create.",
    "groups": "Consumer groups that it may create.",
}


def _quota_options(callback: F) -> F:
    """An option that is given has a number or `UNLIMITED`, and the others have None."""
    for name, meaning in reversed(_LIMITS.items()):
        limit = Parsed("size" if name in RATES else "number", partial(_read_limit, name))
        callback = click.option(f"--{name.replace('_', '-')}", type=limit, help=meaning)(callback)
    return callback


def _read_limit(name: str, text: str) -> int | str:
    limit = parse_limit(name, text)
    return UNLIMITED if limit is None else limit


def _take_limits(options: dict[str, Any]) -> dict[str, object]:
    """Remove the quota's options, and return those that were given."""
    return {name: limit for name in _LIMITS if (limit := options.pop(name)) is not None}


def _rights_options(callback: F) -> F:
    pattern = Parsed("pattern", check_pattern)
    for right, meaning in reversed(_MEANINGS.items()):
        callback = click.option(f"--{right}", type=pattern, multiple=True, help=f"{meaning} May be repeated.")(callback)
    return callback


@click.group(epilog=examples("mqcluster user add shop --produce 'orders.*'", "mqcluster user list"))
def user() -> None:
    """Manage users, and their rights on patterns of topics. In a pattern, * stands for any characters.

    These commands change only the files that `mqcluster access init` has made. Servers read their copy of the
    folder `server` again when it changes.
    """


@user.command(epilog=examples("mqcluster user add shop --produce 'orders.*' --consume prices"))
@_name_argument
@_rights_options
@_quota_options
@folder_option
def add(name: str, path: Path, **options: Any) -> None:
    """Add a user, and write the one file that its clients need."""
    quota = parse_quota(_take_limits(options))
    _require_a_right(options)
    with open_folder(path) as folder:
        # Some file systems would give names that differ only in case the same file.
        if taken := next((other for other in folder.users() if other.lower() == name.lower()), None):
            raise Conflict(f"user {taken!r} already exists. To add rights, run: mqcluster user grant {taken}")
        folder.save_user(User(name, (new_secret().encode(),), quota=quota, **options))
    say(f"{folder.copy_advice}\nClients connect as {name} with: --credentials {folder.file_of(name)}")


@user.command(epilog=examples("mqcluster user grant shop --consume 'stock.*'"))
@_name_argument
@_rights_options
@folder_option
def grant(name: str, path: Path, **rights: Patterns) -> None:
    """Give a user more rights."""
    _require_a_right(rights)
    with open_folder(path) as folder:
        before = folder.user(name)
        after: dict[str, Any] = {}
        for right, patterns in rights.items():
            after[right] = tuple(dict.fromkeys(getattr(before, right) + patterns))
        folder.save_user(replace(before, **after))
    say(folder.copy_advice)


@user.command(epilog=examples("mqcluster user revoke shop --consume 'stock.*'"))
@_name_argument
@_rights_options
@folder_option
def revoke(name: str, path: Path, **rights: Patterns) -> None:
    """Take rights away. Write each pattern as `user list` shows it."""
    _require_a_right(rights)
    with open_folder(path) as folder:
        before = folder.user(name)
        after: dict[str, Any] = {}
        for right, patterns in rights.items():
            held = getattr(before, right)
            if missing := [pattern for pattern in patterns if pattern not in held]:
                raise NotFound(
                    f"user {name!r} has no {right} pattern {missing[0]!r}, so nothing was changed. "
                    f"Its {right} patterns are: {' '.join(held) or 'none'}"
                )
            after[right] = tuple(pattern for pattern in held if pattern not in patterns)
        changed = replace(before, **after)
        folder.save_user(changed)
    for right, patterns in rights.items():
        for pattern in patterns:
            if changed.may(Right(right), pattern):
                say(f"Another pattern still lets {name} {right} {pattern}. See: mqcluster user list")
    say(folder.copy_advice)


@user.command(
    "quota",
    epilog=examples(
        "mqcluster user quota shop --send-rate 10MiB --topics 20", "mqcluster user quota shop --send-rate unlimited"
    ),
)
@_name_argument
@_quota_options
@folder_option
def set_quota(name: str, path: Path, **options: Any) -> None:
    """Limit what a user may use of each broker group. `unlimited` lifts a limit, and those not given stay."""
    if not (changes := _take_limits(options)):
        raise click.UsageError("no limit was given. Give one, such as --send-rate 10MiB, or see: mqcluster user list")
    with open_folder(path) as folder:
        before = folder.user(name)
        quota = parse_quota((before.quota or Quota()).limits() | changes)
        folder.save_user(replace(before, quota=quota))
    say(f"The quota of {name}: {_describe(quota) or UNLIMITED}.\n{folder.copy_advice}")


@user.command("list", epilog=examples("mqcluster user list"))
@json_option
@folder_option
def list_users(as_json: bool, path: Path) -> None:
    """List the users, their rights and their quotas."""
    with open_folder(path) as folder:
        users = sorted(folder.users().values(), key=lambda each: each.name)
    if as_json:
        show_json({"users": [_user_json(each) for each in users]})
    else:
        show_table(("USER", *map(str.upper, GRANTABLE_RIGHTS), "SECRETS", "QUOTA"), map(_user_row, users))


def _user_json(listed: User) -> dict[str, object]:
    rights = {right.value: getattr(listed, right) for right in GRANTABLE_RIGHTS}
    return {
        "name": listed.name,
        **rights,
        "rotating": len(listed.secrets) > 1,
        "quota": asdict(listed.quota or Quota()),
    }


def _user_row(listed: User) -> tuple[object, ...]:
    patterns = [" ".join(getattr(listed, right)) or None for right in GRANTABLE_RIGHTS]
    return listed.name, *patterns, len(listed.secrets), _describe(listed.quota) or None


def _describe(quota: Quota | None) -> str:
    return ", ".join(
        f"{name.removesuffix('_rate')} {format_size(limit)}/s" if name in RATES else f"{name} {limit:,}"
        for name, limit in (quota or Quota()).limits().items()
    )


@user.command(epilog=examples("mqcluster user rotate shop"))
@_name_argument
@folder_option
def rotate(name: str, path: Path) -> None:
    """Give a user a new secret. The old one counts too, until `user retire`."""
    with open_folder(path) as folder:
        before = folder.user(name)
        if len(before.secrets) > 1:
            raise Conflict(f"the last rotation is not over. End it with: mqcluster user retire {name}")
        folder.save_user(replace(before, secrets=(new_secret().encode(), *before.secrets)))
    say(f"{folder.copy_advice}\nAfter that, give its clients {folder.file_of(name)}.")
    say(f"When all have it, run: mqcluster user retire {name}")


@user.command(epilog=examples("mqcluster user retire shop"))
@_name_argument
@folder_option
def retire(name: str, path: Path) -> None:
    """End a rotation. Clients that have only the old secret are cut off."""
    with open_folder(path) as folder:
        before = folder.user(name)
        if len(before.secrets) == 1:
            raise Conflict(f"user {name!r} has no old secret. Make a new one with: mqcluster user rotate {name}")
        folder.save_user(replace(before, secrets=before.secrets[:1]))
    say(folder.copy_advice)


@user.command(epilog=examples("mqcluster user remove shop --yes"))
@_name_argument
@yes_option
@folder_option
def remove(name: str, yes: bool, path: Path) -> None:
    """Remove a user. Its clients are cut off."""
    with open_folder(path) as folder:
        folder.user(name)
        trio.run(lambda: ask(f"Remove user {name}, and cut off its clients?", yes=yes))
        folder.remove_user(name)
    say(folder.copy_advice)


def _require_a_right(rights: dict[str, Patterns]) -> None:
    if not any(rights.values()):
        raise click.UsageError("no right was given. Give --produce, --consume or --admin, such as --produce 'orders.*'")
