"""The state machine of retention. A cut takes three kinds of entry, each of bounded cost:

1. TRIM drops the queues' batches before an address, as far as every group has acknowledged them.
2. MOVE (see `moving`) carries forward what is still owed there.
3. CUT makes that address the log's front.

A new row always points into the entry that makes it. So once the leader has seen that nothing points before an
address, nothing ever will, and a CUT needs no check of its own.
"""

from collections.abc import Callable, Iterator
from itertools import islice

from mqcluster.cluster.state.groups import ConsumerGroups
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.protocol.groups import stream_of
from mqcluster.protocol.limits import KIB
from mqcluster.protocol.util.ranges import first_missing
from mqcluster.replication.commands import Context
from mqcluster.storage.anchors import ADDRESS, Anchors
from mqcluster.storage.queues import Queues
from mqcluster.storage.records import MAX_RECORD_BYTES
from mqcluster.storage.state import Store

# The log is dated in stretches. One starts at a record, and ends once it spans this much time or size.
STRETCH_MS = 1000
_STRETCH_BYTES = 64 * KIB
# How far an entry's time may be ahead of the date of its stretch, or of a later one.
_CLOCK_SLACK_MS = 5 * STRETCH_MS
# What one TRIM looks at, counted in queues and their readers.
TRIM_WORK = 128


class LogStart:
    def __init__(self, store: Store, queues: Queues, consumer_groups: ConsumerGroups) -> None:
        self.on_cut: list[Callable[[int], None]] = []  # called with the new front, as part of applying
        self._store, self._queues, self._anchors = store, queues, Anchors(store)
        self._feeds, self._positions = consumer_groups.feeds, consumer_groups.positions
        self._stretches = store.table(b"i")  # first address -> time
        self._newest = store.table(b"j")
        newest: tuple[int, int] = self._newest.get(b"") or (-_STRETCH_BYTES, 0)
        self._start, self._started_ms = newest

    @property
    def address(self) -> int:
        return self._store.log_start

    def stretches(self, address: int) -> Iterator[tuple[int, int]]:
        """Yield (first address, time) of those that start at or after `address`."""
        return ((ADDRESS.unpack(key)[0], time_ms) for key, time_ms in self._stretches.scan(ADDRESS.pack(address)))

    def stretch_around(self, address: int) -> int | None:
        """Return the start of the stretch that holds an address, unless that is cut."""
        start = self._last_stretch(lambda first, _: first <= address, max(0, address - MAX_RECORD_BYTES), address + 1)
        return None if address < self.address else start

    def address_before(self, time_ms: int) -> int:
        """Return the address of a record that comes before all those from this time on."""
        horizon_ms = time_ms - _CLOCK_SLACK_MS
        return self._last_stretch(lambda _, dated_ms: dated_ms < horizon_ms, 0, self._start + 1) if time_ms else 0

    def _last_stretch(self, is_early: Callable[[int, int], bool], low: int, high: int) -> int:
        """Bisect, since the store scans only forwards. If none is early, return the log's front."""
        found, low = self.address, max(self.address, low - _STRETCH_BYTES)
        while low < high:
            stretch = next(self.stretches(middle := (low + high) // 2), None)
            if stretch is not None and stretch[0] < high and is_early(*stretch):
                found, low = stretch[0], stretch[0] + 1
            else:
                high = middle
        return found

    def readers(self, topic_id: int, queue: int) -> list[tuple[Subscription, int]]:
        """Return the (feed, stream) pairs that a queue of the index is owed to."""
        if (feed := self._feeds.get(topic_id)) is not None:
            return [(feed, stream_of(queue, retries=True))]
        stream = stream_of(queue, retries=False)
        return [(feed, stream) for feed in self._feeds.of_topic(topic_id) if queue < feed.queues]

    def first_owed(self, feed: Subscription, stream: int) -> int:
        return first_missing(self._positions.get(feed, stream).acked)

    def date(self, context: Context) -> None:
        """Note an entry's time."""
        address, time_ms = context.record_address, context.latest_ms
        if address - self._start >= _STRETCH_BYTES or not -STRETCH_MS < time_ms - self._started_ms < STRETCH_MS:
            self._start, self._started_ms = address, time_ms
            self._stretches.put(ADDRESS.pack(address), time_ms)
            self._newest.put(b"", (address, time_ms))

    def skip(self, context: Context, feed_id: int, queue: int, epoch: int, filter_: tuple[str, str], end: int) -> None:
        """Acknowledge what a feed's filter rejects. A reset or a new filter since the leader looked voids it."""
        feed, stream = self._feeds.get(feed_id), stream_of(queue, retries=False)
        if feed is not None and feed.filter == filter_ and self._positions.ownership(feed, queue).epoch == epoch:
            self._positions.set(feed, stream, self._positions.get(feed, stream).with_acks((0, end)))

    def trim(self, context: Context, address: int, even_if_owed: bool = False) -> bool:
        """Trim some of the queues that start before `address`. Return False if a group holds one back."""
        work = 0
        for head in list(islice(self._queues.heads(address), TRIM_WORK)):
            readers = [] if even_if_owed else self.readers(head.topic_id, head.queue)
            if not self._queues.trim(head, address, min([self.first_owed(*r) for r in readers], default=None)):
                return False
            if (work := work + 1 + len(readers)) >= TRIM_WORK:
                break
        return True

    def cut(self, context: Context, address: int) -> None:
        if address > self.address:
            # The stretch that the cut falls in keeps its date.
            following = next(self.stretches(address), None)
            if following is None or following[0] > address:
                self._stretches.put(ADDRESS.pack(address), self._date_of(address))
            self._stretches.clear(b"", ADDRESS.pack(address))
            self._anchors.drop_before(address)
            self._store.set_log_start(address)
            for listener in self.on_cut:
                listener(address)

    def _date_of(self, address: int) -> int:
        rows = self._stretches.scan(ADDRESS.pack(max(0, address - _STRETCH_BYTES)), ADDRESS.pack(address))
        return max([int(time_ms) for _, time_ms in rows], default=self._started_ms)
