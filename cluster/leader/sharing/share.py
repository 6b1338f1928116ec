"""One subscription's members and leases, and which of its messages can be offered next."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import count

from mqcluster.cluster.leader.long_poll import LongPolls
from mqcluster.cluster.leader.sharing.arrivals import Arrivals
from mqcluster.cluster.leader.sharing.key_order import KeyOrder
from mqcluster.cluster.leader.sharing.lease_table import LeaseTable
from mqcluster.cluster.leader.sharing.member import GroupMember, Lease
from mqcluster.cluster.state.machine import Machine
from mqcluster.cluster.state.subscriptions import Subscription
from mqcluster.protocol.groups import ISOLATION_S, UNORDERED, StreamRanges, queue_of, stream_of
from mqcluster.protocol.util import ranges
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.ranges import Bounds
from mqcluster.protocol.util.tasks import EagerLock

# By stream, the bounds of some messages.
Offer = dict[int, list[int]]

_MOST_RANGES_OFFERED = 512  # in one stream
# Up to this many suspects stay so until they are settled. More are let off after `ISOLATION_S`, and each death then
# clears some more.
_FEW_SUSPECTS = 256


class Shares:
    """The shares of one term, by subscription id, and what they have in common."""

    def __init__(self, term_number: int, machine: Machine, long_polls: LongPolls) -> None:
        self.by_id: dict[int, Share] = {}
        self.queues = machine.queues
        self.offsets = machine.consumer_groups.offsets
        self.long_polls = long_polls
        self.arrivals = Arrivals()
        self._roster = machine.consumer_groups.roster
        self._ids = count((term_number << 32) + 1)

    def new_id(self) -> int:
        """Return a number that no leader of this broker group has returned before."""
        return next(self._ids)

    def is_expected(self, subscription_id: int, member_id: str) -> bool:
        """Tell whether a member is on the roster of a subscription that has no share yet."""
        return subscription_id not in self.by_id and self._roster.find(subscription_id, member_id) is not None

    def find(self, subscription_id: int, member_id: str) -> "tuple[Share, GroupMember] | None":
        share = self.by_id.get(subscription_id)
        member = None if share is None else share.members.get(member_id)
        return None if share is None or member is None else (share, member)


class Share:
    """What the leader remembers of a subscription that has members."""

    def __init__(self, shares: Shares, subscription: Subscription, expected: Iterable[GroupMember]) -> None:
        self.subscription = subscription
        self.members = {member.id: member for member in expected}
        self.table = LeaseTable()
        self.line = EagerLock()  # the polls that wait for a message. Only the first is woken by one
        self.leasing = EagerLock()  # held from making an offer until it is leased
        self.keys_have_changed = False  # since a member last found no message whose key was free
        self.is_stale = False  # its topic has changed, and it offers nothing until it has followed
        self.order = UNORDERED  # the strictest that a member asks for
        self._shares = shares
        self._orders = Counter({UNORDERED: len(self.members)})
        self._expected = set(self.members)
        self._leaving: set[str] = set()
        self._epochs: dict[int, int] = {}  # of the queues that have been looked at
        self._candidates: dict[int, None] = {}  # the streams that may have something new. Each takes its turn
        self._arrivals_seen = shares.arrivals.count
        self._suspects_clear_at = math.inf
        # No earlier leader can have leased what arrives from now on.
        self._new_from = {stream: self._end(stream) for stream in self._used_streams()} if self.members else {}
        self._look_at(self._owed_streams())

    @property
    def is_recovering(self) -> bool:
        """Whether it has yet to learn what some members hold."""
        return bool(self._expected)

    @property
    def is_steady(self) -> bool:
        """Whether a poll that finds nothing is caught up, since no member's messages are about to come free."""
        return not (self._expected or self._leaving or self.is_stale)

    def wake(self) -> None:
        self.keys_have_changed = True
        self._shares.long_polls.notify(self.subscription.id)

    # Members

    def add(self, member: GroupMember) -> None:
        self.members[member.id] = member
        self._orders[member.order] += 1

    def set_order(self, member: GroupMember, order: int) -> None:
        self._orders[member.order] -= 1
        self._orders[order] += 1
        member.order = order
        strictest = max(+self._orders)
        if strictest != self.order:
            self.order = strictest
            self._restart_order()

    def put_out_of_sync(self, member: GroupMember) -> None:
        member.is_in_sync = False
        member.sync_id = self._shares.new_id()
        member.changed.fire()

    def keep_only(self, member: GroupMember, claimed: Iterable[StreamRanges]) -> None:
        """Let a member go on holding what it claims, if that is its own. An expected one gets what nobody has."""
        kept = self.current(claimed)
        if member.is_expected:
            for stream, bounds in kept.items():
                self.table.lease(member.id, stream, bounds)
            member.leases.append(Lease(0, current_clock().monotonic(), self.held_by(member)))
            self._stop_expecting(member)
        member.unreceipted = None
        self._look_at(self.table.release_all_but(member.id, kept))

    def begin_to_remove(self, member: GroupMember) -> None:
        member.is_leaving = True
        self._leaving.add(member.id)
        self.put_out_of_sync(member)

    def remove(self, member: GroupMember) -> None:
        """Forget a member that is off the roster, and free its messages."""
        if member.has_died and self.table.held_by(member.id):
            self.table.suspect_all_of(member.id)
            self._suspects_clear_at = math.inf
        self.keep_only(member, ())
        self.set_order(member, UNORDERED)
        self._orders[UNORDERED] -= 1
        self._leaving.discard(member.id)
        del self.members[member.id]
        member.is_gone = True
        member.changed.fire()

    def _stop_expecting(self, member: GroupMember) -> None:
        member.is_expected = False
        self._expected.remove(member.id)
        if not self._expected:
            self._new_from = {}
            self._look_at(self._owed_streams())

    # Leases

    def epoch(self, stream: int) -> int:
        queue = queue_of(stream)
        if queue not in self._epochs:
            self._epochs[queue] = self._shares.offsets.ownership(self.subscription, queue).epoch
        return self._epochs[queue]

    def is_current(self, stream: int, epoch: int) -> bool:
        return queue_of(stream) < self.subscription.queues and epoch == self.epoch(stream)

    def current(self, named: Iterable[StreamRanges]) -> Offer:
        """Return those of the messages that exist, and were not leased before a reset."""
        return {
            stream: ranges.intersection((0, self._end(stream)), bounds)
            for stream, epoch, bounds in named
            if self.is_current(stream, epoch)
        }

    def with_epochs(self, messages: Iterable[tuple[int, Bounds]]) -> tuple[StreamRanges, ...]:
        return tuple([StreamRanges(stream, self.epoch(stream), tuple(bounds)) for stream, bounds in messages if bounds])

    def held_by(self, member: GroupMember) -> tuple[StreamRanges, ...]:
        return self.with_epochs(self.table.held_by(member.id).items())

    def still_held(self, member: GroupMember, named: Iterable[StreamRanges]) -> tuple[StreamRanges, ...]:
        held = self.table.held_by(member.id)
        return self.with_epochs(
            (stream, ranges.intersection(held[stream], bounds))
            for stream, epoch, bounds in named
            if stream in held and self.is_current(stream, epoch)
        )

    def lease(self, member: GroupMember, offered: Offer) -> tuple[StreamRanges, ...]:
        """Give a member those of the messages that are still free, and return them."""
        leased = []
        for stream, bounds in offered.items():
            leased.append((stream, self.table.lease(member.id, stream, bounds)))
            if self.table.key_order is None and self.table.first_free(stream) >= self._end(stream):
                self._candidates.pop(stream, None)  # which spares the next poll a look at it
        return self.with_epochs(leased)

    def release(self, member: GroupMember, named: Iterable[StreamRanges]) -> None:
        for stream, bounds in self.current(named).items():
            self.table.release(member.id, stream, bounds)
            self._look_at([stream])

    def settle(self, member: GroupMember, stream: int, epoch: int, bounds: Bounds) -> bool:
        """End leases whose acknowledgement has committed. Return whether the member held them all."""
        held_all = self.is_current(stream, epoch) and self.table.settle(member.id, stream, bounds)
        if self.table.key_order is not None:
            self.wake()
        return held_all

    def suspects_among(self, leased: Iterable[StreamRanges], now: float) -> tuple[StreamRanges, ...]:
        if not self.table.has_suspects:
            return ()
        if now >= self._suspects_clear_at:
            self._suspects_clear_at = math.inf
            self.table.clear_suspects()
        suspects = self.with_epochs((stream, self.table.suspects_among(stream, bounds)) for stream, _, bounds in leased)
        if suspects and self.table.suspect_count > _FEW_SUSPECTS:
            self._suspects_clear_at = min(self._suspects_clear_at, now + ISOLATION_S)
        return suspects

    def follow(self, subscription: Subscription) -> None:
        """Take in a change to the subscription or its topic. A queue that has a new epoch loses all its leases."""
        has_new_filter = subscription.filter != self.subscription.filter
        self.subscription = subscription
        self.is_stale = False
        ownership = self._shares.offsets.ownership
        moved = [
            queue
            for queue, epoch in self._epochs.items()
            if queue >= subscription.queues or ownership(subscription, queue).epoch != epoch
        ]
        for queue in moved:
            del self._epochs[queue]
        if moved:
            self.table.forget([stream_of(queue, retries=retries) for queue in moved for retries in (False, True)])
            for member in self.members.values():
                self.put_out_of_sync(member)
        if has_new_filter:
            self._restart_order()
        self._look_at(self._owed_streams())

    # Offers

    def may_have_offer(self) -> bool:
        """False is certain, until the subscription's or the topic's long polls are notified."""
        if self.is_stale:
            return False
        self._note_arrivals()
        if (key_order := self.table.key_order) is None:
            return bool(self._candidates)
        return not self.is_recovering and (self.keys_have_changed or (bool(self._candidates) and key_order.has_room))

    def offer(self, most_streams: int) -> Offer:
        """Return the free messages of the next few streams that have any."""
        self._note_arrivals()
        offer: Offer = {}
        for stream in list(self._candidates):
            del self._candidates[stream]
            if free := self._free(stream):
                offer[stream] = free
                self._candidates[stream] = None
                if len(offer) == most_streams:
                    break
        return offer

    def unknown_to(self, key_order: KeyOrder) -> Offer:
        """Return the messages whose keys are still to be read."""
        self._note_arrivals()
        unknown: Offer = {}
        for stream in list(self._candidates):
            end = self._end(stream)
            if (start := self._first_unacked(stream, key_order.known_to(stream), end)) < end:
                unknown[stream] = [start, end]
            else:
                del self._candidates[stream]
        return unknown

    def _free(self, stream: int) -> list[int]:
        end = self._end(stream)
        first_free = self.table.first_free(stream)
        start = self._first_unacked(stream, first_free, end)
        if not self.is_recovering:  # a member may yet claim one whose acknowledgement was not answered
            self.table.pass_over(stream, first_free, start)
        return self.table.free(stream, max(start, self._new_from.get(stream, 0)), end, _MOST_RANGES_OFFERED)

    def _first_unacked(self, stream: int, start: int, end: int) -> int:
        if start >= end:
            return start
        self.epoch(stream)  # so that a reset is noticed, which makes what is passed over owed again
        return self._shares.offsets.first_unacked(self.subscription, stream, start)

    def _restart_order(self) -> None:
        self.table.key_order = None if self.order == UNORDERED else KeyOrder()
        self._look_at(self._owed_streams())

    def _note_arrivals(self) -> None:
        arrivals = self._shares.arrivals
        if self._arrivals_seen != arrivals.count:
            for retries, owner_id in ((False, self.subscription.topic_id), (True, self.subscription.id)):
                for queue in arrivals.since(owner_id, self._arrivals_seen):
                    self._candidates.setdefault(stream_of(queue, retries=retries))
            self._arrivals_seen = arrivals.count

    def _look_at(self, streams: Iterable[int]) -> None:
        self._candidates.update(dict.fromkeys(streams))
        self.wake()

    def _used_streams(self) -> list[int]:
        """Return those that have had a message. Most queues of a wide topic may have had none."""
        used_queues = self._shares.queues.used_queues
        streams = [stream_of(queue, retries=False) for queue in used_queues(self.subscription.topic_id)]
        return sorted(streams + [stream_of(queue, retries=True) for queue in used_queues(self.subscription.id)])

    def _owed_streams(self) -> list[int]:
        first_unacked = self._shares.offsets.first_unacked
        return [each for each in self._used_streams() if first_unacked(self.subscription, each) < self._end(each)]

    def _end(self, stream: int) -> int:
        """A queue that is no longer read has nothing."""
        if queue_of(stream) >= self.subscription.queues:
            return 0
        return self._shares.queues.end(*self.subscription.place(stream))
