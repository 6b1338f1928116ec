"""The parts of retention, wired together for one term."""

from collections.abc import Awaitable, Callable

from mqcluster.cluster.effects import EffectDispatcher
from mqcluster.cluster.leader.delivery import Deliverer
from mqcluster.cluster.leader.retention.compaction import Compaction
from mqcluster.cluster.leader.retention.expiry import Expiry
from mqcluster.cluster.leader.retention.relocation import Relocator
from mqcluster.cluster.leader.retention.size_limits import SizeLimits
from mqcluster.cluster.leader.retention.thinning import Thinning
from mqcluster.cluster.leader.retention.trimming import Trimmer
from mqcluster.cluster.leader.retention.usage import Usage
from mqcluster.cluster.settings import Settings
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.subscriptions import SubscriptionChanged
from mqcluster.cluster.state.topics import TopicChanged
from mqcluster.cluster.stats.counters import Counters
from mqcluster.protocol.reports import Hold
from mqcluster.replication.leadership import Proposals
from mqcluster.replication.node import Node
from mqcluster.storage.queues import BatchesDropped, QueuesChanged


class Retention:
    """Builds the parts, and says what they have found that holds the log."""

    def __init__(
        self,
        proposals: Proposals,
        node: Node,
        machine: Machine,
        deliverer: Deliverer,
        counters: Counters,
        settings: Settings,
    ) -> None:
        log = node.log
        trimmer = Trimmer(proposals, deliverer, machine)
        relocator = Relocator(proposals, node.reader, log.segments.segment_bytes, machine, node.disks)
        self.thinning = Thinning(proposals, node.reader, log, machine, relocator)
        self.usage = Usage(node, machine, counters, round(settings.retention_s * 1000))
        self.expiry = Expiry(node, machine, self.usage, trimmer, relocator, self.thinning, settings)
        self.size_limits = SizeLimits(node, machine, self.usage, trimmer, self.thinning, settings.retention_bytes)
        self.compaction = Compaction(node, self.thinning, relocator)

    def listen_to(self, effects: EffectDispatcher) -> None:
        effects.on(BatchesDropped, self.thinning.note_dropped)
        effects.on(QueuesChanged, lambda effect: self.size_limits.note_queues_changed(effect.topic_id))
        effects.on(TopicChanged, self._note_topic_changed)
        effects.on(TopicChanged, lambda effect: self.size_limits.note_topic_changed(effect.name))
        effects.on(TopicChanged, lambda _: self.compaction.wake())
        effects.on(SubscriptionChanged, lambda _: self.compaction.wake())

    def _note_topic_changed(self, change: TopicChanged) -> None:
        counted = self.usage.sizes.get(change.name)
        self.usage.note_topic_changed(change.name)
        if counted is not None and change.name not in self.usage.sizes:  # deleted. Its queues report their own bytes
            self.thinning.note_dropped(BatchesDropped(0, None, counted.waiting_bytes))

    @property
    def duties(self) -> list[Callable[[], Awaitable[None]]]:
        return [
            self.usage.count_now_and_then,
            self.expiry.expire_when_due,
            self.size_limits.keep_within_limits,
            self.compaction.compact_when_full,
        ]

    @property
    def hold(self) -> Hold | None:
        """What most needs an operator: why a topic is refused, or else why expired messages stay or a disk is full."""
        usage = self.usage
        for holds in (usage.refused, usage.expired_holds):
            if holds:
                return next(iter(holds.values()))
        largest = usage.largest() if self.compaction.is_futile else ()
        return usage.cause_of_size(largest[0].name) if largest else None
