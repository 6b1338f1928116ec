"""Copying what is still needed out of a part of the log (see `state.relocation`), and truncating the log."""

from collections.abc import Iterable

import trio

from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.state.commands import Relocate, RelocatedRow, TruncateLog
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.relocation import OwedRow, Stored
from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.limits import KIB
from mqcluster.replication.disk_space import DiskSpace, Use
from mqcluster.replication.leadership import Proposals
from mqcluster.replication.log_reader import LogReader
from mqcluster.scheduler.sorted_batches import rest_of_sorted_batch
from mqcluster.scheduler.state.delays import DelayedBatch
from mqcluster.storage.queues import read_extents
from mqcluster.storage.segments import Segments

# A `Relocate` is filled to either size. It is then large enough to stay where it is, and holds up no send for long.
_COMMAND_ROWS = 256
_COMMAND_BYTES = 256 * KIB
# Every broker frees a part of the log within about this time: after a checkpoint, and then a round of pings.
_FREEING_S = 2.0


class Relocator:
    """Empties the log one segment at a time, so that it never needs room for more than one segment's copies."""

    def __init__(
        self, proposals: Proposals, reader: LogReader, segment_bytes: int, machine: Machine, disks: DiskSpace
    ) -> None:
        self.turn = trio.Lock()  # held from looking at a part of the log until it is given up
        self._proposals = proposals
        self._reader = reader
        self._segment_bytes = segment_bytes
        self._log_start = machine.log_start
        self._relocation = machine.relocation
        self._disks = disks
        self._unfreed_bytes = 0  # copied since the last pause

    async def truncate(self, address: int, slices: TimeSlices) -> None:
        """Truncate up to a record, or as far as there is room for copies."""
        async with self.turn:
            while (log_start := self._log_start.address) < address:
                next_segment = log_start - log_start % self._segment_bytes + self._segment_bytes
                following = next(self._log_start.stretches(next_segment), None)
                step_end = address if following is None else min(address, following.address)
                if not await self.relocate(self._relocation.pages_with_queues(log_start, step_end), slices):
                    break
                await self._proposals.execute(TruncateLog(step_end))

    async def wait_until_freed(self) -> None:
        await trio.sleep(_FREEING_S)
        self._unfreed_bytes = 0

    async def relocate(self, pages: Iterable[list[OwedRow]], slices: TimeSlices) -> bool:
        """Copy these rows. Return False if there is no room for all of them."""
        # Copying on, before the last steps' space is free, could have sends refused.
        is_short_of_room = not self._disks.allows(Use.SEND, self._disks.min_free_bytes)
        if is_short_of_room and self._unfreed_bytes >= self._segment_bytes // 2:
            await self.wait_until_freed()
        rows: list[OwedRow] = []
        size_bytes = 0
        for page in pages:
            for owed in page:
                if rows and (len(rows) == _COMMAND_ROWS or size_bytes + owed.row.extent.size_bytes > _COMMAND_BYTES):
                    if not await self._copy(rows, size_bytes):
                        return False
                    rows = []
                    size_bytes = 0
                rows.append(owed)
                size_bytes += owed.row.extent.size_bytes
            await slices.yield_if_over()
        return not rows or await self._copy(rows, size_bytes)

    async def _copy(self, rows: list[OwedRow], size_bytes: int) -> bool:
        address = min(owed.row.extent.address for owed in rows)
        command, blob = await self._reader.read(address, size_bytes, build_relocation, rows)
        # It does not wait here, since a deletion may make the rest unnecessary.
        if not self._disks.allows(Use.RELOCATION, len(blob)):
            self._disks.note_waiting(Use.RELOCATION)
            return False
        await self._proposals.execute(command, blob)
        self._unfreed_bytes += len(blob)
        return True


def build_relocation(segments: Segments, page: list[OwedRow]) -> tuple[Relocate, bytes]:
    """Read and check the bytes, and return the command with its blob. It blocks, and does not touch the state."""
    copies = [_copy(segments, owed.row) for owed in page]
    rows = [
        RelocatedRow(owed.table, owed.key, owed.row.extent.address, len(copy))
        for owed, copy in zip(page, copies, strict=True)
    ]
    return Relocate(rows), b"".join(copies)


def _copy(segments: Segments, row: Stored) -> Buffer:
    if isinstance(row, DelayedBatch) and row.cursor is not None:
        return rest_of_sorted_batch(segments, row)
    return read_extents(segments, [row.extent])[0]
