"""A broker's parts while its data is open, wired together."""

import logging
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any

import trio

from mqcluster.cluster.auth.users import ADMIN, PRODUCE
from mqcluster.cluster.effects import EffectDispatcher
from mqcluster.cluster.handlers.acks import AckHandlers
from mqcluster.cluster.handlers.brokers import BrokerHandlers
from mqcluster.cluster.handlers.fetch import FetchHandlers
from mqcluster.cluster.handlers.groups import GroupHandlers
from mqcluster.cluster.handlers.lookups import LookupHandlers
from mqcluster.cluster.handlers.produce import ProduceHandlers
from mqcluster.cluster.handlers.request_reply import ReplyMailboxes
from mqcluster.cluster.handlers.rocketmq_members import RocketMQMemberHandlers
from mqcluster.cluster.handlers.rocketmq_reads import RocketMQReadHandlers
from mqcluster.cluster.handlers.topics import TopicHandlers
from mqcluster.cluster.leader.clients import ConnectedClients
from mqcluster.cluster.leader.coordinator import Coordinator
from mqcluster.cluster.leader.feature_level import GroupFeatureLevel
from mqcluster.cluster.leader.long_poll import ANY_NEW_TOPIC, LongPolls
from mqcluster.cluster.leader.retention import Retention
from mqcluster.cluster.leader.settings_sync import SettingsSync
from mqcluster.cluster.lookup.indexer import Index
from mqcluster.cluster.server.connection_context import ConnectionContext, WithBlob
from mqcluster.cluster.server.time_slices import TimeSlices
from mqcluster.cluster.settings import Settings
from mqcluster.cluster.state.groups import DeliveryFailed, MessagesAcknowledged
from mqcluster.cluster.state.machine import EntryNeedsIndexing, Machine
from mqcluster.cluster.state.relocation import RowsRelocated
from mqcluster.cluster.state.sends import MessagesStored
from mqcluster.cluster.state.subscriptions import GroupSettingsChanged, SubscriptionChanged
from mqcluster.cluster.state.topics import LayoutWritten, TopicChanged, TopicCreated
from mqcluster.cluster.stats.collector import StatisticsCollector
from mqcluster.cluster.stats.summary import summarise
from mqcluster.protocol.auth.credentials import Credentials
from mqcluster.protocol.errors import Deposed, NotLeader, Unavailable
from mqcluster.protocol.ids import parse_id
from mqcluster.protocol.limits import check_name
from mqcluster.protocol.requests import Op, View
from mqcluster.protocol.summary import Summary
from mqcluster.protocol.util.tasks import Signal
from mqcluster.replication.node import Node
from mqcluster.replication.raft.replica import HANDOVER_TIMEOUT_S
from mqcluster.scheduler.leader.back_check import BackCheck
from mqcluster.scheduler.leader.expiry import expire_rows
from mqcluster.scheduler.leader.level_sync import take_report
from mqcluster.scheduler.leader.timers import Timers
from mqcluster.scheduler.state.delays import TimerAdded
from mqcluster.scheduler.state.levels import LevelsChanged
from mqcluster.scheduler.state.transactions import CheckScheduled
from mqcluster.storage.log import CommitLog
from mqcluster.storage.queues import QueuesChanged
from mqcluster.storage.records import Entry
from mqcluster.storage.state import Store

logger = logging.getLogger("mqcluster.cluster")


class Service:
    def __init__(self, log: CommitLog, store: Store, settings: Settings, credentials: Credentials) -> None:
        self._max_body_bytes = settings.max_body_bytes
        self.machine = Machine(store)
        self.node = Node(log, store, self._apply, credentials, settings.min_free_bytes)
        self.timers = Timers(self.node, self.machine.schedule)
        self.retention = Retention(self.node, self.machine, settings)
        self.feature_level = GroupFeatureLevel(self.node)
        self.sends = ProduceHandlers(self.node, self.machine, self.timers, self.retention, settings)
        self.admin = BrokerHandlers(self.node, self.machine, self.retention, self.feature_level)
        self.back_check = BackCheck(self.node, self.machine.transactions, self.timers, settings.check_policy)
        growth, settling = LongPolls(), AckHandlers(self.node, self.machine)
        replies = ReplyMailboxes(self.node, settings.max_body_bytes)
        self.settings_sync = SettingsSync(self.node, self.machine, credentials)
        self.coordinator = Coordinator(self.node, self.machine, settling, growth, self.settings_sync)
        reads, groups = (
            FetchHandlers(self.node, self.machine, growth, self.sends.pacing),
            GroupHandlers(self.node, self.machine, self.coordinator),
        )
        self.census = StatisticsCollector(self.node, self.machine, groups)
        self.index = Index(self.node, self.machine)
        lookups = LookupHandlers(self.node, self.machine, self.index, self.coordinator)
        self.attendance = ConnectedClients(self.coordinator, log.identity.group_name)
        topics = TopicHandlers(
            self.node, self.machine, self.settings_sync, self.sends.check_room, auto_create=settings.auto_create_topics
        )
        pullers = RocketMQMemberHandlers(self.node, self.machine, self.coordinator)
        pulls = RocketMQReadHandlers(self.node, self.machine, growth, self.sends, pullers.check_group)
        # The requests that only the leader answers, each with one plain reply.
        self.leader_requests: dict[int, Callable[..., Awaitable[Any]]] = {
            Op.LIST_CLIENTS: self.attendance.page,
            Op.LOCATE: topics.locate,
            Op.ROUTE: topics.route,
            Op.SEEK: reads.seek,
            Op.TRANSFER: self.admin.transfer,
            Op.LEAVE: self.admin.leave,
            Op.PLACE_TOPIC: topics.place,
            Op.SHRINK_TOPIC: topics.shrink,
            Op.LIST_TOPICS: topics.list_topics,
            Op.SHOW_TOPIC: topics.show,
            Op.WRITTEN_GROUPS: topics.written_groups,
            Op.CANCEL: lambda message_id: self.timers.cancel(parse_id(log.identity.group_id, message_id)),
            Op.SCHEDULE_STATUS: self.admin.schedule_status,
            Op.SET_LEVELS: self.admin.set_levels,
            Op.REPORT_LEVELS: partial(take_report, self.node),
            Op.SHARED_SETTINGS: self.settings_sync.answer,
            Op.DELETE_TOPIC: topics.delete,
            Op.SETTLE: settling.settle,
            Op.LIST_GROUPS: groups.list_groups,
            Op.SHOW_GROUP: groups.show,
            Op.UPDATE_GROUP: groups.update,
            Op.RESET_GROUP: groups.reset,
            Op.DELETE_GROUP: groups.delete,
            Op.REDRIVE: groups.redrive,
            Op.PURGE: groups.purge,
            Op.DECIDE: self.back_check.decide,
            Op.LIST_MEMBERS: pullers.names,
            Op.LOCK_QUEUES: pullers.lock,
            Op.GET_OFFSET: pulls.offset,
            Op.SET_OFFSETS: pulls.set_offsets,
            Op.FIND_PLACE: pulls.find_place,
            Op.STORED_AT: pulls.stored_at,
        }
        # Those that also take the caller's `ConnectionContext`.
        self.line_requests: dict[int, Callable[..., Awaitable[Any]]] = {
            Op.OPEN_PRODUCER: self.sends.open_producer,
            Op.FETCH: reads.fetch,
            Op.POLL: reads.poll,
            Op.SYNC: self.coordinator.sync,
            Op.DEAD_LETTERS: groups.dead_letters,
            Op.FIND_MESSAGES: lookups.find,
            Op.SHOW_MESSAGE: lookups.show,
            Op.CHECKS: self._lend_checks,
            Op.END_CHECKS: self._end_checks,
            Op.LIST_TRANSACTIONS: self._list_transactions,
            Op.SUMMARY: self._summarise,
            Op.AWAIT_REPLIES: replies.collect,
            Op.ATTEND: pullers.attend,
            Op.DEPART: pullers.depart,
            Op.READ_QUEUE: pulls.read,
        }
        # Those that take the request's blob.
        self.blob_requests: dict[int, Callable[..., Awaitable[Any]]] = {
            Op.REPLY: replies.pass_on,
            Op.SEND_BACK: pulls.send_back,
        }
        self.replies = replies
        self.topic_watchers: list[Callable[[str], None]] = []
        self._layout_changes = self.machine.topics.layout_changes
        self.levels_changed = Signal()
        self._effects = EffectDispatcher()
        self._listen_for_effects(growth, topics)

    def _listen_for_effects(self, long_polls: LongPolls, topics: TopicHandlers) -> None:
        on = self._effects.on
        on(QueuesChanged, lambda effect: long_polls.notify(effect.topic_id))
        on(TopicCreated, lambda _: long_polls.notify(ANY_NEW_TOPIC))
        on(TopicCreated, lambda _: self.settings_sync.note_topic_created())
        on(TopicChanged, lambda effect: self._topic_changed(effect.name))
        on(LayoutWritten, lambda _: topics.note_layout_written())
        on(SubscriptionChanged, lambda effect: self.coordinator.review(effect.subscription_id))
        on(GroupSettingsChanged, lambda _: self.settings_sync.note_settings_changed())
        on(TimerAdded, lambda effect: self.timers.wake_by(effect.due_ms))
        on(CheckScheduled, lambda effect: self.back_check.wake_by(effect.producer_group, effect.due_ms))
        on(LevelsChanged, lambda _: self.levels_changed.fire())
        on(EntryNeedsIndexing, lambda effect: self.index.ranges.add(effect.address, effect.end))
        on(RowsRelocated, lambda effect: self.index.note_relocation(effect.record_address))
        on(MessagesStored, self._count_stored)
        on(MessagesAcknowledged, self._count_acknowledged)
        on(DeliveryFailed, self._count_failed)

    def _apply(self, entry: Entry) -> Generator[None, None, list[object]]:
        applied = yield from self.machine.apply_in_pieces(entry)
        self._effects.dispatch(applied.effects)
        return applied.results

    def _count_stored(self, effect: MessagesStored) -> None:
        self.machine.stored_messages += effect.messages
        self.machine.stored_bytes += effect.size_bytes

    def _count_acknowledged(self, effect: MessagesAcknowledged) -> None:
        self.machine.consumer_groups.acknowledged_messages += effect.messages

    def _count_failed(self, effect: DeliveryFailed) -> None:
        self.machine.consumer_groups.failed_messages += 1

    def _topic_changed(self, name: str) -> None:
        for watcher in self.topic_watchers:
            watcher(name)
        if self._layout_changes != self.machine.topics.layout_changes:
            self._layout_changes = self.machine.topics.layout_changes
            self.node.changed.fire()

    async def _lend_checks(self, line: ConnectionContext, producer_group: str, checker: str) -> WithBlob:
        """A checker asks again only when it has answered all that it was lent."""
        check_name("producer group", producer_group)
        check_name("checker", checker)
        line.on_close[Op.CHECKS, checker] = recall = partial(self.back_check.recall, (line, checker))
        recall()
        allowed = partial(line.may, PRODUCE)
        await self.back_check.wait_for_due(producer_group, allowed)
        async with line.turn_to_read():
            return WithBlob(*await self.back_check.lend_due(producer_group, allowed, (line, checker)))

    async def _end_checks(self, line: ConnectionContext, checker: str) -> None:
        if (recall := line.on_close.pop((Op.CHECKS, checker), None)) is not None:
            recall()

    async def _list_transactions(self, line: ConnectionContext, from_id: int) -> WithBlob:
        async with line.turn_to_read():
            return WithBlob(*await self.back_check.list_open(from_id, partial(line.may, ADMIN)))

    async def _summarise(self, line: ConnectionContext, text: str) -> Summary:
        count = await self.census.recent()
        async with line.turn_to_read():
            return await summarise(count, TimeSlices(self.node), line.may, text)

    def view(self) -> View:
        replica = self.node.replica
        configuration = replica.membership.current
        cut_off = tuple(m.address for m in configuration.members if m.id != replica.id and m.id not in replica.linked)
        members = tuple(member.address for member in configuration.members)
        state = (
            configuration.group_name,
            configuration.group_id,
            replica.engine.term,
            self.node.leading,
            members,
            cut_off,
        )
        return View(*state, self._max_body_bytes, self._layout_changes, clock_lead_s=self.node.health.clock.lead_s)

    def lead_clock(self, lead_s: float) -> None:
        """For `mqcluster.testing`: run this far ahead. Nothing is forgotten then, or live producers would expire."""
        self.node.health.clock.lead_s, self.machine.expiry.paused = lead_s, True
        self.timers.wake()
        self.back_check.wake_all()
        self.node.changed.fire()

    async def run_leader_duties(self) -> None:
        """Run the timers, the consumer groups and the expiry while this broker leads, until cancelled."""
        node = self.node
        while True:
            while not node.leading:
                await node.changed.wait()
            leader = node.replica.leader
            # The nursery lasts one term, so no duty outlives its leadership.
            try:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self.timers.release_due_messages)
                    nursery.start_soon(self.coordinator.keep_queues_shared)
                    nursery.start_soon(expire_rows, node, self.machine.expiry)
                    nursery.start_soon(self.retention.cut_when_due)
                    nursery.start_soon(self.settings_sync.keep_up)
                    nursery.start_soon(self.feature_level.raise_when_all_have_more)
                    while node.leading and node.replica.leader is leader:
                        await node.changed.wait()
                    nursery.cancel_scope.cancel()
            except* (Deposed, NotLeader, Unavailable):
                logger.debug("a duty was cut short by the loss of the lead, or by a cut of the log")

    async def step_aside(self) -> None:
        """Before a stop, pass the lead on if there is anyone to take it."""
        node, replica = self.node, self.node.replica
        node.stopping, replica.may_stand = True, False
        if replica.leader is not None and replica.hand_over():
            node.advance()
            # Its vote may be needed, so it stays until it hears from the new leader.
            with trio.move_on_after(HANDOVER_TIMEOUT_S):
                while replica.follower is None:
                    await node.progressed.wait()
