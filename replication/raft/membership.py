"""Who is in the group. A configuration takes effect when it is appended, and is undone if it is truncated."""

from typing import NamedTuple

from mqcluster.protocol.codec import Buffer, decode, encode
from mqcluster.protocol.feature_levels import BASE_FEATURE_LEVEL
from mqcluster.protocol.schema import Struct, from_plain, to_plain
from mqcluster.storage.records import MEMBERS, Entry, StoredConfiguration
from mqcluster.storage.state import CONFIGURATION_KEY, Store

_FEATURE_LEVEL_KEY = b"medition"


class Member(NamedTuple):
    """A broker in the group. One that is not a voter is a learner: it gets the log, but does not count."""

    id: str
    address: str
    voter: bool


class _Payload(Struct):
    """What a `MEMBERS` entry holds."""

    group_id: str
    group_name: str
    members: tuple[Member, ...]
    restored_ms: int = 0


class Configuration(NamedTuple):
    """The group's members, as one entry of the log gives them."""

    log_index: int  # of the entry that holds it
    group_id: str
    group_name: str
    members: tuple[Member, ...]
    restored_ms: int = 0  # when the group was made from a backup, or 0. Every broker that joins learns it from here

    @property
    def voters(self) -> list[str]:
        return [member.id for member in self.members if member.voter]

    def by_id(self, member_id: str) -> Member | None:
        return next((member for member in self.members if member.id == member_id), None)

    def by_address(self, address: str) -> Member | None:
        return next((member for member in self.members if member.address == address), None)

    def pack(self) -> bytes:
        fields = to_plain(_Payload(self.group_id, self.group_name, self.members, self.restored_ms))
        # Brokers that start a group each write its first entry, so its bytes must not depend on their version.
        return encode(fields if self.restored_ms else fields[:-1])


def majority(count: int) -> int:
    return count // 2 + 1


def unpack_configuration(log_index: int, payload: Buffer) -> Configuration:
    stored = from_plain(decode(payload), _Payload)
    return Configuration(log_index, stored.group_id, stored.group_name, stored.members, stored.restored_ms)


def save_configuration(store: Store, entry: Entry) -> Configuration:
    store.put(CONFIGURATION_KEY, tuple(StoredConfiguration(entry.index, bytes(entry.payload))))
    return unpack_configuration(entry.index, entry.payload)


def load_configuration(store: Store) -> Configuration:
    stored = from_plain(store.get(CONFIGURATION_KEY), StoredConfiguration)
    return unpack_configuration(stored.log_index, stored.payload)


def feature_level_in_use(store: Store) -> int:
    """Return the feature level that a broker needs to be a member."""
    return max(store.get(_FEATURE_LEVEL_KEY) or 0, BASE_FEATURE_LEVEL)


def use_feature_level(store: Store, level: int) -> None:
    store.put(_FEATURE_LEVEL_KEY, max(level, store.get(_FEATURE_LEVEL_KEY) or 0))


class Membership:
    """A replica's two configurations: `current` is the newest in its log, and `applied` the newest applied."""

    def __init__(self, store: Store, unapplied: list[Entry]) -> None:
        self._store = store
        self.current = self.applied = load_configuration(store)
        self.review(unapplied)

    @property
    def changing(self) -> bool:
        """Whether a change is in the log, and not yet applied."""
        return self.current.log_index != self.applied.log_index

    def review(self, unapplied: list[Entry]) -> None:
        """Take the newest configuration in the log, after an append or a truncation."""
        newest = next((entry for entry in reversed(unapplied) if entry.kind == MEMBERS), None)
        self.current = self.applied if newest is None else unpack_configuration(newest.index, newest.payload)

    def apply(self, entry: Entry) -> None:
        self.applied = save_configuration(self._store, entry)
