"""Tokens, which make an operator's request take effect once, however often a failover makes the client repeat it.

The client gives each such request a random token. The entry that carries the request out also stores its result under
that token, and a repeat only gets that result.
"""

from typing import Any, NamedTuple

from mqcluster.protocol.limits import check_key
from mqcluster.replication.commands import Command
from mqcluster.replication.node import Node
from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.storage.state import Store

_TABLE = b"R"
_MEMORY_MS = 3_600_000


class Remembered(NamedTuple):
    """The result of a request that has taken effect."""

    result: Any
    until_ms: int


class Tokens:
    """The replicated table of the tokens that have been used within the last hour."""

    def __init__(self, store: Store, expiry: Expiry) -> None:
        self._rows = store.table(_TABLE)
        self._expiry = expiry
        expiry.register(_TABLE, self._forget)

    def find(self, kind: int, token: str) -> Remembered | None:
        row = self._rows.get(_key(kind, token))
        return None if row is None else Remembered(*row)

    def remember(self, kind: int, token: str, result: Any, now_ms: int) -> None:
        until_ms = now_ms + _MEMORY_MS
        if self.find(kind, token) is None:
            self._expiry.add(_TABLE, _key(kind, token), until_ms)
        self._rows.put(_key(kind, token), (result, until_ms))

    def _forget(self, key: bytes, now_ms: int) -> int | None:
        until_ms = Remembered(*self._rows.get(key)).until_ms
        if until_ms >= now_ms:
            return until_ms
        self._rows.delete(key)
        return None


def _key(kind: int, token: str) -> bytes:
    """With the kind of command in the key, a result always has the shape that its reader expects."""
    return bytes([kind]) + token.encode()


async def execute_once(node: Node, token: str, command: tuple[Any, ...]) -> Any:
    """Replicate a command and return its result, or the result that it had when this token was first used."""
    check_key("a request's token", token)
    return await node.execute((Command.ONCE, token, command))
