"""Deduplication keys: for each topic and key, the receipt of the send that used it first.

The leader puts its `dedup_window` setting in each command, and `sends.py` turns that into a key's deadline.
"""

import hashlib
import struct
from typing import NamedTuple

from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.scheduler.state.format_constants import LONGEST_PLAIN_DEDUP_KEY
from mqcluster.storage.state import Store

_TABLE = b"k"
_TOPIC = struct.Struct(">I")


class FirstSend(NamedTuple):
    """Where the first batch with a key went."""

    first_id: int
    messages: int
    queue: int
    offset: int | None
    received_ms: int | None
    first_due_ms: int | None


class UsedKey(NamedTuple):
    """A key that is remembered."""

    until_ms: int
    first: FirstSend | bool  # True for a send-back's token, which has no receipt


class DedupKeys:
    """The table of keys, by topic."""

    def __init__(self, store: Store, expiry: Expiry) -> None:
        self._keys = store.table(_TABLE, UsedKey)
        self._expiry = expiry
        expiry.register(_TABLE, self._forget)

    def find(self, topic_id: int, key: str, now_ms: int) -> FirstSend | bool:
        """Return False for a key that is not in use."""
        used = self._keys.get(_hashed_row_key(topic_id, key)) if len(key) > LONGEST_PLAIN_DEDUP_KEY else None
        used = used or self._keys.get(_row_key(topic_id, key))
        return used.first if used is not None and used.until_ms >= now_ms else False

    def remember(
        self, topic_id: int, key: str, first: FirstSend | bool, until_ms: int, *, hash_if_long: bool = False
    ) -> None:
        """Two rows have the key in theirs. With long ones, checkpoints could not keep up with a producer."""
        is_hashed = hash_if_long and len(key) > LONGEST_PLAIN_DEDUP_KEY
        row_key = _hashed_row_key(topic_id, key) if is_hashed else _row_key(topic_id, key)
        if self._keys.get(row_key) is None:
            self._expiry.add(_TABLE, row_key, until_ms)
        self._keys.put(row_key, UsedKey(until_ms, first))

    def _forget(self, key: bytes, now_ms: int) -> int | None:
        until_ms = self._keys[key].until_ms
        if until_ms >= now_ms:
            return until_ms
        self._keys.delete(key)
        return None


def _row_key(topic_id: int, key: str) -> bytes:
    return _TOPIC.pack(topic_id) + key.encode()


def _hashed_row_key(topic_id: int, key: str) -> bytes:
    """UTF-8 never has the byte ff, so no key's own text can be taken for this."""
    return _TOPIC.pack(topic_id) + b"\xff" + hashlib.sha256(key.encode()).digest()
