"""How far the group's log can still grow, and which entries may take the last of that room.

Freeing space takes entries of its own: a deletion, relocations and a truncation. So as the disks fill, the kinds of
entry stop one after another, and each leaves room for those that free space more directly.
"""

import enum
import logging
import math

from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import Signal
from mqcluster.replication.proposer import Proposer
from mqcluster.replication.raft.membership import majority
from mqcluster.replication.raft.messages import Pong
from mqcluster.replication.raft.replica import Replica
from mqcluster.replication.shipping.shipper import Shipper
from mqcluster.storage.space import STATE_RESERVE_BYTES, log_limit

logger = logging.getLogger("mqcluster.replication")

# Disks that fill, or are freed, together do not say so at the same moment. A difference counts once it has lasted.
_SETTLING_S = 3.0
# Timers may fall due in any order. Sends leave room to release one in this many, which frees enough of each segment
# for compaction to make room for the next.
_WAITING_PER_RELEASE_BYTE = 32


class Use(enum.Enum):
    """A kind of entry, and how many segments of room it must leave."""

    # Timers that have filled the disk must leave room to release whole segments of them.
    DELAYED_SEND = ("delayed and transactional sends", 4)
    SEND = ("sends", 3)
    # Once a segment of timers has been released, compaction can free their first copies.
    COPY = ("releases of timers, commits of transactions and redrives", 2)
    # A group gets past a failed message only by copying it. What is left must do for relocating a whole segment.
    RETRY = ("retries and dead letters", 1.5)
    RELOCATION = ("relocations", 1 / 8)
    BOOKKEEPING = ("all changes but deletions", 1 / 64)
    DELETION = ("deletions", -math.inf)

    def __init__(self, description: str, segments_left: float) -> None:
        self.description = description
        self.segments_left = segments_left


class DiskSpace:
    """This broker's free space, and what the other members report of theirs.

    A member's *limit* is the address up to which it can write the log. Unlike its free space, that does not go out of
    date while the log grows.
    """

    def __init__(self, replica: Replica, proposer: Proposer, shipper: Shipper, min_free_bytes: int) -> None:
        self.min_free_bytes = min_free_bytes
        self.has_min_free = True
        self.waiting_messages_bytes = 0  # of timers and the like. The leader says
        self.majority_has_room = True
        self._replica = replica
        self._proposer = proposer
        self._shipper = shipper
        self._log = replica.log
        self._segment_bytes = replica.log.segments.segment_bytes
        self._clock = current_clock()
        self.own_limit = log_limit(self._log.segments, self._log.durable.end, self._log.segments.disk.free_bytes())
        self._limit = self.own_limit  # the lower of this broker's and a majority's
        self._crowded_below_bytes = self._room_to_be_crowded()
        self._reports: dict[str, Pong] = {}
        self._grown = Signal()
        self._waiting: set[Use] = set()  # those that have been logged as waiting
        self._majority_full_at = -math.inf
        self._fit_to_lead_at = self._clock.monotonic()

    # Room in the log

    def allows(self, use: Use, size_bytes: int = 0) -> bool:
        return self._room_bytes() - size_bytes >= use.segments_left * self._segment_bytes

    def _room_bytes(self) -> int:
        return self._limit - self._log.last.end - self._proposer.waiting_bytes - self._shipper.held_bytes

    async def wait_until_allowed(self, use: Use, size_bytes: int = 0) -> None:
        while not self.allows(use, size_bytes):
            self.note_waiting(use)
            await self._grown.wait()

    def note_waiting(self, use: Use) -> None:
        """Log that entries of a kind wait, unless that has been said since there last was room."""
        if use not in self._waiting:
            self._waiting.add(use)
            logger.warning("%s; %s wait until there is room", self.describe(), use.description)

    @property
    def takes_sends(self) -> bool:
        return self.majority_has_room and self.allows(Use.SEND, self._release_room_bytes)

    @property
    def _release_room_bytes(self) -> int:
        return self.waiting_messages_bytes // _WAITING_PER_RELEASE_BYTE

    @property
    def reserve_for_small_topics_bytes(self) -> int:
        """The largest topics' sends are refused at least this much sooner than all sends."""
        return self._segment_bytes // 2

    @property
    def is_crowded(self) -> bool:
        """Tell whether so little room is left that some sends, or all, are refused."""
        return self._room_bytes() < self._crowded_below_bytes or not self.majority_has_room

    def _room_to_be_crowded(self) -> float:
        sends_stop_at = Use.SEND.segments_left * self._segment_bytes + self._release_room_bytes
        # Free space falls a segment at a time, when the next is allocated. This is the most room that there is then.
        sends_stop_at = max(sends_stop_at, self.min_free_bytes - STATE_RESERVE_BYTES + self._segment_bytes)
        delayed_sends_stop_at = Use.DELAYED_SEND.segments_left * self._segment_bytes
        return max(sends_stop_at + self.reserve_for_small_topics_bytes, delayed_sends_stop_at)

    def is_waiting(self, use: Use) -> bool:
        """Tell whether entries of a kind have had to wait since there last was room for sends."""
        return use in self._waiting

    # The members

    def is_full(self, member: str) -> bool:
        """Tell whether a member has less than `min_free_bytes`, or too little room for sends."""
        if member == self._replica.id:
            has_min_free = self.has_min_free
        else:
            has_min_free = member not in self._reports or self._reports[member].has_min_free
        return not has_min_free or not self._leaves_room(self._limit_of(member), Use.SEND)

    def full_members(self) -> list[str]:
        """Return the addresses of those that are full and can be reached."""
        members = self._replica.membership.current.members
        return [member.address for member in members if self._is_reachable(member.id) and self.is_full(member.id)]

    def describe(self) -> str:
        members = self._replica.membership.current.members
        tightest = [member.address for member in members if self._limit_of(member.id) <= self._limit]
        return f"the disk is nearly full on {', '.join(self.full_members() or tightest) or 'the leader'}"

    def better_leaders(self) -> list[str]:
        """Return the peers to hand the lead to, if this broker's disk is full and theirs have more room."""
        replica = self._replica
        now = self._clock.monotonic()
        peers = [voter for voter in replica.membership.current.voters if voter in replica.linked]
        if self.majority_has_room and self.is_full(replica.id):
            roomy = [peer for peer in peers if not self.is_full(peer)]
            if not self.allows(Use.SEND) and now > self._majority_full_at + _SETTLING_S:
                return roomy  # something else has filled this disk, and sends are refused for that alone
        elif not self.allows(Use.RETRY) and self._majority_limit() >= self.own_limit + self._segment_bytes:
            roomy = [peer for peer in peers if self._limit_of(peer) >= self._majority_limit()]
        else:
            self._fit_to_lead_at = now
            return []
        return roomy if now > self._fit_to_lead_at + _SETTLING_S else []

    def note_report(self, peer: str, pong: Pong) -> None:
        self._reports[peer] = pong

    def refresh(self) -> None:
        """Read this broker's free space, and work out the group's again."""
        self._measure()
        voters = self._replica.membership.current.voters
        # Members that are down count against the majority only while some member is full.
        full = [voter for voter in voters if self.is_full(voter)]
        usable = [voter for voter in voters if voter not in full and self._is_reachable(voter)]
        self.majority_has_room = not full or len(usable) >= majority(len(voters))
        if not self.majority_has_room:
            self._majority_full_at = self._clock.monotonic()
        before = self._limit
        self._limit = int(min(self.own_limit, self._majority_limit()))
        if self._limit > before:
            self._grown.fire()
        if self._waiting and self.allows(Use.SEND):
            self._waiting.clear()
            logger.warning("there is room on the disks again, and what waited for it goes on")

    def _measure(self) -> None:
        log = self._log
        free_bytes = log.segments.disk.free_bytes()
        self._crowded_below_bytes = self._room_to_be_crowded()
        self.has_min_free = free_bytes >= self.min_free_bytes
        limit = log_limit(log.segments, log.durable.end, free_bytes)
        if log.segments.needs_new_file(log.durable.end, log.last.end - log.durable.end):
            # The writer may have taken the next file's space already, which is then not lost to the log.
            limit = max(limit, min(self.own_limit, limit + self._segment_bytes))
        self.own_limit = limit

    def _majority_limit(self) -> float:
        """Without a majority nothing commits anyway, and no disk is to blame."""
        voters = self._replica.membership.current.voters
        limits = sorted((self._limit_of(voter) for voter in voters if self._is_reachable(voter)), reverse=True)
        needed = majority(len(voters))
        return limits[needed - 1] if len(limits) >= needed else math.inf

    def _limit_of(self, member: str) -> float:
        if member == self._replica.id:
            return self.own_limit
        return self._reports[member].log_limit if member in self._reports else math.inf

    def _leaves_room(self, limit: float, use: Use) -> bool:
        return limit - self._log.last.end >= use.segments_left * self._segment_bytes

    def _is_reachable(self, member: str) -> bool:
        return member == self._replica.id or member in self._replica.linked
