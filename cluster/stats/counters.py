"""What one broker counts for its metrics. None of it is replicated."""

from typing import NamedTuple

from mqcluster.cluster.effects import EffectDispatcher
from mqcluster.cluster.state.groups import DeliveryFailed, MessagesAcknowledged
from mqcluster.cluster.state.sends import MessagesStored
from mqcluster.protocol.reports import GroupStatus
from mqcluster.protocol.util.histogram import Histogram


class Counters:
    """Totals and timings since the broker opened its data."""

    def __init__(self, effects: EffectDispatcher) -> None:
        self.stored_messages = 0
        self.stored_bytes = 0
        self.acknowledged_messages = 0
        self.failed_messages = 0
        self.deleted_early_messages = 0  # by a size limit, while this broker led
        self.state_comparisons = 0
        self.state_mismatches = 0  # the comparisons that found a difference
        self.send_latency = Histogram()
        self.timer_lateness = Histogram()  # of each release's earliest message
        effects.on(MessagesStored, self._count_stored)
        effects.on(MessagesAcknowledged, self._count_acknowledged)
        effects.on(DeliveryFailed, self._count_failed)

    def _count_stored(self, effect: MessagesStored) -> None:
        self.stored_messages += effect.messages
        self.stored_bytes += effect.size_bytes

    def _count_acknowledged(self, effect: MessagesAcknowledged) -> None:
        self.acknowledged_messages += effect.messages

    def _count_failed(self, effect: DeliveryFailed) -> None:
        self.failed_messages += 1


class MetricsSnapshot(NamedTuple):
    """The figures of a broker that can be read at once."""

    status: GroupStatus
    leading: bool
    applied_entries: int
    counters: Counters
    sync_latency: Histogram
    disk_free_bytes: int
    disk_min_free_bytes: int
    timers_waiting: int
    timer_overdue_ms: int
