"""The members that may hold a subscription's messages. A new leader asks these what they hold."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

from mqcluster.protocol.groups import StreamRanges
from mqcluster.protocol.schema import UInt63
from mqcluster.storage.state import Store

_ID = struct.Struct(">I")


class RosterEntry(NamedTuple):
    """What a leader must know of a member that it has not heard from."""

    session: UInt63  # new each time that it is enrolled. What it held in an earlier session is no longer its own
    client_name: str  # by which its connection is found, if its process is alive but silent
    lease_ms: UInt63  # for how long it then keeps its messages
    held: tuple[StreamRanges, ...] = ()  # which those are. It is written only for leases that last a while
    # Since when no leader has heard from it, so that a run of failovers does not make the group wait any longer.
    absent_since_ms: UInt63 | None = None


class Roster:
    """The table of members, by subscription id and member id."""

    def __init__(self, store: Store) -> None:
        self._entries = store.table(b"M", RosterEntry)

    def find(self, subscription_id: int, member_id: str) -> RosterEntry | None:
        return self._entries.get(_key(subscription_id, member_id))

    def of_subscription(self, subscription_id: int) -> Iterator[tuple[str, RosterEntry]]:
        rows = self._entries.scan(_ID.pack(subscription_id), _ID.pack(subscription_id + 1))
        return ((key[_ID.size :].decode(), entry) for key, entry in rows)

    def subscription_after(self, subscription_id: int) -> int | None:
        """Return the id of the next subscription that has a member."""
        rows = self._entries.scan(_ID.pack(subscription_id + 1))
        return next((int.from_bytes(key[: _ID.size]) for key, _ in rows), None)

    def put(self, subscription_id: int, member_id: str, entry: RosterEntry | None) -> None:
        if entry is None:
            self._entries.delete(_key(subscription_id, member_id))
        else:
            self._entries.put(_key(subscription_id, member_id), entry)

    def delete_subscription(self, subscription_id: int) -> None:
        if any(self.of_subscription(subscription_id)):
            self._entries.clear(_ID.pack(subscription_id), _ID.pack(subscription_id + 1))


def _key(subscription_id: int, member_id: str) -> bytes:
    return _ID.pack(subscription_id) + member_id.encode()
