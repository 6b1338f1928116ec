"""The leader's duty of retention: choosing where to truncate the log, and refusing sends when it cannot."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, islice, takewhile

import trio

from mqcluster.cluster.filters.compiler import compile_accepted
from mqcluster.cluster.leader.compaction import Compaction
from mqcluster.cluster.leader.delivery import Deliverer, Source
from mqcluster.cluster.leader.owed import OwedMessages
from mqcluster.cluster.leader.relocation import Truncator
from mqcluster.cluster.settings import Settings
from mqcluster.cluster.state.commands import SkipFiltered, TrimQueues
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.protocol.errors import DiskFull
from mqcluster.protocol.groups import EVERYTHING, is_retries, queue_of
from mqcluster.protocol.reports import Hold
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import Alarm
from mqcluster.replication.disk_space import DiskSpace
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.leadership import Proposals
from mqcluster.replication.raft.membership import Membership
from mqcluster.scheduler.state.format_constants import STRETCH_MS, TRIM_WORK
from mqcluster.storage.log import CommitLog
from mqcluster.storage.queues import Head

logger = logging.getLogger("mqcluster.cluster")

_PERIOD_S = 1.0
_SHORTEST_REST_S = 0.05
# Messages expire in steps of a tenth of the retention time, or of this.
_LONGEST_STEP_MS = 60_000
# A log that has grown past the first share of its size limit is truncated to the second.
_TRUNCATE_ABOVE = 7 / 8
_TRUNCATE_TO = 3 / 4
# When a log is nothing but messages that must be kept, moving them takes at most one part in this many of the time.
_FUTILE_REST = 20
_STRETCHES_PER_SLICE = 1000


@dataclass
class _Pass:
    """The truncations for size that together drop or relocate everything up to `end`."""

    end: int
    moved_bytes: int = 0
    moving_s: float = 0.0
    # After a pass that gained nothing, the next waits until the log has grown past this end, and until this time.
    futile_at_end: int | None = None
    retry_at: float = 0.0


class Retention:
    """Truncates the log by age and by size, but never past a message that a consumer group is owed."""

    def __init__(
        self,
        proposals: Proposals,
        group_time: GroupTime,
        log: CommitLog,
        membership: Membership,
        deliverer: Deliverer,
        machine: Machine,
        disks: DiskSpace,
        truncator: Truncator,
        compaction: Compaction,
        settings: Settings,
    ) -> None:
        self._hold: Hold | None = None
        self._proposals = proposals
        self._time = group_time
        self._log = log
        self._membership = membership
        self._deliverer = deliverer
        self._log_start = machine.log_start
        self._queues = machine.queues
        self._disks = disks
        self._truncator = truncator
        self._compaction = compaction
        self._subscriptions = machine.consumer_groups.subscriptions
        self._offsets = machine.consumer_groups.offsets
        self._age_ms = round(settings.retention_s * 1000)
        self._hours = settings.delete_hours
        self._limit_bytes = settings.retention_bytes or math.inf
        self._has_users = settings.credentials is not None
        self._alarm = Alarm()
        self._expired = 0  # everything before this address is past the retention time
        self._pass: _Pass | None = None
        self._mostly_owed = False  # most of what the last truncation passed had to be moved

    @property
    def hold(self) -> Hold | None:
        """What keeps the log from being truncated as far as the settings say, or as a full disk needs."""
        return self._hold or (None if self._disks.takes_sends else self._compaction.hold)

    @property
    def size_bytes(self) -> int:
        return self._log.applied.end - self._log_start.address

    def is_full(self) -> bool:
        """Tell whether to refuse sends. A log that only waits for its next truncation is not full."""
        size_bytes = self._log.last.end - self._log_start.address
        if size_bytes < self._limit_bytes * _TRUNCATE_ABOVE:
            return False
        self._alarm.ring_by(0)
        return size_bytes >= self._limit_bytes and self._hold is not None

    def check_room(self) -> None:
        if self.is_full():
            raise DiskFull(
                f"the log has reached its size limit of {self._limit_bytes:,} bytes (--retention-size), so sends "
                f"are refused. Reading still works. {self.explain_hold()}"
            )

    def explain_hold(self) -> str:
        """Say, for a sender, why the log is not truncated. With users, it may have no right to know of that topic."""
        if (hold := self.hold) is None:
            return ""
        if self._has_users:
            return "To see what holds the log, run: mqcluster status"
        return f"Retention cannot cut the log. {hold.explain()}"

    async def truncate_when_due(self) -> None:
        """The leader's duty."""
        while True:
            await self._truncate_once()
            await trio.sleep(_SHORTEST_REST_S)
            await self._alarm.sleep_until(trio.current_time() + _PERIOD_S)

    async def _truncate_once(self) -> None:
        by_age = 0 if self._is_newly_restored() else await self._address_by_age()
        by_size = self._address_by_size()
        address, holder = await self._first_owed(max(by_age, by_size))
        self._note_hold(holder)
        log_start = self._log_start.address
        segment_bytes = self._log.segments.segment_bytes
        trims = next(self._queues.heads(address), None) is not None
        # A truncation is itself an entry that grows old. One that gains nothing is left out, so an idle log is still.
        if not (trims or by_size or address // segment_bytes > log_start // segment_bytes):
            return
        while next(self._queues.heads(address), None) is not None:
            if not await self._proposals.execute(TrimQueues(address, in_steps=True)):
                return  # a group has been created or reset since
        if not self._disks.takes_sends:
            self._compaction.wake()  # which truncates only where that frees space
        elif address > log_start:
            await self._truncate(log_start, address)

    async def _truncate(self, log_start: int, address: int) -> None:
        started = current_clock().monotonic()
        moved_bytes = await self._truncator.truncate(address)
        self._mostly_owed = 2 * moved_bytes > address - log_start
        if self._pass is not None:
            self._pass.moved_bytes += moved_bytes
            self._pass.moving_s += current_clock().monotonic() - started
        logger.debug("truncated the log at byte %s", f"{self._log_start.address:,}")

    def _is_newly_restored(self) -> bool:
        """A backup's messages may be of any age, so they get a full retention time from the restore on."""
        restored_ms = self._membership.applied.restored_ms
        return restored_ms > 0 and self._time.earliest_ms() < restored_ms + self._age_ms

    async def _address_by_age(self) -> int:
        """Return the end of the stretches that have expired, by a time that a majority's clocks have reached."""
        now_ms = self._time.earliest_ms()
        step_ms = max(1, min(self._age_ms // 10, _LONGEST_STEP_MS))
        if self._hours and time.localtime(now_ms / 1000).tm_hour not in self._hours:
            return 0
        horizon_ms = now_ms - now_ms % step_ms - self._age_ms - STRETCH_MS
        address = self._expired
        after_old = False
        while page := list(islice(self._log_start.stretches(address), _STRETCHES_PER_SLICE)):
            for start, time_ms in page:
                if after_old:
                    self._expired = start
                after_old = time_ms <= horizon_ms
                # A date in the future came from a wrong clock. That stretch goes with the next one that expires.
                if not after_old and time_ms <= now_ms + _LONGEST_STEP_MS:
                    return self._expired
            address = page[-1][0] + 1
            if after_old and len(page) < _STRETCHES_PER_SLICE:
                self._expired = self._log.applied.end
            await trio.lowlevel.checkpoint()
        return self._expired

    def _address_by_size(self) -> int:
        """Return where the size limit asks for a truncation, or 0."""
        end = self._log.applied.end
        if self.size_bytes < self._limit_bytes * _TRUNCATE_ABOVE:
            self._pass = None
            return 0
        last = self._pass
        if last is None or self._log_start.address >= last.end:
            if last is not None and self._is_resting_after(last):
                self._mostly_owed = True
                return 0
            self._pass = _Pass(end)
        wanted = end - int(self._limit_bytes * _TRUNCATE_TO)
        return next((start for start, _ in self._log_start.stretches(wanted)), end)

    def _is_resting_after(self, finished: _Pass) -> bool:
        if finished.moved_bytes < self._limit_bytes * _TRUNCATE_TO:
            return False
        now = current_clock().monotonic()
        if finished.futile_at_end is None:
            finished.futile_at_end = self._log.applied.end
            finished.retry_at = now + finished.moving_s * _FUTILE_REST
        return self._log.applied.end == finished.futile_at_end or now < finished.retry_at

    def _note_hold(self, holder: Subscription | None) -> None:
        hold = Hold(None, None, None) if self._mostly_owed and self._pass is not None else None
        if holder is not None:
            hold = Hold(holder.group, holder.topic, holder.broadcast or None)
        self._hold = hold

    async def _first_owed(self, address: int) -> tuple[int, Subscription | None]:
        """Return the first record before `address` that a group is owed, and its subscription; else `address`."""
        holder: Subscription | None = None
        after: Head | None = None
        looks = count(1)
        while heads := list(islice(self._queues.heads(address, after), TRIM_WORK)):
            for after in heads:
                for subscription, stream in self._readers(after):
                    if after.record_address < address and (owed := await self._owed_to(subscription, stream, address)):
                        address = owed
                        holder = subscription
                    if not next(looks) % TRIM_WORK:
                        await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()
        return address, holder

    def _readers(self, head: Head) -> Iterator[tuple[Subscription, int]]:
        """Yield a queue's readers. They are read in pages, so the state may change between any two."""
        after_id = 0
        while page := self._log_start.readers(head.topic_id, head.queue, after_id, TRIM_WORK):
            yield from page
            last, _ = page[-1]
            after_id = last.id

    async def _owed_to(self, subscription: Subscription, stream: int, address: int) -> int | None:
        """Return the first record before `address` that a subscription is owed. Skip what its filter rejects."""
        offsets = self._offsets
        queue = queue_of(stream)
        spelling = subscription.filter or EVERYTHING
        filter_ = compile_accepted(*EVERYTHING if is_retries(stream) else spelling)
        while True:
            offset = self._log_start.first_owed(subscription, stream)
            batches = self._queues.batches(*subscription.place(stream), offset)
            first = next(batches, None)
            if first is None or first.first_extent.record_address >= address:
                return None
            if filter_.passes is None or self._subscriptions.get(subscription.id) != subscription:
                return first.first_extent.record_address
            old = takewhile(lambda batch: batch.first_extent.record_address < address, chain([first], batches))
            epoch = offsets.ownership(subscription, queue).epoch
            sources = (Source(batch, stream, offset, filter=filter_) for batch in old)
            wanted = await self._deliverer.first_wanted(OwedMessages(offsets, subscription).among(sources))
            if wanted == offset:
                return first.first_extent.record_address
            await self._proposals.execute(SkipFiltered(subscription.id, queue, epoch, spelling, wanted))
