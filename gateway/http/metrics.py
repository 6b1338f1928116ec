"""`/metrics`. Its size does not grow past the rows of one summary, however many topics and groups there are."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

import trio
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from mqcluster.cluster.auth.usage import Usage
from mqcluster.cluster.broker import Broker
from mqcluster.cluster.stats.counters import MetricsSnapshot
from mqcluster.cluster.stats.summary import Summary
from mqcluster.protocol.errors import InternalError
from mqcluster.protocol.reports import TopicUsage
from mqcluster.protocol.summary import SubscriptionRow
from mqcluster.protocol.util.background_log import BackgroundHandler
from mqcluster.protocol.util.histogram import BOUNDS_S, Histogram
from mqcluster.protocol.util.supervisor import Part

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_PREFIX = "mqcluster_"
# Prometheus waits 10 s. If the first count of a huge state takes longer than this, a later scrape has it.
_STATISTICS_WAIT_S = 7.0


class Metrics:
    """Collects one broker's metrics, and writes them in Prometheus's text format."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._one_at_a_time = trio.Lock()  # anybody may ask, and many at once must not crowd out the broker

    async def render(self) -> bytes:
        async with self._one_at_a_time:
            broker_group = self._broker.view().group_name
            parts = []
            for family in await self._collect():
                for sample in family.samples:
                    sample.labels["broker_group"] = broker_group
                parts.append(generate_latest(_OneFamily(family)))
                await trio.lowlevel.checkpoint()
            return b"".join(parts)

    async def _collect(self) -> list[Metric]:
        summary = await self._summary()  # it may wait, so it goes before the figures that are read at once
        families = list(_process_metrics(self._broker))
        families += _quota_metrics(self._broker.usage)
        if (snapshot := self._broker.metrics()) is not None:
            families += _replication_metrics(snapshot)
            families += _traffic_metrics(snapshot)
            families += _disk_metrics(snapshot)
            families += _timer_metrics(snapshot)
        if summary is not None:
            families += _total_metrics(summary)
            families += _topic_metrics(summary)
            families += _subscription_metrics(summary)
        return families

    async def _summary(self) -> Summary | None:
        # The other figures must still be given, above all the count of failures.
        containing = self._broker.supervisor.containing(Part.STATISTICS, "summarising the statistics")
        with containing, suppress(InternalError), trio.move_on_after(_STATISTICS_WAIT_S):
            return await self._broker.summary()
        return None


class _OneFamily(NamedTuple):
    """A collector of one family. Each is written separately, so that the broker's other work can run in between."""

    family: Metric

    def collect(self) -> list[Metric]:
        return [self.family]


def _gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(_PREFIX + name, description, value=value)


def _counter(name: str, description: str, value: float) -> Metric:
    return CounterMetricFamily(_PREFIX + name, description, value=value)


def _histogram(name: str, description: str, histogram: Histogram) -> Metric:
    bounds = [*map(str, BOUNDS_S), "+Inf"]
    buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(_PREFIX + name, description, buckets=buckets, sum_value=histogram.sum_s)


def _process_metrics(broker: Broker) -> Iterator[Metric]:
    yield _gauge("ready", "1 if /readyz succeeds.", broker.cause_ofy() is None)
    yield _counter("repairs_total", "Repairs of this broker's damaged data.", broker.repairs)
    yield _counter("cpu_seconds_total", "Processor time of the broker's process.", time.process_time())
    yield _counter(
        "dropped_log_lines_total", "Lines that stderr did not take in time.", BackgroundHandler.dropped_lines
    )
    failures = CounterMetricFamily(
        f"{_PREFIX}internal_errors_total", "Unexpected failures, which the broker outlived.", labels=["part"]
    )
    for part, count in broker.supervisor.failures.items():
        failures.add_metric([part], count)
    yield failures


def _quota_metrics(usage: Usage) -> Iterable[Metric]:
    """Only a user who has had a quota has rows."""

    def by_user(name: str, description: str, label: str) -> CounterMetricFamily:
        return CounterMetricFamily(_PREFIX + name, description, labels=["user", label])

    counted = by_user("user_bytes_total", "Bytes that counted against the user's rate.", "direction")
    slowed = by_user("user_slowed_seconds_total", "Time for which a request waited for the user's rate.", "direction")
    refused = by_user("user_refusals_total", "Connections, topics and groups over the user's quota.", "quota")
    for user, used in usage.by_user.items():
        for traffic, meter in used.meters.items():
            counted.add_metric([user, traffic], meter.total_bytes)
            slowed.add_metric([user, traffic], meter.slowed_s)
        for quota, count in used.refusals.items():
            refused.add_metric([user, quota], count)
    return counted, slowed, refused


def _replication_metrics(snapshot: MetricsSnapshot) -> Iterator[Metric]:
    def by_member(name: str, description: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(_PREFIX + name, description, labels=["member"])

    status = snapshot.status
    yield _gauge("leader", "1 if this broker leads its group.", snapshot.leading)
    yield _counter("elections_total", "Elections in the group's life: its Raft term.", status.term)
    yield _counter("applied_entries_total", "Log entries of the group that are applied here.", snapshot.applied_entries)

    lag = by_member("replication_lag_entries", "Log entries that a member is behind. Only the leader reports it.")
    up = by_member("member_up", "1 if this broker reaches the member.")
    skew = by_member("member_clock_skew_seconds", "How far the member's clock is ahead of the group's time.")
    differs = by_member("member_state_differs", "1 if the member's state is not a majority's. Only the leader knows.")
    for member in status.members:
        if snapshot.leading:
            differs.add_metric([member.address], member.state_differs)
        up.add_metric([member.address], member.role != "unreachable")
        if member.lag is not None:
            lag.add_metric([member.address], member.lag)
        if member.clock_skew_ms is not None:
            skew.add_metric([member.address], member.clock_skew_ms / 1000)
    yield from (lag, up, skew, differs)

    counters = snapshot.counters
    yield _counter("state_comparisons_total", "Comparisons of the members' states.", counters.state_comparisons)
    yield _counter("state_mismatches_total", "Comparisons that found a difference.", counters.state_mismatches)


def _traffic_metrics(snapshot: MetricsSnapshot) -> Iterator[Metric]:
    counters = snapshot.counters
    yield _counter("stored_messages_total", "Messages stored, with delayed and half ones.", counters.stored_messages)
    yield _counter("stored_bytes_total", "The size of those messages in the log.", counters.stored_bytes)
    yield _counter("acknowledged_messages_total", "Messages that groups are done with.", counters.acknowledged_messages)
    yield _counter("failed_messages_total", "Deliveries that failed.", counters.failed_messages)
    yield _histogram("send_latency_seconds", "From a send request's arrival to its answer.", counters.send_latency)
    yield _histogram("sync_latency_seconds", "The time to write and sync the log.", snapshot.sync_latency)
    yield _histogram("timer_lateness_seconds", "How late each release's earliest message was.", counters.timer_lateness)


def _disk_metrics(snapshot: MetricsSnapshot) -> Iterator[Metric]:
    is_held = snapshot.status.held_by is not None
    yield _gauge("log_bytes", "The size of the log.", snapshot.status.log_bytes)
    yield _gauge("log_held", "1 if what is owed keeps the leader from freeing part of the log.", is_held)
    early = snapshot.counters.deleted_early_messages
    yield _counter("deleted_early_messages_total", "Messages that a size limit has deleted before their time.", early)
    yield _gauge("disk_free_bytes", "Free space on the data's disk.", snapshot.disk_free_bytes)
    yield _gauge("disk_min_free_bytes", "Below this, the disk counts as full.", snapshot.disk_min_free_bytes)


def _timer_metrics(snapshot: MetricsSnapshot) -> Iterator[Metric]:
    yield _gauge("timers_waiting", "Delayed messages and retries that wait.", snapshot.timers_waiting)
    yield _gauge("timer_overdue_seconds", "How long the first of them has been due.", snapshot.timer_overdue_ms / 1000)


def _total_metrics(summary: Summary) -> Iterator[Metric]:
    totals = summary.totals
    yield _gauge("census_age_seconds", "The age of the figures on topics and groups.", totals.age_ms / 1000)
    yield _gauge("topics", "Topics.", totals.topics)
    yield _gauge("consumer_groups", "Consumer groups.", totals.groups)
    yield _gauge("kept_messages", "Messages in all topics.", totals.messages)
    yield _gauge("lag_messages", "Messages owed to all groups: unread, in flight or retrying.", totals.lag)
    yield _gauge("retrying_messages", "Messages that all groups are retrying.", totals.retrying)
    yield _gauge("dead_letters", "Dead letters of all groups.", totals.dead_letters)
    yield _gauge("undecided_transactions", "Transactions that wait for their producers.", totals.undecided)
    yield _gauge("parked_transactions", "Transactions that wait for an operator.", totals.parked)


def _topic_metrics(summary: Summary) -> Iterable[Metric]:
    appended = CounterMetricFamily(
        f"{_PREFIX}topic_messages_total", "Messages that have entered the topic.", labels=["topic"]
    )
    kept = GaugeMetricFamily(f"{_PREFIX}topic_kept_messages", "Messages in the topic.", labels=["topic"])
    for row in summary.topics:
        appended.add_metric([row.name], row.appended)
        kept.add_metric([row.name], row.messages)
    return appended, kept, *_usage_metrics([row.usage for row in summary.topics if row.usage is not None])


def _usage_metrics(usages: list[TopicUsage]) -> Iterable[Metric]:
    def by_topic(name: str, description: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(_PREFIX + name, description, labels=["topic"])

    size = by_topic("topic_bytes", "What the topic's messages take in the log.")
    refused = by_topic("topic_refused", "1 for a topic that has no room, and whose sends are refused.")
    held = GaugeMetricFamily(
        f"{_PREFIX}topic_held", "1 for a group that keeps messages of the topic from going.", labels=["topic", "group"]
    )
    early = CounterMetricFamily(
        f"{_PREFIX}topic_deleted_early_total", "Messages that a size limit has deleted early.", labels=["topic"]
    )
    for usage in usages:
        size.add_metric([usage.name], usage.size_bytes)
        if usage.refuses_sends:
            refused.add_metric([usage.name], 1)
        if usage.deleted_early:
            early.add_metric([usage.name], usage.deleted_early)
        if usage.held_by is not None and usage.held_by.group is not None:
            held.add_metric([usage.name, usage.held_by.group], 1)
    return size, refused, held, early


def _subscription_metrics(summary: Summary) -> Iterable[Metric]:
    consumed = CounterMetricFamily(f"{_PREFIX}group_consumed_total", "Messages that the group is past.")
    lag = GaugeMetricFamily(f"{_PREFIX}group_lag_messages", "Messages owed to the group.")
    dead = GaugeMetricFamily(f"{_PREFIX}group_dead_letters", "Dead letters of the group.")
    oldest = GaugeMetricFamily(
        f"{_PREFIX}group_oldest_unread_seconds", "The age of the oldest message that the group has not acknowledged."
    )
    for row in dict.fromkeys(summary.subscriptions + summary.dead):
        if row.topic:
            # Only some rows have the label `broadcast`, and `add_metric` is for a fixed list of labels.
            consumed.add_sample(f"{consumed.name}_total", _labels(row), row.consumed)
            lag.add_sample(lag.name, _labels(row), row.lag)
            dead.add_sample(dead.name, _labels(row), row.dead_letters)
            oldest.add_sample(oldest.name, _labels(row), (row.oldest_unread_age_ms or 0) / 1000)
    return consumed, lag, dead, oldest


def _labels(row: SubscriptionRow) -> dict[str, str]:
    labels = {"group": row.group, "topic": row.topic or ""}
    if row.broadcast:
        labels["broadcast"] = row.broadcast
    return labels
