"""Leasing messages to the members of a consumer group, in reply to their polls."""

import trio

from mqcluster.cluster.leader.long_poll import LONGEST_WAIT_S
from mqcluster.cluster.leader.sharing.key_order import Appetite, KeyOrder
from mqcluster.cluster.leader.sharing.member import GroupMember, Lease
from mqcluster.cluster.leader.sharing.offer_reader import OfferRead, OfferReader
from mqcluster.cluster.leader.sharing.share import Offer, Share, Shares
from mqcluster.cluster.leader.throttle import ReaderThrottle, Throttle
from mqcluster.cluster.server.dispatch import Exchange, handles, handles_at_once
from mqcluster.protocol.groups import MAX_PREFETCH, UNORDERED
from mqcluster.protocol.requests.base import Done
from mqcluster.protocol.requests.members import Poll, PollReply, Receipt
from mqcluster.protocol.util import ranges
from mqcluster.protocol.util.clock import current_clock
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.heartbeat_priority import HeartbeatPriority

# Each stream that a poll looks at costs a search of the index. Among those, the oldest message goes first.
_FEWEST_STREAMS = 16
_MOST_STREAMS = 256


class PollHandlers:
    """Holds each poll until there is a message for it. Those that have waited longest are served first."""

    def __init__(
        self, time: GroupTime, heartbeats: HeartbeatPriority, shares: Shares, reader: OfferReader, throttle: Throttle
    ) -> None:
        self._time = time
        self._heartbeats = heartbeats
        self._shares = shares
        self._reader = reader
        self._throttle = throttle

    @handles(Poll)
    async def poll(self, request: Poll, exchange: Exchange) -> PollReply:
        began_ms = self._time.real_ms(self._time.latest_ms())
        deadline = trio.current_time() + min(request.wait_s, LONGEST_WAIT_S)
        found = self._shares.find(request.subscription_id, request.member_id)
        if found is not None and _may_serve(found[1], request, exchange):
            share, member = found
            if member.unreceipted is not None and member.unreceipted.poll_number == request.number:  # a repeat
                share.release(member, member.unreceipted.messages)
            member.unreceipted = None  # it sends a new poll only when it has the last reply
            may_find = request.follows_keys  # its own keys are free for it, if for nobody else
            while _may_serve(member, request, exchange):
                if share.may_have_offer() or may_find:
                    may_find = False
                    if (read := await self._read_offer(share, member, request, exchange, began_ms)) is not None:
                        return read
                    await trio.lowlevel.checkpoint_if_cancelled()
                elif trio.current_time() >= deadline:
                    return PollReply(share.is_steady, began_ms, self._ended_ms())
                else:
                    with trio.move_on_at(deadline):
                        await self._until_offer(share)
        await trio.sleep_until(deadline)  # its heartbeat tells it what is wrong
        return PollReply(False, began_ms, self._ended_ms())

    @handles_at_once(Receipt)
    def receipt(self, request: Receipt, exchange: Exchange) -> None:
        found = self._shares.find(request.subscription_id, request.member_id)
        if found is not None and found[1].speaks_through(exchange.connection, request.session):
            share, member = found
            if not request.is_wanted:
                member.withdrawn_poll = max(member.withdrawn_poll, request.poll_number)
            if member.unreceipted is not None and member.unreceipted.poll_number == request.poll_number:
                if not request.is_wanted:
                    share.release(member, member.unreceipted.messages)
                member.unreceipted = None
        exchange.reply(Done())

    def _ended_ms(self) -> int:
        return self._time.real_ms(self._time.earliest_ms())

    async def _until_offer(self, share: Share) -> None:
        async with share.line:
            while not share.may_have_offer():
                await self._shares.long_polls.wait(share.subscription.id, share.subscription.topic_id)

    async def _read_offer(
        self, share: Share, member: GroupMember, request: Poll, exchange: Exchange, began_ms: int
    ) -> PollReply | None:
        """Read some free messages, and lease them if nothing that the choice rested on has changed meanwhile."""
        await self._heartbeats.yield_to_heartbeats()
        throttle = ReaderThrottle(self._throttle, exchange.connection)
        async with exchange.connection.reading, share.leasing:
            sync_id = member.sync_id
            key_order = share.table.key_order
            if share.is_stale:
                return None
            if key_order is None:
                offer = share.offer(min(max(request.credit, _FEWEST_STREAMS), _MOST_STREAMS))
                credit = request.credit
            else:
                offer = await self._offer_in_order(share, key_order, member, request)
                credit = MAX_PREFETCH  # the offer is within the poll's credit already
            if not offer:
                return None
            read = await self._reader.read(share.subscription, offer, credit, throttle, retries_first=key_order is None)
            is_unchanged = member.sync_id == sync_id and share.table.key_order is key_order
            if not (is_unchanged and _may_serve(member, request, exchange)):
                return None
            exchange.reply_blob = read.delivery.blob
            return self._lease(share, member, request, read, began_ms)

    def _lease(self, share: Share, member: GroupMember, request: Poll, read: OfferRead, began_ms: int) -> PollReply:
        now = current_clock().monotonic()
        leased = share.lease(member, read.covered)
        member.unreceipted = Lease(request.number, now, leased)
        member.leases.append(member.unreceipted)
        suspects = share.suspects_among(leased, now)
        batches = read.delivery.batches
        return PollReply(False, began_ms, self._ended_ms(), leased, batches, tuple(read.in_place), suspects)

    async def _offer_in_order(self, share: Share, key_order: KeyOrder, member: GroupMember, request: Poll) -> Offer:
        """While others wait, a member follows only as many keys as it can handle at once. They get the rest."""
        if share.is_recovering:
            return {}
        follows_keys = request.follows_keys and member.order != UNORDERED
        appetite = Appetite(request.credit, follows_keys, request.handlers if share.line.is_held else None)
        offer = key_order.choose(member.id, appetite)
        is_short = sum(map(ranges.size, offer.values())) * 2 <= request.credit
        if is_short and key_order.has_room and (unknown := share.unknown_to(key_order)):
            runs = await self._reader.read_keys(share.subscription, unknown, share.order)
            if share.table.key_order is not key_order:
                return {}
            for run in runs:
                share.table.add_keys(*run)
            offer = key_order.choose(member.id, appetite)
        share.keys_have_changed = bool(offer)
        return offer


def _may_serve(member: GroupMember, request: Poll, exchange: Exchange) -> bool:
    is_wanted = request.number > member.withdrawn_poll
    return member.is_in_sync and is_wanted and member.speaks_through(exchange.connection, request.session)
