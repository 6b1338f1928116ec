"""The faults. Each seed uses its own subset, which finds more than using all of them every time."""

from contextlib import suppress

from simulation.disk import MemoryDisk

from mqcluster.protocol.errors import Conflict
from mqcluster.replication.raft.membership import load_configuration
from mqcluster.storage.recovery import read_tail
from mqcluster.storage.state import Store

_MOST_ADDRESSES = 8


class Faults:
    def __init__(self, world):
        self._world, self._rng = world, world.rng
        every = [
            *(self.reset, self.partition, self.isolate, self.one_way, self.stall_link, self.heal),
            *(self.pause, self.stall_disk, self.slow_disk, self.crash, self.crash_in_write, self.crash_all),
            *(self.fail_sync, self.fail_syncs_of_all, self.evict),
            *(
                self.transfer,
                self.grow,
                self.shrink,
                self.wipe,
                self.damage_tail,
                self.crash_voter,
                self.damage_witness,
            ),
        ]
        self._kinds = self._rng.sample(every, self._rng.randint(3, len(every)))
        self._gap_s = self._rng.choice((0.15, 0.3, 0.6))
        self._stopped = False
        world.after(0.1, self._strike)
        self._checkpoint(self._rng.choice((0.1, 0.5, 3)))

    def stop(self):
        self._stopped = True
        self._world.heal()
        for broker in self._world.brokers.values():
            broker.sync_s, broker.disk.steps_left = 0.003, None
            broker.disk.syncs_left = None
            broker.resume()
            broker.start()

    def _strike(self):
        if not self._stopped:
            if running := self._world.running():
                leaders = [broker for broker in running if broker.replica.leader]
                self._rng.choice(self._kinds)(
                    self._rng.choice(leaders if leaders and self._rng.random() < 0.4 else running)
                )
            self._world.after(self._rng.random() * self._gap_s, self._strike)

    def _checkpoint(self, gap_s):
        if running := self._world.running():
            self._rng.choice(running).checkpoint()
        self._world.after(self._rng.random() * gap_s, self._checkpoint, gap_s)

    def _soon(self, action, *args):
        self._world.after(self._rng.random() * self._rng.choice((0.05, 0.5, 1.5)), action, *args)

    # The network

    def reset(self, broker):
        for ends in (broker.dialled, broker.accepted):
            for peer in list(ends):
                if not broker.paused and self._rng.random() < 0.6:
                    broker.hang_up(ends, peer)

    def partition(self, broker):
        brokers = list(self._world.brokers.values())
        side = [other for other in brokers if other is broker or self._rng.random() < 0.3]
        self._world.cut(side, [other for other in brokers if other not in side])
        self._soon(self._world.heal)

    def isolate(self, broker):
        self._world.cut([broker], self._world.brokers.values())
        self._soon(self.reset, broker)
        self._soon(self._world.heal)

    def one_way(self, broker):
        direction = self._rng.choice((1, -1))
        self._world.network.blocked |= {(broker.address, other)[::direction] for other in self._world.brokers}
        self._soon(self._world.heal)

    def stall_link(self, broker):
        self._world.network.blocked.add((broker.address, self._rng.choice(list(self._world.brokers))))

    def heal(self, broker):
        self._world.heal()

    # Processes and disks

    def pause(self, broker):
        broker.paused = True
        self._soon(broker.resume)

    def stall_disk(self, broker):
        broker.disk_stalled = True
        self._soon(broker.resume)

    def slow_disk(self, broker):
        broker.sync_s = self._rng.choice((0.003, 0.05, 0.4))

    def crash(self, broker):
        broker.crash(power_cut=self._rng.random() < 0.7)
        self._restart(broker)

    def crash_in_write(self, broker):
        broker.disk.steps_left = self._rng.randrange(10)

    def fail_sync(self, broker):
        """The broker stops at it, and starts again with its cache as the failure left it."""
        odds = self._rng.choice((0.5, 1))
        broker.disk.syncs_left = self._rng.randrange(4)
        broker.disk.strands = lambda: self._rng.random() < odds

    def fail_syncs_of_all(self, broker):
        for each in self._world.brokers.values():
            self.fail_sync(each)

    def evict(self, broker):
        for each in self._world.brokers.values():
            each.disk.evict(self._rng)

    def crash_all(self, broker):
        """Wait a little for a write to be under way, so that logs tear."""
        self._world.run(0.1, lambda: sum(b.work is not None for b in self._world.running()) > 1)
        for each in self._world.running():
            each.crash()
            self._restart(each)

    def crash_voter(self, broker):
        """Force an election, and cut the power of a broker whose term or vote is not yet synced."""
        world = self._world

        def voting():
            return [b for b in world.running() if b.log.identity is not b.log.durable_identity]

        for each in world.running():
            if each.replica.leader:
                self.crash(each)
        if world.run(0.1, voting):
            voter = self._rng.choice(voting())
            voter.disk_stalled = True
            world.run(self._rng.random() * 0.1)
            voter.crash()
            voter.resume()
            voter.start()

    def _restart(self, broker):
        if self._rng.random() < 0.25:
            broker.disk.steps_left = self._rng.randrange(25)  # in recovery or seeding, or soon after
        self._soon(broker.start)

    # The operator

    def transfer(self, broker):
        for leader in self._world.leaders():
            leader.replica.hand_over(None if leader is broker else broker.id)
            leader.advance()

    def grow(self, broker):
        if len(self._world.brokers) < _MOST_ADDRESSES:
            self._restart(self._world.add_broker())

    def shrink(self, broker):
        """Ask twice, since a leader answers the first request by handing over."""
        self._remove(broker.address)
        self._world.after(0.1, self._remove, broker.address)

    def _remove(self, address):
        for leader in self._world.leaders():
            if not self._stopped and not self._wounded() and leader.replica.membership.current.by_address(address):
                with suppress(Conflict):
                    leader.replica.remove(address)
                leader.advance()

    def remove_stopped_learners(self):
        """One that is removed before it hears of its admission asks again, and may then stop as a member."""
        for leader in self._world.leaders():
            for member in leader.configuration.members:
                if not member.voter and self._world.brokers[member.address].retired:
                    with suppress(Conflict):
                        leader.replica.remove(member.address)
                    leader.advance()

    # Loss of synced data, which is survived only on a minority

    def _wounded(self):
        return self._world.checker.wounded.intersection(self._world.checker.configuration.voters)

    def _may_wound(self, broker):
        """Count against the smallest configuration that is committed or may yet be."""
        checker, brokers = self._world.checker, self._world.brokers.values()
        configurations = [
            checker.configuration,
            *(b.configuration for b in brokers if b.configuration and not b.retired),
        ]
        wounded = checker.wounded | {broker.id}
        return all(
            2 * len(wounded.intersection(configuration.voters)) < len(configuration.voters)
            for configuration in configurations
            if configuration.log_index >= checker.configuration.log_index
        )

    def wipe(self, broker):
        if self._may_wound(broker):
            broker.crash()
            broker.disk = MemoryDisk()
            self._wound(broker, "wipes")

    def damage_tail(self, broker):
        # A broker whose checkpoint says that it is alone refuses to start past damage.
        if self._may_wound(broker) and load_configuration(Store(broker.disk.leaves, broker.disk.leaves)).voters != [
            broker.id
        ]:
            broker.crash(power_cut=self._rng.random() < 0.8)
            checkpoint = Store(broker.disk.leaves, broker.disk.leaves).checkpointed
            end = read_tail(broker.segments(), checkpoint).end
            if end > checkpoint.end:
                address = max(checkpoint.end, end - self._rng.randint(1, self._rng.choice((30, 300, 3000))))
                self._rng.choice((broker.disk.flip_bit, broker.disk.cut_file))(address, self._world.segment_bytes)
            self._wound(broker, "damaged tails")

    def damage_witness(self, broker):
        """Commit on a bare majority, then damage one of it and stop the leader."""
        world = self._world
        for leader in world.leaders()[:1]:
            others = [other for other in world.running() if other is not leader]
            self._rng.shuffle(others)
            behind, witnesses = others[: len(others) // 2], others[len(others) // 2 :]
            world.cut(behind, [leader])
            world.run(0.15)
            if witnesses and witnesses[0].replica is not None:
                self.damage_tail(witnesses[0])
            self.crash(leader)
            world.heal()

    def _wound(self, broker, kind):
        self._world.checker.wounded.add(broker.id)
        self._world.totals[kind] += 1
        self._restart(broker)
