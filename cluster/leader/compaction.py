"""The leader's duty of freeing a nearly full disk without deleting anything.

Deleted topics, cancelled timers and the first copies of released ones stay in the log until it is truncated past them.
When a disk is nearly full, that cannot wait for the messages between them to expire. So those are relocated.
"""

import logging
from collections import Counter
from dataclasses import dataclass, field

import trio

from mqcluster.cluster.leader.relocation import Truncator
from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.reports import Hold
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import Alarm
from mqcluster.replication.disk_space import DiskSpace
from mqcluster.storage.log import CommitLog
from mqcluster.storage.queues import QUEUED_BATCHES, topic_of_batch

logger = logging.getLogger("mqcluster.cluster")

_PERIOD_S = 0.25
# Surveys that find nothing to free take at most one part in this many of the time.
_FUTILE_REST = 20
# A compaction copies at most this many bytes for each one that it frees.
_MOST_COPIED = 8
_ROW_OVERHEAD_BYTES = 40  # of a relocated row, in the log


@dataclass
class _Survey:
    """What is still needed in the log."""

    bytes_by_segment: Counter[int] = field(default_factory=Counter)
    queued_bytes: Counter[int] = field(default_factory=Counter)  # by the id of a topic, or of a subscription
    waiting_bytes: int = 0  # of timers, open transactions and dead letters


class Compaction:
    """Truncates the log as far as that frees space, while any member's disk is nearly full."""

    def __init__(self, log: CommitLog, machine: Machine, disks: DiskSpace, truncator: Truncator) -> None:
        self.hold: Hold | None = None  # what fills the log, if the last survey found nothing to free
        self._log = log
        self._log_start = machine.log_start
        self._relocation = machine.relocation
        self._topics = machine.topics
        self._subscriptions = machine.consumer_groups.subscriptions
        self._disks = disks
        self._truncator = truncator
        self._alarm = Alarm()

    def wake(self) -> None:
        """Something may have been deleted."""
        self._alarm.ring_by(trio.current_time() + _PERIOD_S)

    async def compact_when_full(self) -> None:
        """The leader's duty."""
        surveyed_end = 0
        rest_s = _PERIOD_S
        while True:
            await self._alarm.sleep_until(trio.current_time() + rest_s)
            rest_s = _PERIOD_S
            if not self._disks.full_members():
                self.hold = None
                surveyed_end = 0
            elif surveyed_end != self._log.applied.end:
                surveyed_end = self._log.applied.end
                rest_s = max(rest_s, await self._compact(surveyed_end))
                if self.hold is None:
                    surveyed_end = 0  # it may have stopped for lack of room

    async def _compact(self, end: int) -> float:
        """Return how long to rest."""
        started = current_clock().monotonic()
        survey = await self._survey(end)
        rest_s = (current_clock().monotonic() - started) * _FUTILE_REST
        # What is nearly free goes first. Timers that waited for that room may make the next segments cheaper.
        address = self._worthwhile_address(survey, end, 1 / _MOST_COPIED)
        address = address or self._worthwhile_address(survey, end, _MOST_COPIED)
        if address <= self._log_start.address:
            self.hold = self._largest_part(survey)
            return rest_s
        self.hold = None
        log_start = self._log_start.address
        await self._truncator.truncate(address)
        if self._log_start.address == log_start:
            return rest_s
        logger.info("a disk is nearly full; compacted %s bytes of the log", f"{self._log_start.address - log_start:,}")
        await self._truncator.wait_until_freed()
        return 0

    async def _survey(self, end: int) -> _Survey:
        survey = _Survey()
        segment_bytes = self._log.segments.segment_bytes
        for page in self._relocation.pages_with_queues(self._log_start.address, end):
            for owed in page:
                extent = owed.row.extent
                survey.bytes_by_segment[extent.address // segment_bytes] += extent.size_bytes + _ROW_OVERHEAD_BYTES
                if owed.table == QUEUED_BATCHES:
                    survey.queued_bytes[topic_of_batch(owed.key)] += extent.size_bytes
                else:
                    survey.waiting_bytes += extent.size_bytes
            await trio.lowlevel.checkpoint()
        return survey

    def _worthwhile_address(self, survey: _Survey, end: int, most_copied: float) -> int:
        """Return the end of the last run of segments that copies at most so many bytes for each one freed, or 0."""
        segment_bytes = self._log.segments.segment_bytes
        address = 0
        freed_bytes = 0
        copied_bytes = 0
        for segment in range(self._log_start.address // segment_bytes, end // segment_bytes):
            copied_bytes += survey.bytes_by_segment[segment]
            freed_bytes += segment_bytes - survey.bytes_by_segment[segment]
            if freed_bytes >= max(segment_bytes // 2, copied_bytes / most_copied):
                address = (segment + 1) * segment_bytes
                freed_bytes = 0
                copied_bytes = 0
        return address and next((stretch.address for stretch in self._log_start.stretches(address)), end)

    def _largest_part(self, survey: _Survey) -> Hold:
        if survey.queued_bytes.total() <= survey.waiting_bytes:
            return Hold(None, None, None)
        ((owner_id, _),) = survey.queued_bytes.most_common(1)
        subscription = self._subscriptions.get(owner_id)
        return Hold(None, self._topics.name_of(owner_id) if subscription is None else subscription.topic, None)
