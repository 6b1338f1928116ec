"""Deduplication keys: for each topic and key, the receipt of the send that used it first.

The leader puts its `dedup_window` setting in each command, and `sends.py` turns that into a key's deadline.
Keys are in the `key_journal`. Those of data format 1, and the tokens of RocketMQ's send-backs, have a row each.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

from mqcluster.cluster.state.key_journal import FirstSend, KeyJournal
from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.storage.state import Store

_TABLE = b"k"
_TOPIC = struct.Struct(">I")
_FIRST_TOPIC_ID = 1


class UsedKey(NamedTuple):
    """A key that is remembered in a row of its own."""

    until_ms: int
    first: FirstSend | bool  # True for a send-back's token, which has no receipt


class DedupKeys:
    """The keys that are in use, by topic."""

    def __init__(self, store: Store, expiry: Expiry) -> None:
        self.journal = KeyJournal(store, expiry)
        self._rows = store.table(_TABLE, UsedKey)
        self._topics_have_rows: bool | None = None  # None until it is looked up
        self._expiry = expiry
        expiry.register(_TABLE, self._forget)

    def find(self, topic_id: int, keys: Sequence[str], hashes: Sequence[bytes], now_ms: int) -> dict[int, FirstSend]:
        """Return the first send of each key that is in use, by its index."""
        found = self.journal.find(hashes, now_ms)
        if self._topics_have_rows is None:
            self._topics_have_rows = self._rows.first(_TOPIC.pack(_FIRST_TOPIC_ID)) is not None
        if self._topics_have_rows:
            for index, key in enumerate(keys):
                if isinstance(first := self.find_row(topic_id, key, now_ms), FirstSend):
                    found.setdefault(index, first)
        return found

    def find_row(self, topic_id: int, key: str, now_ms: int) -> FirstSend | bool:
        """Return False for a key that has no row, or whose time is up."""
        used = self._rows.get(_row_key(topic_id, key))
        return used.first if used is not None and used.until_ms >= now_ms else False

    def remember_in_row(self, topic_id: int, key: str, first: FirstSend | bool, until_ms: int) -> None:
        row_key = _row_key(topic_id, key)
        if self._rows.get(row_key) is None:
            self._expiry.add(_TABLE, row_key, until_ms)
        self._rows.put(row_key, UsedKey(until_ms, first))
        if topic_id >= _FIRST_TOPIC_ID:
            self._topics_have_rows = True

    def _forget(self, key: bytes, now_ms: int) -> int | None:
        until_ms = self._rows[key].until_ms
        if until_ms >= now_ms:
            return until_ms
        self._rows.delete(key)
        if self._topics_have_rows:
            self._topics_have_rows = None
        return None


def _row_key(topic_id: int, key: str) -> bytes:
    return _TOPIC.pack(topic_id) + key.encode()
