"""The leader's duty of deleting messages for their age, and of freeing their space."""

import logging
import time
from collections.abc import AsyncIterator
from functools import partial
from itertools import islice

import trio

from mqcluster.cluster.leader.retention.relocation import Relocator
from mqcluster.cluster.leader.retention.thinning import Thinning
from mqcluster.cluster.leader.retention.trimming import Trimmer
from mqcluster.cluster.leader.retention.usage import Usage
from mqcluster.cluster.server.time_slices import TimeSlices, UnhurriedSlices
from mqcluster.cluster.settings import Settings
from mqcluster.cluster.state.commands import QueueTrim
from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.reports import Hold
from mqcluster.replication.node import Node
from mqcluster.scheduler.state.format_constants import STRETCH_MS, TRIM_WORK
from mqcluster.storage.queues import Head, IndexedBatch, QueueId

logger = logging.getLogger("mqcluster.cluster")

_PERIOD_S = 1.0
# Looking at queues that have nothing to drop takes at most one part in this many of the time.
_FUTILE_REST = 20
# Messages expire in steps of a tenth of the retention time, or of this.
_LONGEST_STEP_MS = 60_000
_STRETCHES_PER_SLICE = 1000


class Expiry:
    """Trims each queue by its topic's retention time. Then it truncates the log if it can, and thins the rest."""

    def __init__(
        self,
        node: Node,
        machine: Machine,
        usage: Usage,
        trimmer: Trimmer,
        relocator: Relocator,
        thinning: Thinning,
        settings: Settings,
    ) -> None:
        self._node = node
        self._time = node.time
        self._log = node.log
        self._log_start = machine.log_start
        self._queues = machine.queues
        self._usage = usage
        self._trimmer = trimmer
        self._relocator = relocator
        self._thinning = thinning
        self._default_ms = round(settings.retention_s * 1000)
        self._hours = settings.delete_hours
        self._expired = 0  # everything before this address is past the broker's retention time

    async def expire_when_due(self) -> None:
        """The leader's duty."""
        while True:
            rest_s = await self._expire_once()
            await trio.sleep(rest_s)

    async def _expire_once(self) -> float:
        """Return how long to rest."""
        slices = UnhurriedSlices(self._node.heartbeat_priority)
        expired = self._log_start.gaps.skip(await self._address_by_age())
        trimmed = await self._trim(expired, slices)
        rest_s = _PERIOD_S if trimmed else max(_PERIOD_S, slices.worked_s * _FUTILE_REST)
        oldest = next(self._queues.heads(expired), None)
        address = expired if oldest is None else oldest.record_address
        log_start = self._log_start.address
        segment_bytes = self._log.segments.segment_bytes
        # A truncation is itself an entry that grows old. One that gains nothing is left out, so an idle log is still.
        gains = address > log_start and (trimmed or address // segment_bytes > log_start // segment_bytes)
        if self._node.disks.takes_sends:  # or else `compaction` frees what is cheapest first
            slices = UnhurriedSlices(self._node.heartbeat_priority)
            if gains:
                await self._relocator.truncate(address, slices)
                self._thinning.note_truncated()
                logger.debug("truncated the log at byte %s", f"{self._log_start.address:,}")
            await self._thinning.thin_where_due(max(expired, await self._emptied_before(slices)), slices)
        return rest_s

    async def _emptied_before(self, slices: TimeSlices) -> int:
        """Return the end of the part of the log in which some topic's own retention has deleted all its messages."""
        address = 0
        for name in sorted(self._usage.own_retention):
            address = max(address, self._usage.emptied_before(name, self._log.applied.end))
            await slices.yield_if_over()
        return address

    # The queues

    async def _trim(self, expired: int, slices: TimeSlices) -> bool:
        """Drop the batches that have expired, and that nobody is owed. Tell whether there were any."""
        holds: dict[str, Hold] = {}
        trims: list[QueueTrim] = []
        trimmed = False
        async for head in self._heads_to_look_at(expired, slices):
            queue_id = QueueId(head.topic_id, head.queue)
            if (name := self._log_start.topic_of(head.topic_id)) is None:  # it has been deleted
                trims.append(QueueTrim(head, 0, 0))
            else:
                layout = self._usage.layout(name)
                start, _ = self._queues.span(*queue_id)
                offset = self._expired_offset(queue_id, layout.retention_ms or self._default_ms, expired)
                if offset > start:
                    offset, hold = await self._trimmer.unowed(queue_id, offset, slices)
                    if hold is not None:
                        holds.setdefault(name, hold)
                if offset > start:
                    trims.append(QueueTrim(head, offset, layout.version))
            trimmed = trimmed or bool(trims)
            if len(trims) == TRIM_WORK:
                await self._trimmer.trim(trims)
                trims = []
        await self._trimmer.trim(trims)
        self._usage.expired_holds = holds
        return trimmed

    async def _heads_to_look_at(self, expired: int, slices: TimeSlices) -> AsyncIterator[Head]:
        """Yield the queues that are older than the broker's retention time, and those of topics with a shorter one."""
        first: Head | None = None
        async for head in slices.paged(partial(self._queues.heads, expired), first, lambda last: last):
            yield head
        for name in sorted(self._usage.own_retention):
            if 0 < self._usage.layout(name).retention_ms < self._default_ms:
                for queue_id in self._usage.queues_of(name):
                    oldest = next(self._queues.batches(*queue_id, 0), None)
                    if oldest is not None and oldest.first_extent.record_address >= expired:
                        yield Head(oldest.first_extent.record_address, *queue_id)
                    await slices.yield_if_over()
            await slices.yield_if_over()

    def _expired_offset(self, queue_id: QueueId, retention_ms: int, expired: int) -> int:
        """Return where a queue's expired batches end."""
        now_ms = self._time.earliest_ms()
        if (horizon_ms := self._horizon_ms(retention_ms)) is None:
            return 0

        def is_expired(batch: IndexedBatch) -> bool:
            address = batch.first_extent.address
            # These go in step with the truncation, which so finds nothing to relocate, and leaves nothing to thin.
            if retention_ms >= self._default_ms and address >= expired:
                return False
            if batch.stored_ms <= now_ms + _LONGEST_STEP_MS:
                return batch.stored_ms <= horizon_ms
            # A date in the future came from a wrong clock. That batch goes by the dates of what follows it in the log.
            if retention_ms <= self._default_ms and address < expired:
                return True
            return address < self._log_start.address_before(horizon_ms) != self._log_start.address

        return self._queues.offset_before(*queue_id, is_expired)

    # The time

    def _horizon_ms(self, retention_ms: int) -> int | None:
        """Return up to when messages have expired, if any have, by a time that a majority's clocks have reached."""
        now_ms = self._time.earliest_ms()
        # A backup's messages may be of any age, so they get a full retention time from the restore on.
        if now_ms < self._node.replica.membership.applied.restored_ms + retention_ms:
            return None
        if self._hours and time.localtime(now_ms / 1000).tm_hour not in self._hours:
            return None
        step_ms = max(1, min(retention_ms // 10, _LONGEST_STEP_MS))
        return now_ms - now_ms % step_ms - retention_ms

    async def _address_by_age(self) -> int:
        """Return the end of the stretches that are past the broker's retention time."""
        now_ms = self._time.earliest_ms()
        if (horizon_ms := self._horizon_ms(self._default_ms)) is None:
            return 0
        address = self._expired
        after_old = False
        while page := list(islice(self._log_start.stretches(address), _STRETCHES_PER_SLICE)):
            for start, time_ms in page:
                if after_old:
                    self._expired = start
                after_old = time_ms <= horizon_ms - STRETCH_MS
                # A date in the future came from a wrong clock. That stretch goes with the next one that expires.
                if not after_old and time_ms <= now_ms + _LONGEST_STEP_MS:
                    return self._expired
            address = page[-1][0] + 1
            if after_old and len(page) < _STRETCHES_PER_SLICE:
                self._expired = self._log.applied.end
            await trio.lowlevel.checkpoint()
        return self._expired
