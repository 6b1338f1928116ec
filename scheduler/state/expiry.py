"""Forgets rows when their time is up, the same way on every replica, so that no table grows for ever."""

import struct
from collections.abc import Callable
from itertools import islice

from mqcluster.scheduler.state.applying import applies
from mqcluster.scheduler.state.commands import Expire
from mqcluster.storage.command_framing import Context
from mqcluster.storage.state import Store

# Given a key and the time, forgets its row or returns when to ask again.
Forget = Callable[[bytes, int], int | None]

_KEY = struct.Struct(">Qc")  # when, which table; then the row's key


class Expiry:
    """The rows of other tables that are to be forgotten, in order of time."""

    def __init__(self, store: Store) -> None:
        self._rows = store.table(b"x", bool)
        self._forgetters: dict[bytes, Forget] = {}
        self._long_tables: set[bytes] = set()

    def register(self, table: bytes, forget: Forget, *, is_long: bool = False) -> None:
        """A long row stands for a step of a deletion, which changes many others."""
        self._forgetters[table] = forget
        if is_long:
            self._long_tables.add(table)

    def add(self, table: bytes, key: bytes, at_ms: int) -> None:
        self._rows.put(_KEY.pack(at_ms, table) + key, True)

    def is_due(self, now_ms: int) -> bool:
        return self._rows.first(b"", _KEY.pack(now_ms, b"\0")) is not None

    @applies
    def sweep(self, context: Context, command: Expire) -> None:
        now_ms = context.earliest_ms
        due = [key for key, _ in islice(self._rows.scan(b"", _KEY.pack(now_ms, b"\0")), command.max_rows)]
        if command.one_long_row:
            long_rows = (count for count, row in enumerate(due, 1) if _KEY.unpack_from(row)[1] in self._long_tables)
            due = due[: next(long_rows, None)]
        if due:
            self._rows.clear(b"", due[-1] + b"\0")
        for row in due:
            table = _KEY.unpack_from(row)[1]
            key = row[_KEY.size :]
            if (again_ms := self._forgetters[table](key, now_ms)) is not None:
                self.add(table, key, again_ms)
