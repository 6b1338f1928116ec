"""Tokens, which make an operator's request take effect once, however often a failover makes the client repeat it.

The client gives each such request a random token. The entry that carries the request out also stores its result under
that token, and a repeat only gets that result.
"""

from typing import Any, NamedTuple, TypeVar

from mqcluster.protocol.schema import from_plain, tag_of, to_plain
from mqcluster.scheduler.state.applying import Command
from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.scheduler.state.format_constants import REQUEST_TOKEN_MEMORY_MS
from mqcluster.storage.state import Store

_TABLE = b"R"

Result = TypeVar("Result")


class Remembered(NamedTuple):
    """The result of a request that has taken effect."""

    result: Any  # as plain values
    until_ms: int


class Tokens:
    """The replicated table of the tokens that have been used within the last hour."""

    def __init__(self, store: Store, expiry: Expiry) -> None:
        self._rows = store.table(_TABLE, Remembered)
        self._expiry = expiry
        expiry.register(_TABLE, self._forget)

    def is_used(self, kind: type[Command[Any]], token: str) -> bool:
        return self._rows.get(_key(kind, token)) is not None

    def result(self, kind: type[Command[Result]], token: str) -> Result:
        """Return the result that was stored under a token that is used."""
        return from_plain(self._rows[_key(kind, token)].result, kind.result_type())

    def steps(self, kind: type[Command[Result]], token: str) -> dict[int, Result]:
        """Return the results of those of a request's steps that have taken effect, by their marks in `step_token`."""
        prefix = _key(kind, f"{token} ")
        return {
            int(mark): from_plain(row.result, kind.result_type())
            for key, row in self._rows.scan(prefix + b"0", prefix + b":")  # which follows "9"
            if (mark := key.removeprefix(prefix)).isdigit()
        }

    def remember(self, kind: type[Command[Result]], token: str, result: Result, now_ms: int) -> None:
        until_ms = now_ms + REQUEST_TOKEN_MEMORY_MS
        if not self.is_used(kind, token):
            self._expiry.add(_TABLE, _key(kind, token), until_ms)
        self._rows.put(_key(kind, token), Remembered(to_plain(result), until_ms))

    def _forget(self, key: bytes, now_ms: int) -> int | None:
        until_ms = self._rows[key].until_ms
        if until_ms >= now_ms:
            return until_ms
        self._rows.delete(key)
        return None


def step_token(token: str, mark: int) -> str:
    """Return the token for one step of a request. The mark says how far the request has come with that step."""
    return f"{token} {mark}"


def _key(kind: type[Command[Any]], token: str) -> bytes:
    """With the kind of command in the key, a result always has the shape that its reader expects."""
    return bytes([tag_of(kind)]) + token.encode()
