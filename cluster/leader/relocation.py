"""Reading from the log the bytes that a `Relocate` command carries forward (see `state.relocation`)."""

from mqcluster.cluster.state.commands import Relocate, RelocatedRow
from mqcluster.cluster.state.relocation import OwedRow, Stored
from mqcluster.protocol.codec import Buffer
from mqcluster.scheduler.sorted_batches import rest_of_sorted_batch
from mqcluster.scheduler.state.delays import DelayedBatch
from mqcluster.storage.queues import read_extents
from mqcluster.storage.segments import Segments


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
