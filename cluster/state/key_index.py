"""Which pages of the journal of deduplication keys may hold a key's hash.

It is a hash table in the state, with a row for each bucket. Changing a random row for each key would cost kilobytes of
writing. So new entries wait in memory, and the buckets take turns: one is written whenever a page of the journal ends.
The entries that wait are those of the latest pages, from which a broker that starts makes them again.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence

from mqcluster.protocol.limits import MIB
from mqcluster.protocol.util.ranges import Bounds, missing
from mqcluster.scheduler.state.format_constants import DEDUP_BUCKETS
from mqcluster.storage.state import Table

PAGE_NUMBER_BYTES = 5
# A hash's first two bytes pick its bucket. An entry is a page's number and then the next three, the fingerprint.
_FINGERPRINT = slice(2, 5)
_ENTRY_BYTES = 8
# A bucket's filter has the last two bytes of each entry. It spares nearly every new key a read of the row.
_SHORT_FINGERPRINT = slice(3, 5)
# That is 25 million keys. With more, some buckets have no filter, and their rows are read for each key.
_FILTERS_BYTES = 48 * MIB


class KeyIndex:
    """The buckets. It may name a page too many, but never one too few."""

    def __init__(self, rows: Table[bytes]) -> None:
        self._rows = rows
        self._empty_memory()

    def _empty_memory(self) -> None:
        self._waiting = [b""] * DEDUP_BUCKETS  # each bucket's entries that are not in its row yet
        self._filters: list[bytes | None] = [None] * DEDUP_BUCKETS
        self._filters_bytes = 0

    def add(self, page: int, hashes: Iterable[bytes]) -> None:
        number = page.to_bytes(PAGE_NUMBER_BYTES)
        waiting = self._waiting
        for hashed in hashes:
            waiting[(hashed[0] << 8 | hashed[1]) % DEDUP_BUCKETS] += number + hashed[_FINGERPRINT]

    def add_again(self, page: int, hashes: Iterable[bytes], open_page: int) -> None:
        """Add those of an earlier page's hashes whose buckets have not had their turn since."""
        turns = open_page - page
        self.add(page, [hashed for hashed in hashes if ((hashed[0] << 8 | hashed[1]) - page) % DEDUP_BUCKETS >= turns])

    def suspects(self, hashes: Sequence[bytes]) -> list[int]:
        """Return the indexes of the hashes that memory does not rule out. It runs for each key, so it calls nothing."""
        waiting = self._waiting
        filters = self._filters
        indexes = []
        for index, hashed in enumerate(hashes):
            bucket = (hashed[0] << 8 | hashed[1]) % DEDUP_BUCKETS
            short = hashed[_SHORT_FINGERPRINT]
            written = filters[bucket]
            if written is None or written.find(short) >= 0 or waiting[bucket].find(short) >= 0:
                indexes.append(index)
        return indexes

    def pages(self, hashed: bytes) -> Iterator[int]:
        """Yield the pages that may hold a hash, the newest first."""
        bucket = int.from_bytes(hashed[:2]) % DEDUP_BUCKETS
        yield from _pages_in(self._waiting[bucket], hashed[_FINGERPRINT])
        written = self._filters[bucket]
        if written is None or written.find(hashed[_SHORT_FINGERPRINT]) >= 0:
            entries = self._rows.get(bucket.to_bytes(2)) or b""
            if written is None:
                self._keep_filter(bucket, entries)
            yield from _pages_in(entries, hashed[_FINGERPRINT])

    def end_page(self, page: int, expired_pages: Bounds) -> None:
        """Write the bucket whose turn it is, without its entries for pages that have expired."""
        bucket = page % DEDUP_BUCKETS
        key = bucket.to_bytes(2)
        written = b"" if self._filters[bucket] == b"" else self._rows.get(key) or b""
        entries = written + self._waiting[bucket]
        if expired_pages:
            entries = b"".join([_of_pages(entries, pages) for pages in missing(expired_pages, 0, page + 1)])
        if entries:
            self._rows.put(key, entries)
        elif written:
            self._rows.delete(key)
        self._waiting[bucket] = b""
        self._keep_filter(bucket, entries)

    def clear(self) -> None:
        self._rows.clear(b"", DEDUP_BUCKETS.to_bytes(2))
        self._empty_memory()

    def _keep_filter(self, bucket: int, entries: bytes) -> None:
        self._filters_bytes -= len(self._filters[bucket] or b"")
        self._filters[bucket] = None
        if self._filters_bytes < _FILTERS_BYTES:
            kept = self._filters[bucket] = memoryview(entries).cast("H")[3::4].tobytes()
            self._filters_bytes += len(kept)


def _pages_in(entries: bytes, fingerprint: bytes) -> Iterator[int]:
    """`rfind` is far faster than a loop over the entries. A match that is not where a fingerprint lies is skipped."""
    end = len(entries)
    while (place := entries.rfind(fingerprint, 0, end)) >= 0:
        if place % _ENTRY_BYTES == PAGE_NUMBER_BYTES:
            yield int.from_bytes(entries[place - PAGE_NUMBER_BYTES : place])
        end = place + len(fingerprint) - 1


def _of_pages(entries: bytes, pages: range) -> bytes:
    """Return the entries for a range of pages. They lie together, since a bucket is in the order of the pages."""

    def page_at(start: int) -> int:
        return int.from_bytes(entries[start : start + PAGE_NUMBER_BYTES])

    starts = range(0, len(entries), _ENTRY_BYTES)
    first = bisect_left(starts, pages.start, key=page_at)
    last = bisect_left(starts, pages.stop, first, key=page_at)
    return entries[first * _ENTRY_BYTES : last * _ENTRY_BYTES]
