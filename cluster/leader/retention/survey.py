"""Finding out which records of a part of the log are worth keeping where they are."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from mqcluster.cluster.state.relocation import OwedRow, Stored
from mqcluster.scheduler.state.delays import DelayedBatch
from mqcluster.scheduler.state.format_constants import DUE_TIME_BYTES
from mqcluster.storage.gaps import Gaps
from mqcluster.storage.queues import BATCH_OVERHEAD_BYTES, IndexedBatch


def needed_bytes(row: Stored) -> int:
    """Return what a copy of a row's bytes takes of the log. A sorted batch's leaves out what was released."""
    if isinstance(row, DelayedBatch) and row.cursor is not None:
        return row.messages * DUE_TIME_BYTES + row.size_bytes - row.cursor + BATCH_OVERHEAD_BYTES
    return row.extent.size_bytes + BATCH_OVERHEAD_BYTES


class Survey:
    """How much is needed of each of some stretches. Its memory does not grow with the number of rows."""

    def __init__(self, starts: list[int], gaps: Gaps, island_bytes: int) -> None:
        """The last of `starts` is where the stretches end. Less than `island_bytes` is not kept between two gaps."""
        self.stretches = [range(start, gaps.run_end(start, end)) for start, end in pairwise(starts)]
        self.has_only_first_copies = True  # of batches in queues, whose end `BatchesDropped` tells exactly
        self._starts = starts
        self._island_bytes = island_bytes
        self._by_stretch = [0] * len(self.stretches)
        self._by_record: Counter[int] = Counter()  # only of the records that may be large enough to stay alone

    def add(self, owed: OwedRow) -> None:
        row = owed.row
        extent = row.extent
        size_bytes = needed_bytes(row)
        self._by_stretch[bisect_right(self._starts, extent.address) - 1] += size_bytes
        if extent.address + extent.size_bytes - extent.record_address >= self._island_bytes // 4:
            self._by_record[extent.record_address] += size_bytes
        if not (isinstance(row, IndexedBatch) and row.first_extent == extent):
            self.has_only_first_copies = False

    @property
    def needed_bytes(self) -> int:
        return sum(self._by_stretch)

    def with_needed_bytes(self) -> Iterator[tuple[range, int]]:
        return zip(self.stretches, self._by_stretch, strict=True)

    def sparse_stretches(self, density: float) -> list[tuple[range, int]]:
        """Return those of which less than this share is needed, and any tiny runs between them; and what each needs."""
        sparse: list[tuple[range, int]] = []
        run: list[tuple[range, int]] = []

        def end_run() -> None:
            if sum(len(stretch) for stretch, _ in run) < self._island_bytes:
                sparse.extend(run)
            run.clear()

        for stretch, size_bytes in self.with_needed_bytes():
            if size_bytes >= density * len(stretch):
                run.append((stretch, size_bytes))
            else:
                end_run()
                sparse.append((stretch, size_bytes))
        end_run()
        return sparse

    def large_records(self) -> dict[int, int]:
        """Return, by address, how much is needed of each record that has enough to stay between two gaps."""
        return {address: size for address, size in self._by_record.items() if size >= self._island_bytes}
