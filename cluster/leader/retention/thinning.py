"""Freeing what is no longer needed in the middle of the log, while the records around it keep their addresses.

Records that are mostly needed stay where they are, however old, so a topic that is kept for ever is not copied again
and again. The few batches that lie among expired ones are relocated once, side by side, and then stay too.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from mqcluster.cluster.leader.retention.relocation import Relocator
from mqcluster.cluster.leader.retention.survey import Survey
from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.state.commands import LogRange, ThinLog
from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.limits import KIB
from mqcluster.protocol.util import ranges
from mqcluster.protocol.util.clock import current_clock
from mqcluster.replication.leadership import Proposals
from mqcluster.replication.log_reader import LogReader
from mqcluster.storage.log import CommitLog
from mqcluster.storage.queues import BatchesDropped
from mqcluster.storage.segments import Segments

# The file system frees whole pages, so a shorter run of records would waste much of its room.
_ISLAND_BYTES = 16 * KIB
_STRETCHES_PER_SURVEY = 2048
# Thinning must gain this much, which pays for its own entries, and this share of what it has looked at.
_LEAST_GAIN_BYTES = 512
_LEAST_GAIN = 1 / 64
# A segment is thinned once this share of it has been dropped; or the second share, once no more has been for a while.
_DUE_SHARE = 1 / 2
_QUIET_DUE_SHARE = 1 / 8
_QUIET_S = 3.0
# An old segment with rows that may go unannounced is looked at again after this time, or so many times the last look's.
_REVISIT_S = 10.0
_REVISIT_REST = 200
_OLD_SEGMENTS_WORK_S = 0.05  # in one pass


class Effort(NamedTuple):
    """How much copying the space is worth."""

    density: float  # records of which less than this share is needed are given up, and that share is copied
    whole_files: bool = False  # a segment goes whole or not at all. That frees what punching holes has not
    least_gain: float = _LEAST_GAIN


# So at most half as much again as is needed stays on disk, and at most two bytes are copied for each one freed.
ROUTINE = Effort(2 / 3)


class _Visit(NamedTuple):
    """The last time that a full segment was thinned."""

    futile: frozenset[Effort]  # these can free nothing more in it, unless a `BatchesDropped` tells of it
    again_at: float


class Thinning:
    """Thins the log one segment at a time. A segment is known here by the address at which it starts."""

    def __init__(
        self, proposals: Proposals, reader: LogReader, log: CommitLog, machine: Machine, relocator: Relocator
    ) -> None:
        self._proposals = proposals
        self._reader = reader
        self._log = log
        self._segment_bytes = log.segments.segment_bytes
        self._island_bytes = min(_ISLAND_BYTES, self._segment_bytes // 16)
        self._log_start = machine.log_start
        self._relocation = machine.relocation
        self._relocator = relocator
        self._clock = current_clock()
        self._news: list[BatchesDropped] = []
        self._dropped_bytes: Counter[int] = Counter()  # by segment, since it was last thinned. It is an estimate
        self._dropped_at: dict[int, float] = {}
        self._visits: dict[int, _Visit] = {}

    def note_dropped(self, dropped: BatchesDropped) -> None:
        if dropped.size_bytes:
            self._news.append(dropped)

    def note_truncated(self) -> None:
        """What was dropped before the log's start has just gone with the truncation, and is no reason to thin."""
        log_start = self._log_start.address
        self._news = [dropped for dropped in self._news if dropped.end is None or dropped.end > log_start]

    async def thin_where_due(self, expired_before: int, slices: TimeSlices) -> None:
        """Thin the full segments that have lost many batches, and slowly those in which any topic has expired.

        The latter may hold what no `BatchesDropped` tells of, such as the first copies of released timers, or what
        was dropped under an earlier leader.
        """
        await self._take_news(slices)
        full_end = self._full_end
        for segment in sorted(self._dropped_bytes):
            if segment < full_end and self._is_due(segment):
                await self._thin(segment, ROUTINE, slices)
            await slices.yield_if_over()
        stop_at_s = slices.worked_s + _OLD_SEGMENTS_WORK_S
        for segment in self._segments_before(min(full_end, expired_before - expired_before % self._segment_bytes)):
            visit = self._visits.get(segment)
            if visit is None or (self._clock.monotonic() >= visit.again_at and not self._is_done(segment, ROUTINE)):
                await self._thin(segment, ROUTINE, slices)
                if slices.worked_s > stop_at_s:
                    return
            await slices.yield_if_over()

    async def thin_until(
        self, is_enough: Callable[[], bool], effort: Effort, slices: TimeSlices, *, only_full_segments: bool = False
    ) -> int:
        """Thin all that can be, from the oldest segment on. Return how many bytes that has gained."""
        await self._take_news(slices)
        gained_bytes = 0
        for segment in self._segments_before(self._full_end if only_full_segments else self._log.applied.end):
            if is_enough():
                break
            if not self._is_done(segment, effort):
                gained_bytes += await self._thin(segment, effort, slices)
            await slices.yield_if_over()
        return gained_bytes

    # Which segments

    @property
    def _full_end(self) -> int:
        return self._log.applied.end - self._log.applied.end % self._segment_bytes

    def _segments_before(self, end: int, start: int = 0) -> Iterator[int]:
        """Yield those of which something is kept."""
        while (start := self._log_start.gaps.skip(start)) < end:
            segment = start - start % self._segment_bytes
            yield segment
            start = segment + self._segment_bytes

    def _kept_bytes(self, segment: int) -> int:
        return self._log_start.gaps.kept_bytes(segment, segment + self._segment_bytes)

    async def _take_news(self, slices: TimeSlices) -> None:
        """Spread the dropped bytes evenly over the part of the log that they were in."""
        news = [dropped for dropped in self._news if dropped.end is not None]
        if anywhere_bytes := sum(dropped.size_bytes for dropped in self._news if dropped.end is None):
            news.append(BatchesDropped(0, None, anywhere_bytes))
        self._news = []
        gaps = self._log_start.gaps
        for dropped in news:
            end = dropped.end or self._log.applied.end
            share = min(1, dropped.size_bytes / max(1, gaps.kept_bytes(dropped.start, end)))
            for segment in self._segments_before(end, dropped.start):
                kept_bytes = gaps.kept_bytes(max(dropped.start, segment), min(end, segment + self._segment_bytes))
                self._dropped_bytes[segment] += math.ceil(share * kept_bytes)
                if dropped.end is not None:
                    self._dropped_at[segment] = self._clock.monotonic()
                await slices.yield_if_over()
        for by_segment in (self._dropped_bytes, self._dropped_at, self._visits):
            for segment in [segment for segment in by_segment if gaps.skip(segment) >= segment + self._segment_bytes]:
                del by_segment[segment]

    def _is_due(self, segment: int) -> bool:
        is_quiet = self._clock.monotonic() >= self._dropped_at.get(segment, -math.inf) + _QUIET_S
        share = _QUIET_DUE_SHARE if is_quiet else _DUE_SHARE
        return self._dropped_bytes[segment] >= share * self._kept_bytes(segment)

    def _is_done(self, segment: int, effort: Effort) -> bool:
        """Tell whether thinning a segment again is known to be of no use."""
        return effort.least_gain > 0 and effort in self._futile_efforts(segment)

    def _futile_efforts(self, segment: int) -> frozenset[Effort]:
        visit = self._visits.get(segment)
        is_unchanged = self._dropped_bytes[segment] < _LEAST_GAIN * self._kept_bytes(segment)
        return visit.futile if visit is not None and is_unchanged else frozenset()

    # One segment

    async def _thin(self, segment: int, effort: Effort, slices: TimeSlices) -> int:
        """Thin the stretches that lie in a segment, in whole or in part. Return the gain."""
        end = segment + self._segment_bytes
        began_s = slices.worked_s
        gained_bytes = 0
        is_final = True
        async with self._relocator.turn:
            futile = self._futile_efforts(segment) | {effort}
            self._dropped_bytes.pop(segment, None)
            address = self._log_start.stretch_around(self._log_start.gaps.skip(segment)) or segment
            while len(starts := self._next_starts(address, end)) > 1:
                survey = await self._survey(starts, slices)
                step_bytes = await self._thin_surveyed(segment, survey, effort, slices)
                gained_bytes += step_bytes or 0
                is_final = is_final and survey.has_only_first_copies and step_bytes is not None
                address = starts[-1]
        rest_s = max(_REVISIT_S, (slices.worked_s - began_s) * _REVISIT_REST * len(self._visits))
        self._visits[segment] = _Visit(
            futile if is_final and address >= end else frozenset(), self._clock.monotonic() + rest_s
        )
        return gained_bytes

    def _next_starts(self, address: int, end: int) -> list[int]:
        """Return where some stretches start, and then where the next does. The newest is still growing, so is left."""
        starts = (stretch.address for stretch in self._log_start.stretches(address))
        inside = list(takewhile(lambda start: start < end, islice(starts, _STRETCHES_PER_SURVEY)))
        following = next(self._log_start.stretches(inside[-1] + 1), None) if inside else None
        return inside if following is None else [*inside, following.address]

    async def _survey(self, starts: list[int], slices: TimeSlices) -> Survey:
        survey = Survey(starts, self._log_start.gaps, self._island_bytes)
        for page in self._relocation.pages_with_queues(starts[0], starts[-1]):
            for owed in page:
                survey.add(owed)
            await slices.yield_if_over()
        return survey

    async def _thin_surveyed(self, segment: int, survey: Survey, effort: Effort, slices: TimeSlices) -> int | None:
        """Return the gain, or None if there was no room for the copies."""
        surveyed_bytes = sum(map(len, survey.stretches))
        if effort.whole_files:
            # Each byte that is kept stands for this many on the disk.
            on_disk = self._log.segments.allocated_bytes(segment) / max(1, self._kept_bytes(segment))
            is_sparse = survey.needed_bytes < effort.density * surveyed_bytes * on_disk
            sparse = list(survey.with_needed_bytes()) if is_sparse else []
            going = _bounds_of([stretch for stretch, _ in sparse])
            gain_bytes = min(self._segment_bytes, round(surveyed_bytes * on_disk) - survey.needed_bytes)
        else:
            sparse = survey.sparse_stretches(effort.density)
            going, copied_bytes = await self._less_dense_records(sparse, survey, effort.density)
            gain_bytes = ranges.size(going) - copied_bytes
        if not going or gain_bytes < max(_LEAST_GAIN_BYTES, effort.least_gain * surveyed_bytes):
            return 0
        pages = self._relocation.pages_with_queues(going[0], going[-1])
        leaving = ([owed for owed in page if ranges.contains(going, owed.row.extent.address)] for page in pages)
        if survey.needed_bytes and not await self._relocator.relocate(leaving, slices):
            await self._give_up(_bounds_of([stretch for stretch, size_bytes in sparse if not size_bytes]))
            return None
        await self._give_up(going)
        return gain_bytes

    async def _less_dense_records(
        self, sparse: list[tuple[range, int]], survey: Survey, density: float
    ) -> tuple[tuple[int, ...], int]:
        """Return the bounds of some stretches without the records that can stay, and what is needed of the rest."""
        going = _bounds_of([stretch for stretch, _ in sparse])
        needed_bytes = sum(size_bytes for _, size_bytes in sparse)
        for address, size_bytes in survey.large_records().items():
            if ranges.contains(going, address):
                record_end = await self._record_end(address, going[-1])
                if size_bytes >= density * (record_end - address):
                    going = ranges.without(going, address, record_end)
                    needed_bytes -= size_bytes
        return going, needed_bytes

    async def _record_end(self, address: int, limit: int) -> int:
        """Only a record that has passed its checksum says truly where it ends."""
        records = await self._reader.read(address, limit - address, Segments.read_entries, address, limit, KIB)
        return records.entries[0].end

    async def _give_up(self, bounds: ranges.Bounds) -> None:
        gaps = list(map(LogRange, bounds[::2], bounds[1::2]))
        for first in range(0, len(gaps), ThinLog.bound.items):
            await self._proposals.execute(ThinLog(gaps[first : first + ThinLog.bound.items]))


def _bounds_of(stretches: list[range]) -> tuple[int, ...]:
    return ranges.union((), [bound for stretch in stretches for bound in (stretch.start, stretch.stop)])
