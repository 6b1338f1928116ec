"""A world whose brokers serve: on each replica stand the real sessions, request handlers and leader's duties."""

import logging
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import trio
from simulation.broker import Broker
from simulation.checker import Violation, require
from simulation.commands import CommandWatch
from simulation.connections import IN_SESSION, MemoryConnection
from simulation.processes import host_clients
from simulation.tasks import Tasks
from simulation.world import World

from mqcluster.cluster import broker as real_broker
from mqcluster.cluster import wiring
from mqcluster.cluster.auth.usage import Usage
from mqcluster.cluster.settings import Settings
from mqcluster.protocol import feature_levels
from mqcluster.protocol.errors import LimitExceeded, ProtocolError
from mqcluster.protocol.util.clock import Clock, use_clock
from mqcluster.protocol.util.supervisor import Supervisor
from mqcluster.replication import node as real_node


class SimulatedNode(real_node.Node):
    """The real node's parts, around a simulated broker's replica. The broker drives them, in place of `run`."""

    def __init__(self, broker, *args, **options):
        with patch.object(real_node, "Replica", lambda *args, **options: broker.replica):
            super().__init__(*args, **options)
        self._broker = broker
        self.transport.follow_configuration = lambda configuration, nursery: None
        self.read_wall_clock()
        self.repairer.mend = self._report_damage
        # These three work on SQLite's file.
        self.repairer.scrub = self.checkpointer.catch_up = _nothing_to_check
        self.snapshot_sender.send_all = _send_no_snapshot

    def read_wall_clock(self):
        """All the brokers' clocks agree, so one sample gives the group's time."""
        self.health.clock.observe(self.replica.id, self._broker.world.lead_s, 0, 0)
        self.health.clock.recompute([self.replica.id], 0)

    def advance(self):
        if self._broker.replica is self.replica and not self._broker.paused:
            self._broker.advance()

    def submit(self, command, blob, done, origin=None):
        """Without the origin, nothing is shipped ahead. That takes the real links."""
        try:
            super().submit(command, blob, done)
        except (LimitExceeded, ProtocolError) as error:
            # A request may ask for too much. But no command may break its declaration, and a duty's must fit.
            is_refusal = IN_SESSION.get() and isinstance(error, LimitExceeded)
            require(is_refusal, "a command fits", f"{type(command).__name__}: {error}")
            raise

    async def _report_damage(self, damage):
        await trio.lowlevel.checkpoint()  # the read may be one of a broker that has crashed
        raise Violation(f"the state points only to sound records: {damage}")


async def _nothing_to_check():
    return 0


async def _send_no_snapshot(connection, reply, *bounds):
    reply((0, 0), b"")


class ServingBroker(Broker):
    """A simulated broker that takes requests. Its tasks end when it crashes."""

    node = None
    _advancing = False

    @property
    def leading(self):
        return self.replica is not None and self.service.leader is not None

    def _assemble(self):
        world = self.world
        with patch.object(wiring, "Node", lambda *args, **options: SimulatedNode(self, *args, **options)):
            self.service = wiring.Service(
                self.log,
                self.store,
                world.settings,
                None,
                world.supervisor,
                lambda: world.other_groups,
                self._find_client,
            )
        self.node = self.service.node
        self.machine = self.service.machine
        self.proposer = self.node.proposer
        self.proposer.set_round_trip(world.network.latency_s)
        self._apply_in_pieces = self.node._apply
        self.node._apply = self._apply_and_check
        self._server = None
        self._connections = []
        self._scopes = []
        self._start_task(self.service._lead_each_term)
        if world.builds_index:
            self._start_task(self.service.index.run)
            self._start_task(self.service.statistics.run)

    def _start_task(self, function):
        async def run(scope):
            with scope:
                await function()

        self._scopes.append(trio.CancelScope())
        self.world.tasks.nursery.start_soon(run, self._scopes[-1])

    def crash(self, *, power_cut=True):
        if self.replica is not None:
            for connection in self._connections:
                connection.close("the broker has crashed")
            for scope in self._scopes:
                scope.cancel()
            self.node._end_leading_term()
            self.proposer.abandon()
        super().crash(power_cut=power_cut)

    def connect(self, user, kind=MemoryConnection):
        """Return a new connection to this broker, as a user who has logged in."""
        if self._server is None:
            self._server = real_broker.Broker(
                self.world.settings,
                SimpleNamespace(identity=self.log.identity, repairs=0),
                SimpleNamespace(address=self.address, usage=Usage()),
                SimpleNamespace(credentials=None, users=list),
                self.world.supervisor,
            )
            self._server.service = self.service
        connection = kind(self, self._server, user)
        self._connections.append(connection)
        self._start_task(connection.serve)
        return connection

    def _find_client(self, name):
        return self._server and self._server._any_broker.find_client(name)

    def advance(self):
        if not self._advancing:
            self._advancing = True
            try:
                super().advance()
            finally:
                self._advancing = False
            self.node.progressed.fire()

    def _notice_changes(self):
        self._leader = self.replica.leader
        self.node._notice_changes(None)

    def _dial(self):
        super()._dial()
        self.node.transport.feature_levels.update(dict.fromkeys(self.dialled, feature_levels.FEATURE_LEVEL))

    def apply(self, entry):
        self.node.apply(entry)

    def _apply_and_check(self, entry):
        world = self.world
        if entry.index <= world.applied_index:
            results = yield from self._apply_in_pieces(entry)
        else:
            world.applied_index = entry.index
            with CommandWatch(self.machine, self.store, world.totals):
                results = yield from self._apply_in_pieces(entry)
            for watcher in world.entry_watchers:
                watcher(self)
        world.checker.computed(entry, results)
        return results


class _CaughtBugs(logging.Handler):
    """A broker survives a bug in a handler or a duty, and logs its traceback. This keeps those."""

    def __init__(self):
        super().__init__()
        self.errors = []

    def emit(self, record):
        if record.exc_info:
            self.errors.append(record.exc_info[1])


class ServingWorld(World):
    """The keyword arguments that it does not name are the brokers' `Settings`."""

    broker_type = ServingBroker
    group_id = "0123456789abcdef" * 2

    def __init__(self, size, seed=0, segment_bytes=1024, *, builds_index=False, **settings):
        super().__init__(size, seed, segment_bytes)
        self.settings = Settings(Path("memory"), "127.0.0.1:1", **settings)  # nothing listens there
        self.builds_index = builds_index  # whether the brokers keep their look-up index and statistics
        self.other_groups = ()  # as a name server would list them
        self.lead_s = 0  # how far the group's time is ahead of the world's
        self.applied_index = 0  # the newest entry that any broker has applied
        self.entry_watchers = []  # each is called with the broker that has just been the first to apply an entry
        self.tasks = Tasks(self)
        self.supervisor = Supervisor()  # of all the brokers
        self._caught = _CaughtBugs()

    def __enter__(self):
        logger = logging.getLogger("mqcluster")
        logger.addHandler(self._caught)
        self.callback(logger.removeHandler, self._caught)
        self.enter_context(use_clock(Clock(monotonic=self.clock, wall=lambda: self.now + self.lead_s)))
        super().__enter__()
        host_clients(self)
        self.enter_context(self.tasks)
        return self

    @property
    def now_ms(self):
        return int((self.now + self.lead_s) * 1000)

    def move_time(self, seconds):
        """Move every wall clock on, while no timeout runs."""
        self.lead_s += seconds
        for broker in self.running():
            broker.node.read_wall_clock()

    def settle(self):
        try:
            self.tasks.settle()
        finally:
            if self._caught.errors:  # it is the cause of any error that a client has raised
                raise self._caught.errors[0]
