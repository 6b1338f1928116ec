"""Stamps, which say when each setting that the broker groups of a cluster share was last changed.

Of two values, the one with the greater stamp is in force. A stamp is the group's time in ms, and always grows. A value
that no operator has changed has the stamp 0, and so has every value that 0.1.0 stored.
"""

from typing import NamedTuple

from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.storage.state import Store

_TABLE = b"V"
_LEVELS_KEY = b"l"
# For this long, a deleted consumer group is not copied back from a broker group that still has it.
_DELETION_MEMORY_MS = 30 * 86_400_000


class GroupStamps(NamedTuple):
    """When a consumer group's retry settings were changed, and when a group of its name was last deleted."""

    max_retries: int = 0
    retry_delays: int = 0
    deleted: int = 0


class FeedStamps(NamedTuple):
    """When a feed's filter was changed, and when and where it was started or reset."""

    filter: int = 0
    started: int = 0
    start_ms: int = 0  # it is owed the messages that were stored from this time on


def next_stamp(before: int, now_ms: int) -> int:
    return max(before + 1, now_ms)


class Stamps:
    """The replicated table of stamps."""

    def __init__(self, store: Store, expiry: Expiry) -> None:
        self._rows = store.table(_TABLE)
        self._expiry = expiry
        expiry.register(_TABLE, self._forget_deletion)

    @property
    def of_levels(self) -> int:
        return self._rows.get(_LEVELS_KEY) or 0

    def set_levels(self, stamp: int) -> None:
        self._rows.put(_LEVELS_KEY, stamp)

    def of_group(self, group: str) -> GroupStamps:
        return GroupStamps(*self._rows.get(_group_key(group)) or ())

    def set_group(self, group: str, stamps: GroupStamps) -> None:
        self._rows.put(_group_key(group), tuple(stamps))

    def delete_group(self, group: str, now_ms: int) -> None:
        deleted = next_stamp(max(self.of_group(group)), now_ms)
        self.set_group(group, GroupStamps(deleted=deleted))
        self._expiry.add(_TABLE, _group_key(group), deleted + _DELETION_MEMORY_MS + 1)

    def of_feed(self, feed_id: int) -> FeedStamps:
        return FeedStamps(*self._rows.get(_feed_key(feed_id)) or ())

    def set_feed(self, feed_id: int, stamps: FeedStamps) -> None:
        self._rows.put(_feed_key(feed_id), tuple(stamps))

    def delete_feed(self, feed_id: int) -> None:
        self._rows.delete(_feed_key(feed_id))

    def _forget_deletion(self, key: bytes, now_ms: int) -> None:
        """A later deletion has its own row in the expiry."""
        stamps = GroupStamps(*self._rows.get(key) or ())
        if stamps.deleted + _DELETION_MEMORY_MS < now_ms:
            rest = stamps._replace(deleted=0)
            self._rows.put(key, tuple(rest) if any(rest) else None)


def _group_key(group: str) -> bytes:
    return b"g" + group.encode()


def _feed_key(feed_id: int) -> bytes:
    return b"f" + feed_id.to_bytes(4)
