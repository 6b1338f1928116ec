"""The leader's duty of retention: choosing where to cut the log, and refusing sends when it cannot."""

import logging
import math
import time
from dataclasses import dataclass
from itertools import chain, count, islice, takewhile

import trio

from mqcluster.cluster.filters.compiler import compile_accepted
from mqcluster.cluster.handlers.deliveries import Source, first_wanted
from mqcluster.cluster.leader.relocation import build_relocation
from mqcluster.cluster.settings import Settings
from mqcluster.cluster.state.commands import SkipFiltered, TrimQueues, TruncateLog
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.protocol.errors import DiskFull
from mqcluster.protocol.groups import EVERYTHING, is_retries, queue_of
from mqcluster.protocol.reports import Hold
from mqcluster.protocol.util.tasks import Alarm
from mqcluster.replication.node import Node
from mqcluster.scheduler.state.format_constants import STRETCH_MS, TRIM_WORK
from mqcluster.storage.queues import Head

logger = logging.getLogger("mqcluster.cluster")

_PERIOD_S = 1.0
_SHORTEST_REST_S = 0.05
# Messages expire in steps of a tenth of the retention time, or of this.
_LONGEST_STEP_MS = 60_000
# A log that has grown past the first share of its size limit is cut to the second.
_PRESSED, _RELIEVED = 7 / 8, 3 / 4
# When a log is nothing but messages that must be kept, moving them takes at most one part in this many of the time.
_FUTILE_REST = 20
_MOVE_OVERHEAD_BYTES = 20
_STRETCHES_PER_TURN = 1000


@dataclass
class _Lap:
    """The cuts for size that drop or move everything up to `end`."""

    end: int
    moved_bytes: int = 0
    moving_s: float = 0.0
    rest: tuple[int, float] | None = None  # after a lap that gained nothing: the log's end, and when to try again


class Retention:
    def __init__(self, node: Node, machine: Machine, settings: Settings) -> None:
        self.hold: Hold | None = None  # what keeps the log from being cut as far as the settings say
        self._node, self._log, self._machine = node, node.log, machine
        self._log_start, self._queues = machine.log_start, machine.queues
        self._age_ms, self._hours = round(settings.retention_s * 1000), settings.delete_hours
        self._limit_bytes = settings.retention_bytes or math.inf
        self._has_users = settings.credentials is not None
        self._alarm = Alarm()
        self._expired = 0  # everything before this address is past the retention time
        self._lap: _Lap | None = None
        self._crowded = False  # most of what the last cut passed had to be moved

    @property
    def size_bytes(self) -> int:
        return self._log.applied.end - self._log_start.address

    def is_full(self) -> bool:
        """Tell whether to refuse sends. A log that only waits for its next cut is not full."""
        size_bytes = self._log.last.end - self._log_start.address
        if size_bytes < self._limit_bytes * _PRESSED:
            return False
        self._alarm.ring_by(0)
        return size_bytes >= self._limit_bytes and self.hold is not None

    def check_room(self) -> None:
        if self.is_full() and self.hold is not None:
            # With users, the sender may have no right to know of that group or topic.
            why = "To see what holds the log, run: mqcluster status" if self._has_users else self.hold.explain()
            raise DiskFull(
                f"the log has reached its size limit of {self._limit_bytes:,} bytes (--retention-size), so sends "
                f"are refused. Reading still works. {why}"
            )

    async def cut_when_due(self) -> None:
        """The leader's duty."""
        try:
            while True:
                await self._cut_once()
                await trio.sleep(_SHORTEST_REST_S)
                await self._alarm.sleep_until(trio.current_time() + _PERIOD_S)
        finally:
            self.hold, self._lap, self._crowded = None, None, False

    async def _cut_once(self) -> None:
        by_age = 0 if self._is_newly_restored() else await self._address_by_age()
        by_size = self._address_by_size()
        address, holder = await self._first_owed(max(by_age, by_size))
        self._note_hold(holder)
        log_start, segment_bytes = self._log_start.address, self._log.segments.segment_bytes
        trims = next(self._queues.heads(address), None) is not None
        # A cut is itself an entry that grows old. So one that gains nothing is left out, and an idle log stays still.
        if address <= log_start or not (trims or by_size or address // segment_bytes > log_start // segment_bytes):
            return
        while next(self._queues.heads(address), None) is not None:
            if not await self._node.execute(TrimQueues(address)):
                return  # a group has been created or reset since
        self._crowded = 2 * await self._move(log_start, address) > address - log_start
        await self._node.execute(TruncateLog(address))
        logger.debug("cut the log at byte %s", f"{address:,}")

    async def _move(self, log_start: int, address: int) -> int:
        """Carry forward what is owed between two addresses, and return how many bytes that took."""
        moved_bytes, started = 0, time.monotonic()
        for page in self._machine.relocation.pages(log_start, address):
            if page:
                size_bytes = sum(cargo.row.extent.size_bytes for cargo in page)
                await self._node.execute(*await self._node.read(log_start, size_bytes, build_relocation, page))
                moved_bytes += size_bytes + len(page) * _MOVE_OVERHEAD_BYTES
            await trio.lowlevel.checkpoint()
        if self._lap is not None:
            self._lap.moved_bytes += moved_bytes
            self._lap.moving_s += time.monotonic() - started
        return moved_bytes

    def _is_newly_restored(self) -> bool:
        """A backup's messages may be of any age, so they get a full retention time from the restore on."""
        restored_ms = self._node.replica.membership.applied.restored_ms
        return restored_ms > 0 and self._node.earliest_ms() < restored_ms + self._age_ms

    async def _address_by_age(self) -> int:
        """Return the end of the stretches that have expired, by a time that a majority's clocks have reached."""
        now_ms, step_ms = self._node.earliest_ms(), max(1, min(self._age_ms // 10, _LONGEST_STEP_MS))
        if self._hours and time.localtime(now_ms / 1000).tm_hour not in self._hours:
            return 0
        horizon_ms = now_ms - now_ms % step_ms - self._age_ms - STRETCH_MS
        address, after_old = max(self._expired, self._log_start.address), False
        while page := list(islice(self._log_start.stretches(address), _STRETCHES_PER_TURN)):
            for start, time_ms in page:
                if after_old:
                    self._expired = start
                after_old = time_ms <= horizon_ms
                # A date in the future came from a wrong clock. That stretch goes with the next one that expires.
                if not after_old and time_ms <= now_ms + _LONGEST_STEP_MS:
                    return self._expired
            address = page[-1][0] + 1
            if after_old and len(page) < _STRETCHES_PER_TURN:
                self._expired = self._log.applied.end
            await trio.lowlevel.checkpoint()
        return self._expired

    def _address_by_size(self) -> int:
        """Return where the size limit asks for a cut, or 0."""
        end, now, lap = self._log.applied.end, time.monotonic(), self._lap
        if self.size_bytes < self._limit_bytes * _PRESSED:
            self._lap = None
            return 0
        if lap is not None and self._log_start.address >= lap.end and lap.moved_bytes >= self._limit_bytes * _RELIEVED:
            lap.rest = lap.rest or (end, now + lap.moving_s * _FUTILE_REST)
            if end == lap.rest[0] or now < lap.rest[1]:
                self._crowded = True
                return 0
        if lap is None or self._log_start.address >= lap.end:
            self._lap = _Lap(end)
        wanted = end - int(self._limit_bytes * _RELIEVED)
        return next((start for start, _ in self._log_start.stretches(wanted)), end)

    def _note_hold(self, holder: Subscription | None) -> None:
        hold = Hold(None, None, None) if self._crowded and self._lap is not None else None
        if holder is not None:
            hold = Hold(holder.group, holder.topic, holder.broadcast or None)
        self.hold = hold

    async def _first_owed(self, address: int) -> tuple[int, Subscription | None]:
        """Return the first record before `address` that a group is owed, and its subscription; else `address`."""
        holder: Subscription | None = None
        after: Head | None = None
        looks = count(1)
        while heads := list(islice(self._queues.heads(address, after), TRIM_WORK)):
            for after in heads:
                for subscription, stream in self._log_start.readers(after.topic_id, after.queue):
                    if after.record_address < address and (owed := await self._owed_to(subscription, stream, address)):
                        address, holder = owed, subscription
                    if not next(looks) % TRIM_WORK:
                        await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()
        return address, holder

    async def _owed_to(self, subscription: Subscription, stream: int, address: int) -> int | None:
        """Return the first record before `address` that a subscription is owed. Skip what its filter rejects."""
        offsets, queue = self._machine.consumer_groups.offsets, queue_of(stream)
        spelling = subscription.filter or EVERYTHING
        filter_ = compile_accepted(*EVERYTHING if is_retries(stream) else spelling)
        while True:
            offset, acked = self._log_start.first_owed(subscription, stream), offsets.get(subscription, stream).acked
            batches = self._queues.batches(*subscription.place(stream), offset)
            first = next(batches, None)
            if first is None or first.extent.record_address >= address:
                return None
            if (
                filter_.passes is None
                or self._machine.consumer_groups.subscriptions.get(subscription.id) != subscription
            ):
                return first.extent.record_address
            old = takewhile(lambda batch: batch.extent.record_address < address, chain([first], batches))
            epoch = offsets.ownership(subscription, queue).epoch
            wanted = await first_wanted(self._node, (Source(batch, stream, offset, acked, filter_) for batch in old))
            if wanted == offset:
                return first.extent.record_address
            await self._node.execute(SkipFiltered(subscription.id, queue, epoch, spelling, wanted))
