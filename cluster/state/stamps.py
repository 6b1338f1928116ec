"""Stamps, which say when each setting that the broker groups of a cluster share was last changed.

Of two values, the one with the greater stamp is in force. A stamp is the group's time in ms, and always grows. A value
that no operator has changed has the stamp 0, and so has every value that 0.1.0 stored.
"""

from itertools import islice
from typing import NamedTuple

from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.scheduler.state.format_constants import DELETION_MEMORY_MS
from mqcluster.storage.state import Store

_TABLE = b"V"
_GROUPS = b"g"
_SUBSCRIPTIONS = b"f"
_DELETED_TOPICS = b"t"
_REMOVED_MEMBERS = b"m"


class GroupStamps(NamedTuple):
    """When a consumer group's retry settings were changed, and when a group of its name was last deleted.

    A deletion counts as a change of both settings to their defaults.
    """

    max_retries: int = 0
    retry_delays: int = 0
    deleted: int = 0


class SubscriptionStamps(NamedTuple):
    """When a subscription's filter was changed, and when and where it was started or reset."""

    filter: int = 0
    started: int = 0
    # It is owed the messages that were stored from this time on. None if its members chose their own offsets.
    start_ms: int | None = 0
    # Where each queue was started, if another broker group could not be asked then, and may know of an earlier start.
    provisional_offsets: tuple[int, ...] = ()


def next_stamp(before: int, now_ms: int) -> int:
    return max(before + 1, now_ms)


class Stamps:
    """The replicated table of stamps."""

    def __init__(self, store: Store, expiry: Expiry) -> None:
        self._groups = store.table(_TABLE + _GROUPS, GroupStamps)
        self._subscriptions = store.table(_TABLE + _SUBSCRIPTIONS, SubscriptionStamps)
        self._deleted_topics = store.table(_TABLE + _DELETED_TOPICS, int)
        self._removed_members = store.table(_TABLE + _REMOVED_MEMBERS, int)
        self._expiry = expiry
        expiry.register(_TABLE, self._forget_deletion)

    def of_group(self, group: str) -> GroupStamps:
        return self._groups.get(_group_key(group)) or GroupStamps()

    def groups_after(self, name: str, limit: int) -> list[str]:
        """Return the names of the groups that have stamps, deleted ones too."""
        return [key.decode() for key, _ in islice(self._groups.scan(_group_key(name) + b"\0"), limit)]

    def set_group(self, group: str, stamps: GroupStamps) -> None:
        if stamps.deleted > self.of_group(group).deleted:
            self._expiry.add(_TABLE, _GROUPS + _group_key(group), stamps.deleted + DELETION_MEMORY_MS + 1)
        self._groups.put(_group_key(group), stamps)

    def delete_group(self, group: str, now_ms: int) -> None:
        deleted = next_stamp(max(self.of_group(group)), now_ms)
        self.set_group(group, GroupStamps(deleted, deleted, deleted))

    def topic_deleted(self, topic: str) -> int:
        """Return when a topic of this name was last deleted, or 0."""
        return self._deleted_topics.get(topic.encode()) or 0

    def delete_topic(self, topic: str, now_ms: int) -> None:
        self._deleted_topics.put(topic.encode(), now_ms)
        self._expiry.add(_TABLE, _DELETED_TOPICS + topic.encode(), now_ms + DELETION_MEMORY_MS + 1)

    def member_removed(self, group: str, broadcast: str) -> int:
        """Return when a broadcast member of this name was last removed from the group, or 0."""
        return self._removed_members.get(_member_key(group, broadcast)) or 0

    def remove_member(self, group: str, broadcast: str, now_ms: int) -> None:
        key = _member_key(group, broadcast)
        self._removed_members.put(key, now_ms)
        self._expiry.add(_TABLE, _REMOVED_MEMBERS + key, now_ms + DELETION_MEMORY_MS + 1)

    def of_subscription(self, subscription_id: int) -> SubscriptionStamps:
        return self._subscriptions.get(_subscription_key(subscription_id)) or SubscriptionStamps()

    def set_subscription(self, subscription_id: int, stamps: SubscriptionStamps) -> None:
        self._subscriptions.put(_subscription_key(subscription_id), stamps)

    def delete_subscription(self, subscription_id: int) -> None:
        self._subscriptions.delete(_subscription_key(subscription_id))

    def _forget_deletion(self, key: bytes, now_ms: int) -> None:
        """A later deletion has its own row in the expiry."""
        kind, name = key[:1], key[1:]
        horizon_ms = now_ms - DELETION_MEMORY_MS
        if kind != _GROUPS:
            deletions = self._deleted_topics if kind == _DELETED_TOPICS else self._removed_members
            if (deletions.get(name) or 0) < horizon_ms:
                deletions.delete(name)
        elif (stamps := self._groups.get(name)) is not None and stamps.deleted < horizon_ms:
            if max(stamps) == stamps.deleted:  # nothing has been set since
                self._groups.delete(name)
            else:
                self._groups.put(name, stamps._replace(deleted=0))


def _group_key(group: str) -> bytes:
    return group.encode()


def _member_key(group: str, broadcast: str) -> bytes:
    return group.encode() + b"\0" + broadcast.encode()


def _subscription_key(subscription_id: int) -> bytes:
    return subscription_id.to_bytes(4)
