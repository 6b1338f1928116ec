"""Deduplication keys: for each topic and key, the receipt of the send that used it first."""

import struct
from typing import Any

from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.storage.state import Store

_TABLE = b"k"
_TOPIC = struct.Struct(">I")


class DedupKeys:
    def __init__(self, store: Store, expiry: Expiry) -> None:
        self._keys = store.table(_TABLE)
        self._expiry = expiry
        expiry.register(_TABLE, self._forget)

    def find(self, topic_id: int, key: str, now_ms: int) -> Any:
        row = self._keys.get(_TOPIC.pack(topic_id) + key.encode())
        return row[1] if row is not None and row[0] >= now_ms else None

    def remember(self, topic_id: int, key: str, outcome: Any, until_ms: int) -> None:
        row_key = _TOPIC.pack(topic_id) + key.encode()
        if self._keys.get(row_key) is None:
            self._expiry.add(_TABLE, row_key, until_ms)
        self._keys.put(row_key, (until_ms, outcome))

    def _forget(self, key: bytes, now_ms: int) -> int | None:
        until_ms: int = self._keys.get(key)[0]
        if until_ms >= now_ms:
            return until_ms
        self._keys.delete(key)
        return None
