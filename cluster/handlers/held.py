"""Telling an operator which member holds which message."""

import heapq
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from mqcluster.cluster.leader.coordinator import Coordinator
from mqcluster.cluster.leader.sharing.member import GroupMember, Lease
from mqcluster.cluster.leader.sharing.share import Share
from mqcluster.cluster.server.dispatch import Exchange, handles
from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.auth.rights import Right
from mqcluster.protocol.groups import queue_of
from mqcluster.protocol.ids import format_id
from mqcluster.protocol.limits import check_name
from mqcluster.protocol.reports import HeldMessage
from mqcluster.protocol.requests.base import Rows
from mqcluster.protocol.requests.groups import ListHeldMessages
from mqcluster.protocol.unpacking import Unpacked
from mqcluster.protocol.util import ranges
from mqcluster.protocol.util.clock import current_clock
from mqcluster.replication.log_reader import LogReader
from mqcluster.storage.queues import Extent


class _Held(NamedTuple):
    """A message that a member holds."""

    share: Share
    member: GroupMember
    lease: Lease
    stream: int
    position: int


class HeldHandlers:
    """Lists the messages that a group's members have held for longest."""

    def __init__(
        self, reader: LogReader, machine: Machine, coordinator: Coordinator, group_id: str, group_name: str
    ) -> None:
        self._reader = reader
        self._queues = machine.queues
        self._offsets = machine.consumer_groups.offsets
        self._coordinator = coordinator
        self._group_id = group_id
        self._group_name = group_name

    @handles(ListHeldMessages)
    async def list_held(self, request: ListHeldMessages, exchange: Exchange) -> Rows[HeldMessage]:
        check_name("group", request.group)
        shares = self._coordinator.shares_of(request.group)
        visible = [share for share in shares if exchange.user.may(Right.ANY, share.subscription.topic)]
        by_member = [_held_by(share, share.members[name]) for share in visible for name in share.table.holders]
        longest_first = heapq.merge(*by_member, key=lambda held: held.lease.leased_at)
        oldest = list(islice(longest_first, request.skip, request.skip + request.limit))
        last_read: dict[Extent, Unpacked] = {}
        async with exchange.connection.reading:
            return Rows(tuple(filter(None, [await self._describe(held, last_read) for held in oldest])))

    async def _describe(self, held: _Held, last_read: dict[Extent, Unpacked]) -> HeldMessage | None:
        """Return None for a message that retention has dropped."""
        share, member, lease, stream, position = held
        subscription = share.subscription
        batch = next(self._queues.batches(*subscription.place(stream), position), None)
        if batch is None or batch.offset > position:
            return None
        index = position - batch.offset
        message_id, offset, attempt = batch.first_id + index, position, 1
        if batch.columns_bytes:
            if batch.extent not in last_read:
                last_read.clear()
                last_read[batch.extent] = await self._reader.unpack(batch.extent, batch.columns_bytes, batch.first_id)
            messages = last_read[batch.extent]
            message_id = messages.id_of(index)
            if messages.columns.origins is not None:
                offset, attempt, *_ = messages.columns.origins[index]
        if retries := self._offsets.window(subscription, stream, position, position + 1, most_entries=1).in_place:
            attempt = retries[0].next_attempt
        return HeldMessage(
            id=format_id(self._group_id, message_id),
            topic=subscription.topic,
            broadcast=subscription.broadcast or None,
            broker_group=self._group_name,
            queue=queue_of(stream),
            offset=offset,
            attempt=attempt,
            member=member.id,
            held_ms=int((current_clock().monotonic() - lease.leased_at) * 1000),
            member_is_silent=member.is_silent,
        )


def _held_by(share: Share, member: GroupMember) -> Iterator[_Held]:
    """A message that the member gave back and got again is in two of its leases, and counts from the first."""
    seen = set()
    for lease in member.leases:
        for stream, _, bounds in share.still_held(member, lease.messages):
            for start, end in ranges.pairs(bounds):
                for position in range(start, end):
                    if (stream, position) not in seen:
                        seen.add((stream, position))
                        yield _Held(share, member, lease, stream, position)
