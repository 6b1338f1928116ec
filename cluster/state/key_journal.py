"""The hashes of the deduplication keys in the order of their use, with their receipts, in pages that expire whole."""

import hashlib
import struct
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from mqcluster.cluster.state.key_index import PAGE_NUMBER_BYTES, KeyIndex
from mqcluster.protocol.util.ranges import contains, union
from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.scheduler.state.format_constants import DEDUP_BUCKETS, DEDUP_PAGE_KEYS, DEDUP_PAGE_RUNS
from mqcluster.storage.canonical import unchanged
from mqcluster.storage.rows import RowCodec, build_row
from mqcluster.storage.state import Store

_EXPIRING = b"D"
_HASH_BYTES = 16
_HASH = struct.Struct(f"{_HASH_BYTES}s")
_CACHED_PAGES = 256
_CACHED_BUCKETS = 8


class FirstSend(NamedTuple):
    """Where the first batch with a key went."""

    first_id: int
    messages: int
    queue: int
    offset: int | None
    received_ms: int | None
    first_due_ms: int | None

    def later(self, count: int) -> "FirstSend":
        """Return the receipt of the message that is so many after this one, in a batch with one due time or none."""
        if not count:
            return self
        offset = None if self.offset is None else self.offset + count
        return build_row(FirstSend, (self.first_id + count, 1, self.queue, offset, self.received_ms, self.first_due_ms))


class KeyRun(NamedTuple):
    """The key of a whole batch, or the keys of messages that follow each other in one."""

    hashes: bytes  # 16 bytes for each key
    until_ms: int
    first: FirstSend  # of the first key


class JournalHead(NamedTuple):
    """How far the journal has come. It starts again at page 0 once every page has expired."""

    open_page: int
    expired_pages: tuple[int, ...]  # the bounds of ranges


KeyPage = tuple[KeyRun, ...]
_START = JournalHead(0, ())


def hash_keys(topic_id: int, keys: Iterable[str]) -> list[bytes]:
    topic = topic_id.to_bytes(4)
    blake2s = hashlib.blake2s
    return [blake2s(topic + key.encode()).digest()[:_HASH_BYTES] for key in keys]


def _read_page(plain: Any) -> KeyPage:
    return tuple([KeyRun(hashes, until_ms, FirstSend(*first)) for hashes, until_ms, first, *_ in plain])


def _write_page(page: KeyPage) -> Any:
    return tuple([(hashes, until_ms, tuple(first)) for hashes, until_ms, first in page])


class KeyJournal:
    """Remembers hashes, and finds them. Its memory is bounded, however many there are."""

    def __init__(self, store: Store, expiry: Expiry) -> None:
        self._heads = store.table(b"Dh", JournalHead)
        self._pages = store.table(b"Dp", KeyPage, _CACHED_PAGES, RowCodec(_read_page, _write_page, unchanged))
        self._buckets = store.table(b"Db", bytes, _CACHED_BUCKETS)
        self._expiry = expiry
        expiry.register(_EXPIRING, self._forget)

    @property
    def _head(self) -> JournalHead:
        return self._heads.get(b"") or _START

    def warm_up(self) -> None:
        """Do now what the first key would have to wait for. That takes up to a second or two."""
        _ = self._index

    @cached_property
    def _index(self) -> KeyIndex:
        index = KeyIndex(self._buckets)
        open_page = self._head.open_page
        for key, page in self._pages.scan(max(0, open_page - DEDUP_BUCKETS).to_bytes(PAGE_NUMBER_BYTES)):
            hashes = [hashed for (hashed,) in _HASH.iter_unpack(b"".join([run.hashes for run in page]))]
            index.add_again(int.from_bytes(key), hashes, open_page)
        return index

    def find(self, hashes: Sequence[bytes], now_ms: int) -> dict[int, FirstSend]:
        """Return the first send of each hash that is in use, by its index."""
        found = {}
        for index in self._index.suspects(hashes):
            if (first := self._find(hashes[index], now_ms)) is not None:
                found[index] = first
        return found

    def _find(self, hashed: bytes, now_ms: int) -> FirstSend | None:
        """The latest use of a key decides."""
        for number in self._index.pages(hashed):
            if not contains(self._head.expired_pages, number):
                for run in reversed(self._pages[number.to_bytes(PAGE_NUMBER_BYTES)]):
                    if (place := run.hashes.find(hashed)) >= 0 and place % _HASH_BYTES == 0:
                        return run.first.later(place // _HASH_BYTES) if run.until_ms >= now_ms else None
        return None

    def remember(self, hashes: Sequence[bytes], first: FirstSend, until_ms: int) -> None:
        """Remember the key of a batch, or else a key for each of its messages. `first` is that of the first key."""
        index = self._index  # before a page changes, since it is made from them
        start = 0
        while start < len(hashes):
            number = self._head.open_page
            key = number.to_bytes(PAGE_NUMBER_BYTES)
            page = self._pages.get(key) or ()
            if not page:
                self._expiry.add(_EXPIRING, key, until_ms)
            room = DEDUP_PAGE_KEYS - sum([len(run.hashes) for run in page]) // _HASH_BYTES
            some = hashes[start : start + room]
            page = (*page, build_row(KeyRun, (b"".join(some), until_ms, first.later(start))))
            self._pages.put(key, page)
            index.add(number, some)
            if len(some) == room or len(page) == DEDUP_PAGE_RUNS:
                self._end_page()
            start += len(some)

    def _end_page(self) -> None:
        open_page, expired_pages = self._head
        self._index.end_page(open_page, expired_pages)
        self._heads.put(b"", JournalHead(open_page + 1, expired_pages))

    def _forget(self, key: bytes, now_ms: int) -> int | None:
        until_ms = max(run.until_ms for run in self._pages[key])
        if until_ms >= now_ms:
            return until_ms
        self._pages.delete(key)
        number = int.from_bytes(key)
        open_page, expired_pages = self._head
        self._heads.put(b"", JournalHead(open_page, union(expired_pages, (number, number + 1))))
        if number == open_page:
            self._end_page()
        open_page, expired_pages = self._head
        if expired_pages == (0, open_page) and self._pages.get(open_page.to_bytes(PAGE_NUMBER_BYTES)) is None:
            self._heads.delete(b"")
            self._index.clear()
        return None
