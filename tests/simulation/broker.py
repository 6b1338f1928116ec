"""A simulated broker: the real replica, log, store and machine, driven the way `Node` drives them."""

import math
from contextlib import suppress
from operator import itemgetter
from random import Random

from simulation.disk import Crash, MemoryDisk, MemoryLeaves

from mqcluster.cluster.state.machine import Machine
from mqcluster.protocol.errors import Conflict, Damaged, LimitExceeded
from mqcluster.replication.opening import open_log
from mqcluster.replication.proposer import Proposer
from mqcluster.replication.raft.messages import Vote, pack_message
from mqcluster.replication.raft.replica import Replica
from mqcluster.replication.raft.timeouts import HEARTBEAT_S
from mqcluster.storage import rewriting
from mqcluster.storage.holes import HolePuncher
from mqcluster.storage.identity import Identity, Standing, load_identity, save_identity
from mqcluster.storage.recycling import free_before, wipe_spent
from mqcluster.storage.segments import Segments
from mqcluster.storage.snapshot_writer import LogCopy
from mqcluster.storage.state import Store

_READ_S = 0.0005


class Broker:
    def __init__(self, world, address):
        self.world, self.address = world, address
        self.disk = MemoryDisk()
        self.id = self.replica = self.work = self.configuration = None
        self.dialled, self.accepted = {}, {}  # by member id, the lane that this broker sends on
        self.paused = self.disk_stalled = self.retired = self._fell_behind = False
        self.sync_s = 0.003
        self._life = self._alarm = 0
        self._put_off = []

    @property
    def leading(self):
        return self.replica is not None and self.replica.ready

    def segments(self):
        return Segments(self.disk, self.world.segment_bytes)

    # Starting and stopping

    def start(self):
        if self.replica is None and not self.retired:
            self._life += 1
            self._run(self._life, self._open, ())

    def _open(self):
        rewriting.rewrite_unsynced(self.segments())
        try:
            identity = load_identity(self.disk)
        except Damaged:
            self._fell_behind = False
            identity = Identity(self.world.new_member_id(), Standing.NEEDS_SNAPSHOT, self.world.group_id, "default")
            save_identity(self.disk, identity)
        self.id = identity.member_id
        if identity.needs_snapshot:
            sources = [other for other in self.world.running() if self.world.network.reaches(self, other)]
            for other in sources:
                if identity.lacked_entry is not None and not other.paused:
                    other.replica.learn_committed(identity.lacked_entry)
                    other.advance()
            sources = [
                other
                for other in sources
                if other.store.checkpointed.index >= identity.snapshot_index
                or other.store.checkpointed.term > identity.term
            ]
            if not sources:
                self._later(HEARTBEAT_S, self._open)
                return
            identity = self._install_snapshot(identity, self.world.rng.choice(sources))
        self.store = Store(self.disk.leaves, self.disk.leaves)
        self.log = open_log(self.segments(), self.store, identity)
        self.id = self.log.identity.member_id
        self.replica = Replica(self.log, self.store, self, self, self.world.clock, Random(self.world.rng.random()))
        self._leader = self._frozen = None
        self._holes = HolePuncher(self.log.segments)
        self._outbox = []
        self._read_at = {}  # when each reader's read of the disk is done
        self._assemble()
        self.world.checker.started(self)
        self._tick()

    def _assemble(self):
        """Build the parts that stand on the replica."""
        self.machine = Machine(self.store)
        self.proposer = Proposer(self.replica)

    def _install_snapshot(self, identity, source):
        mark, gaps, copy = source.store.checkpointed, source.store.checkpointed_gaps, LogCopy(self.segments())
        if self._fell_behind:
            self._fell_behind = False
            copy = LogCopy(self.segments(), self.store.checkpointed.end, self.store.checkpointed_gaps)
        self.disk.leaves = MemoryLeaves(source.disk.leaves.rows)
        copy.begin(gaps)
        while copy.address < mark.end:
            copy.store(source.log.segments.read_entries(copy.address, gaps.run_end(copy.address, mark.end), 2000)[1])
        self.world.totals["snapshots with gaps"] += gaps.whole_from > gaps.log_start
        copy.finish(mark.end)
        self.world.totals["snapshots after a truncation" if identity.snapshot_index else "snapshots"] += 1
        identity = identity.with_snapshot()
        save_identity(self.disk, identity)
        return identity

    def crash(self, *, power_cut=True):
        """Stop at once, at a random step of the round that is being written, if there is one."""
        if self.work is not None and not self.disk_stalled:
            self.disk.steps_left = self.world.rng.randrange(7)
            with suppress(Crash, OSError):
                self.log.perform(self.work)
        if power_cut:
            self.disk.lose_power(self.world.rng)
        for ends in (self.dialled, self.accepted):
            while ends:
                self.world.network.close(ends.popitem()[1])
        self.replica = self.work = self.disk.steps_left = None
        self.paused = False
        self._life += 1
        self.world.totals["crashes"] += 1

    def resume(self):
        self.paused = self.disk_stalled = False
        put_off, self._put_off = self._put_off, []
        for call in put_off:
            self.world.after(0, self._run, *call)
        self.world.network.release()

    def _later(self, delay_s, action, *args):
        self.world.after(delay_s, self._run, self._life, action, args)

    def _run(self, life, action, args):
        if life != self._life:
            return
        if self.paused or (self.disk_stalled and action == self._perform):
            self._put_off.append((life, action, args))
            return
        try:
            action(*args)
        except Crash:
            self.work = None
            self.crash(power_cut=self.world.rng.random() < 0.7)
            self.world.after(self.world.rng.random() * 0.2, self.start)
        except OSError:
            self.work = None
            self.crash(power_cut=False)
            self.world.totals["failed syncs"] += 1
            self.world.after(self.world.rng.random() * 0.2, self.start)

    # Events

    def advance(self):
        replica, proposer = self.replica, self.proposer
        while True:
            replica.count_replicas()
            while proposer.due and replica.leader is self._leader:
                proposer.propose(self.world.now_ms, self.world.now_ms)
            replica.advance()
            self._notice_changes()
            if not proposer.due:
                break
        if self.work is None and (work := self.log.next_round()) is not None:
            self.work = work
            self._later(self.world.rng.random() * self.sync_s, self._perform)
        if replica.leader is not None and self._alarm <= self.world.now < replica.leader.held_until < math.inf:
            self._alarm = replica.leader.held_until
            self._later(self._alarm - self.world.now, self.advance)
        # pysyncobj asks for votes in the order of a set, which differs from one process to the next.
        self._outbox.sort(key=itemgetter(0))
        for _, lane, message in self._outbox:
            self.world.network.send(lane, message)
        self._outbox.clear()
        self.configuration = replica.membership.current
        self.world.checker.observe(self)

    def _notice_changes(self):
        if self.replica.leader is not self._leader:
            self._leader = self.replica.leader
            self.proposer.abandon()

    def submit(self, command, blob, done):
        self.proposer.add(command, blob, done)
        self.advance()

    def _perform(self):
        self.log.perform(self.work)
        self._later(self.world.rng.random() * 0.001, self._finish)

    def _finish(self):
        work, self.work = self.work, None
        self.log.finish(work)
        self.replica.synced()
        self.advance()

    def checkpoint(self):
        if self._frozen is None:
            self._frozen = self.store.begin_checkpoint(self.log.applied.mark)
            self._later(self.world.rng.random() * 0.05, self._write_checkpoint)

    def _write_checkpoint(self):
        self.store.write_checkpoint(self._frozen)
        self.log.watermark.sync()
        self.store.end_checkpoint()
        self._frozen = None
        self.log.gaps = self.store.checkpointed_gaps
        self._holes.free_all(self.log.gaps, self.store.checkpointed.end)
        if free_before(self.log.segments, self.log.log_start):
            list(wipe_spent(self.log.segments))
            self.world.totals["recycled segments"] += 1

    def _tick(self):
        replica = self.replica
        self._dial()
        if replica.membership.applied.by_id(self.id) is None:
            self._seek_admission()
        elif self._is_removed():
            self.crash()
            self.retired = True
            return
        self.advance()
        wait_s = HEARTBEAT_S if replica.leader else min(HEARTBEAT_S, replica.timer.deadline - self.world.now)
        self._later(max(wait_s, 0.001), self._tick)

    # Links and membership

    def _dial(self):
        members = {member.id: member for member in self.replica.membership.current.members}
        for peer in [peer for peer in self.dialled if peer not in members]:
            self.hang_up(self.dialled, peer)
        for peer, member in members.items():
            if peer != self.id and peer not in self.dialled:
                other = self.world.brokers.get(member.address)
                if not (other and other.replica) or other.paused or not self.world.network.reaches(self, other):
                    continue
                if other.id == peer:
                    self.world.network.connect(self, other)
                    self.replica.link_opened(peer)
                else:
                    self.replica.replaced.add(peer)

    def hang_up(self, ends, peer):
        self.world.network.close(ends.pop(peer))
        (self.replica.link_closed if ends is self.dialled else self.replica.caller_left)(peer)

    def _seek_admission(self):
        for leader in self.world.leaders():
            if self.world.network.reaches(self, leader):
                with suppress(Conflict, LimitExceeded):
                    leader.replica.admit(self.id, self.address)
                leader.advance()

    def _is_removed(self):
        mine = self.replica.membership.applied
        for lane in self.dialled.values():
            if not lane.closed and self.world.network.reaches(self, lane.target):
                theirs = lane.target.replica.membership.applied
                if theirs.log_index > mine.log_index and theirs.by_id(self.id) is None:
                    return True
        return False

    # What the replica asks of its network and its host

    def request(self, peer, message, blob=b""):
        if peer in self.dialled:
            self._outbox.append((peer, self.dialled[peer], (pack_message(message), bytes(blob))))

    def reply(self, peer, message):
        if isinstance(message, Vote):
            self.world.checker.voted(self, peer, message.term)
        if peer in self.accepted:
            self._outbox.append((peer, self.accepted[peer], (pack_message(message), b"")))

    def apply(self, entry):
        results = self.machine.apply(entry).results
        self.world.checker.computed(entry, results)
        self.proposer.applied(entry.index, entry.term, results)

    def can_apply(self):
        return True

    def read_log(self, reader, address, end, about_bytes):
        if reader not in self._read_at:
            self._read_at[reader] = self.world.now + _READ_S
            self._later(_READ_S, self.advance)
        if self.world.now < self._read_at[reader]:
            return None
        del self._read_at[reader]
        return self.log.segments.read_entries(address, end, about_bytes)

    def damaged(self, damage):
        raise damage

    def fell_behind(self, snapshot_index, lacked_entry):
        self._later(self.world.rng.random() * 0.01, self._start_over, snapshot_index, lacked_entry)

    def _start_over(self, snapshot_index, lacked_entry):
        self.crash(power_cut=False)
        identity = load_identity(self.disk)._replace(snapshot_index=snapshot_index, lacked_entry=lacked_entry)
        save_identity(self.disk, identity)
        self._fell_behind = True
        self.start()
