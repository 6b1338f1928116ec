"""Users, their rights on patterns of topics, their quotas, and the file that lists them."""

import fnmatch
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import tomli_w

from mqcluster.cluster.auth.quota import Quota, parse_quota
from mqcluster.protocol.auth.credentials import MAX_SECRETS
from mqcluster.protocol.auth.private_files import check_secret, read_toml
from mqcluster.protocol.auth.rights import EVERY_TOPIC, GRANTABLE_RIGHTS, Right
from mqcluster.protocol.errors import AccessDenied, InvalidRequest
from mqcluster.protocol.limits import check_name

_USER_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,63}")


@dataclass(frozen=True)
class User:
    """A name, the secrets that prove it, and the patterns of topics on which it has each right."""

    name: str
    secrets: tuple[bytes, ...] = field(default=(), repr=False)  # the newest first; all are valid
    produce: tuple[str, ...] = ()
    consume: tuple[str, ...] = ()
    admin: tuple[str, ...] = ()
    peer: bool = False  # it is another server of the cluster
    quota: Quota | None = None

    def may(self, right: Right, topic: str) -> bool:
        return self._matchers[right](topic) is not None

    def patterns(self, right: Right) -> tuple[str, ...]:
        """Return the patterns on which the user has a right, in itself or as an admin."""
        produce = self.produce if right in (Right.PRODUCE, Right.ANY) else ()
        consume = self.consume if right in (Right.CONSUME, Right.ANY) else ()
        return self.admin + produce + consume

    def prefixes(self, right: Right) -> list[str]:
        """Return the starts of names on all of whose topics the user has a right."""
        return [pattern[:-1] for pattern in self.patterns(right) if pattern.find("*") == len(pattern) - 1]

    def refusal(self, right: Right, where: str) -> AccessDenied:
        """Return the error for a right that the user lacks. `where` names the topics, as in "topic 'orders'"."""
        if right == Right.ANY:
            lacks = "has no right"
            option = f"{Right.PRODUCE} PATTERN, or --{Right.CONSUME}"
        else:
            lacks = f"lacks the {right} right"
            option = right
        return AccessDenied(
            f"user {self.name!r} {lacks} on {where}. An operator can grant it with: "
            f"mqcluster user grant {self.name} --{option} PATTERN"
        )

    @cached_property
    def _matchers(self) -> dict[Right, Callable[[str], object]]:
        return {right: _compile_patterns(self.patterns(right)).match for right in (*GRANTABLE_RIGHTS, Right.ANY)}


def _compile_patterns(patterns: tuple[str, ...]) -> re.Pattern[str]:
    if not patterns:
        return re.compile("(?!)")  # matches nothing
    return re.compile("|".join(map(fnmatch.translate, patterns)))


# No user of the file can have these names.
PEER = User("(peer)", admin=(EVERY_TOPIC,), peer=True)
ANONYMOUS = User("(anonymous)", produce=(EVERY_TOPIC,), consume=(EVERY_TOPIC,))


def check_user_name(name: str) -> str:
    if not _USER_NAME.fullmatch(name):
        raise InvalidRequest(
            f"{name!r:.80} is not a valid user name. Use a letter or digit, then up to 63 of A-Z a-z 0-9 . _ @ -"
        )
    return name


def check_pattern(pattern: str) -> str:
    try:
        check_name("topic", pattern.replace("*", "x"))
    except InvalidRequest:
        raise InvalidRequest(
            f"{pattern!r:.140} is not a pattern. Write a topic's name, with * for any characters."
        ) from None
    return pattern


def read_users(path: Path) -> dict[str, User]:
    try:
        return {name: _parse_user(check_user_name(name), table, path) for name, table in read_toml(path).items()}
    except InvalidRequest as error:
        raise AccessDenied(f"{path}: {error}") from None


def _parse_user(name: str, table: object, path: Path) -> User:
    if not isinstance(table, dict):
        raise InvalidRequest(f"{name!r} is outside any user's table. Put it below a line such as [alice].")
    lists = {key.lower(): value for key, value in table.items()}
    try:
        quota = parse_quota(lists.pop("quota", {}))
    except InvalidRequest as error:
        raise InvalidRequest(f"the quota of user {name!r} is wrong: {error}") from None
    for key, value in lists.items():
        if key not in ("secrets", *GRANTABLE_RIGHTS):
            raise InvalidRequest(
                f"user {name!r} has the unknown key {key!r:.20}. Use secrets, {', '.join(GRANTABLE_RIGHTS)}, quota."
            )
        if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
            raise InvalidRequest(f"{key} of user {name!r} is not a list of strings. Write it in [ ].")
    given_secrets = lists.get("secrets") or [""]  # having none is refused as an empty one is
    secrets = tuple(check_secret(secret, f"user {name!r} in {path}") for secret in given_secrets)
    if len(secrets) > MAX_SECRETS:
        raise InvalidRequest(f"user {name!r} has more than {MAX_SECRETS} secrets. Remove the oldest.")
    patterns = {right: tuple(map(check_pattern, lists.get(right, ()))) for right in GRANTABLE_RIGHTS}
    return User(
        name,
        secrets,
        produce=patterns[Right.PRODUCE],
        consume=patterns[Right.CONSUME],
        admin=patterns[Right.ADMIN],
        quota=quota,
    )


def format_users(users: Iterable[User]) -> str:
    """Return the text of the users file. It has a comment even with no users, since servers ignore an empty file."""
    tables: dict[str, dict[str, object]] = {}
    for user in users:
        secrets = tuple(secret.decode() for secret in user.secrets)
        lists = {"secrets": secrets, Right.PRODUCE: user.produce, Right.CONSUME: user.consume, Right.ADMIN: user.admin}
        tables[user.name] = {key: values for key, values in lists.items() if values}
        if user.quota is not None:
            tables[user.name]["quota"] = user.quota.limits()
    return "# Users, with their secrets, rights and quotas. `mqcluster user` rewrites this file.\n\n" + tomli_w.dumps(
        tables
    )
