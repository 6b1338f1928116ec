"""Stamps, which say when each setting that the broker groups of a cluster share was last changed.

Of two values, the one with the greater stamp is in force. A stamp is the group's time in ms, and always grows. A value
that no operator has changed has the stamp 0, and so has every value that 0.1.0 stored.
"""

from typing import NamedTuple

from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.scheduler.state.format_constants import GROUP_DELETION_MEMORY_MS
from mqcluster.storage.state import Store

_TABLE = b"V"


class GroupStamps(NamedTuple):
    """When a consumer group's retry settings were changed, and when a group of its name was last deleted."""

    max_retries: int = 0
    retry_delays: int = 0
    deleted: int = 0


class SubscriptionStamps(NamedTuple):
    """When a subscription's filter was changed, and when and where it was started or reset."""

    filter: int = 0
    started: int = 0
    start_ms: int = 0  # it is owed the messages that were stored from this time on


def next_stamp(before: int, now_ms: int) -> int:
    return max(before + 1, now_ms)


class Stamps:
    """The replicated table of stamps."""

    def __init__(self, store: Store, expiry: Expiry) -> None:
        self._groups = store.table(_TABLE + b"g", GroupStamps)
        self._subscriptions = store.table(_TABLE + b"f", SubscriptionStamps)
        self._expiry = expiry
        expiry.register(_TABLE, self._forget_deletion)

    def of_group(self, group: str) -> GroupStamps:
        return self._groups.get(_group_key(group)) or GroupStamps()

    def set_group(self, group: str, stamps: GroupStamps) -> None:
        self._groups.put(_group_key(group), stamps)

    def delete_group(self, group: str, now_ms: int) -> None:
        deleted = next_stamp(max(self.of_group(group)), now_ms)
        self.set_group(group, GroupStamps(deleted=deleted))
        self._expiry.add(_TABLE, _group_key(group), deleted + GROUP_DELETION_MEMORY_MS + 1)

    def of_subscription(self, subscription_id: int) -> SubscriptionStamps:
        return self._subscriptions.get(_subscription_key(subscription_id)) or SubscriptionStamps()

    def set_subscription(self, subscription_id: int, stamps: SubscriptionStamps) -> None:
        self._subscriptions.put(_subscription_key(subscription_id), stamps)

    def delete_subscription(self, subscription_id: int) -> None:
        self._subscriptions.delete(_subscription_key(subscription_id))

    def _forget_deletion(self, key: bytes, now_ms: int) -> None:
        """A later deletion has its own row in the expiry."""
        stamps = self._groups.get(key) or GroupStamps()
        if stamps.deleted + GROUP_DELETION_MEMORY_MS < now_ms:
            rest = stamps._replace(deleted=0)
            if any(rest):
                self._groups.put(key, rest)
            else:
                self._groups.delete(key)


def _group_key(group: str) -> bytes:
    return group.encode()


def _subscription_key(subscription_id: int) -> bytes:
    return subscription_id.to_bytes(4)
