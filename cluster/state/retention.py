"""The state machine of retention. Truncating the log takes three commands, each of bounded cost:

1. `TrimQueues` drops the queues' batches before an address, as far as every group has acknowledged them.
2. `Relocate` (see `relocation`) carries forward what is still owed there.
3. `TruncateLog` makes that address the start of the log.

A new row always points into the entry that makes it. So once the leader has seen that nothing points before an
address, nothing ever will, and the last step needs no check of its own.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from mqcluster.cluster.state.commands import SkipFiltered, TrimQueues, TruncateLog
from mqcluster.cluster.state.groups import ConsumerGroups
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.cluster.state.trim_checks import TrimCheck
from mqcluster.protocol.groups import stream_of
from mqcluster.scheduler.state.applying import applies
from mqcluster.scheduler.state.format_constants import STRETCH_BYTES, STRETCH_MS
from mqcluster.storage.anchors import ADDRESS, Anchors
from mqcluster.storage.command_framing import Context
from mqcluster.storage.queues import Queues
from mqcluster.storage.records import MAX_RECORD_BYTES
from mqcluster.storage.state import Store

# How far an entry's time may be ahead of the date of its stretch, or of a later one.
_CLOCK_SLACK_MS = 5 * STRETCH_MS


class Stretch(NamedTuple):
    """A part of the log that has one date. It ends where the next one starts."""

    address: int
    time_ms: int


class LogStart:
    """Dates the log, and moves its start forward."""

    def __init__(self, store: Store, queues: Queues, consumer_groups: ConsumerGroups) -> None:
        self._store = store
        self._queues = queues
        self._anchors = Anchors(store)
        self._subscriptions = consumer_groups.subscriptions
        self._offsets = consumer_groups.offsets
        self._stretches = store.table(b"i", int)  # first address -> time
        self._newest = store.cell(b"j", Stretch, Stretch(-STRETCH_BYTES, 0))

    @property
    def address(self) -> int:
        return self._store.log_start

    def stretches(self, address: int) -> Iterator[Stretch]:
        """Yield those that start at or after `address`."""
        return (
            Stretch(ADDRESS.unpack(key)[0], time_ms) for key, time_ms in self._stretches.scan(ADDRESS.pack(address))
        )

    def stretch_around(self, address: int) -> int | None:
        """Return the start of the stretch that holds an address, unless that has been truncated."""
        start = self._last_stretch(lambda first, _: first <= address, max(0, address - MAX_RECORD_BYTES), address + 1)
        return None if address < self.address else start

    def address_before(self, time_ms: int) -> int:
        """Return the address of a record that comes before all those from this time on."""
        horizon_ms = time_ms - _CLOCK_SLACK_MS
        return (
            self._last_stretch(lambda _, dated_ms: dated_ms < horizon_ms, 0, self._newest.get().address + 1)
            if time_ms
            else 0
        )

    def _last_stretch(self, is_early: Callable[[int, int], bool], low: int, high: int) -> int:
        """Bisect, since the store scans only forwards. If none is early, return the log's start."""
        found = self.address
        low = max(self.address, low - STRETCH_BYTES)
        while low < high:
            stretch = next(self.stretches(middle := (low + high) // 2), None)
            if stretch is not None and stretch.address < high and is_early(*stretch):
                found = stretch.address
                low = stretch.address + 1
            else:
                high = middle
        return found

    def readers(self, topic_id: int, queue: int, after_id: int, limit: int | None) -> list[tuple[Subscription, int]]:
        """Return a page of the (subscription, stream) pairs that a queue of the index is owed to, in order of id."""
        if not self._queues.exists(topic_id):
            return []
        if (subscription := self._subscriptions.get(topic_id)) is not None:
            return [(subscription, stream_of(queue, retries=True))] if after_id < subscription.id else []
        stream = stream_of(queue, retries=False)
        return [
            (subscription, stream)
            for subscription in self._subscriptions.of_topic_after(topic_id, after_id, limit)
            if queue < subscription.queues
        ]

    def first_owed(self, subscription: Subscription, stream: int) -> int:
        return self._offsets.first_unacked(subscription, stream)

    def date(self, context: Context) -> None:
        """Note an entry's time, if it starts a new stretch."""
        newest = self._newest.get()
        address = context.record_address
        if address - newest.address >= STRETCH_BYTES or abs(context.latest_ms - newest.time_ms) >= STRETCH_MS:
            self._stretches.put(ADDRESS.pack(address), context.latest_ms)
            self._newest.set(Stretch(address, context.latest_ms))

    @applies
    def skip(self, context: Context, command: SkipFiltered) -> None:
        subscription = self._subscriptions.get(command.subscription_id)
        if subscription is None or subscription.filter != command.filter:
            return
        if self._offsets.ownership(subscription, command.queue).epoch == command.epoch:
            stream = stream_of(command.queue, retries=False)
            self._offsets.acknowledge(subscription, stream, (0, command.end))

    @applies
    def trim(self, context: Context, command: TrimQueues) -> bool:
        checks = self._offsets.trim_checks
        work = 0
        for head in list(islice(self._queues.heads(command.address), command.max_work)):
            place = head.topic_id, head.queue
            begun = checks.take(*place)
            limit = command.max_work - work if command.in_steps else None
            readers = [] if command.even_if_owed else self.readers(*place, begun.last_id if begun else 0, limit)
            owed = [self.first_owed(subscription, stream) for subscription, stream in readers]
            if begun is not None and not command.even_if_owed:
                owed.append(begun.first_owed)
            if len(readers) == limit:
                last, _ = readers[-1]
                checks.put(*place, TrimCheck(last.id, min(owed)))
                break
            if not self._queues.trim(head, command.address, min(owed, default=None)):
                return False
            work += 1 + len(readers)
            if work >= command.max_work:
                break
        return True

    @applies
    def truncate(self, context: Context, command: TruncateLog) -> None:
        if command.address > self.address:
            # A compaction leaves batches in their queues. They expire by the dates of where they first lay.
            oldest = next(self._queues.heads(command.address), None)
            dated_from = command.address if oldest is None else oldest.record_address
            for address in sorted({dated_from, command.address}):
                self._split_stretch(address)
            self._stretches.clear(b"", ADDRESS.pack(dated_from))
            self._anchors.drop_before(command.address)
            self._store.set_log_start(command.address)

    def _split_stretch(self, address: int) -> None:
        """Start a stretch at a record, with the date of the one that it falls in."""
        following = next(self.stretches(address), None)
        if following is None or following.address > address:
            self._stretches.put(ADDRESS.pack(address), self._date_of(address))

    def _date_of(self, address: int) -> int:
        rows = self._stretches.scan(ADDRESS.pack(max(0, address - STRETCH_BYTES)), ADDRESS.pack(address))
        return max([time_ms for _, time_ms in rows], default=self._newest.get().time_ms)
