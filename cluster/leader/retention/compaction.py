"""The leader's duty of freeing a nearly full disk without deleting anything.

Cancelled timers and the first copies of released ones may stay in the log until the retention time is
over. When a disk is nearly full that cannot wait, and their space is worth more copying than usual.
"""

import logging
from typing import NamedTuple

import trio

from mqcluster.cluster.leader.retention.relocation import Relocator
from mqcluster.cluster.leader.retention.thinning import Effort, Thinning
from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.replication.disk_space import Use
from mqcluster.replication.node import Node

logger = logging.getLogger("mqcluster.cluster")

_PERIOD_S = 0.25
# Surveys that find nothing to free take at most one part in this many of the time, or half while releases wait.
_FUTILE_REST = 20
_FUTILE_REST_FOR_RELEASES = 1
# What is nearly free goes first. Timers that waited for that room may make the next segments cheaper.
_EFFORTS = (Effort(1 / 9), Effort(1 / 9, whole_files=True), Effort(8 / 9), Effort(8 / 9, whole_files=True))
# Releases that wait for room may have no other way to get it, and their first copies may be thinly spread.
_EFFORTS_FOR_RELEASES = (*_EFFORTS, Effort(63 / 64, least_gain=0), Effort(63 / 64, whole_files=True))


class _FutileSurvey(NamedTuple):
    """A look at the whole log that found nothing to free."""

    log_end: int  # when it began
    efforts: list[Effort]
    ended_at: float
    worked_s: float


class Compaction:
    """Thins the log as far as that frees space, while any member's disk is nearly full."""

    def __init__(self, node: Node, thinning: Thinning, relocator: Relocator) -> None:
        self.is_futile = False  # the last survey found nothing to free
        self._node = node
        self._log = node.log
        self._disks = node.disks
        self._thinning = thinning
        self._relocator = relocator
        self._futile_survey: _FutileSurvey | None = None

    def wake(self) -> None:
        """Something may have been deleted."""
        self._futile_survey = None

    def _has_room(self) -> bool:
        return not (self._disks.is_crowded or self._disks.full_members())

    async def compact_when_full(self) -> None:
        """The leader's duty."""
        while True:
            await trio.sleep(_PERIOD_S)
            if self._has_room():
                self.is_futile = False
                self._futile_survey = None
            elif self._is_worth_a_survey():
                log_end, efforts = self._log.applied.end, self._efforts()
                slices = TimeSlices(self._node.heartbeat_priority)
                await self._compact(slices)
                survey = _FutileSurvey(log_end, efforts, trio.current_time(), slices.worked_s)
                self._futile_survey = survey if self.is_futile else None

    def _is_worth_a_survey(self) -> bool:
        last = self._futile_survey
        if last is None or last.efforts != self._efforts():
            return True
        rest = _FUTILE_REST_FOR_RELEASES if self._disks.is_waiting(Use.COPY) else _FUTILE_REST
        return last.log_end != self._log.applied.end and trio.current_time() >= last.ended_at + rest * last.worked_s

    def _efforts(self) -> list[Effort]:
        efforts = _EFFORTS_FOR_RELEASES if self._disks.is_waiting(Use.COPY) else _EFFORTS
        return [effort for effort in efforts if effort.whole_files or self._node.segment_gc.can_punch]

    async def _compact(self, slices: TimeSlices) -> None:
        for effort in self._efforts():
            if gained_bytes := await self._thinning.thin_until(self._has_room, effort, slices, only_full_segments=True):
                self.is_futile = False
                logger.info("a disk is nearly full; compaction has freed %s bytes of the log", f"{gained_bytes:,}")
                await self._relocator.wait_until_freed()
                return
        self.is_futile = True
