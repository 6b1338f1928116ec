"""What each topic takes of the log, and what holds it."""

import heapq
import logging
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from operator import itemgetter

import trio

from mqcluster.cluster.leader.retention.survey import needed_bytes
from mqcluster.cluster.server.time_slices import TimeSlices, UnhurriedSlices
from mqcluster.cluster.state.dead_letters import subscription_of_letter
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.stats.counters import Counters
from mqcluster.protocol.layouts import FOREVER_MS, Layout
from mqcluster.protocol.reports import Hold, TopicUsage
from mqcluster.protocol.util.clock import current_clock
from mqcluster.replication.node import Node
from mqcluster.storage.queues import QueueId

logger = logging.getLogger("mqcluster.cluster")

_PERIOD_S = 1.0
_REST_FACTOR = 100  # so counting takes a hundredth of the leader's time at most
_LARGEST_TOPICS = 10
_LOG_EVERY_S = 10.0
_NO_LAYOUT = Layout(0, ())


@dataclass
class TopicSize:
    """One topic's bytes in the log, as they were counted."""

    queued_bytes: int = 0
    queued_bytes_ever: int = 0
    retry_bytes: int = 0  # in its subscriptions' own queues
    waiting_bytes: int = 0
    retry_queues: list[QueueId] = field(default_factory=list)

    @property
    def total_bytes(self) -> int:
        return self.queued_bytes + self.retry_bytes + self.waiting_bytes


class Usage:
    """Counts the topics' bytes now and then, and gathers what the other parts of retention find out about each."""

    def __init__(self, node: Node, machine: Machine, counters: Counters, default_ms: int) -> None:
        self.sizes: dict[str, TopicSize] = {}
        self.own_retention: set[str] = set()  # the topics that have a time or a size of their own
        self.expired_holds: dict[str, Hold] = {}  # by topic, a group that is owed expired messages
        self.refused: dict[str, Hold] = {}  # the topics that have no room, and what holds each
        self.default_ms = default_ms
        self._log = node.log
        self._disks = node.disks
        self._heartbeats = node.heartbeat_priority
        self._machine = machine
        self._topics = machine.topics
        self._queues = machine.queues
        self._counters = counters
        self._largest: list[str] = []
        self._counting = trio.Lock()
        self._counted_end = -1
        self._deleted_early: Counter[str] = Counter()
        self._unlogged: Counter[str] = Counter()
        self._logged_at: dict[str, float] = {}

    # Settings

    def layout(self, name: str) -> Layout:
        return self._topics.layout(name) or _NO_LAYOUT

    def note_topic_changed(self, name: str) -> None:
        is_here = self._topics.find(name) is not None
        if is_here and self.layout(name).has_own_retention:
            self.own_retention.add(name)
        else:
            self.own_retention.discard(name)
        if not is_here:
            for by_topic in (self.sizes, self.expired_holds, self.refused, self._deleted_early, self._logged_at):
                by_topic.pop(name, None)

    # Counting

    async def count_now_and_then(self) -> None:
        """The leader's duty."""
        async for name, _ in TimeSlices(self._heartbeats).paged(self._topics.layouts_after, "", itemgetter(0)):
            self.note_topic_changed(name)
        try:
            while True:
                slices = UnhurriedSlices(self._heartbeats)
                await self.count(slices)
                self._log_deletions()
                await trio.sleep(max(_PERIOD_S, slices.worked_s * _REST_FACTOR))
        finally:
            self._disks.waiting_messages_bytes = 0

    async def count(self, slices: TimeSlices) -> dict[str, int]:
        """Return the size of each topic that takes any room."""
        async with self._counting:
            if self._counted_end != (end := self._log.applied.end):
                self.sizes = await self._count(slices)
                self._counted_end = end
            self._disks.waiting_messages_bytes = sum(size.waiting_bytes for size in self.sizes.values())
        totals = {name: size.total_bytes for name, size in self.sizes.items()}
        self._largest = heapq.nlargest(_LARGEST_TOPICS, totals, key=totals.__getitem__)
        return totals

    async def _count(self, slices: TimeSlices) -> dict[str, TopicSize]:
        """The queues come first, so that a message which enters one meanwhile is missed, and not counted twice."""
        machine = self._machine
        sizes: defaultdict[str, TopicSize] = defaultdict(TopicSize)
        queues = slices.paged(self._queues.sizes_from, QueueId(0, 0), lambda last: last.queue_id.following)
        async for queue_id, size_bytes, bytes_ever in queues:
            if (name := self._topics.name_of(queue_id.topic_id)) is not None:
                sizes[name].queued_bytes += size_bytes
                sizes[name].queued_bytes_ever += bytes_ever
            elif size_bytes and (name := machine.log_start.topic_of(queue_id.topic_id)) is not None:
                sizes[name].retry_bytes += size_bytes
                sizes[name].retry_queues.append(queue_id)
        waiting: Counter[int] = Counter()  # by the id of a topic or a subscription
        async for delayed in slices.paged(machine.schedule.batches_from, 0, lambda last: last.last_id + 1):
            waiting[delayed.topic_id] += needed_bytes(delayed)
        async for half_batch in slices.paged(machine.transactions.open_from, 0, lambda last: last.last_id + 1):
            waiting[half_batch.topic_id] += needed_bytes(half_batch)
        async for key, letter in slices.paged(machine.consumer_groups.dead_letters.all_after, b"", itemgetter(0)):
            waiting[subscription_of_letter(key)] += needed_bytes(letter)
        for owner_id, size_bytes in waiting.items():
            if (name := machine.log_start.topic_of(owner_id)) is not None:
                sizes[name].waiting_bytes += size_bytes
            await slices.yield_if_over()
        return {name: size for name, size in sizes.items() if size.total_bytes}

    def size_bytes(self, name: str) -> int:
        """Return a topic's size: its queues as they are now, and the rest as it was last counted.

        What has entered the queues since may have been waiting then. It must not count twice, or a size limit would
        delete messages of a topic that never passed it.
        """
        if (topic := self._topics.find(name)) is None:
            return 0
        counted = self.sizes.get(name) or TopicSize()
        queues = list(self._queues.sizes_of(topic.id))
        entered_bytes = sum(each.bytes_ever for each in queues) - counted.queued_bytes_ever
        still_waiting_bytes = max(0, counted.waiting_bytes - max(0, entered_bytes))
        return sum(each.size_bytes for each in queues) + counted.retry_bytes + still_waiting_bytes

    def emptied_before(self, name: str, log_end: int) -> int:
        """Return the address before which all of a topic's queues have been deleted, or 0 if nothing of them has."""
        topic = self._topics.find(name)
        queues = [] if topic is None else list(self._queues.sizes_of(topic.id))
        if all(each.size_bytes >= each.bytes_ever for each in queues):
            return 0
        oldest = [next(self._queues.batches(*each.queue_id, 0)) for each in queues if each.size_bytes]
        return min((batch.first_extent.record_address for batch in oldest), default=log_end)

    def queues_of(self, name: str) -> list[QueueId]:
        """Return a topic's queues that have messages, and those of its groups' retries."""
        if (topic := self._topics.find(name)) is None:
            return []
        own = [each.queue_id for each in self._queues.sizes_of(topic.id) if each.size_bytes]
        retries = self.sizes[name].retry_queues if name in self.sizes else []
        return own + [queue_id for queue_id in retries if self._queues.exists(queue_id.topic_id)]

    # Reporting

    def cause_of_size(self, name: str) -> Hold:
        """Say why a topic is not smaller."""
        size = self.sizes.get(name) or TopicSize()
        mostly_waits = 2 * size.waiting_bytes > size.total_bytes
        return self.expired_holds.get(name) or Hold(None, None if mostly_waits else name, None)

    def note_deleted_early(self, name: str, messages: int) -> None:
        if messages:
            self._counters.deleted_early_messages += messages
            self._deleted_early[name] += messages
            self._unlogged[name] += messages
            self._log_deletions()

    def _log_deletions(self) -> None:
        """A topic at its limit loses messages all the time, so each line tells of all since the last."""
        now = current_clock().monotonic()
        for name in list(self._unlogged):
            if now >= self._logged_at.get(name, -math.inf) + _LOG_EVERY_S:
                self._logged_at[name] = now
                logger.warning(
                    "deleted %s messages of topic %r before their time, to keep within a size limit (--retention-size)",
                    f"{self._unlogged.pop(name):,}",
                    name,
                )

    def of(self, name: str) -> TopicUsage:
        layout = self.layout(name)
        retention_ms = layout.retention_ms or self.default_ms
        size_bytes = self.size_bytes(name)
        return TopicUsage(
            name,
            size_bytes,
            min(size_bytes, self.sizes[name].waiting_bytes) if name in self.sizes else 0,
            None if retention_ms >= FOREVER_MS else retention_ms,
            layout.retention_bytes or None,
            self.refused.get(name) or self.expired_holds.get(name),
            name in self.refused,
            self._deleted_early[name],
        )

    def largest(self) -> tuple[TopicUsage, ...]:
        return tuple(self.of(name) for name in self._largest if name in self.sizes)
