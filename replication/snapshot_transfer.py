"""Sending and receiving a snapshot or a range of the log. Every checksum is checked, so damage never spreads."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, closing
from functools import partial
from typing import Any, NamedTuple

import trio

from mqcluster.protocol import snapshots
from mqcluster.protocol.codec import Buffer, encode
from mqcluster.protocol.errors import Error, Unavailable
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.net.connection import STALL_TIMEOUT_S, Connection
from mqcluster.protocol.requests.base import Request
from mqcluster.protocol.requests.replication import PartHeader
from mqcluster.protocol.schema import to_plain
from mqcluster.protocol.util.tasks import background
from mqcluster.replication.segment_gc import SegmentCollector
from mqcluster.replication.shipping.paced_stream import PacedStream
from mqcluster.storage.disk import Disk
from mqcluster.storage.gaps import Gaps
from mqcluster.storage.leaves import END_KEY, STATE_FILE, Leaves
from mqcluster.storage.log import CommitLog
from mqcluster.storage.records import LogDamaged
from mqcluster.storage.snapshot_writer import SnapshotHead, resume_at
from mqcluster.storage.state import Store

_CHUNK_BYTES = MIB
_LOG_CHUNK_BYTES = 4 * MIB
_PARTS_AHEAD = 2
_PATIENCE_S = STALL_TIMEOUT_S / 6

Reply = Callable[[Any, Buffer], None]  # sends a result and a blob


@asynccontextmanager
async def reading_leaves(disk: Disk) -> AsyncIterator[Leaves]:
    """Open the state store's file once more. Opening it reads the disk, so a thread does that."""
    with closing(await trio.to_thread.run_sync(Leaves, disk.path / STATE_FILE)) as leaves:
        yield leaves


class SnapshotSender:
    """Answers requests for committed data: from a new member, from one that repairs its log, or for a backup."""

    def __init__(self, log: CommitLog, segment_gc: SegmentCollector, on_damage: Callable[[LogDamaged], None]) -> None:
        self._log = log
        self._segment_gc = segment_gc
        self._on_damage = on_damage

    async def send_all(self, connection: Connection, reply: Reply, lacks_bytes: int = 0, has_until: int = 0) -> None:
        """Send the last checkpoint and its log, less what the caller has already."""
        parts = _Parts(connection, reply)
        with self._segment_gc.keeping(self._log.gaps):
            async with reading_leaves(self._log.segments.disk) as leaves:
                await trio.to_thread.run_sync(leaves.freeze)
                frozen = await trio.to_thread.run_sync(Store, leaves, leaves)
                key = b""
                await parts.send(snapshots.HEAD, encode(to_plain(SnapshotHead(frozen.log_start, frozen.checkpointed))))
                while key != END_KEY and not connection.closed:
                    sealed, key = await trio.to_thread.run_sync(leaves.sealed_from, key, _CHUNK_BYTES)
                    await parts.send(snapshots.STATE, encode(sealed))
            address = resume_at(frozen.gaps, has_until, lacks_bytes)
            end = frozen.checkpointed.end
            await self._send_log(parts, frozen.gaps, address, end, end, trusted=address == frozen.log_start)

    async def send_log(self, connection: Connection, reply: Reply, address: int, until: int) -> None:
        """Send whole records from `address`, until they reach `until`, a gap, or the end of what is applied here."""
        gaps = self._log.gaps
        end = gaps.run_end(address, self._log.applied.end)
        await self._send_log(_Parts(connection, reply), gaps, address, until, end, trusted=False)

    async def _send_log(
        self, parts: "_Parts", gaps: Gaps, address: int, until: int, end: int, *, trusted: bool
    ) -> None:
        read = self._log.segments.read_entries
        while address < min(until, end) and not parts.connection.closed:
            try:
                _, records = await trio.to_thread.run_sync(read, address, gaps.run_end(address, end), _LOG_CHUNK_BYTES)
            except LogDamaged as damage:
                if trusted:  # if not, the caller may have given an address at which no record starts
                    self._on_damage(damage)
                raise Unavailable(str(damage)) from None
            await parts.send(snapshots.LOG, records)
            address = gaps.skip(address + len(records))
            trusted = True
        await parts.send(snapshots.END, b"")


class _Parts:
    """Sends the parts of one answer, each with a checksum that covers those before it."""

    def __init__(self, connection: Connection, reply: Reply) -> None:
        self.connection = connection
        self._reply = reply
        self._crc = 0
        self._stream = PacedStream(connection, partial(reply, to_plain(PartHeader(snapshots.PIECE, 0))))

    async def send(self, kind: int, data: Buffer) -> None:
        self._crc = snapshots.chained(self._crc, kind, data)
        self._reply(to_plain(PartHeader(kind, self._crc)), await self._stream.send_ahead(data))
        await self.connection.wait_for_room()


class _Part(NamedTuple):
    """A part that has arrived, and waits to be taken."""

    kind: int
    data: memoryview


async def receive_copy(
    connection: Connection, request: Request[PartHeader], take: Callable[[int, memoryview], Awaitable[None]]
) -> None:
    """Make a request, and pass each part of the answer to `take`.

    The next parts arrive while one is being taken. Those that came before a failure are all taken.
    """
    sink, source = trio.open_memory_channel[_Part | Error](_PARTS_AHEAD)

    async def read_ahead() -> None:
        async with sink, aclosing(snapshots.receive_parts(connection, _PATIENCE_S)) as parts:
            try:
                async for kind, _, data in parts:
                    await sink.send(_Part(kind, data))
            except Error as error:
                await sink.send(error)

    connection.send_request(1, request)
    async with background() as nursery:
        nursery.start_soon(read_ahead)
        async for part in source:
            if isinstance(part, Error):
                raise part
            await take(part.kind, part.data)
