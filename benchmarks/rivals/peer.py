"""A peer's cluster, with a driver for each of its clients."""

import base64
import itertools
import math
import random
import signal
import time
from contextlib import ExitStack

from benchmarks.bench import BenchError, expect
from benchmarks.ours.shop_process import GROUPS, TILLS, shop_figures
from benchmarks.peers.cluster import NODES
from benchmarks.rivals.contestant import Contestant
from benchmarks.rivals.drivers.process import Driver
from benchmarks.rivals.rows import FAILOVER_LIMIT_S, RETENTION_BYTES
from mqcluster.cli.bench.inputs import percentiles_ms

_PATIENCE_S = 120
_POLL_S = 0.05
_CALM_S = 1
_SHOP_LEAD_S = 10  # for the tills to connect, and the groups to join
# Timers are due this long after the sending should end, since a slow client overruns, and RocketMQ is a second early.
_TIMER_LEAD_S = 3.5


def _eventually(attempt, patience_s=_PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while True:
        try:
            return attempt()
        except BenchError:
            if time.monotonic() > deadline:
                raise
        time.sleep(_POLL_S)


class Peer(Contestant):
    """A subclass has `cluster_type`, `clients`, and `install()`, which returns each client's driver command."""

    cluster_type = None
    committers = 1  # the connections that 64 transactions at once need
    offsets_per_commit = 1
    counts_only_what_is_kept = False  # so that what retention has dropped is missing from `stored`

    def launch(self, root):
        self._names = (f"t{number}" for number in itertools.count())
        self._spread = None
        self._root = root
        self._records_file = root / "records"
        fields = ((body, (key or "").encode(), (tag or "").encode()) for body, key, tag in self.records)
        self._records_file.write_bytes(b"".join(b" ".join(map(base64.b64encode, each)) + b"\n" for each in fields))
        commands = zip(self.clients, self.install(), strict=True)
        self._drivers = {client: self.enter_context(Driver(command, root / client)) for client, command in commands}
        cluster = self.cluster_type(root)
        started_at = time.perf_counter()
        self._cluster = self.enter_context(cluster)
        self._first = topic, leader = self._create("plain")
        self._admin("hold", leader, topic, _PATIENCE_S)
        return started_at

    def start(self):
        figures = super().start()
        topic, leader = self._first
        self._admin("resume", leader, topic, _PATIENCE_S)  # which closes the connection
        self._cluster.check_replicas(topic, leader)
        return figures

    def clients_for(self, job):
        return ("Python",) if job.verb == "shop" else super().clients_for(job)

    def brokers(self):
        return [self._cluster.processes[node] for node in NODES]

    def _request(self, client, verb, node, *words):
        self._drivers[client].request(verb, self._cluster.address(node, client), *words)

    def _ask(self, client, *request):
        self._request(client, *request)
        return self._drivers[client].reply()

    def _admin(self, *request):
        return self._ask(self.clients[0], *request)

    def _create(self, kind, count=None):
        """Return a new topic and its leader, once all three nodes have it."""
        topic = next(self._names) + (f"*{count}" if count else "")
        _eventually(lambda: self._admin("create", 0, topic, _PATIENCE_S, kind))
        _eventually(lambda: self._admin("stored", 0, topic))
        return topic, _eventually(lambda: self._admin("leader", 0, topic))[0]

    def _expect_stored(self, leader, topic, count):
        """Some brokers count a message a little after they acknowledge it."""
        _eventually(lambda: expect("messages stored", self._admin("stored", leader, topic)[0], count), 45)

    def run(self, job, client, seconds):
        self._cluster.address(0, client)  # it may start a proxy
        if job.verb == "spread":
            return self._run_spread(job, client, seconds)
        topic, leader = self._create(job.kind)
        if job.verb == "shop":
            return self._run_shop(topic, leader, client, seconds)
        argument = {
            "records": self._records_file,
            "commit": self.committers,
            "release": math.ceil(time.time() + seconds + _TIMER_LEAD_S) * 1000,
        }.get(job.verb, job.argument)
        count, *figures = self._ask(client, job.verb, leader, topic, seconds, argument)
        if self.counts_only_what_is_kept and job.verb == "put":
            self._expect_stored(leader, topic, min(count, RETENTION_BYTES // job.argument))
        elif job.verb not in ("consume", "together", "release"):  # where the driver has read them all back
            self._expect_stored(leader, topic, count * (self.offsets_per_commit if job.verb == "commit" else 1))
        self._admin("delete", leader, topic)
        return percentiles_ms(figures) if job.verb == "send" else {"rate": figures[0]}

    def _run_shop(self, topic, leader, client, seconds):
        """Each till and each group has a driver of its own."""
        command = self.install()[self.clients.index(client)]
        address = self._cluster.address(leader, client)
        roles = [("watch", f"{topic}-{group}") for group in GROUPS] + [("till", "-")] * TILLS
        with ExitStack() as stack:
            homes = [self._root / f"{topic}-driver-{number}" for number in range(len(roles))]
            drivers = [stack.enter_context(Driver(command, home)) for home in homes]
            start_at = time.monotonic() + _SHOP_LEAD_S
            for driver, (verb, group) in zip(drivers, roles, strict=True):
                driver.request(verb, address, topic, seconds, f"{start_at} {group}")
            time.sleep(_SHOP_LEAD_S)
            replies = [driver.reply() for driver in reversed(drivers)]
        self._admin("delete", leader, topic)
        return shop_figures(start_at, replies[:TILLS], replies[TILLS:])

    def _run_spread(self, job, client, seconds):
        """These topics take too long to create to do it more than once."""
        topic, leader = self._spread = self._spread or self._create(job.kind, self.bench.count(job.argument))
        (before,) = self._admin("stored", leader, topic)
        count, rate = self._ask(client, job.verb, leader, topic, seconds)
        self._expect_stored(leader, topic, before + count)
        return {"rate": rate}

    def fail_over(self, job):
        """One failover is timed by both clients. They are connected to a node that survives."""
        topic, leader = self._create(job.kind)
        self._cluster.check_replicas(topic, leader)
        survivor = (leader + 1) % len(NODES)
        process = self._cluster.processes[leader]
        for client in self.clients:
            self._ask(client, "hold", survivor, topic, _PATIENCE_S)
        time.sleep(_CALM_S * (1 + random.random()))  # at any point between two heartbeats
        process.send_signal(signal.Signals[job.argument])
        signalled_at = time.monotonic()
        try:
            for client in self.clients:
                self._request(client, "resume", survivor, topic, FAILOVER_LIMIT_S)
            times_s = {client: self._resumed_s(client, signalled_at) for client in self.clients}
        except BenchError:
            for driver in self._drivers.values():
                driver.stop()  # or a reply that is still to come would answer the next request
            raise
        finally:
            if job.argument == "SIGSTOP":
                process.send_signal(signal.SIGCONT)
            else:
                self._cluster.kill(leader)
                self._cluster.start(leader)
                self._cluster.wait_for_port(leader, self._cluster.port(leader))
        _eventually(lambda: self._admin("leader", survivor, topic))
        # A send that was repeated may be stored twice.
        least = len(times_s) + sum(time_s < FAILOVER_LIMIT_S for time_s in times_s.values())
        _eventually(lambda: expect("messages stored", min(least, *self._admin("stored", survivor, topic)), least))
        self._admin("delete", survivor, topic)
        return {client: time_s * 1000 for client, time_s in times_s.items()}

    def _resumed_s(self, client, signalled_at):
        try:
            return min(FAILOVER_LIMIT_S, *self._drivers[client].reply())
        except BenchError:
            if time.monotonic() < signalled_at + FAILOVER_LIMIT_S:
                raise
            return FAILOVER_LIMIT_S
