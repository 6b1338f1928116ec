"""Finds damage in a running broker's files, and mends the log in place from its peers.

Committed records are the same bytes at the same address on every replica, so mending is a copy.
Damage that a copy cannot mend is raised, and the broker opens its data again (see `opening`).
"""

import logging
from collections.abc import Callable
from contextlib import closing
from functools import partial

import trio

from mqcluster.protocol import snapshots
from mqcluster.protocol.auth.credentials import Credentials
from mqcluster.protocol.errors import BrokerFailed, Damaged, Error
from mqcluster.protocol.limits import KIB, MIB
from mqcluster.protocol.net.handshake import connect_to
from mqcluster.protocol.requests.replication import CommittedEntry, ReadLog
from mqcluster.protocol.util.supervisor import Part, Supervisor
from mqcluster.protocol.util.tasks import Signal
from mqcluster.replication.raft.replica import Replica
from mqcluster.replication.snapshot_transfer import reading_leaves, receive_copy
from mqcluster.storage.identity import identity_copies
from mqcluster.storage.leaves import END_KEY
from mqcluster.storage.records import LogDamaged
from mqcluster.storage.segments import Segments
from mqcluster.storage.snapshot_writer import LogCopy
from mqcluster.storage.space import run_with_space
from mqcluster.storage.watermark import read_watermark

logger = logging.getLogger("mqcluster.replication")

_SCRUB_PERIOD_S = 6 * 3600.0
_SCRUB_BYTES_PER_S = 8 * MIB
_SCRUB_STEP_BYTES = 256 * KIB
_MEND_BYTES = 4 * MIB
_RETRY_S = 0.25


class FellBehind(Damaged):
    """The broker needs a snapshot that reaches an index. It has lost nothing, so it stays the same member."""

    def __init__(self, snapshot_index: int, lacked_entry: CommittedEntry) -> None:
        super().__init__("the group has truncated entries that this broker lacks")
        self.snapshot_index = snapshot_index
        self.lacked_entry = lacked_entry


class StateDiffers(Damaged):
    """The broker's state is not the majority's. Its log is sound, so with a snapshot it stays the same member."""

    def __init__(self, snapshot_index: int, sources: tuple[str, ...]) -> None:
        super().__init__("state mismatch: this broker's state differs from the majority's")
        self.snapshot_index = snapshot_index
        self.sources = sources  # the addresses of the brokers that have the majority's


class Repairer:
    """Mends the damage that readers report, and scrubs the files for more."""

    def __init__(self, replica: Replica, credentials: Credentials, supervisor: Supervisor) -> None:
        self.on_repair: Callable[[], None] = lambda: None
        self._replica = replica
        self._log = replica.log
        self._credentials = credentials
        self._supervisor = supervisor
        self.files_lock = trio.Lock()  # a file that is being mended must not be recycled
        self._beyond_repair: Damaged | None = None
        self._damage: dict[int, LogDamaged] = {}
        self._changed = Signal()

    @property
    def busy(self) -> bool:
        return bool(self._damage)

    def report(self, damage: LogDamaged) -> None:
        """Have a record mended, without waiting for that."""
        self._damage[damage.address] = damage
        self._changed.fire()

    def give_up(self, damage: Damaged) -> None:
        """Have `run` raise damage that cannot be mended in place."""
        self._beyond_repair = damage
        self._changed.fire()

    async def mend(self, damage: LogDamaged) -> None:
        """Have a record mended, and wait for that."""
        self.report(damage)
        while damage.address in self._damage:
            await self._changed.wait()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._raise_if_given_up)
            nursery.start_soon(self._supervisor.keep_running, Part.SCRUB, "the scrub", self._scrub_now_and_then)
            while True:
                while not self._damage:
                    await self._changed.wait()
                damage = self._damage[min(self._damage)]
                await self._mend_from_peers(damage)
                del self._damage[damage.address]
                self._changed.fire()

    async def _raise_if_given_up(self) -> None:
        while self._beyond_repair is None:
            await self._changed.wait()
        raise self._beyond_repair

    async def _scrub_now_and_then(self) -> None:
        segments = self._log.segments
        runs = self._log.gaps.kept(0, self._log.applied.end)
        starts = (span.file_start for run in runs for span in segments.spans(run.start, len(run)))
        whole = await trio.to_thread.run_sync(all, map(segments.is_whole, starts))
        await self.scrub(gently=whole)
        while True:
            await trio.sleep(_SCRUB_PERIOD_S)
            await self.scrub(gently=True)

    async def scrub(self, *, gently: bool = False) -> int:
        """Check the identity and watermark files, the state store and the applied log. Return the bytes checked."""
        log = self._log
        segments = self._log.segments
        pause_s = _SCRUB_STEP_BYTES / _SCRUB_BYTES_PER_S if gently else 0
        step_bytes = _SCRUB_STEP_BYTES if gently else MIB
        await self._scrub_identity()
        await self._scrub_watermark()
        checked_bytes = 0
        async with reading_leaves(segments.disk) as leaves:
            key = b""
            while key != END_KEY:
                sealed, key = await trio.to_thread.run_sync(leaves.sealed_from, key, step_bytes)
                checked_bytes += sum(map(len, sealed))
                await trio.sleep(pause_s)
        address = 0
        end = log.applied.end
        while (address := log.gaps.skip(address)) < end:
            run_end = log.gaps.run_end(address, end)
            try:
                _, records = await trio.to_thread.run_sync(segments.read_entries, address, run_end, step_bytes)
            except LogDamaged as damage:
                await self.mend(damage)
            else:
                address += len(records)
                checked_bytes += len(records)
                await trio.sleep(len(records) / _SCRUB_BYTES_PER_S if gently else 0)
        return checked_bytes

    async def _scrub_identity(self) -> None:
        log = self._log
        before = log.durable_identity
        saved = await trio.to_thread.run_sync(identity_copies, log.segments.disk)
        if None in saved and log.identity is before:
            logger.warning("a copy in the identity file is damaged; writing it again")
            log.identity = log.identity._replace()  # a new object, so the next round saves it
            while log.durable_identity is before:  # noqa: ASYNC110 - rare, and the writer has no event for it
                await trio.sleep(_RETRY_S / 10)
            self.on_repair()

    async def _scrub_watermark(self) -> None:
        log = self._log
        # Twice, since a read can meet the writer halfway.
        read = partial(trio.to_thread.run_sync, read_watermark, log.segments.disk)
        if await read() is None and await read() is None:
            logger.warning("the watermark file is damaged; writing it again")
            log.watermark.set(log.durable.end)
            self.on_repair()
            try:
                await trio.to_thread.run_sync(log.watermark.sync)
            except OSError as error:  # unlike the scrub's other failures, this one must not be tried again
                raise BrokerFailed(
                    f"cannot sync the watermark in {log.segments.disk.path}: {error.strerror}. "
                    "Check the disk, and start the broker again."
                ) from None

    async def _mend_from_peers(self, damage: LogDamaged) -> None:
        log = self._log
        replica = self._replica
        if damage.address in log.gaps:  # a reader was overtaken by a truncation
            return
        alone = len(replica.membership.current.members) == 1
        # Past what is applied, or in a file that the writer has lost, only recovery can say what is gone.
        if alone or damage.address >= log.applied.end:
            raise damage
        if not await trio.to_thread.run_sync(log.segments.is_whole, log.applied.end - 1):
            raise damage
        logger.warning("%s; copying it from a peer", damage)
        # If the peers have truncated that record, so will this broker.
        while damage.address not in log.gaps:
            async with self.files_lock:
                with closing(Segments(log.segments.disk, log.segments.segment_bytes)) as segments:
                    copy = LogCopy(segments, damage.address, log.gaps)
                    source = await self._copy_from_any(copy)
                    await trio.to_thread.run_sync(copy.sync)
            if source is not None:
                logger.warning("repaired the log at byte %s from %s", f"{damage.address:,}", source)
                self.on_repair()
                return
            await trio.sleep(_RETRY_S)

    async def _copy_from_any(self, copy: LogCopy) -> str | None:
        """Return the address of the peer that had at least the first record."""
        replica = self._replica
        start = copy.address
        limit = copy.gaps.run_end(start, self._log.applied.end)

        async def take(kind: int, records: memoryview) -> None:
            if kind == snapshots.LOG:
                await run_with_space(copy.segments.disk, copy.store, records[: max(0, limit - copy.address)])

        request = ReadLog(self._log.identity.group_id, start, min(limit, start + _MEND_BYTES))
        peers = [member for member in replica.membership.current.members if member.id != replica.id]
        for member in sorted(peers, key=lambda member: member.id not in replica.linked):
            try:
                async with connect_to(member.address, self._credentials) as (connection, _):
                    await receive_copy(connection, request, take)
            except Error as error:
                logger.debug("cannot repair from %s: %s", member.address, error)
            if copy.address > start:
                return member.address
        return None
