"""A broker's parts while its data is open, wired together. Those of a leader are in `leader/term.py`."""

from collections.abc import Callable, Generator
from contextlib import suppress

import trio

from mqcluster.cluster.effects import SupervisedEffects
from mqcluster.cluster.leader.feature_level import GroupFeatureLevel
from mqcluster.cluster.leader.term import LeaderTerm
from mqcluster.cluster.lookup.indexer import Index
from mqcluster.cluster.server.connection_context import ConnectionContext
from mqcluster.cluster.settings import Settings
from mqcluster.cluster.shared_parts import SharedParts
from mqcluster.cluster.state.machine import EntryNeedsIndexing, Machine
from mqcluster.cluster.state.relocation import RowsRelocated
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.cluster.state.topics import TopicChanged
from mqcluster.cluster.stats.collector import StatisticsCollector
from mqcluster.cluster.stats.counters import Counters, MetricsSnapshot
from mqcluster.cluster.stats.progress import SubscriptionProgress
from mqcluster.cluster.stats.status import group_status
from mqcluster.protocol.auth.credentials import Credentials
from mqcluster.protocol.errors import Damaged
from mqcluster.protocol.registry import ClientId, Listing
from mqcluster.protocol.reports import GroupStatus, TopicUsage
from mqcluster.protocol.util.supervisor import Part, Supervisor
from mqcluster.protocol.util.tasks import Signal
from mqcluster.protocol.views import View
from mqcluster.replication.node import Node
from mqcluster.scheduler.state.levels import LevelsChanged
from mqcluster.storage.log import CommitLog
from mqcluster.storage.records import Entry
from mqcluster.storage.state import Store


class Service:
    """What every broker runs, whether it leads or not: the replica, the state, the look-up index and the statistics."""

    def __init__(
        self,
        log: CommitLog,
        store: Store,
        settings: Settings,
        credentials: Credentials,
        supervisor: Supervisor,
        other_groups: Callable[[], tuple[Listing, ...]],
        find_client: Callable[[str], ConnectionContext | None] = lambda name: None,
    ) -> None:
        self.machine = machine = Machine(store)
        with suppress(Damaged):  # the broker repairs that when it meets it while serving
            machine.dedup_keys.journal.warm_up()
        self.node = node = Node(
            log, store, self._apply, credentials, supervisor, settings.min_free_bytes, settings.timeouts
        )
        self.index = Index(
            log, store, node.reader, node.heartbeat_priority, machine, settings.min_free_bytes, lambda: node.leading
        )
        progress = SubscriptionProgress(
            machine.consumer_groups, machine.queues, node.time, log.identity.group_name, self._members_of
        )
        self.topic_watchers: list[Callable[[str], None]] = []  # each is told the name of every topic that changes
        self.levels_changed = Signal()
        self._effects = SupervisedEffects(supervisor)
        counters = Counters(self._effects)
        self.statistics = StatisticsCollector(
            node.heartbeat_priority, node.time, machine, progress, counters, log.identity.group_name, self._usage_of
        )
        self._shared = SharedParts(
            settings,
            credentials,
            supervisor,
            counters,
            self.index,
            progress,
            self.statistics,
            other_groups,
            find_client,
        )
        self._leader: LeaderTerm | None = None
        self._layout_changes = machine.topics.layout_changes
        on = self._effects.on
        on(TopicChanged, lambda effect: self._topic_changed(effect.name))
        on(LevelsChanged, lambda _: self.levels_changed.fire())
        on(EntryNeedsIndexing, lambda effect: self.index.ranges.add(effect.address, effect.end))
        on(RowsRelocated, lambda effect: self.index.note_relocation(effect.record_address))

    @property
    def leader(self) -> LeaderTerm | None:
        """The present term, if this broker leads and takes requests."""
        leader = self._leader
        return leader if leader is not None and self.node.leading and not leader.ended else None

    @property
    def feature_level(self) -> GroupFeatureLevel:
        if (leader := self.leader) is not None:
            return leader.feature_level
        return GroupFeatureLevel(self.node.replica, self.node.transport, self.node.store)

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.node.run)
            nursery.start_soon(self._effects.retry_failed)
            keep_running = self._shared.supervisor.keep_running
            nursery.start_soon(keep_running, Part.DUTY, "taking the lead", self._lead_each_term)
            nursery.start_soon(keep_running, Part.STATISTICS, "counting the statistics", self.statistics.run)
            nursery.start_soon(keep_running, Part.INDEX, "building the look-up index", self.index.run)

    async def _lead_each_term(self) -> None:
        while True:
            async with self.node.leadership() as term:
                self._leader = LeaderTerm(term, self.node, self.machine, self._shared)
                self.node.changed.fire()  # only now do clients hear that this broker leads
                await self._leader.run_duties()
            self._leader = None

    def _apply(self, entry: Entry) -> Generator[None, None, list[object]]:
        applied = yield from self.machine.apply_in_pieces(entry)
        self._effects.dispatch(applied.effects)
        if self._leader is not None:
            self._leader.effects.dispatch(applied.effects)
        return applied.results

    def _topic_changed(self, name: str) -> None:
        for watcher in self.topic_watchers:
            watcher(name)
        if self._layout_changes != self.machine.topics.layout_changes:
            self._layout_changes = self.machine.topics.layout_changes
            self.node.changed.fire()

    def _members_of(self, subscription: Subscription) -> dict[str, int]:
        return {} if self.leader is None else self.leader.coordinator.members(subscription)

    def _usage_of(self, topic: str) -> TopicUsage | None:
        return None if self.leader is None else self.leader.retention.usage.of(topic)

    def connected_clients(self) -> list[ClientId]:
        return [] if self.leader is None else self.leader.clients.sorted_ids()

    def view(self) -> View:
        replica = self.node.replica
        configuration = replica.membership.current
        others = [member for member in configuration.members if member.id != replica.id]
        return View(
            group_name=configuration.group_name,
            group_id=configuration.group_id,
            term=replica.engine.term,
            leading=self.leader is not None,
            members=tuple(member.address for member in configuration.members),
            unreachable=tuple(member.address for member in others if member.id not in replica.linked),
            max_body_bytes=self._shared.settings.max_body_bytes,
            layouts=self._layout_changes,
            directory=self._shared.other_groups(),
            clock_lead_s=self.node.time.lead_s,
            full_disks=self.node.full_disks,
        )

    def status(self) -> GroupStatus:
        log_bytes = self.node.log.applied.end - self.machine.log_start.gaps.size_bytes
        if (leader := self.leader) is None:
            return group_status(self.node, log_bytes, hold=None, differing=())
        status = group_status(self.node, log_bytes, leader.retention.hold, leader.state_comparison.differing)
        return status._replace(largest_topics=leader.retention.usage.largest())

    def metrics(self) -> MetricsSnapshot:
        node = self.node
        lanes = self.machine.schedule.lanes()
        now_ms = node.time.earliest_ms()
        first_due_ms = min([now_ms, *(lane.next_due_ms for lane in lanes if lane.next_due_ms)])
        return MetricsSnapshot(
            status=self.status(),
            leading=node.leading,
            applied_entries=node.log.applied.index,
            counters=self._shared.counters,
            sync_latency=node.sync_time,
            disk_free_bytes=node.log.segments.disk.free_bytes(),
            disk_min_free_bytes=node.disks.min_free_bytes,
            timers_waiting=sum(lane.waiting for lane in lanes),
            timer_overdue_ms=now_ms - first_due_ms,
        )

    async def step_aside(self) -> None:
        """Before a stop, pass the lead on if there is anyone to take it."""
        node = self.node
        replica = node.replica
        node.stopping = True
        replica.may_stand = False
        if replica.leader is not None and replica.hand_over():
            node.advance()
            # Its vote may be needed, so it stays until it hears from the new leader.
            with trio.move_on_after(replica.timeouts.exchange_s):
                while replica.follower is None:
                    await node.progressed.wait()
