"""The leader's side of a truncation: relocating what is still needed (see `state.relocation`), and then cutting."""

import trio

from mqcluster.cluster.state.commands import Relocate, RelocatedRow, TruncateLog
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.relocation import OwedRow, Stored
from mqcluster.protocol.codec import Buffer
from mqcluster.replication.disk_space import DiskSpace, Use
from mqcluster.replication.leadership import Proposals
from mqcluster.replication.log_reader import LogReader
from mqcluster.scheduler.sorted_batches import rest_of_sorted_batch
from mqcluster.scheduler.state.delays import DelayedBatch
from mqcluster.storage.log import CommitLog
from mqcluster.storage.queues import read_extents
from mqcluster.storage.segments import Segments

_MOVE_OVERHEAD_BYTES = 20
# Every broker frees a segment within about this time of its truncation: after a checkpoint, and then a round of pings.
_FREEING_S = 2.0


class Truncator:
    """Moves the log's start one segment at a time, so that it never needs room for more than one segment's copies."""

    def __init__(
        self, proposals: Proposals, reader: LogReader, log: CommitLog, machine: Machine, disks: DiskSpace
    ) -> None:
        self._proposals = proposals
        self._reader = reader
        self._segment_bytes = log.segments.segment_bytes
        self._log_start = machine.log_start
        self._relocation = machine.relocation
        self._disks = disks
        self._turn = trio.Lock()  # retention and compaction would otherwise copy the same rows

    async def truncate(self, address: int) -> int:
        """Truncate up to a record, or as far as there is room for copies. Return how many bytes were copied."""
        moved_bytes = 0
        unfreed_bytes = 0  # copied since the last pause
        async with self._turn:
            while (log_start := self._log_start.address) < address:
                if unfreed_bytes >= self._segment_bytes // 2 and self._is_short_of_room():
                    await self.wait_until_freed()
                    unfreed_bytes = 0
                next_segment = log_start - log_start % self._segment_bytes + self._segment_bytes
                following = next(self._log_start.stretches(next_segment), None)
                step_end = address if following is None else min(address, following.address)
                if (step_bytes := await self._relocate(log_start, step_end)) is None:
                    break
                await self._proposals.execute(TruncateLog(step_end))
                moved_bytes += step_bytes
                unfreed_bytes += step_bytes
        return moved_bytes

    async def wait_until_freed(self) -> None:
        await trio.sleep(_FREEING_S)

    def _is_short_of_room(self) -> bool:
        """Tell whether copying on, before the last steps' segments are free, could have sends refused."""
        return not self._disks.allows(Use.SEND, self._disks.min_free_bytes)

    async def _relocate(self, log_start: int, address: int) -> int | None:
        """Copy what is needed between two addresses. Return its size, or None if there is no room for all of it."""
        moved_bytes = 0
        for page in self._relocation.pages_with_queues(log_start, address):
            if page:
                size_bytes = sum(owed.row.extent.size_bytes for owed in page)
                command, blob = await self._reader.read(log_start, size_bytes, build_relocation, page)
                # It does not wait here, since a deletion may make the rest unnecessary.
                if not self._disks.allows(Use.RELOCATION, len(blob)):
                    self._disks.note_waiting(Use.RELOCATION)
                    return None
                await self._proposals.execute(command, blob)
                moved_bytes += size_bytes + len(page) * _MOVE_OVERHEAD_BYTES
            await trio.lowlevel.checkpoint()
        return moved_bytes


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
