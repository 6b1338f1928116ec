"""Opening a data directory, and what a broker does about each kind of damage in it.

| Damage                                | A member of a larger group                               | A group of one |
|---------------------------------------|----------------------------------------------------------|----------------|
| A torn end of the log                 | Truncates it; is unsure in elections until it catches up | Truncates it   |
| Synced entries gone from the end      | Truncates the log there; joins as a new member           | Refuses        |
| No identity, or no state store        | Installs a snapshot; joins as a new member               | Refuses        |
| The group has truncated what it lacks | Installs a snapshot, and keeps its id and its vote       |                |
| Its state is not the majority's       | Installs a snapshot, and keeps its id and its vote       |                |
| Damage in the applied log             | Mends it in place (`repair`)                             | Stops          |

A new member counts only after a majority without it has committed its admission.
"""

import logging
import sys
from contextlib import closing, suppress

import trio

from mqcluster.protocol.auth.credentials import Credentials
from mqcluster.protocol.errors import BrokerFailed, Damaged
from mqcluster.protocol.limits import DEFAULT_GROUP_NAME
from mqcluster.replication.bootstrap import find_group, write_first_entry
from mqcluster.replication.raft.membership import Configuration, Membership, load_configuration, unpack_configuration
from mqcluster.replication.raft.timeouts import DEFAULT_TIMEOUTS, Timeouts
from mqcluster.replication.repair import FellBehind, StateDiffers
from mqcluster.replication.snapshot_install import install_snapshot
from mqcluster.storage.disk import Disk
from mqcluster.storage.identity import (
    Identity,
    Standing,
    identity_copies,
    load_identity,
    new_member_id,
    save_identity,
)
from mqcluster.storage.leaves import STATE_FILE, remove_state
from mqcluster.storage.log import CommitLog
from mqcluster.storage.records import MEMBERS, LogDamaged
from mqcluster.storage.recovery import Verdict, read_tail, truncate_tail
from mqcluster.storage.rewriting import rewrite_unsynced
from mqcluster.storage.segments import Segments
from mqcluster.storage.snapshot_writer import LogCopy
from mqcluster.storage.space import run_with_space
from mqcluster.storage.state import Store

logger = logging.getLogger("mqcluster.replication")


def as_new_member(identity: Identity, standing: Standing) -> Identity:
    return identity._replace(
        member_id=new_member_id(), standing=standing, voted_for=None, snapshot_index=0, lacked_entry=None
    )


def no_peer_to_repair_from(disk: Disk, damage: Damaged) -> Damaged:
    return Damaged(
        f"{damage}, and this broker has no peer to repair it from. Nothing was changed. "
        f"To see what can be saved, run: mqcluster verify {disk.path}"
    )


def open_log(segments: Segments, store: Store, identity: Identity) -> CommitLog:
    """Recover the log after the store's checkpoint."""
    tail = read_tail(segments, store.checkpointed)
    alone = Membership(store, tail.entries).current.voters == [identity.member_id]
    if tail.verdict is Verdict.LOST:
        if alone:
            raise LogDamaged(tail.end)
        logger.warning("%s; rejoining the group as a new member", LogDamaged(tail.end))
        identity = as_new_member(identity, Standing.SOUND)
    elif tail.verdict is Verdict.TORN:
        logger.warning("the log ends in a torn write at byte %s; truncating it", f"{tail.end:,}")
        identity = identity._replace(standing=Standing.UNSURE)
    if tail.verdict is not Verdict.CLEAN:
        save_identity(segments.disk, identity)
    truncate_tail(segments, store.checkpointed.end, tail.end)
    return CommitLog(segments, identity, store.checkpointed, tail.entries, store.gaps)


def surviving_configuration(segments: Segments) -> Configuration | None:
    """Find the group without the identity file: in the state store, or else in the sound part of the log."""
    with suppress(Damaged), closing(Store.open(segments.disk)) as store:
        if store.checkpointed.index:
            return load_configuration(store)
    configuration = None
    with suppress(Damaged):
        for entry in segments.scan(0, sys.maxsize):
            if entry.kind == MEMBERS:
                configuration = unpack_configuration(entry.index, entry.payload)
    return configuration


class DataDirectory:
    """A broker's data directory from start to stop: its identity, and the steps that make its log and state usable."""

    def __init__(self, disk: Disk, address: str, peers: tuple[str, ...], group_name: str | None) -> None:
        self.disk = disk
        self.repairs = 0
        self._address = address
        self._opened: tuple[CommitLog, Store] | None = None
        self._given_peers = tuple(dict.fromkeys((*peers, address)))
        self._trusted_peers: tuple[str, ...] = ()  # if there are any, the next snapshot comes from one of them
        self._fell_behind = False  # the next snapshot need not bring the log that is here
        name = group_name or DEFAULT_GROUP_NAME
        empty = Identity(new_member_id(), group_name=name, peers=self._given_peers)
        rewrite_unsynced(Segments(disk))
        try:
            self.identity = load_identity(disk)
        except Damaged as damage:
            self.identity = empty
            segments = Segments(disk)
            if segments.starts() or STATE_FILE in disk.names():
                if (configuration := surviving_configuration(segments)) is not None:
                    known = tuple(member.address for member in configuration.members)
                    self.identity = empty._replace(
                        group_id=configuration.group_id, group_name=configuration.group_name, peers=known
                    )
                self._rejoin(damage)
        if self.identity.standing is Standing.RECOVERING:
            raise BrokerFailed(
                f"a recovery or a restore did not finish. To see what to do, run: mqcluster verify {disk.path}"
            )
        if self.identity.standing is Standing.EMPTY:
            self._save(empty._replace(member_id=self.identity.member_id))
        elif group_name not in (None, self.identity.group_name):
            raise BrokerFailed(
                f"{disk.path} holds broker group {self.identity.group_name!r}, not {group_name!r}. "
                "Correct --broker-group, or choose another --data-dir."
            )
        else:
            self._save_identity_again()

    def _save_identity_again(self) -> None:
        """Save the identity again, since after a kill it may be unsynced, or in one copy only."""
        if None in identity_copies(self.disk):
            logger.warning("a copy in the identity file is damaged; writing it again")
            self.count_repair()
        self._save(self.identity)

    def start_over(self, damage: Damaged) -> None:
        """Give up this member's place and state. Its log stays, to be overwritten with the same bytes."""
        if isinstance(damage, FellBehind):  # which has lost nothing, so it keeps its place
            logger.warning("%s; copying the data from a peer", damage)
            self._save(self.identity._replace(snapshot_index=damage.snapshot_index, lacked_entry=damage.lacked_entry))
            self._fell_behind = True
            return
        if isinstance(damage, StateDiffers):
            logger.warning("%s; copying the data from %s", damage, " or ".join(damage.sources))
            self._save(self.identity._replace(snapshot_index=damage.snapshot_index))
            self._trusted_peers = damage.sources
            self.count_repair()
            return
        if self.identity.peers == (self._address,):  # any others in --peers have left
            raise no_peer_to_repair_from(self.disk, damage) from None
        self._rejoin(damage)

    def _rejoin(self, damage: Damaged) -> None:
        peers = tuple(dict.fromkeys((*self.identity.peers, *self._given_peers)))
        if peers == (self._address,):
            raise no_peer_to_repair_from(self.disk, damage) from None
        logger.warning("%s; repairing from a peer, and rejoining the group as a new member", damage)
        self._save(as_new_member(self.identity, Standing.NEEDS_SNAPSHOT)._replace(peers=peers))
        self.count_repair()

    def leave(self) -> None:
        """After its removal, a broker that is started again joins as a new member."""
        self._save(as_new_member(self.identity, Standing.SOUND))

    async def open(self, credentials: Credentials, timeouts: Timeouts = DEFAULT_TIMEOUTS) -> tuple[CommitLog, Store]:
        """Bootstrap, join or repair as needed, and return the log and the state store."""
        while True:
            if self.identity.standing is Standing.EMPTY:
                identity = await find_group(self.identity, self._address, credentials, timeouts)
                await trio.to_thread.run_sync(self._enter_group, identity)
            if self.identity.needs_snapshot:
                peers = self._trusted_peers or tuple(dict.fromkeys((*self.identity.peers, *self._given_peers)))
                self._trusted_peers = ()
                with closing(Segments(self.disk)) as segments:
                    log = await trio.to_thread.run_sync(self._log_to_fill, segments)
                    identity = await install_snapshot(
                        log, self.identity._replace(peers=peers), self._address, credentials, timeouts
                    )
                await trio.to_thread.run_sync(self._save, identity)
            try:
                self._opened = await run_with_space(self.disk, self._recover)
                return self._opened
            except LogDamaged as damage:
                raise no_peer_to_repair_from(self.disk, damage) from None
            except Damaged as damage:
                await trio.to_thread.run_sync(self.start_over, damage)

    def _log_to_fill(self, segments: Segments) -> LogCopy:
        """A broker that has only fallen behind keeps its log up to its checkpoint, all of which is committed."""
        if self._fell_behind:
            self._fell_behind = False
            with suppress(Damaged), closing(Store.open(self.disk)) as store:
                return LogCopy(segments, store.checkpointed.end, store.gaps)
        return LogCopy(segments)

    def close(self, *, checkpoint: bool) -> None:
        if self._opened is not None:
            log, store = self._opened
            self._opened = None
            self.identity = log.durable_identity
            with closing(log), closing(store):
                if checkpoint:
                    store.checkpoint(log.applied.mark)
                    log.watermark.sync()

    def count_repair(self) -> None:
        self.repairs += 1

    def _enter_group(self, identity: Identity) -> None:
        if identity.standing is Standing.SOUND:
            remove_state(self.disk)
            with closing(Segments(self.disk)) as segments, closing(Store.open(self.disk, create=True)) as store:
                write_first_entry(segments, store, identity)
            logger.info("bootstrapped group %r of %s", identity.group_name, ", ".join(identity.peers))
        self._save(identity)

    def _recover(self) -> tuple[CommitLog, Store]:
        store = Store.open(self.disk)
        segments = Segments(self.disk)
        try:
            if not store.checkpointed.index:
                raise Damaged("the state store has no checkpoint")
            self._check_address(load_configuration(store))
            # From the file, since an attempt that ran out of space may have recorded what it found.
            log = open_log(segments, store, load_identity(self.disk))
        except BaseException:
            segments.close()
            store.close()
            raise
        if log.identity.member_id != self.identity.member_id:
            self.count_repair()
        self.identity = log.identity
        return log, store

    def _check_address(self, configuration: Configuration) -> None:
        me = configuration.by_id(self.identity.member_id)
        if me is not None and me.address != self._address:
            raise BrokerFailed(
                f"{self.disk.path} belongs to the broker at {me.address}, but this one is at {self._address}. "
                f"Start it with --listen {me.address}, or choose another --data-dir."
            )

    def _save(self, identity: Identity) -> None:
        save_identity(self.disk, identity)
        self.identity = identity
