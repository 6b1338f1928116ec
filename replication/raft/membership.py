"""Who is in the group. A configuration takes effect when it is appended, and is undone if it is truncated."""

from typing import NamedTuple

from mqcluster.protocol.codec import Buffer, decode, encode
from mqcluster.protocol.feature_levels import BASE_FEATURE_LEVEL
from mqcluster.storage.records import MEMBERS, Entry
from mqcluster.storage.state import CONFIGURATION_KEY, Store

_FEATURE_LEVEL_KEY = b"medition"


class Member(NamedTuple):
    id: str
    address: str
    voter: bool


class Configuration(NamedTuple):
    log_index: int
    group_id: str
    group_name: str
    members: tuple[Member, ...]

    @property
    def voters(self) -> list[str]:
        return [member.id for member in self.members if member.voter]

    def by_id(self, member_id: str) -> Member | None:
        return next((member for member in self.members if member.id == member_id), None)

    def by_address(self, address: str) -> Member | None:
        return next((member for member in self.members if member.address == address), None)

    def pack(self) -> bytes:
        return encode((self.group_id, self.group_name, self.members))


def majority(count: int) -> int:
    return count // 2 + 1


def unpack_configuration(log_index: int, payload: Buffer) -> Configuration:
    group_id, group_name, members = decode(payload)
    return Configuration(log_index, group_id, group_name, tuple(Member(*member) for member in members))


def save_configuration(store: Store, entry: Entry) -> Configuration:
    store.put(CONFIGURATION_KEY, (entry.index, bytes(entry.payload)))
    return unpack_configuration(entry.index, entry.payload)


def load_configuration(store: Store) -> Configuration:
    return unpack_configuration(*store.get(CONFIGURATION_KEY))


def feature_level_in_use(store: Store) -> int:
    """Return the feature level that a broker needs to be a member."""
    return max(store.get(_FEATURE_LEVEL_KEY) or 0, BASE_FEATURE_LEVEL)


def use_feature_level(store: Store, level: int) -> None:
    store.put(_FEATURE_LEVEL_KEY, max(level, store.get(_FEATURE_LEVEL_KEY) or 0))


class Membership:
    def __init__(self, store: Store, unapplied: list[Entry]) -> None:
        self._store = store
        self.current = self.applied = load_configuration(store)
        self.review(unapplied)

    @property
    def changing(self) -> bool:
        return self.current.log_index != self.applied.log_index

    def review(self, unapplied: list[Entry]) -> None:
        """Take the newest configuration in the log, after an append or a truncation."""
        newest = next((entry for entry in reversed(unapplied) if entry.kind == MEMBERS), None)
        self.current = self.applied if newest is None else unpack_configuration(newest.index, newest.payload)

    def apply(self, entry: Entry) -> None:
        self.applied = save_configuration(self._store, entry)
