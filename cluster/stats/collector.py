"""Counting every topic, consumer group and open transaction, for the metrics and the dashboard.

It counts only when asked, in short turns, and rests in proportion afterwards. All who ask share one count.
"""

import math
import time
from collections import Counter
from typing import NamedTuple

import trio

from mqcluster.cluster.handlers.groups import GroupHandlers
from mqcluster.cluster.server.time_slices import PAGE_ROWS, TimeSlices
from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.summary import FeedRow, TopicRow
from mqcluster.protocol.transactions import PARKED, UNDECIDED
from mqcluster.protocol.util.tasks import Signal
from mqcluster.replication.node import Node

# After a count it rests this many times as long as it worked, which holds its share of the broker to a twentieth.
_REST_FACTOR = 19
# A caller that would wait longer than this for a new count gets the one before.
_PATIENCE_S = 0.5
_SHORTEST_RATE_S, _LONGEST_RATE_S = 0.9, 120.0


class Statistics(NamedTuple):
    began_at: float
    topics: list[TopicRow]
    subscriptions: list[FeedRow]


class _Rates:
    """How fast counters grow, by topic or subscription id. Counts that come close together share their rates."""

    def __init__(self) -> None:
        self._marks: dict[int, tuple[float, int, float | None]] = {}
        self._fresh: dict[int, tuple[float, int, float | None]] = {}

    def of(self, row_id: int, value: int) -> float | None:
        now = time.monotonic()
        marked_at, before, _ = mark = self._marks.get(row_id, (-math.inf, 0, None))
        if (elapsed_s := now - marked_at) >= _SHORTEST_RATE_S:
            mark = now, value, max(0, value - before) / elapsed_s if elapsed_s <= _LONGEST_RATE_S else None
        self._fresh[row_id] = mark
        return mark[2]

    def forget_the_rest(self) -> None:
        self._marks, self._fresh = self._fresh, {}


class StatisticsCollector:
    def __init__(self, node: Node, machine: Machine, groups: GroupHandlers) -> None:
        self._node, self._machine, self._groups = node, machine, groups
        self._rates = _Rates()
        self._last: Statistics | None = None
        self._rested_at = -math.inf
        self._wanted, self._counted = trio.Event(), Signal()

    async def recent(self) -> Statistics:
        if time.monotonic() >= self._rested_at:
            self._wanted.set()
            with trio.move_on_after(math.inf if self._last is None else _PATIENCE_S):
                await self._counted.wait()
        assert self._last is not None
        return self._last

    async def run(self) -> None:
        while True:
            await self._wanted.wait()
            began_at, turns = time.monotonic(), TimeSlices(self._node)
            topics, subscriptions = await self._count_topics(turns), await self._count_subscriptions(turns)
            self._rates.forget_the_rest()
            self._last = Statistics(began_at, topics, subscriptions)
            self._wanted, self._rested_at = trio.Event(), time.monotonic() + turns.worked_s * _REST_FACTOR
            self._counted.fire()

    async def _count_topics(self, turns: TimeSlices) -> list[TopicRow]:
        machine, rows = self._machine, []
        undecided: Counter[int] = Counter()
        parked: Counter[int] = Counter()
        async for half_batch in turns.paged(machine.transactions.open_from, 0, lambda h: h.first_id + len(h.states)):
            undecided[half_batch.topic_id] += half_batch.states.count(UNDECIDED)
            parked[half_batch.topic_id] += half_batch.states.count(PARKED)
        async for name, topic in turns.paged(machine.topics.after, "", lambda row: row[0]):
            spans = [machine.queues.span(topic.id, queue) for queue in range(topic.queues)]
            appended, dropped = sum(end for _, end in spans), sum(start for start, _ in spans)
            figures = (appended - dropped, appended, self._rates.of(topic.id, appended))
            rows.append(TopicRow(name, topic.queues, *figures, undecided[topic.id], parked[topic.id]))
        return rows

    async def _count_subscriptions(self, turns: TimeSlices) -> list[FeedRow]:
        subscriptions, queues, rows = self._machine.consumer_groups.subscriptions, self._machine.queues, []
        async for group in turns.paged(lambda after: subscriptions.groups_after(after, PAGE_ROWS), "", str):
            if not (listed := subscriptions.of_group(group)):
                rows.append(FeedRow(group, None))
            for subscription_id, *_ in listed:
                if (subscription := subscriptions.get(subscription_id)) is not None:
                    info = self._groups.describe(subscription)
                    consumed = sum(queues.end(subscription.topic_id, queue.queue) - queue.lag for queue in info.queues)
                    owed = (info.lag, info.retrying, info.dead_letters, info.oldest_unread_age_ms)
                    progress = (consumed, self._rates.of(subscription_id, consumed))
                    rows.append(FeedRow(group, info.topic, info.broadcast, len(info.members), *owed, *progress))
                await turns.yield_if_over()
        return rows
