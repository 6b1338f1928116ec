"""Drives a `Replica` on trio: its transport, its timer, its writer thread and its checkpoints."""

import logging
import math
from collections.abc import AsyncIterator, Callable, Generator, Hashable, Sequence
from contextlib import asynccontextmanager
from random import Random
from typing import Any, TypeVarTuple, cast

import trio

from mqcluster.protocol.auth.credentials import Credentials
from mqcluster.protocol.codec import Buffer
from mqcluster.protocol.errors import Error, NotLeader, ProtocolError, Refused
from mqcluster.protocol.limits import KIB
from mqcluster.protocol.net.handshake import Caller
from mqcluster.protocol.requests.replication import CommittedEntry
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.supervisor import Supervisor
from mqcluster.protocol.util.tasks import Alarm, Signal
from mqcluster.replication.background_reads import BackgroundReads
from mqcluster.replication.disk_space import DiskSpace
from mqcluster.replication.group_time import GroupTime
from mqcluster.replication.health import PING_PERIOD_S, Health
from mqcluster.replication.heartbeat_priority import HeartbeatPriority
from mqcluster.replication.leadership import Term
from mqcluster.replication.log_reader import LogReader
from mqcluster.replication.proposer import OnResult, Proposal, Proposer, Result, prepare
from mqcluster.replication.raft.leader import Leader
from mqcluster.replication.raft.membership import Configuration, feature_level_in_use
from mqcluster.replication.raft.messages import Ping, Pong, RaftMessage, StateCheckMessage, WholeMessage
from mqcluster.replication.raft.replica import Replica
from mqcluster.replication.raft.timeouts import HEARTBEAT_S, Timeouts
from mqcluster.replication.repair import FellBehind, Repairer
from mqcluster.replication.segment_gc import SegmentCollector
from mqcluster.replication.shipping.links import ShippingLinks
from mqcluster.replication.shipping.shipper import LARGE_BYTES, Shipper
from mqcluster.replication.snapshot_transfer import SnapshotSender
from mqcluster.replication.state_check import StateCheck
from mqcluster.replication.transport import Transport
from mqcluster.storage.checkpoints import Checkpointer
from mqcluster.storage.disk import DIRECT_BYTES
from mqcluster.storage.log import CommitLog
from mqcluster.storage.preallocation import Preallocator
from mqcluster.storage.records import Entry, LogDamaged
from mqcluster.storage.segments import Records
from mqcluster.storage.state import Store
from mqcluster.storage.writer import LogWriter

logger = logging.getLogger("mqcluster.replication")

# A leader whose own sync takes this long hands over, since nothing commits without it.
_STALL_S = 1.0
_LATE_S = 0.02  # a heartbeat that is this late holds requests back
# Where syncs are this fast, the event loop waits that long for a small one instead of being woken for it.
_FAST_SYNC_S = 0.001
_SLOW_SYNCS_IN_A_ROW = 8  # it gives that up after so many that took longer
_SMALL_ROUND_BYTES = 64 * KIB
# A follower leaves less than this for its timer to apply. Together it costs a fraction, and holds up no send.
_APPLY_LATER_BYTES = 4 * KIB

Args = TypeVarTuple("Args")

# Applies an entry, and returns the result of each command in it. It yields between bounded pieces of work.
Apply = Callable[[Entry], Generator[None, None, Sequence[object]]]


class Node:
    """A running replica. It turns network, disk and timer events into calls on `Replica`, and owns the parts below."""

    def __init__(
        self,
        log: CommitLog,
        store: Store,
        apply: Apply,
        credentials: Credentials,
        supervisor: Supervisor,
        min_free_bytes: int,
        timeouts: Timeouts,
    ) -> None:
        self._clock = current_clock()
        self.log = log
        self.store = store
        self.transport = Transport(Caller(log.identity.group_id, log.identity.member_id), credentials, self, supervisor)
        self.links = ShippingLinks(self.transport)
        self.replica = Replica(log, store, self.links, self, self._clock.monotonic, Random(), timeouts)
        self.proposer = Proposer(self.replica)
        self.shipper = Shipper(self.replica, self.proposer, self.links)
        self.disks = DiskSpace(self.replica, self.proposer, self.shipper, min_free_bytes)
        self.health = Health(self.replica, self.transport, self.disks)
        self.repairer = Repairer(self.replica, credentials, supervisor)
        self.state_check = StateCheck(self.replica, store, self.transport, self.repairer)
        self.checkpointer = Checkpointer(log, store)
        self.segment_gc = SegmentCollector(log, store, self.repairer.files_lock, supervisor)
        self.snapshot_sender = SnapshotSender(log, self.segment_gc, self.damaged)
        self.reader = LogReader(log, store, self.segment_gc, self.repairer)
        self.time = GroupTime(self.health.clock)
        self.heartbeat_priority = HeartbeatPriority()
        self.leading = False  # leads, is up to date, and takes requests
        self.stopping = False
        self.full_disks: tuple[str, ...] = ()  # the members whose disks keep the group from taking sends
        self.changed = Signal()  # fired when `leading`, the term, a configuration, a link or `full_disks` changes
        self.progressed = Signal()  # fired after every event
        self._apply = apply
        self._reads = BackgroundReads(log, self.segment_gc, self.advance)
        self._writer = LogWriter(log, self.advance)
        self._preallocator = Preallocator(log.segments)
        self.sync_time = self._writer.sync_time
        self._writing_since: float | None = None  # set while the writer has a round
        self._writing_index = 0  # the last entry of that round
        self._slow_syncs = _SLOW_SYNCS_IN_A_ROW  # in a row
        self._applies_later = False  # in this call of `advance`
        self._alarm = Alarm()
        self._held_alarm = Alarm()  # for what the leader holds back from a follower
        self._held_until = math.inf  # what that is set for
        self._nursery: trio.Nursery | None = None
        self._advancing = False
        self._failure: Exception | None = None  # of `advance`
        # What `_notice_changes` last saw.
        self._leader: Leader | None = None
        self._configurations: tuple[Configuration, Configuration] | None = None
        self._term = -1
        self._leading_term: Term | None = None

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            self._nursery = nursery
            try:
                nursery.start_soon(self._writer.run)
                nursery.start_soon(self._preallocator.run)
                nursery.start_soon(self._reads.run)
                nursery.start_soon(self.checkpointer.run)
                nursery.start_soon(self.repairer.run)
                nursery.start_soon(self.segment_gc.run)
                nursery.start_soon(self._send_what_was_held)
                await self._keep_time()
            finally:
                self._nursery = None
                self.heartbeat_priority.late_at = math.inf
                self._end_leading_term()
                if self._failure is not None:  # also over a cancellation, or the stop would pass for a clean one
                    raise self._failure

    @asynccontextmanager
    async def leadership(self) -> AsyncIterator[Term]:
        """Wait until this broker leads, and then run the block until that term ends or the node stops.

        The block is cancelled then, and the code after it runs as usual. To serve every term, put it in a loop.
        """
        await trio.lowlevel.checkpoint()
        while (term := self._leading_term) is None:
            await self.changed.wait()
        with term.until_ended():
            yield term

    def submit(self, command: Proposal[object], blob: Buffer, done: OnResult, origin: Hashable = None) -> None:
        """Replicate a command, and call `done` with its result.

        Commands enter the log in the order of these calls. But one that names its `origin` may be passed by those that
        do not name the same, while its blob is shipped ahead.
        """
        if not self.leading:
            raise NotLeader("this broker does not lead")
        if origin is None:
            self.proposer.add(command, blob, done)
        else:
            self.shipper.add(origin, prepare(command, blob, done))
        if self.proposer.due or self.shipper.is_busy:
            self.advance()

    def is_congested_for(self, origin: Hashable) -> bool:
        """Tell whether so much waits to be replicated that an origin should submit nothing for now."""
        return self.proposer.congested or self.shipper.is_congested_for(origin)

    async def execute(self, command: Proposal[Result], blob: Buffer = b"") -> Result:
        """Replicate a command, and return its result or raise its refusal.

        Others may pass one with a large blob. They could as well have come while that blob was being read.
        """
        finished = trio.Event()
        results = []

        def done(result: Any) -> None:
            results.append(result)
            finished.set()

        self.submit(command, blob, done, finished if len(blob) > LARGE_BYTES else None)
        await finished.wait()
        if isinstance(results[0], Error):
            raise results[0]
        return cast(Result, results[0])

    def learn_committed(self, entry: CommittedEntry) -> None:
        """Apply up to an entry that a member lacks, so that the next checkpoint can serve as its snapshot."""
        self._tell_replica(self.replica.learn_committed, entry)
        self.advance()

    def advance(self, *, on_timer: bool = False) -> None:
        """Do all that is now possible. Every event ends here."""
        if self._advancing or self._nursery is None:
            return
        self._advancing = True
        try:
            replica = self.replica
            proposer = self.proposer
            self._collect(0)
            backlog_bytes = self.log.durable.end - self.log.applied.end
            self._applies_later = replica.follower is not None and backlog_bytes < _APPLY_LATER_BYTES and not on_timer
            if self.shipper.is_busy:
                self._advance_shipper()
            while True:
                if proposer.waiting_bytes:
                    self._propose()
                # A leader with followers sends before it writes, since their round trip takes longer than its sync.
                writes_first = replica.leader is None or replica.leader.alone
                if writes_first and self._write() and self._slow_syncs < _SLOW_SYNCS_IN_A_ROW:
                    self._collect(_FAST_SYNC_S)
                replica.advance()
                self._notice_changes(self._nursery)
                if self.shipper.is_busy:  # what was just applied may have been in a held command's way
                    self._advance_shipper()
                if not proposer.due:
                    break
            self._write()
            if self.state_check.waiting is not None:
                self.state_check.answer_if_due()
            leader = replica.leader
            # Being woken costs time. A leader's own sync matters only once a follower has answered, and by then it is
            # usually done, so it asks to be woken only if something waits for that sync.
            if self._writing_since is not None and (
                leader is None or leader.waits_for_own_sync or self.log.last.index > self._writing_index
            ):
                self._writer.wake_when_done()
            if leader is not None and leader.held_until != self._held_until:
                self._held_until = leader.held_until
                self._held_alarm.move_to(trio.current_time() + leader.held_until - self._clock.monotonic())
            if replica.has_backlog and self.can_apply() and not self.repairer.busy:
                self._alarm.ring_by(0)
            self.progressed.fire()
        except Exception as failure:  # noqa: BLE001 - raised again by `run`
            self._halt(failure)
        finally:
            self._advancing = False

    def _propose(self) -> None:
        """The next entry goes out as soon as the last has committed, and is synced while that one is applied."""
        replica = self.replica
        replica.count_replicas()
        while self.proposer.due and replica.leader is self._leader:
            self.proposer.propose(self.time.earliest_ms(), self.time.latest_ms())
        if replica.has_backlog:
            self._write()

    def _advance_shipper(self) -> None:
        now = self._clock.monotonic()
        self._alarm.ring_by(trio.current_time() + self.shipper.advance(now) - now)

    def _halt(self, failure: Exception) -> None:
        """Stop at once, since the state may hold half an entry.

        The failure is not raised here. A request or a duty may have called `advance`, and it would end only that.
        """
        self._failure = failure
        self.leading = False
        self._end_leading_term()
        if self._nursery is not None:
            self._nursery.cancel_scope.cancel()
            self._nursery = None

    def _write(self) -> bool:
        """Start a round if there is work and none is under way. Return whether a small one was started."""
        if self._writing_since is not None:
            return False
        work = self.log.next_round(cached=self._writes_through_cache())
        if work is None:
            return False
        self._writing_since = self._clock.monotonic()
        self._writing_index = work.last.index
        self._writer.submit(work)
        self._preallocator.note_end(work.last.end)
        return work.last.end - work.address < _SMALL_ROUND_BYTES

    def _writes_through_cache(self) -> bool:
        if self.replica.leader is None:  # consumers read only the leader's log
            return False
        return self.log.last.end - self.log.durable.end < DIRECT_BYTES or self.reader.page_cache.wants_cache()

    def _collect(self, wait_s: float) -> None:
        """Take the writer's round if it is done, blocking for at most `wait_s`."""
        if self._writing_since is None:
            return
        if (work := self._writer.collect(wait_s)) is not None:
            was_fast = self._clock.monotonic() - self._writing_since < _FAST_SYNC_S
            self._slow_syncs = 0 if was_fast else self._slow_syncs + 1
            self._writing_since = None
            self.log.finish(work)
            self.replica.synced()

    def _notice_changes(self, nursery: trio.Nursery) -> None:
        """Act on a new role, term or configuration."""
        replica = self.replica
        membership = replica.membership
        leading = replica.ready and self.health.clock.known
        configurations = (membership.current, membership.applied)
        same = replica.leader is self._leader and leading == self.leading and replica.engine.term == self._term
        if same and configurations == self._configurations:
            return
        if leading != self.leading:
            logger.info("leading in term %d" if leading else "no longer leading in term %d", replica.engine.term)
        deposed = self._leader is not None and replica.leader is not self._leader
        self._leader = replica.leader
        self.leading = leading
        self._term = replica.engine.term
        if configurations != self._configurations:
            self._configurations = configurations
            self.transport.follow_configuration(membership.current, nursery)
            peers = tuple(member.address for member in membership.applied.members)
            if peers != self.log.identity.peers:
                logger.info("the group's brokers are now %s", ", ".join(peers))
                self.log.identity = self.log.identity._replace(peers=peers)
        if deposed:
            # In this order, so that a task in the term's block is cancelled, and is not woken with an error.
            self._end_leading_term()
            self.proposer.abandon()
            self.shipper.abandon()
        if leading and self._leading_term is None:
            self._leading_term = Term(self._term, self)
        self.changed.fire()

    def _end_leading_term(self) -> None:
        if self._leading_term is not None:
            self._leading_term.end()
            self._leading_term = None

    async def _keep_time(self) -> None:
        """Run the node's timer: pings, health checks, heartbeats and election timeouts."""
        next_ping = 0.0
        next_check = 0.0
        while True:
            now = self._clock.monotonic()
            if now >= next_ping:
                next_ping = now + PING_PERIOD_S
                self.health.ping_all()
                self.transport.close_silent(PING_PERIOD_S, self.replica.timeouts.silent_link_s)
            if now >= next_check:
                next_check = now + HEARTBEAT_S * 0.8
                self.transport.report_long_frames()
                self.health.refresh()
                self._notice_full_disks()
                self._hand_over_if_unfit(now)
            self.advance(on_timer=True)
            wait_s = HEARTBEAT_S if self.replica.leader else min(HEARTBEAT_S, self.replica.timer.deadline - now)
            self.heartbeat_priority.late_at = self._clock.monotonic() + HEARTBEAT_S + _LATE_S
            await self._alarm.sleep_until(trio.current_time() + wait_s)

    async def _send_what_was_held(self) -> None:
        while True:
            await self._held_alarm.sleep_until(math.inf)
            self._held_until = math.inf
            self.advance()

    def _notice_full_disks(self) -> None:
        full_disks = () if self.disks.takes_sends else tuple(self.disks.full_members())
        if full_disks != self.full_disks:
            self.full_disks = full_disks
            self.changed.fire()

    def _hand_over_if_unfit(self, now: float) -> None:
        """Hand the lead over if this broker's disk has stalled, or is full while others have room."""
        self._collect(0)
        stalled = self._writing_since is not None and now - self._writing_since > _STALL_S
        replica = self.replica
        better_leaders = self.disks.better_leaders()
        replica.may_stand = not (stalled or self.stopping)
        if replica.leader is None or replica.successor is not None:
            return
        if stalled and replica.hand_over():
            logger.warning("a sync has taken over %g s; handing over the lead", _STALL_S)
        elif any(map(replica.hand_over, better_leaders)):
            logger.warning("the disk is nearly full; handing over the lead")

    # What the replica asks of its host

    def apply(self, entry: Entry) -> None:
        """Between the pieces of a long entry, send the heartbeats that are due, so that it cannot cost the lead."""
        if self.state_check.waiting is not None:
            self.state_check.answer_if_due()
        pieces = self._apply(entry)
        while True:
            try:
                next(pieces)
            except StopIteration as finished:
                results = finished.value
                break
            if self.replica.leader is not None:
                self.replica.leader.send(self._clock.monotonic(), self.replica.linked)
        self.proposer.applied(entry.index, entry.term, results)

    def can_apply(self) -> bool:
        return not self._applies_later and self.checkpointer.has_room()

    def read_log(self, reader: str, address: int, end: int, about_bytes: int) -> Records | None:
        return self._reads.read(self.replica.engine.term, reader, address, end, about_bytes)

    def damaged(self, damage: LogDamaged) -> None:
        self.repairer.report(damage)

    def fell_behind(self, snapshot_index: int, lacked_entry: CommittedEntry) -> None:
        self.repairer.give_up(FellBehind(snapshot_index, lacked_entry))

    # What the transport reports

    def _tell_replica(self, event: Callable[[*Args], None], *args: *Args) -> None:
        """A bug elsewhere in a link's task ends only that link. One in Raft may have left it with half a message."""
        try:
            if self._failure is None:
                event(*args)
        except (ProtocolError, Refused):  # it has refused the message as a whole
            raise
        except Exception as failure:  # noqa: BLE001 - raised again by `run`
            self._halt(failure)

    def least_feature_level(self) -> int:
        return feature_level_in_use(self.store)

    def link_opened(self, peer: str) -> None:
        self.links.opened(peer)
        self.health.ping(peer)
        self._tell_replica(self.replica.link_opened, peer)
        self.changed.fire()
        self.advance()

    def link_closed(self, peer: str) -> None:
        self.links.closed(peer)
        self._tell_replica(self.replica.link_closed, peer)
        self._reads.forget(peer)
        self.changed.fire()

    def member_replaced(self, peer: str) -> None:
        self.replica.replaced.add(peer)

    def caller_left(self, peer: str) -> None:
        self._tell_replica(self.replica.caller_left, peer)
        self._alarm.ring_by(0)

    def still_receiving(self, peer: str) -> None:
        self.replica.still_receiving(peer)

    def _note_round_trip(self, peer: str, sent_at: float) -> None:
        now = self._clock.monotonic()
        self.links.pinged(peer, now - sent_at, now)
        self.proposer.set_round_trip(self.links.round_trip_to_majority_s(self.replica.membership.current.voters))

    def received(self, peer: str, message: WholeMessage, blob: Buffer) -> None:
        if isinstance(message, RaftMessage):
            self._tell_replica(self.replica.receive, peer, message, blob)
        elif isinstance(message, Ping):
            self.health.on_ping(peer, message)
        elif isinstance(message, Pong):
            self._note_round_trip(peer, message.ping_sent_at)
            self.health.on_pong(peer, message)
        elif isinstance(message, StateCheckMessage):
            self.state_check.receive(peer, message)
        else:
            self.links.confirmed(peer, self._clock.monotonic())
        self.advance()
