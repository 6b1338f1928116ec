"""One term as leader: the duties, the request handlers, and all that they remember.

It is made when this broker takes the lead, and dropped when it loses it. So nothing in it is ever reset.
"""

import logging
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import trio

from mqcluster.cluster.auth.acl import ImpliedRights
from mqcluster.cluster.effects import SupervisedEffects
from mqcluster.cluster.handlers.acks import AckHandlers
from mqcluster.cluster.handlers.brokers import BrokerHandlers
from mqcluster.cluster.handlers.delays import DelayHandlers
from mqcluster.cluster.handlers.fetch import FetchHandlers
from mqcluster.cluster.handlers.groups import GroupHandlers
from mqcluster.cluster.handlers.held import HeldHandlers
from mqcluster.cluster.handlers.lookups import LookupHandlers
from mqcluster.cluster.handlers.newest import NewestHandlers
from mqcluster.cluster.handlers.polls import PollHandlers
from mqcluster.cluster.handlers.produce import ProduceHandlers
from mqcluster.cluster.handlers.recurring import RecurringHandlers
from mqcluster.cluster.handlers.request_reply import ReplyMailboxes
from mqcluster.cluster.handlers.rocketmq_members import RocketMQMemberHandlers
from mqcluster.cluster.handlers.rocketmq_reads import RocketMQReadHandlers
from mqcluster.cluster.handlers.statistics import StatisticsHandlers
from mqcluster.cluster.handlers.topics import TopicHandlers
from mqcluster.cluster.handlers.transactions import TransactionHandlers
from mqcluster.cluster.leader.claims import Claims
from mqcluster.cluster.leader.clients import ConnectedClients
from mqcluster.cluster.leader.coordinator import Coordinator
from mqcluster.cluster.leader.delivery import Deliverer
from mqcluster.cluster.leader.feature_level import GroupFeatureLevel
from mqcluster.cluster.leader.long_poll import ANY_NEW_TOPIC, LongPolls
from mqcluster.cluster.leader.proposals import WRITE_PROGRESS, TermProposals, WriteProgress
from mqcluster.cluster.leader.recurring import RecurringSender
from mqcluster.cluster.leader.retention.parts import Retention
from mqcluster.cluster.leader.room import Room
from mqcluster.cluster.leader.settings_sync import SettingsSync
from mqcluster.cluster.leader.sharing.offer_reader import OfferReader
from mqcluster.cluster.leader.sharing.share import Shares
from mqcluster.cluster.leader.state_comparison import StateComparison
from mqcluster.cluster.leader.stranded_retries import StrandedRetriesWatch
from mqcluster.cluster.leader.throttle import Throttle
from mqcluster.cluster.server.connection_context import DisconnectHooks
from mqcluster.cluster.server.dispatch import Exchange, Handler, find_handlers
from mqcluster.cluster.shared_parts import SharedParts
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.recurring import ScheduleAdded
from mqcluster.cluster.state.sends import MessagesStored
from mqcluster.cluster.state.subscriptions import GroupSettingsChanged, SubscriptionChanged
from mqcluster.cluster.state.topics import LayoutWritten, TopicCreated
from mqcluster.protocol.errors import Deposed, NotLeader, Unavailable
from mqcluster.protocol.requests.base import Request
from mqcluster.protocol.util.supervisor import Part
from mqcluster.replication.leadership import Term
from mqcluster.replication.node import Node
from mqcluster.scheduler.leader.back_check import BackCheck
from mqcluster.scheduler.leader.expiry import expire_rows
from mqcluster.scheduler.leader.timers import Timers
from mqcluster.scheduler.state.delays import TimerAdded
from mqcluster.scheduler.state.transactions import CheckScheduled
from mqcluster.storage.queues import QueuesChanged

logger = logging.getLogger("mqcluster.cluster")


class LeaderTerm:
    """Builds the leader's parts, gives each what it uses, and runs them until the term ends."""

    def __init__(self, term: Term, node: Node, machine: Machine, shared: SharedParts) -> None:
        self._term = term
        self._node = node
        self._supervisor = shared.supervisor
        self._expiry = machine.expiry
        self._hooks = hooks = DisconnectHooks()
        settings = shared.settings
        log = node.log
        membership = node.replica.membership
        reader = node.reader
        time = node.time
        heartbeats = node.heartbeat_priority
        group_id = log.identity.group_id
        group_name = log.identity.group_name

        self.implied_rights = ImpliedRights(machine, log)
        self.feature_level = GroupFeatureLevel(node.replica, node.transport, node.store)
        self.proposals = proposals = TermProposals(term, self.feature_level, node.disks)
        self.claims = Claims(proposals, machine.owners)
        self.timers = Timers(
            proposals,
            reader,
            time,
            node.progressed,
            machine.schedule,
            node.disks,
            shared.counters.timer_lateness,
            shared.supervisor,
        )
        self.back_check = BackCheck(proposals, reader, time, machine.transactions, self.timers, settings.check_policy)
        deliverer = Deliverer(reader, group_id)
        self.retention = Retention(proposals, node, machine, deliverer, shared.counters, settings)
        self.settings_sync = SettingsSync(
            proposals, time, machine, shared.credentials, group_name, shared.other_groups, node.changed
        )
        self.state_comparison = StateComparison(term, node, shared.counters, settings.state_check_interval_s)
        room = Room(self.retention, node.disks, has_users=settings.credentials is not None)
        self._recurring = RecurringSender(
            proposals, time, heartbeats, machine.recurring, machine.topics, room, shared.supervisor
        )
        throttle = Throttle(log)
        long_polls = LongPolls()
        latency = shared.counters.send_latency
        shares = Shares(term.number, machine, long_polls)
        offer_reader = OfferReader(machine, deliverer)
        acks = AckHandlers(proposals, reader, machine.queues, machine.consumer_groups, shares)
        self.coordinator = coordinator = Coordinator(
            proposals,
            time,
            heartbeats,
            machine,
            shares,
            acks,
            self.settings_sync,
            hooks,
            shared.find_client,
            shared.supervisor,
            settings.timeouts.quorum_s,
        )
        self.clients = ConnectedClients(coordinator, hooks, group_name)
        self.mailboxes = ReplyMailboxes(time, hooks, settings.max_body_bytes)
        topics = TopicHandlers(
            proposals,
            time,
            log,
            heartbeats,
            machine,
            self.settings_sync,
            room,
            self.retention.usage,
            throttle,
            settings,
        )
        rocketmq_members = RocketMQMemberHandlers(proposals, machine.topics, machine.consumer_groups, coordinator)
        self.brokers = BrokerHandlers(term, node, self.feature_level)
        self._stranded_retries = StrandedRetriesWatch(heartbeats, machine, shared.progress)
        handlers = [
            acks,
            coordinator,
            rocketmq_members,
            topics,
            self.clients,
            self.mailboxes,
            self.settings_sync,
            self.brokers,
            DelayHandlers(proposals, reader, time, membership, machine.topics, machine.schedule, self.timers),
            RecurringHandlers(proposals, time, machine.recurring, room, settings.max_body_bytes),
            NewestHandlers(heartbeats, machine, deliverer),
            StatisticsHandlers(heartbeats, shared.statistics),
            HeldHandlers(reader, machine, coordinator, group_id, group_name),
            PollHandlers(time, heartbeats, shares, offer_reader, throttle),
            FetchHandlers(heartbeats, machine, long_polls, deliverer, throttle),
            GroupHandlers(
                proposals,
                reader,
                time,
                heartbeats,
                group_id,
                machine,
                coordinator,
                shared.progress,
                self.implied_rights,
            ),
            LookupHandlers(
                proposals, reader, log, node.segment_gc, heartbeats, machine, shared.lookup_index, coordinator
            ),
            ProduceHandlers(
                proposals, time, heartbeats, machine, self.timers, room, throttle, self.clients, latency, settings
            ),
            RocketMQReadHandlers(
                proposals,
                time,
                log,
                heartbeats,
                machine,
                long_polls,
                deliverer,
                throttle,
                room,
                rocketmq_members,
            ),
            TransactionHandlers(self.back_check, hooks),
        ]
        self.handlers = {
            declaration: self._bound_to_term(handler) for declaration, handler in find_handlers(handlers).items()
        }

        self.effects = SupervisedEffects(shared.supervisor)
        on = self.effects.on
        on(MessagesStored, lambda effect: node.reader.page_cache.note_batch(effect.messages, effect.size_bytes))
        on(QueuesChanged, shares.arrivals.note)
        on(QueuesChanged, lambda effect: long_polls.notify(effect.topic_id))
        on(TopicCreated, lambda _: long_polls.notify(ANY_NEW_TOPIC))
        on(TopicCreated, lambda _: self.settings_sync.note_topic_created())
        on(LayoutWritten, lambda _: topics.note_layout_written())
        on(SubscriptionChanged, lambda effect: coordinator.review(effect.subscription_id))
        self.retention.listen_to(self.effects)
        on(QueuesChanged, coordinator.review_topic)
        on(GroupSettingsChanged, lambda _: self.settings_sync.note_settings_changed())
        on(TimerAdded, lambda effect: self.timers.wake_by(effect.due_ms))
        on(ScheduleAdded, lambda _: self._recurring.wake())
        on(CheckScheduled, lambda effect: self.back_check.wake_by(effect.producer_group, effect.due_ms))

    @property
    def ended(self) -> bool:
        return self._term.ended

    async def run_duties(self) -> None:
        """Run until the end of the term cancels it. A duty that fails is started again, and the others go on."""
        duties: list[Callable[[], Awaitable[None]]] = [
            self.timers.release_due_messages,
            self._recurring.send_recurring_messages,
            *self.retention.duties,
            self.coordinator.expect_members,
            self.coordinator.review_stale_shares,
            self.coordinator.liveness.watch_members,
            self.coordinator.liveness.watch_leases,
            self.coordinator.roster_writer.keep_roster,
            self.mailboxes.release_responders,
            self.settings_sync.keep_up,
            self.state_comparison.compare_regularly,
            self._stranded_retries.warn_now_and_then,
            partial(expire_rows, self.proposals, self._node.time, self._expiry),
            partial(self.feature_level.raise_when_all_have_more, self._term, self._node.changed),
        ]
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.effects.retry_failed)
                for duty in duties:
                    what = f"the duty {getattr(duty, 'func', duty).__name__}"
                    nursery.start_soon(self._supervisor.keep_running, Part.DUTY, what, partial(self._perform, duty))
        finally:
            self._hooks.clear()

    async def _perform(self, duty: Callable[[], Awaitable[None]]) -> None:
        """Run a duty, and begin it again after the interruptions that are no failure."""
        while True:
            try:
                await duty()
                return
            except* (Deposed, NotLeader, Unavailable):
                logger.debug("a duty was interrupted by the loss of the lead, or by a truncation of the log")
            await trio.lowlevel.checkpoint()
            while not self._node.leading:
                await self._node.changed.wait()

    def _bound_to_term(self, handler: Handler) -> Handler:
        """A send has no task to end. The proposer answers it."""
        return handler._replace(run=partial(self._answer, handler)) if handler.returns_reply else handler

    async def _answer(self, handler: Handler, request: Request[Any], exchange: Exchange) -> object:
        """Run a handler. If the term ends first, say whether the request may have taken effect.

        Either way the client repeats it at the next leader. If it finds none in time, it reports a `NotLeader` as
        refused and a `Deposed` as unknown.
        """
        if request.is_write():
            return await self._answer_write(handler, request, exchange)
        with self._term.until_ended():
            reply = await handler.run(request, exchange)
            if not self.ended:
                return reply
        raise NotLeader("this broker has lost the lead")

    async def _answer_write(self, handler: Handler, request: Request[Any], exchange: Exchange) -> object:
        """A write is not cancelled with the term, since only the proposer knows whether its command is in the log."""
        progress = WriteProgress()
        WRITE_PROGRESS.set(progress)
        try:
            reply = await handler.run(request, exchange)
        except NotLeader:
            if progress.has_applied_a_command:
                raise Deposed("the broker lost the lead when the request was partly done") from None
            raise
        if self.ended and not progress.has_applied_a_command:
            raise NotLeader("this broker has lost the lead")
        return reply
