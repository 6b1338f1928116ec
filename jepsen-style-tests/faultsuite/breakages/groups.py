"""Breakages of consumer groups."""

from unittest.mock import patch

import trio

from faultsuite.breakages.breakage import Breakage
from mqcluster.cluster.handlers.acks import AckHandlers
from mqcluster.cluster.leader.sharing import offer_reader
from mqcluster.cluster.leader.sharing.share import Share
from mqcluster.cluster.state import subscriptions
from mqcluster.cluster.state.commands_groups import Acknowledge, StreamAck
from mqcluster.cluster.state.groups import ConsumerGroups
from mqcluster.cluster.state.roster import Roster
from mqcluster.replication.node import Node


def leases_forgotten():
    """A new leader hands messages out without waiting to hear what the members hold."""
    Roster.of_subscription = lambda self, subscription_id: []


def keys_shared():
    """The leader leases a key's messages to whoever asks, and only each member keeps its own in order."""
    Share.set_order = lambda self, member, order: None


def keys_kept_by_queue():
    """The leader takes a key that has moved to another queue for a new one."""
    keys_of = offer_reader._keys_of
    offer_reader._keys_of = lambda batch, *rest: [(batch.queue, key) for key in keys_of(batch, *rest)]


def acks_not_replicated():
    """The leader confirms acknowledgements at once, and keeps them to itself for a while."""
    execute = Node.execute

    async def replicate_later(node, command):
        await trio.sleep(0.5)
        if node.leading:
            node.submit(command, b"", lambda result: None)

    async def confirm_at_once(self, command, blob=b""):
        if not isinstance(command, Acknowledge):
            return await execute(self, command, blob)
        trio.lowlevel.spawn_system_task(replicate_later, self, command)
        return False  # none of them was acknowledged before

    Node.execute = confirm_at_once


def separate_retry_entry():
    """One entry schedules a retry, and a later one acknowledges the original."""
    apply_failure = ConsumerGroups._fail
    fail = AckHandlers.fail
    gaps_s = iter([0.3] * 14)  # a young leader's are wide enough for nearly every kill to land in

    def leave_unacknowledged(self, context, subscription, killed, failure, *copy):
        with patch.object(self.offsets, "acknowledge"):
            return apply_failure(self, context, subscription, killed, failure, *copy)

    async def fail_in_two(self, subscription_id, member_id, failures, *, killed):
        results = await fail(self, subscription_id, member_id, failures, killed=killed)
        if acks := [StreamAck(f.stream, f.epoch, (f.position, f.position + 1)) for f in failures]:
            await trio.sleep(next(gaps_s, 0))
            await self._proposals.execute(Acknowledge(subscription_id, acks))
        return results

    ConsumerGroups._fail = leave_unacknowledged
    AckHandlers.fail = fail_in_two


def broadcast_offsets_shared():
    """A broadcast member's name is not part of its subscription's key."""
    name_key = subscriptions._name_key
    subscriptions._name_key = lambda group, topic, broadcast: name_key(group, topic, "")


GROUP_BREAKAGES = (
    Breakage(leases_forgotten, "depose-under-holder", "one holder", faults=2),
    Breakage(acks_not_replicated, "kill-leader", "redelivered", faults=2),
)
ORDERED_BREAKAGES = (
    Breakage(keys_shared, "pause-clients", "key order", faults=3, also_caught_by=("one key holder",)),
    Breakage(keys_kept_by_queue, "pause-clients", "key order", faults=8),
)
BROADCAST_BREAKAGES = (Breakage(broadcast_offsets_shared, "kill-leader", "missed"),)
RETRY_BREAKAGES = (Breakage(separate_retry_entry, "kill-leader", "retried once", faults=3),)
