"""`/metrics`. Its size does not grow past the rows of one summary, however many topics and groups there are."""

import time
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

import trio
from prometheus_client import Metric, generate_latest

from mqcluster.cluster.broker import Broker
from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.stats.summary import summarise
from mqcluster.cluster.wiring import Service
from mqcluster.gateway.http.health import why_not_ready
from mqcluster.protocol.summary import FeedRow, Summary
from mqcluster.protocol.util.histogram import BOUNDS_S, Histogram

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# Prometheus waits 10 s. If the first count of a huge state takes longer than this, a later scrape has it.
_CENSUS_WAIT_S = 7.0

Labels = dict[str, str]
Series = Iterable[tuple[Labels, float | None]]


class Family(NamedTuple):
    """A name that ends in `_total` is a counter's."""

    name: str
    help: str
    value: float | Histogram | Series


class Metrics:
    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._one_at_a_time = trio.Lock()  # anybody may ask, and many at once must not crowd out the broker

    async def render(self) -> bytes:
        async with self._one_at_a_time:
            shared, parts = {"broker_group": self._broker.view().group_name}, []
            for family in await self._families():
                parts.append(generate_latest(_Exposed(family, shared)))
                await trio.lowlevel.checkpoint()
            return b"".join(parts)

    async def _families(self) -> list[Family]:
        broker, counted = self._broker, []
        if (service := broker.service) is not None:
            with trio.move_on_after(_CENSUS_WAIT_S):
                count = await service.census.recent()
                summary = await summarise(count, TimeSlices(service.node), lambda right, topic: True)
                counted = [*_of_totals(summary), *_of_rows(summary)]
        families = [
            Family("ready", "1 if /readyz succeeds.", why_not_ready(broker) is None),
            Family("repairs_total", "Repairs of this broker's damaged data.", broker.repairs),
            Family("cpu_seconds_total", "Processor time of the broker's process.", time.process_time()),
        ]
        if (service := broker.service) is not None:
            families += [*_of_replication(service), *_of_traffic(service), *_of_disk(service), *_of_timers(service)]
        return families + counted


class _Exposed:
    def __init__(self, family: Family, shared: Labels) -> None:
        self._family, self._shared = family, shared

    def collect(self) -> list[Metric]:
        (short_name, text, value), shared = self._family, self._shared
        name = f"mqcluster_{short_name}"
        if isinstance(value, Histogram):
            metric, totals = Metric(name, text, "histogram"), list(accumulate(value.counts))
            for bound, total in zip((*map(str, BOUNDS_S), "+Inf"), totals, strict=True):
                metric.add_sample(f"{name}_bucket", shared | {"le": bound}, total)
            metric.add_sample(f"{name}_count", shared, totals[-1])
            metric.add_sample(f"{name}_sum", shared, value.sum_s)
            return [metric]
        metric = Metric(name.removesuffix("_total"), text, "counter" if name.endswith("_total") else "gauge")
        series: Series = [({}, value)] if isinstance(value, int | float) else value
        for labels, number in series:
            if number is not None:
                metric.add_sample(name, shared | labels, number)
        return [metric]


def _of_replication(service: Service) -> Iterator[Family]:
    node, status = service.node, service.admin.status()
    members = [({"member": member.address}, member) for member in status.members]
    yield Family("leader", "1 if this broker leads its group.", node.leading)
    yield Family("elections_total", "Elections in the group's life: its Raft term.", status.term)
    yield Family("applied_entries_total", "Log entries of the group that are applied here.", node.log.applied.index)
    yield Family(
        "replication_lag_entries",
        "Log entries that a member is behind. Only the leader reports it.",
        [(labels, member.lag) for labels, member in members],
    )
    yield Family(
        "member_up",
        "1 if this broker reaches the member.",
        [(labels, member.role != "unreachable") for labels, member in members],
    )
    yield Family(
        "member_clock_skew_seconds",
        "How far the member's clock is ahead of the group's time.",
        [(labels, _seconds(member.clock_skew_ms)) for labels, member in members],
    )


def _of_traffic(service: Service) -> Iterator[Family]:
    machine, consuming = service.machine, service.machine.consumer_groups
    yield Family("stored_messages_total", "Messages stored, with delayed and half ones.", machine.stored_messages)
    yield Family("stored_bytes_total", "The size of those messages in the log.", machine.stored_bytes)
    yield Family("acknowledged_messages_total", "Messages that groups are done with.", consuming.acknowledged_messages)
    yield Family("failed_messages_total", "Deliveries that failed.", consuming.failed_messages)
    yield Family("send_latency_seconds", "From a send request's arrival to its answer.", service.sends.latency)
    yield Family("sync_latency_seconds", "The time to write and sync the log.", service.node.sync_time)
    yield Family("timer_lateness_seconds", "How late each release's earliest message was.", service.timers.lateness)


def _of_disk(service: Service) -> Iterator[Family]:
    node, retention = service.node, service.retention
    yield Family("log_bytes", "The size of the log.", retention.size_bytes)
    yield Family("log_held", "1 if what is owed keeps the leader from cutting the log.", retention.hold is not None)
    yield Family("disk_free_bytes", "Free space on the data's disk.", node.log.segments.disk.free_bytes())
    yield Family("disk_min_free_bytes", "Below this, the disk counts as full.", node.health.min_free_bytes)


def _of_timers(service: Service) -> Iterator[Family]:
    lanes, now_ms = service.machine.schedule.lanes(), service.node.earliest_ms()
    first_due_ms = min([now_ms, *(lane.next_due_ms for lane in lanes if lane.next_due_ms)])
    yield Family("timers_waiting", "Delayed messages and retries that wait.", sum(lane.waiting for lane in lanes))
    yield Family("timer_overdue_seconds", "How long the first of them has been due.", (now_ms - first_due_ms) / 1000)


def _of_totals(summary: Summary) -> Iterator[Family]:
    totals = summary.totals
    yield Family("census_age_seconds", "The age of the figures on topics and groups.", summary.age_ms / 1000)
    yield Family("topics", "Topics.", totals.topics)
    yield Family("consumer_groups", "Consumer groups.", totals.groups)
    yield Family("kept_messages", "Messages in all topics.", totals.messages)
    yield Family("lag_messages", "Messages owed to all groups: unread, in flight or retrying.", totals.lag)
    yield Family("retrying_messages", "Messages that all groups are retrying.", totals.retrying)
    yield Family("dead_letters", "Dead letters of all groups.", totals.dead_letters)
    yield Family("undecided_transactions", "Transactions that wait for their producers.", totals.undecided)
    yield Family("parked_transactions", "Transactions that wait for an operator.", totals.parked)


def _of_rows(summary: Summary) -> Iterator[Family]:
    topics = [({"topic": row.name}, row) for row in summary.topics]
    feeds = [(_labels(row), row) for row in dict.fromkeys(summary.feeds + summary.dead) if row.topic]
    yield Family("topic_messages_total", "Messages that have entered the topic.", ((k, r.appended) for k, r in topics))
    yield Family("topic_kept_messages", "Messages in the topic.", ((k, r.messages) for k, r in topics))
    yield Family("group_consumed_total", "Messages that the group is past.", ((k, r.consumed) for k, r in feeds))
    yield Family("group_lag_messages", "Messages owed to the group.", ((k, r.lag) for k, r in feeds))
    yield Family("group_dead_letters", "Dead letters of the group.", ((k, r.dead_letters) for k, r in feeds))
    yield Family(
        "group_oldest_unread_seconds",
        "The age of the oldest message that the group has not acknowledged.",
        ((labels, _seconds(row.oldest_unread_age_ms or 0)) for labels, row in feeds),
    )


def _labels(row: FeedRow) -> Labels:
    return {"group": row.group, "topic": row.topic or ""} | ({"broadcast": row.broadcast} if row.broadcast else {})


def _seconds(duration_ms: int | None) -> float | None:
    return None if duration_ms is None else duration_ms / 1000
