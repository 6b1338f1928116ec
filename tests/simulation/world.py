"""A broker group under a fake clock. Everything that happens is an event, ordered by one seed."""

import heapq
from collections import Counter
from contextlib import ExitStack
from itertools import count
from random import Random
from unittest.mock import patch

from simulation.broker import Broker
from simulation.checker import Checker, require
from simulation.network import Network

from mqcluster.replication.bootstrap import write_first_entry
from mqcluster.storage.identity import Identity, Standing, save_identity
from mqcluster.storage.state import Store


class World(ExitStack):
    """Use it in a `with` block, for the length of which the product reads its clock."""

    broker_type = Broker
    group_id = "id"

    def __init__(self, size, seed=0, segment_bytes=1024):
        super().__init__()
        self.rng = Random(seed)
        self.now = 1000.0
        self.segment_bytes = segment_bytes
        self.totals = Counter()
        self.network, self.checker = Network(self), Checker(self)
        self.brokers = {}
        self._size, self._events, self._order = size, [], count()

    def __enter__(self):
        self.replace("pysyncobj.syncobj.monotonicTime", self.clock)
        self.replace("mqcluster.replication.opening.new_member_id", self.new_member_id)
        self.replace("mqcluster.storage.log._JUST_APPLIED_BYTES", 200)  # or no run would read its disk
        initial_members = tuple((self.new_member_id(), self.add_broker().address) for _ in range(self._size))
        for member_id, address in initial_members:
            broker = self.brokers[address]
            identity = Identity(member_id, Standing.SOUND, self.group_id, "default", initial_members)
            write_first_entry(broker.segments(), Store(broker.disk.leaves, broker.disk.leaves), identity)
            save_identity(broker.disk, identity)
            self.after(0, broker.start)
        return self

    def replace(self, name, value):
        self.enter_context(patch(name, value))

    def clock(self):
        return self.now

    @property
    def now_ms(self):
        return int(self.now * 1000)

    def new_member_id(self):
        return f"{self.rng.getrandbits(32):08x}"

    def add_broker(self):
        broker = self.broker_type(self, f"b{len(self.brokers)}")
        self.brokers[broker.address] = broker
        return broker

    def running(self):
        return [broker for broker in self.brokers.values() if broker.replica is not None]

    def leaders(self):
        """Return the brokers that would take a request now. All but one are mistaken."""
        return [broker for broker in self.brokers.values() if broker.leading and not broker.paused]

    def after(self, delay_s, action, *args):
        heapq.heappush(self._events, (self.now + delay_s, next(self._order), action, args))

    def run(self, seconds, until=None):
        """Let time pass, or stop at the first event after which `until()` holds. Say whether it did."""
        end, events = self.now + seconds, self._events
        self.settle()
        while until is None or not until():
            if not events or events[0][0] > end:
                self.now = max(self.now, end)  # an event may itself have let time pass
                return False
            due, _, action, args = heapq.heappop(events)
            self.now = max(self.now, due)
            action(*args)
            self.settle()
        return True

    def settle(self):
        """Finish what an event has set going."""

    def wait_for(self, condition, seconds=10):
        require(self.run(seconds, condition), "progress", f"still waiting after {seconds} s")

    def cut(self, some, others):
        """Hold up everything between two sets of brokers."""
        for one in some:
            for other in others:
                self.network.blocked |= {(one.address, other.address), (other.address, one.address)}

    def heal(self):
        self.network.blocked.clear()
        self.network.release()
