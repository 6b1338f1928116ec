"""Dead letters: for each subscription, the messages that have failed for the last time, by id."""

import struct
from collections.abc import Iterator
from itertools import starmap
from typing import NamedTuple

from mqcluster.storage.anchors import ADDRESS, Anchors
from mqcluster.storage.queues import Extent
from mqcluster.storage.state import Store

LETTERS = b"l"
_SUBSCRIPTION = struct.Struct(">I")
_KEY = struct.Struct(">IQ")  # subscription id, message id


class DeadLetter(NamedTuple):
    """A message that a subscription has given up on."""

    id: int
    extent: Extent  # of a batch of this one message
    columns_bytes: int
    queue: int
    died_ms: int
    error: str
    round: int = 0  # how many redrives had begun when it died
    rejected: bool = False  # by its consumer, whatever retries it had left


class _LetterRow(NamedTuple):
    """A `DeadLetter` as it is stored. Its key has the id."""

    address: int
    size_bytes: int
    crc: int
    record_address: int
    columns_bytes: int
    queue: int
    died_ms: int
    error: str
    round: int = 0
    rejected: bool = False


class DeadLetters:
    """The table of dead letters, and how many each subscription has."""

    def __init__(self, store: Store) -> None:
        self._letters = store.table(LETTERS, _LetterRow)
        self._anchors = Anchors(store)
        self._counts = store.table(b"L", int)
        self._round = store.cell(b"Lround", int, 0)

    def count(self, subscription_id: int) -> int:
        return self._counts.get(_SUBSCRIPTION.pack(subscription_id)) or 0

    def begin_round(self) -> int:
        """Return the number that the letters which die from now on will have."""
        self._round.set(self._round.get() + 1)
        return self._round.get()

    def starting_at(self, subscription_id: int, message_id: int) -> Iterator[DeadLetter]:
        return starmap(
            _letter, self._letters.scan(_KEY.pack(subscription_id, message_id), _SUBSCRIPTION.pack(subscription_id + 1))
        )

    def all_after(self, key: bytes) -> Iterator[tuple[bytes, DeadLetter]]:
        """Yield the letters of every subscription, with their keys."""
        return ((key, _letter(key, row)) for key, row in self._letters.scan(key + b"\0"))

    def find(self, subscription_id: int, message_id: int) -> DeadLetter | None:
        return self.owed(_KEY.pack(subscription_id, message_id))

    def was_stored_at(self, address: int) -> bool:
        """Tell whether the copy at an address is a dead letter, or once was. An anchor lasts as long as its copy."""
        anchor = self._anchors.rows.get(ADDRESS.pack(address))
        return anchor is not None and anchor.table == LETTERS

    def owed(self, key: bytes) -> DeadLetter | None:
        row = self._letters.get(key)
        return None if row is None else _letter(key, row)

    def relocate(self, key: bytes, extent: Extent) -> None:
        self._letters.put(
            key, self._letters[key]._replace(address=extent.address, record_address=extent.record_address)
        )

    def give_up(self, key: bytes, now_ms: int) -> None:
        self.remove(*_KEY.unpack(key))

    def add(self, subscription_id: int, letter: DeadLetter) -> None:
        self.remove(subscription_id, letter.id)
        row = _LetterRow(
            *letter.extent,
            letter.columns_bytes,
            letter.queue,
            letter.died_ms,
            letter.error,
            self._round.get(),
            letter.rejected,
        )
        self._letters.put(_KEY.pack(subscription_id, letter.id), row)
        self._anchors.add(letter.extent.address, LETTERS, _KEY.pack(subscription_id, letter.id))
        self._counts.put(_SUBSCRIPTION.pack(subscription_id), self.count(subscription_id) + 1)

    def remove(self, subscription_id: int, message_id: int) -> bool:
        key = _KEY.pack(subscription_id, message_id)
        if self._letters.get(key) is None:
            return False
        self._letters.delete(key)
        self._counts.put(_SUBSCRIPTION.pack(subscription_id), self.count(subscription_id) - 1)
        return True

    def purge(self, subscription_id: int) -> int:
        count = self.count(subscription_id)
        self._letters.clear(_SUBSCRIPTION.pack(subscription_id), _SUBSCRIPTION.pack(subscription_id + 1))
        self._counts.delete(_SUBSCRIPTION.pack(subscription_id))
        return count


def subscription_of_letter(key: bytes) -> int:
    return int(_KEY.unpack(key)[0])


def _letter(key: bytes, row: _LetterRow) -> DeadLetter:
    _, message_id = _KEY.unpack(key)
    extent = Extent(row.address, row.size_bytes, row.crc, row.record_address)
    return DeadLetter(message_id, extent, row.columns_bytes, row.queue, row.died_ms, row.error, row.round, row.rejected)
