"""Which user has created each topic and consumer group. Only users with a quota on their number are noted."""

from collections.abc import Callable
from typing import NamedTuple

from mqcluster.cluster.state.commands_quotas import Claim
from mqcluster.protocol.auth.quotas import Counted, Creation
from mqcluster.scheduler.state.applying import applies
from mqcluster.scheduler.state.expiry import Expiry
from mqcluster.storage.command_framing import Context
from mqcluster.storage.state import Store

_TABLE = b"W"


class Owner(NamedTuple):
    """A user's claim to a name. It lapses if nothing of that name exists when its time is up."""

    user: str
    until_ms: int


class Owners:
    """The tables of owners, and of how many things each has. A claim comes before the creation, so none is missed."""

    def __init__(self, store: Store, expiry: Expiry) -> None:
        self._owners = store.table(_TABLE, Owner)
        self._counts = store.table(b"X", int)
        self._expiry = expiry
        self._exists: dict[Counted, Callable[[str], bool]] = {}
        expiry.register(_TABLE, self._lapse)

    def register(self, kind: Counted, exists: Callable[[str], bool]) -> None:
        """Say how to tell whether a thing of this kind exists. Its table must call `release` when it is deleted."""
        self._exists[kind] = exists

    def exists(self, creation: Creation) -> bool:
        return self._exists[creation.kind](creation.name)

    def count(self, kind: Counted, user: str) -> int:
        return self._counts.get(_key(kind, user)) or 0

    def has_room(self, creation: Creation, user: str, limit: int) -> bool:
        owner = self._owners.get(_key(*creation))
        return (owner is not None and owner.user == user) or self.count(creation.kind, user) < limit

    @applies
    def claim(self, context: Context, command: Claim) -> bool:
        creation = Creation(Counted(command.kind), command.name)
        if self.exists(creation):
            return True
        if not self.has_room(creation, command.user, command.limit):
            return False
        self.release(*creation)  # an earlier claim, which has come to nothing so far
        until_ms = context.latest_ms + command.lasts_ms
        self._owners.put(_key(*creation), Owner(command.user, until_ms))
        self._add(creation.kind, command.user, 1)
        self._expiry.add(_TABLE, _key(*creation), until_ms)
        return True

    def release(self, kind: Counted, name: str) -> None:
        if (owner := self._owners.get(_key(kind, name))) is not None:
            self._owners.delete(_key(kind, name))
            self._add(kind, owner.user, -1)

    def _add(self, kind: Counted, user: str, change: int) -> None:
        if count := self.count(kind, user) + change:
            self._counts.put(_key(kind, user), count)
        else:
            self._counts.delete(_key(kind, user))

    def _lapse(self, key: bytes, now_ms: int) -> None:
        """A claim that was renewed has a later row in the expiry too."""
        creation = Creation(Counted(key[0]), key[1:].decode())
        owner = self._owners.get(key)
        if owner is not None and owner.until_ms < now_ms and not self.exists(creation):
            self.release(*creation)


def _key(kind: Counted, name: str) -> bytes:
    return bytes([kind]) + name.encode()
