"""The state machine of retention. Freeing a part of the log takes three commands, each of bounded cost:

1. `TrimChosenQueues` drops queues' oldest batches, as far as every group has acknowledged them.
2. `Relocate` (see `relocation`) carries forward what is still needed in that part.
3. `TruncateLog` gives it up if it is the oldest part, and `ThinLog` wherever it is.

A new row always points into the entry that makes it. So once the leader has seen that nothing points into a part of the
log, nothing ever will, and the last step needs no check of its own.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from mqcluster.cluster.state.commands import SkipFiltered, ThinLog, TrimChosenQueues, TrimQueues, TruncateLog
from mqcluster.cluster.state.groups import ConsumerGroups
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.cluster.state.topics import Topics
from mqcluster.cluster.state.trim_checks import TrimCheck
from mqcluster.protocol.groups import stream_of
from mqcluster.scheduler.state.applying import applies
from mqcluster.scheduler.state.format_constants import STRETCH_BYTES, STRETCH_MS
from mqcluster.storage.anchors import ADDRESS, Anchors
from mqcluster.storage.command_framing import Context
from mqcluster.storage.gaps import Gaps
from mqcluster.storage.queues import IndexedBatch, Queues
from mqcluster.storage.records import MAX_RECORD_BYTES
from mqcluster.storage.state import Store

# How far an entry's time may be ahead of the date of its stretch, or of a later one.
_CLOCK_SLACK_MS = 5 * STRETCH_MS


class Stretch(NamedTuple):
    """A part of the log that has one date. It ends where the next one starts."""

    address: int
    time_ms: int


class LogStart:
    """Dates the log, trims the queues, and gives up the parts of the log that are no longer needed."""

    def __init__(self, store: Store, topics: Topics, queues: Queues, consumer_groups: ConsumerGroups) -> None:
        self._store = store
        self._topics = topics
        self._queues = queues
        self._anchors = Anchors(store)
        self._subscriptions = consumer_groups.subscriptions
        self._offsets = consumer_groups.offsets
        self._stretches = store.table(b"i", int)  # first address -> time
        self._newest = store.cell(b"j", Stretch, Stretch(-STRETCH_BYTES, 0))

    @property
    def address(self) -> int:
        return self._store.log_start

    @property
    def gaps(self) -> Gaps:
        return self._store.gaps

    def topic_of(self, owner_id: int) -> str | None:
        """Name the topic that an id in the queue index stands for: its own, or that of a subscription to it."""
        if (name := self._topics.name_of(owner_id)) is not None:
            return name
        subscription = self._subscriptions.get(owner_id)
        return None if subscription is None else subscription.topic

    def stretches(self, address: int) -> Iterator[Stretch]:
        """Yield those that start at or after `address`."""
        return (
            Stretch(ADDRESS.unpack(key)[0], time_ms) for key, time_ms in self._stretches.scan(ADDRESS.pack(address))
        )

    def stretch_around(self, address: int) -> int | None:
        """Return the start of the stretch that holds an address, unless that has been given up."""
        start = self._last_stretch(lambda first, _: first <= address, max(0, address - MAX_RECORD_BYTES), address + 1)
        return None if address in self.gaps else start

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
    def trim_chosen(self, context: Context, command: TrimChosenQueues) -> tuple[int, ...]:
        checks = self._offsets.trim_checks
        dropped = []
        work_left = command.max_work
        for trim in command.trims:
            if work_left <= 0:
                break
            place = trim.head.topic_id, trim.head.queue
            begun = checks.take(*place)
            readers = self.readers(*place, begun.last_id if begun else 0, work_left)
            owed = [self.first_owed(subscription, stream) for subscription, stream in readers]
            if begun is not None:
                owed.append(begun.first_owed)
            if len(readers) == work_left:
                last, _ = readers[-1]
                checks.put(*place, TrimCheck(last.id, min(owed)))
                break
            if not self._queues.exists(trim.head.topic_id):
                self._queues.forget_head(trim.head)
            is_current = self._layout_version(trim.head.topic_id) == trim.layout_version
            dropped.append(self._queues.trim(*place, min([trim.offset, *owed])) if is_current else 0)
            work_left -= 1 + len(readers)
        return tuple(dropped)

    def _layout_version(self, owner_id: int) -> int:
        layout = self._topics.layout(self.topic_of(owner_id) or "")
        return 0 if layout is None else layout.version

    @applies
    def trim(self, context: Context, command: TrimQueues) -> bool:
        def is_old(batch: IndexedBatch) -> bool:
            return batch.first_extent.record_address < command.address

        work = 0
        for head in list(islice(self._queues.heads(command.address), command.max_work)):
            place = head.topic_id, head.queue
            readers = [] if command.even_if_owed else self.readers(*place, 0, None)
            offset = self._queues.offset_before(*place, is_old)
            if any(self.first_owed(subscription, stream) < offset for subscription, stream in readers):
                return False
            if not self._queues.trim(*place, offset):
                self._queues.forget_head(head)
            work += 1 + len(readers)
            if work >= command.max_work:
                break
        return True

    @applies
    def truncate(self, context: Context, command: TruncateLog) -> None:
        if command.address > self.address:
            self._give_up([(0, command.address)])

    @applies
    def thin(self, context: Context, command: ThinLog) -> None:
        """The log's first entries go too, so that a log with gaps always counts as truncated."""
        first = next(self.stretches(0))
        front = [(0, first.address)] if first.address > self.address else []
        self._give_up([*front, *command.gaps])

    def _give_up(self, parts: list[tuple[int, int]]) -> None:
        """Each run of records that is left starts with a stretch."""
        for _, end in parts:
            if end not in self.gaps:
                self._split_stretch(end)
        for start, end in parts:
            self._stretches.clear(ADDRESS.pack(start), ADDRESS.pack(end))
            self._anchors.drop(start, end)
        self._store.add_gaps([bound for part in parts for bound in part])

    def _split_stretch(self, address: int) -> None:
        """Start a stretch at a record, with the date of the one that it falls in."""
        following = next(self.stretches(address), None)
        if following is None or following.address > address:
            self._stretches.put(ADDRESS.pack(address), self._date_of(address))

    def _date_of(self, address: int) -> int:
        rows = self._stretches.scan(ADDRESS.pack(max(0, address - STRETCH_BYTES)), ADDRESS.pack(address))
        return max([time_ms for _, time_ms in rows], default=self._newest.get().time_ms)
