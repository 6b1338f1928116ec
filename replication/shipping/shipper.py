"""Keeps a large or costly command out of the log until it would hold the others up as little as it can."""

import math
from collections import Counter, deque
from collections.abc import Hashable
from functools import partial
from itertools import count
from typing import NamedTuple

from mqcluster.protocol.errors import NotLeader
from mqcluster.protocol.limits import KIB, MAX_REQUEST_BYTES, MIB
from mqcluster.protocol.util.buffer_reserve import RESERVE
from mqcluster.protocol.util.buffers import HUGE_BYTES
from mqcluster.replication.proposer import ENTRY_COST, OnResult, Proposer, Waiting
from mqcluster.replication.raft.membership import majority
from mqcluster.replication.raft.messages import NO_SHIPMENT, ExpectHuge
from mqcluster.replication.raft.replica import Replica
from mqcluster.replication.shipping.links import Shipment, ShippingLink, ShippingLinks

# A smaller blob goes straight into the log. At 20 Mbit/s it holds a link up for 26 ms at most.
LARGE_BYTES = 64 * KIB
# Once a majority has a shipment, the other followers get this much more time for it, as a share of what it has taken.
# What they lack then goes unpaced, which would hold the majority up too if their links share a bottleneck.
_STRAGGLERS_SHARE = 0.25
# On any link, a command that is larger or costs more than this is held while so much of its like is unanswered. A crowd
# of them would otherwise queue in the proposer, where nothing can pass.
_BULKY_BYTES = 3 * MIB
_UNANSWERED_BULKY_BYTES = 8 * MIB
_BULKY_COST = ENTRY_COST // 4
_UNANSWERED_BULKY_COST = 3 * ENTRY_COST
_HELD_COST = 4 * ENTRY_COST  # past this, an origin with a held command is not read
_ONE_AT_A_TIME_S = 1.0  # bulky commands go singly for this long after a smaller one has passed them
_RESERVE_SLACK_BYTES = 256 * KIB  # for the small commands that may share a huge one's entry
_RESERVE_CHECK_S = 0.005


class _Held(NamedTuple):
    """A command that the proposer has not been given yet."""

    origin: Hashable
    command: Waiting
    shipment: Shipment | None  # None if it waits only for its turn


class Shipper:
    """Holds commands back, in order, while their blobs are shipped. Small commands of other origins pass them.

    A held command has no effect yet, and is then proposed as any other. So only the time of its storing changes.
    """

    def __init__(self, replica: Replica, proposer: Proposer, links: ShippingLinks) -> None:
        self.shipments: deque[Shipment] = deque()  # those that are in no entry yet
        self._replica = replica
        self._proposer = proposer
        self._links = links
        self._held: deque[_Held] = deque()
        self._held_bytes = 0
        self._bulky_bytes = 0  # of the bulky commands that the proposer has, and has not answered
        self._held_cost = 0
        self._bulky_cost = 0
        self._has_reserved = False  # memory for the first held command's record
        self._small_origin: Hashable = None  # of the last small command since the last huge one
        self._was_passed = False  # since the last `advance`
        self._one_at_a_time_until = -math.inf
        self._held_by_origin: Counter[Hashable] = Counter()
        self._first_since: float | None = None  # when the first held command became the first
        self._stragglers_until: float | None = None  # set when a majority has its shipment
        self._ids = count(NO_SHIPMENT + 1)

    @property
    def held_bytes(self) -> int:
        return self._held_bytes

    @property
    def is_busy(self) -> bool:
        """Whether `advance` may have something to do."""
        return bool(self._held or self.shipments)

    def add(self, origin: Hashable, command: Waiting) -> None:
        """Pass a command on to the proposer, now or later, and never before an earlier one of the same origin."""
        shipment = None
        if len(command.blob) > LARGE_BYTES:
            shipment = Shipment(next(self._ids), memoryview(command.blob), self._is_huge_among_small(origin, command))
            if self._is_ready_for(shipment):
                shipment = None
        if shipment is None and not _is_bulky(command) and origin not in self._held_by_origin:
            if self._held:
                self._was_passed = True
            self._small_origin = origin
            self._proposer.enqueue(command)
            return
        if shipment is not None:
            self.shipments.append(shipment)
            command = command._replace(on_placed=partial(self._placed, shipment))
        self._held.append(_Held(origin, command, shipment))
        self._held_bytes += command.size_bytes
        self._held_cost += command.cost
        self._held_by_origin[origin] += 1

    def _is_huge_among_small(self, origin: Hashable, command: Waiting) -> bool:
        """Shipping over a fast link costs a copy, which is worth it only if somebody else would wait."""
        if command.size_bytes < HUGE_BYTES:
            return False
        small_origin = self._small_origin
        self._small_origin = None
        return small_origin not in (None, origin)

    def is_congested_for(self, origin: Hashable) -> bool:
        """Tell whether an origin should add nothing for now. One whose commands pass those that are held never is."""
        return (self._held_bytes > MAX_REQUEST_BYTES or self._held_cost > _HELD_COST) and origin in self._held_by_origin

    def advance(self, now: float) -> float:
        """Send pieces, and give the proposer the commands that are ready. Return when to call this again."""
        if self._was_passed:
            self._was_passed = False
            self._one_at_a_time_until = now + _ONE_AT_A_TIME_S
        links = self._followers_links()
        for link in links:
            link.ship(self.shipments, now)
        while self._held and self._may_release_first(links, now):
            self._enqueue(self._release())
        if self._has_reserved and RESERVE.is_filling:
            return now + _RESERVE_CHECK_S
        return min((link.pacer.next_piece_at for link in links if link.pacer.next_piece_at > now), default=math.inf)

    def abandon(self) -> None:
        """Answer all that is held, now that the lead is lost."""
        self.shipments.clear()
        for link in self._links.by_peer.values():
            link.drop_all()
        while self._held:
            self._release().done(NotLeader("the broker no longer leads"))

    def _enqueue(self, command: Waiting) -> None:
        if _is_bulky(command):
            self._bulky_bytes += command.size_bytes
            self._bulky_cost += command.cost
            command = command._replace(done=partial(self._answer_bulky, command.size_bytes, command.cost, command.done))
        self._proposer.enqueue(command)

    def _answer_bulky(self, size_bytes: int, cost: int, done: OnResult, result: object) -> None:
        self._bulky_cost -= cost
        self._bulky_bytes -= size_bytes
        done(result)

    def _followers_links(self) -> list[ShippingLink]:
        return [] if self._replica.leader is None else list(self._links.by_peer.values())

    def _may_release_first(self, links: list[ShippingLink], now: float) -> bool:
        _, command, shipment = self._held[0]
        if command.size_bytes >= HUGE_BYTES and not self._has_memory_for(command):
            return False
        if _is_bulky(command) and not self._has_room_for_bulky(now):
            return False
        if shipment is None or (links and all(link.is_ready_for(shipment) for link in links)):
            return True
        if self._first_since is None:
            self._first_since = now
        if not self._is_ready_for(shipment):
            return False
        if self._stragglers_until is None:
            self._stragglers_until = now + (now - self._first_since) * _STRAGGLERS_SHARE
        return now >= self._stragglers_until

    def _has_memory_for(self, command: Waiting) -> bool:
        """Have every broker get memory ready for a huge record, and tell whether this one has."""
        if not self._has_reserved:
            self._has_reserved = True
            size_bytes = command.size_bytes + _RESERVE_SLACK_BYTES
            for peer in self._links.by_peer:
                self._links.request(peer, ExpectHuge(size_bytes))
            RESERVE.fill(size_bytes)
        return not RESERVE.is_filling

    def _has_room_for_bulky(self, now: float) -> bool:
        if now < self._one_at_a_time_until:
            return not self._bulky_bytes
        return self._bulky_bytes < _UNANSWERED_BULKY_BYTES and self._bulky_cost < _UNANSWERED_BULKY_COST

    def _is_ready_for(self, shipment: Shipment) -> bool:
        """Tell whether a majority can take a shipment's entry at once. The others get the rest of it with the entry."""
        voters = self._replica.membership.current.voters
        ready = [peer for peer, link in self._links.by_peer.items() if peer in voters and link.is_ready_for(shipment)]
        return 1 + len(ready) >= majority(len(voters))

    def _release(self) -> Waiting:
        held = self._held.popleft()
        self._first_since = None
        self._stragglers_until = None
        self._held_bytes -= held.command.size_bytes
        self._held_cost -= held.command.cost
        self._has_reserved = False
        self._held_by_origin[held.origin] -= 1
        if not self._held_by_origin[held.origin]:
            del self._held_by_origin[held.origin]
        return held.command

    def _placed(self, shipment: Shipment, address: int) -> None:
        self.shipments.remove(shipment)
        self._links.placed(shipment, address)


def _is_bulky(command: Waiting) -> bool:
    return command.size_bytes > _BULKY_BYTES or command.cost > _BULKY_COST
