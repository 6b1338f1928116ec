"""Forgets rows when their time is up, the same way on every replica, so that no table grows for ever."""

import struct
from collections.abc import Callable
from itertools import islice

import trio

from mqcluster.replication.commands import Command, Context
from mqcluster.replication.node import Node
from mqcluster.storage.state import Store

# Given a key and the time, forgets its row or returns when to ask again.
Forget = Callable[[bytes, int], int | None]

_KEY = struct.Struct(">Qc")  # when, which table; then the row's key
_ROWS_PER_SWEEP = 500
_PERIOD_S = 1.0


class Expiry:
    def __init__(self, store: Store) -> None:
        self.paused = False
        self._rows = store.table(b"x")
        self._forgetters: dict[bytes, Forget] = {}

    def register(self, table: bytes, forget: Forget) -> None:
        self._forgetters[table] = forget

    def add(self, table: bytes, key: bytes, at_ms: int) -> None:
        self._rows.put(_KEY.pack(at_ms, table) + key, True)

    def is_due(self, now_ms: int) -> bool:
        return self._rows.first(b"", _KEY.pack(now_ms, b"\0")) is not None

    def sweep(self, context: Context) -> None:
        now_ms = context.earliest_ms
        due = [key for key, _ in islice(self._rows.scan(b"", _KEY.pack(now_ms, b"\0")), _ROWS_PER_SWEEP)]
        if due:
            self._rows.clear(b"", due[-1] + b"\0")
        for row in due:
            table, key = _KEY.unpack_from(row)[1], row[_KEY.size :]
            if (again_ms := self._forgetters[table](key, now_ms)) is not None:
                self.add(table, key, again_ms)


async def expire_rows(node: Node, expiry: Expiry) -> None:
    """The leader's duty."""
    while True:
        await trio.sleep(_PERIOD_S)
        while not expiry.paused and expiry.is_due(node.earliest_ms()):
            await node.execute((Command.EXPIRE,))
