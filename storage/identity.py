"""Who this data directory is, and how it has voted."""

import enum
import secrets
from typing import NamedTuple

from mqcluster.protocol.errors import BrokerFailed, Damaged
from mqcluster.protocol.requests.replication import CommittedEntry
from mqcluster.protocol.schema import Struct, UInt32, UInt63, from_plain, to_plain
from mqcluster.storage.disk import Disk
from mqcluster.storage.sealed import seal, unseal

FORMAT_VERSION = 2  # of the whole data directory. Format 1 has the same files, with fewer tables and commands
IDENTITY_FILE = "identity"
_COPY_BYTES = 8192


class Standing(enum.IntEnum):
    """How far a broker's data can be trusted. The numbers are stored."""

    EMPTY = 0  # in no group yet
    NEEDS_SNAPSHOT = 1  # in a group, but its data cannot be used until it has been copied from a peer
    UNSURE = 2  # its log ended in a torn or damaged write, which it may have acknowledged
    SOUND = 3
    RECOVERING = 4  # its state store is sound, but `recover` or `restore` has yet to make it a group of one


class InitialMember(NamedTuple):
    """One of the brokers that bootstrapped the group."""

    member_id: str
    address: str


class Identity(NamedTuple):
    """A member's id, its group, and its term and vote. It is stored in this order, so a new field goes last."""

    member_id: str
    standing: Standing = Standing.EMPTY
    group_id: str = ""
    group_name: str = ""
    initial_members: tuple[InitialMember, ...] = ()
    peers: tuple[str, ...] = ()  # where to ask for a snapshot
    term: UInt63 = 0
    voted_for: str | None = None
    # Set while it lacks entries that the group has truncated. It keeps its id and its vote, and needs a snapshot that
    # reaches this index, or a later term than its own.
    snapshot_index: UInt63 = 0
    lacked_entry: CommittedEntry | None = None  # the one for want of which it needs that snapshot

    @property
    def needs_snapshot(self) -> bool:
        return self.standing is Standing.NEEDS_SNAPSHOT or self.snapshot_index > 0

    def with_snapshot(self) -> "Identity":
        """Return the identity once a snapshot is in. One that was unsure stays so: that may not hold what it lost."""
        standing = self.standing if self.snapshot_index else Standing.SOUND
        return self._replace(standing=standing, snapshot_index=0, lacked_entry=None)


class _Versioned(Struct):
    """How the identity file starts in every format, so that a later format can be refused by name."""

    format_version: UInt32


class _StoredIdentity(_Versioned):
    """What each copy in the identity file holds."""

    identity: Identity


def new_member_id() -> str:
    return secrets.token_hex(8)


def save_identity(disk: Disk, identity: Identity) -> None:
    """Write two copies in turn, so that after a tear or damage one still holds every vote that was sent."""
    sealed = seal(to_plain(_StoredIdentity(FORMAT_VERSION, identity))).ljust(_COPY_BYTES, b"\0")
    with disk.open(IDENTITY_FILE, writable=True) as file:
        created = not file.size()
        for offset in (0, _COPY_BYTES):
            file.write(offset, sealed)
            file.sync()
    if created:
        disk.sync()


def identity_copies(disk: Disk) -> list[Identity | None]:
    """Return both copies, newest first. A damaged one is None."""
    try:
        with disk.open(IDENTITY_FILE) as file:
            return [_parse(disk, file.read(offset, _COPY_BYTES)) for offset in (0, _COPY_BYTES)]
    except FileNotFoundError:
        return [None, None]


def load_identity(disk: Disk) -> Identity:
    for copy in identity_copies(disk):
        if copy is not None:
            return copy
    raise Damaged("the identity file, which holds this broker's vote, is missing or damaged")


def _parse(disk: Disk, sealed: bytes) -> Identity | None:
    value = unseal(sealed)
    if value is None:
        return None
    version = from_plain(value, _Versioned).format_version
    if version > FORMAT_VERSION:
        raise BrokerFailed(
            f"{disk.path} has data format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade mqcluster."
        )
    return from_plain(value, _StoredIdentity).identity
