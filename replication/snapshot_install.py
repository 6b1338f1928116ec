"""Installing a peer's snapshot in a broker that is new, damaged or too far behind, and having it admitted."""

import errno
import logging
from collections.abc import Iterable
from contextlib import closing
from functools import partial

import trio

from mqcluster.protocol import snapshots
from mqcluster.protocol.auth.credentials import Credentials
from mqcluster.protocol.errors import BrokerFailed, DiskFull, Error, LimitExceeded
from mqcluster.protocol.net.handshake import Introduction, connect_to
from mqcluster.protocol.requests.replication import AddBroker, CommittedEntry, ReadSnapshot
from mqcluster.protocol.util.clock import current_clock
from mqcluster.replication.bootstrap import initial_members_of, survey
from mqcluster.replication.node import Node
from mqcluster.replication.raft.membership import Configuration, load_configuration
from mqcluster.replication.raft.timeouts import Timeouts
from mqcluster.replication.snapshot_transfer import receive_copy
from mqcluster.storage.disk import Disk, NoSpace
from mqcluster.storage.identity import Identity
from mqcluster.storage.snapshot_writer import CheckpointTooOld, LogCopy, SnapshotWriter
from mqcluster.storage.space import can_start_segment, run_with_space
from mqcluster.storage.state import Store

logger = logging.getLogger("mqcluster.replication")

_RETRY_S = 0.1
_SPACE_WAIT_S = 5.0
_REPORT_AFTER_TRIES = 20


async def install_snapshot(
    log: LogCopy, me: Identity, address: str, credentials: Credentials, timeouts: Timeouts
) -> Identity:
    """Copy from whichever peer is furthest on, until a copy is whole. Return the identity to save."""
    writer = SnapshotWriter(log, me.snapshot_index, me.term)
    tries = 0
    too_old: set[str] = set()  # the peers that were already said to have no checkpoint that is new enough
    while True:
        answers = await survey([peer for peer in me.peers if peer != address], credentials, timeouts.exchange_s)
        heard = [answer for answer in answers.values() if isinstance(answer, Introduction)]
        sources = [other for other in heard if _has_snapshot(me, other)]
        for source in sorted(sources, key=lambda source: -source.applied_index):
            me = me._replace(group_id=source.group_id, initial_members=initial_members_of(source))
            if source.address not in too_old:
                logger.info("copying the data of group %r from %s", me.group_name, source.address)
            started = current_clock().monotonic()
            try:
                configuration = await _copy_from(source, writer, me.lacked_entry, credentials)
            except CheckpointTooOld:
                if source.address not in too_old:
                    logger.info("%s has yet to checkpoint entry %s", source.address, f"{me.snapshot_index:,}")
                    too_old.add(source.address)
            except Error as error:
                logger.warning("the copy from %s failed: %s", source.address, error)
            else:
                size_bytes = log.gaps.kept_bytes(0, writer.checkpoint.end)
                logger.info("copied %s bytes in %.2f s", f"{size_bytes:,}", current_clock().monotonic() - started)
                return me.with_snapshot()._replace(peers=tuple(member.address for member in configuration.members))
        tries += 1
        if tries == _REPORT_AFTER_TRIES:
            logger.warning("waiting for one of %s to offer the group's data", ", ".join(answers))
        await trio.sleep(_RETRY_S)


def _has_snapshot(me: Identity, other: Introduction) -> bool:
    return other.applied_index > 0 and other.group_name == me.group_name and me.group_id in ("", other.group_id)


async def _copy_from(
    source: Introduction, writer: SnapshotWriter, lacked_entry: CommittedEntry | None, credentials: Credentials
) -> Configuration:
    disk = writer.log.segments.disk
    async with connect_to(source.address, credentials) as (connection, _):
        request = ReadSnapshot(source.group_id, writer.log.gaps.size_bytes, writer.log.address, lacked_entry)
        await receive_copy(connection, request, partial(_take_with_space, writer))
    return await trio.to_thread.run_sync(_stored_configuration, disk)


def _stored_configuration(disk: Disk) -> Configuration:
    with closing(Store.open(disk)) as store:
        return load_configuration(store)


async def _take_with_space(writer: SnapshotWriter, kind: int, data: memoryview) -> None:
    """Do not wait long for space. The source keeps its log meanwhile, and the next attempt may have less to copy."""
    segments = writer.log.segments
    with trio.move_on_after(_SPACE_WAIT_S):
        await run_with_space(segments.disk, _take, writer, kind, data)
        return
    raise DiskFull(f"the disk of {segments.disk.path} is too small for the group's log")


def _take(writer: SnapshotWriter, kind: int, data: memoryview) -> None:
    """Like the log's writer, leave the state store its room."""
    segments = writer.log.segments
    if kind == snapshots.LOG:
        writer.begin_log()
    grows = kind == snapshots.LOG and not segments.is_whole(writer.log.address + len(data) - 1)
    if grows and not can_start_segment(segments):
        raise NoSpace(errno.ENOSPC, "the disk is nearly full")
    writer.take(kind, data)


async def seek_admission(node: Node, address: str, peers: Iterable[str], credentials: Credentials) -> None:
    """Ask the members in turn, until a configuration in this broker's log lists it."""
    replica = node.replica
    identity = node.log.identity
    addresses = dict.fromkeys((*identity.peers, *peers))
    while replica.membership.applied.by_id(replica.id) is None:
        for peer in [peer for peer in addresses if peer != address]:
            try:
                with trio.move_on_after(replica.timeouts.exchange_s):
                    async with connect_to(peer, credentials) as (connection, introduction):
                        if introduction.group_id == identity.group_id:
                            addresses.update(dict.fromkeys(introduction.peers))
                        await connection.ask(AddBroker(identity.group_id, replica.id, address))
                        break
            except LimitExceeded as error:
                raise BrokerFailed(f"cannot join group {identity.group_name!r}: {error}") from None
            except Error as error:
                logger.debug("%s did not admit this broker: %s", peer, error)
        await trio.sleep(_RETRY_S)
