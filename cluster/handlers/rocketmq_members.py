"""The leader's handling of a pulling group's members: who they are, and which queues they have locked."""

from contextlib import suppress
from time import monotonic
from typing import Any

import trio

from mqcluster.cluster.filters.compiler import compile_filter
from mqcluster.cluster.leader.coordinator import Coordinator
from mqcluster.cluster.leader.rocketmq_registry import mixed_group
from mqcluster.cluster.server.connection_context import ConnectionContext
from mqcluster.cluster.state.commands_groups import Enrol, LockChange, LockQueues
from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.errors import Deposed, LimitExceeded, NotFound
from mqcluster.protocol.limits import MAX_QUEUES, check_name, text_size
from mqcluster.protocol.requests import check_fields
from mqcluster.protocol.rocketmq_groups import ATTEND_S, LOCK_S, MAX_MEMBER_NAME_BYTES, MAX_SUBSCRIPTIONS, retry_topic
from mqcluster.replication.node import Node

# A new leader lists no members until those of the last one have had time to come, or they would share out anew.
_MUSTER_S = 0.3


class RocketMQMemberHandlers:
    def __init__(self, node: Node, machine: Machine, coordinator: Coordinator) -> None:
        self._node, self._coordinator, self._roll = node, coordinator, coordinator.roll
        self._topics, self._subscriptions, self._offsets = (
            machine.topics,
            machine.consumer_groups.subscriptions,
            machine.consumer_groups.offsets,
        )

    def check_group(self, group: str) -> None:
        check_name("group", group)
        check_name("retry topic", retry_topic(group))
        if not self._roll.pullers(group) and self._coordinator.has_own(group):
            raise mixed_group(group)

    async def attend(
        self, line: ConnectionContext, group: str, way: int, name: str, subscriptions: Any, broadcast: bool, known: Any
    ) -> tuple[str, ...]:
        """A heartbeat. Return the group's members once they differ from `known`, or in time."""
        # Requests that arrive together start in any order. One that was withdrawn must not undo a departure.
        await trio.lowlevel.checkpoint_if_cancelled()
        self.check_group(group)
        _check_member(name)
        filters = _read_filters(subscriptions)
        filters = {} if broadcast else filters
        self._check_filters(group, name, filters)
        changed, term = self._roll.add(group, line, way, name, filters), self._node.replica.engine.term
        # Rights on the retry topic follow from the group's other topics, so it must not be the only one enrolled.
        topics = filters.keys() - {retry_topic(group)}
        too_early = bool(topics) and not any(map(self._topics.find, topics))
        for topic, wanted in () if too_early else sorted(filters.items(), key=lambda item: item[0] not in topics):
            subscription = self._subscriptions.find(group, topic, "")
            if (subscription is None or subscription.filter != wanted) and self._has_topic(group, topic):
                with suppress(NotFound):
                    await self._node.execute(Enrol(group, topic, wanted))
        if known:
            with trio.move_on_after(ATTEND_S):
                while await self.names(group) == known:
                    await changed.wait()
        if not self._node.leading or self._node.replica.engine.term != term:
            raise Deposed("the broker lost the lead")
        return self._roll.names(group)

    async def depart(self, line: ConnectionContext, group: str, way: int) -> None:
        self._roll.remove(group, line, way)

    async def names(self, group: str) -> tuple[str, ...]:
        self._roll.pullers(group)
        if (rest_s := self._roll.opened_at + _MUSTER_S - monotonic()) > 0:
            await trio.sleep(rest_s)
        return self._roll.names(group)

    async def lock(self, group: str, topic: str, name: str, queues: Any, wanted: bool) -> list[int]:
        """Take or renew locks, or give them back. Return those of the queues that the member then holds."""
        self.check_group(group)
        check_name("topic", topic)
        _check_member(name)
        check_fields(queues, (int,) * min(len(queues), MAX_QUEUES))
        queues, members = [queue for queue in queues if queue < MAX_QUEUES], await self.names(group)
        moves = []
        for queue in queues:
            holder = self._holder(group, topic, queue)
            if holder == name:
                moves += [] if wanted else [LockChange(queue, name, "")]
            elif wanted and self._has_lapsed(group, topic, queue, holder in members):
                moves.append(LockChange(queue, holder, name))
        if moves:
            await self._node.execute(LockQueues(group, topic, moves))
        held = [queue for queue in queues if self._holder(group, topic, queue) == name]
        self._roll.renewals(group).update({(topic, queue): monotonic() for queue in held})
        return held

    def _holder(self, group: str, topic: str, queue: int) -> str:
        subscription = self._subscriptions.find(group, topic, "")
        ownership = subscription and self._offsets.ownership(subscription, queue)
        return ownership.owner if ownership and ownership.held else ""

    def _has_lapsed(self, group: str, topic: str, queue: int, is_member: bool) -> bool:
        """A lock from an earlier leader counts from this one's start, if its holder has come."""
        renewed_at = self._roll.renewals(group).get((topic, queue), self._roll.opened_at if is_member else None)
        return not self._holder(group, topic, queue) or renewed_at is None or renewed_at + LOCK_S < monotonic()

    def _has_topic(self, group: str, topic: str) -> bool:
        return topic == retry_topic(group) or self._topics.find(topic) is not None

    def _check_filters(self, group: str, name: str, filters: dict[str, tuple[str, str]]) -> None:
        """These members state their filter only in code, so a new one stands once no other member has the old."""
        for other in self._roll.pullers(group):
            for topic in filters.keys() & other.filters.keys() if other.name != name else ():
                if other.filters[topic] != filters[topic] and (
                    subscription := self._subscriptions.find(group, topic, "")
                ):
                    subscription.check_filter(filters[topic])


def _check_member(name: str) -> None:
    if not 0 < text_size("a member's name", name) <= MAX_MEMBER_NAME_BYTES:
        raise LimitExceeded(f"a member's name must have 1 to {MAX_MEMBER_NAME_BYTES} bytes. Change its instance name.")


def _read_filters(subscriptions: Any) -> dict[str, tuple[str, str]]:
    if len(subscriptions) > MAX_SUBSCRIPTIONS:
        raise LimitExceeded(f"a member can read at most {MAX_SUBSCRIPTIONS:,} topics. Use more groups.")
    filters = {}
    for fields in subscriptions:
        topic, kind, text = check_fields(fields, (str, str, str))
        check_name("topic", topic)
        filters[topic] = compile_filter(kind, text).spelling
    return filters
