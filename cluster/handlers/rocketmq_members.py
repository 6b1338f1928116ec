"""The leader's handling of a RocketMQ consumer group's members: who they are, and which queues they have locked."""

from contextlib import suppress

import trio

from mqcluster.cluster.filters.compiler import compile_filter
from mqcluster.cluster.leader.coordinator import Coordinator
from mqcluster.cluster.leader.lock_renewals import Lock, LockRenewals
from mqcluster.cluster.leader.rocketmq_registry import Filters, Listing, mixed_group
from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.cluster.state.commands_groups import Enrol, LockChange, LockQueues
from mqcluster.cluster.state.groups import ConsumerGroups
from mqcluster.cluster.state.topics import Topics
from mqcluster.protocol.errors import LimitExceeded, NotFound
from mqcluster.protocol.limits import MAX_QUEUES, check_name, text_size
from mqcluster.protocol.requests import rocketmq as requests
from mqcluster.protocol.requests.base import Done, Rows
from mqcluster.protocol.rocketmq_groups import (
    HEARTBEAT_HOLD_S,
    MAX_MEMBER_NAME_BYTES,
    MAX_SUBSCRIPTIONS,
    retry_topic,
)
from mqcluster.protocol.util.clock import current_clock
from mqcluster.replication.leadership import Proposals

# A new leader lists no members until those of the last one have had time to come, or they would share out anew.
_REJOIN_S = 0.3


class RocketMQMemberHandlers:
    """These members share out the queues among themselves. The leader only lists them, and keeps their locks."""

    def __init__(
        self, proposals: Proposals, topics: Topics, consumer_groups: ConsumerGroups, coordinator: Coordinator
    ) -> None:
        self._proposals = proposals
        self._coordinator = coordinator
        self._registry = coordinator.rocketmq
        self._renewals = LockRenewals()
        self._topics = topics
        self._subscriptions = consumer_groups.subscriptions
        self._offsets = consumer_groups.offsets

    def check_group(self, group: str) -> None:
        check_name("group", group)
        check_name("retry topic", retry_topic(group))
        if not self._registry.names(group) and self._coordinator.has_native_members(group):
            raise mixed_group(group)

    @handles(requests.RocketMQHeartbeat)
    async def heartbeat(self, request: requests.RocketMQHeartbeat, exchange: Exchange) -> requests.MembersDigest:
        # Requests that arrive together start in any order. One that was withdrawn must not undo a departure.
        await trio.lowlevel.checkpoint_if_cancelled()
        group = request.group
        self.check_group(group)
        _check_member_name(request.member_name)
        filters = _compile_filters(request.subscriptions)
        if request.broadcast:
            filters = {}
        self._check_filters(group, request.member_name, filters)
        self._registry.add(
            group, exchange.connection, request.member_number, request.member_name, filters, pushed=request.pushed
        )
        await self._subscribe(group, filters)
        if request.known_digest is not None:
            with trio.move_on_after(HEARTBEAT_HOLD_S):
                while (await self._listing(group)).digest == request.known_digest:
                    await self._registry.changes.wait(group)
        return requests.MembersDigest(self._registry.listing(group).digest)

    async def _subscribe(self, group: str, filters: Filters) -> None:
        """Rights on the retry topic follow from the group's other topics, so it is subscribed to last, never alone."""
        topics = filters.keys() - {retry_topic(group)}
        if topics and not any(map(self._topics.find, topics)):
            return
        for topic in sorted(filters, key=lambda topic: topic not in topics):
            subscription = self._subscriptions.find(group, topic, "")
            if (subscription is None or subscription.filter != filters[topic]) and self._has_topic(group, topic):
                with suppress(NotFound):
                    await self._proposals.execute(Enrol(group, topic, filters[topic]))

    @handles(requests.LeaveRocketMQGroup)
    async def leave(self, request: requests.LeaveRocketMQGroup, exchange: Exchange) -> Done:
        self._registry.remove(request.group, exchange.connection, request.member_number)
        return Done()

    @handles(requests.ListRocketMQMembers)
    async def list_members(self, request: requests.ListRocketMQMembers, exchange: Exchange) -> Rows[str]:
        return Rows((await self._listing(request.group)).names)

    async def has_push_consumers(self, group: str) -> bool:
        return (await self._listing(group)).has_push_consumers

    async def _listing(self, group: str) -> Listing:
        if (wait_s := self._registry.started_at + _REJOIN_S - current_clock().monotonic()) > 0:
            await trio.sleep(wait_s)
        return self._registry.listing(group)

    @handles(requests.LockQueues)
    async def lock(self, request: requests.LockQueues, exchange: Exchange) -> Rows[int]:
        group = request.group
        topic = request.topic
        name = request.member_name
        self.check_group(group)
        check_name("topic", topic)
        _check_member_name(name)
        queues = [queue for queue in request.queues if queue < MAX_QUEUES]
        members = (await self._listing(group)).names
        changes = []
        for queue in queues:
            holder = self._holder(group, topic, queue)
            lock = Lock(group, topic, queue)
            if holder == name:
                if not request.wanted:
                    changes.append(LockChange(queue, name, ""))
            elif request.wanted and (not holder or self._renewals.has_lapsed(lock, holder_is_member=holder in members)):
                changes.append(LockChange(queue, holder, name))
                # Otherwise a rival that asks just after the entry is applied would take the lock for a lapsed one.
                self._renewals.renew(lock)
        if changes:
            await self._proposals.execute(LockQueues(group, topic, changes))
        held = tuple(queue for queue in queues if self._holder(group, topic, queue) == name)
        for queue in held:
            self._renewals.renew(Lock(group, topic, queue))
        return Rows(held)

    def _holder(self, group: str, topic: str, queue: int) -> str:
        subscription = self._subscriptions.find(group, topic, "")
        ownership = subscription and self._offsets.ownership(subscription, queue)
        return ownership.owner if ownership and ownership.held else ""

    def _has_topic(self, group: str, topic: str) -> bool:
        return topic == retry_topic(group) or self._topics.find(topic) is not None

    def _check_filters(self, group: str, name: str, filters: Filters) -> None:
        """These members state their filter only in code, so a new one stands once no other member has the old."""
        for topic, wanted in filters.items():
            subscription = self._subscriptions.find(group, topic, "")
            if subscription is None or subscription.filter in (None, wanted):
                continue
            others = [member for member in self._registry.members(group) if member.name != name]
            if any(other.filters.get(topic, wanted) != wanted for other in others):
                subscription.check_filter(wanted)


def _check_member_name(name: str) -> None:
    if not 0 < text_size("a member's name", name) <= MAX_MEMBER_NAME_BYTES:
        raise LimitExceeded(f"a member's name must have 1 to {MAX_MEMBER_NAME_BYTES} bytes. Change its instance name.")


def _compile_filters(subscriptions: tuple[requests.TopicFilter, ...]) -> Filters:
    if len(subscriptions) > MAX_SUBSCRIPTIONS:
        raise LimitExceeded(f"a member can read at most {MAX_SUBSCRIPTIONS:,} topics. Use more groups.")
    filters = {}
    for each in subscriptions:
        check_name("topic", each.topic)
        filters[each.topic] = compile_filter(each.filter_kind, each.filter_text).spelling
    return filters
