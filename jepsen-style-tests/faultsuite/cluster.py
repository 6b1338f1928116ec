"""The broker groups and name servers of a run, and the suite's own client, whose links never suffer."""

import os
from contextlib import ExitStack, asynccontextmanager
from functools import partial

import mqcluster
from faultsuite.group import PROBE_TOPIC, Group
from faultsuite.seams.hosts import Loopback, Namespaces
from faultsuite.seams.network import DIALLER, faulty_network
from faultsuite.seams.retention import SHORT_RETENTION
from faultsuite.seams.switches import Switches
from faultsuite.servers import NameServers, Patient

CLIENTS = ("client-1", "client-2")
COMPRESSING = CLIENTS[1]
PAUSE_LIMIT_S = 10.0  # how soon clients must go on when their connections stop carrying bytes


class Cluster(Patient):
    """All the servers of one run, and the ways to connect to them."""

    def __init__(
        self,
        folder,
        cleanup,
        size,
        *,
        groups=1,
        namespaces=False,
        gateways=False,
        patches=(),
        patience_s=60.0,
        pause_limit_s=PAUSE_LIMIT_S,
    ):
        super().__init__(patience_s)
        self.pause_limit_s = pause_limit_s
        self.folder = folder
        self.patches = patches
        self.truncates_log = SHORT_RETENTION in patches
        self.has_been_full = False  # whether a disk has been, so that the log may have been compacted
        self.has_gateways = gateways
        self.switches = Switches(folder)
        self.client = None
        self.crews = []  # of the workloads whose clients are child processes
        self.workloads = {}  # by name, for the nemeses that aim at one
        self.resizable = []  # the topics whose checkers do not need the queues to stay as they are
        # The servers stop when this pipe closes, so none outlives a suite that is killed.
        self.lifeline, held = os.pipe()
        for fd in (self.lifeline, held):
            cleanup.callback(os.close, fd)
        self.hosts = (Namespaces if namespaces else Loopback)(self.switches, cleanup)
        self.name_servers = NameServers(self, 2 if groups > 1 else 0)
        self.groups = [Group(self, f"group-{number + 1}", size) for number in range(groups)]
        # Of several groups, one is added to the running cluster. It has the first name, so that it speaks for all
        # wherever a client takes the first group's answer.
        self.late_group = self.groups[0] if groups > 1 else None

    @property
    def servers(self):
        """What clients are given. With several groups, they learn of the brokers from the name servers."""
        return self.name_servers.members or self.groups[0].members

    @asynccontextmanager
    async def connect_as(self, name):
        """Open a client whose links suffer the faults that are set for `name`."""
        token = DIALLER.set(name)
        try:
            options = {"credentials": self.hosts.client_credentials, "compress": name == COMPRESSING}
            async with mqcluster.connect(self.servers, timeout=self.patience_s, **options) as client:
                yield client
        finally:
            DIALLER.reset(token)

    async def add_late_group(self):
        if (group := self.late_group) is not None:
            group.start(*group.members)
            await group.until_founded()
            await group.until_whole()
            create = partial(self.client.admin.create_topic, PROBE_TOPIC, broker_group=group.name)
            await self.retry(f"a topic in {group.name}", create)

    def crashes(self):
        return {a: status for part in (self.name_servers, *self.groups) for a, status in part.crashes().items()}


@asynccontextmanager
async def open_cluster(folder, size, *, before_start=lambda cluster: None, **options):
    """Run groups of `size` brokers with their files in `folder`. Each first calls `patches`, as MODULE:NAME.

    Of several groups, one waits for `add_late_group`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as cleanup:
        cluster = Cluster(folder.absolute(), cleanup, size, **options)
        cleanup.enter_context(faulty_network(cluster.switches))
        before_start(cluster)
        for part in (cluster.name_servers, *cluster.groups):
            cleanup.callback(lambda part=part: part.kill(*part.processes))
        first_groups = [group for group in cluster.groups if group is not cluster.late_group]
        for part in (cluster.name_servers, *first_groups):
            part.start(*part.members)
        for group in first_groups:
            await group.until_founded()
        async with cluster.connect_as(None) as cluster.client:
            for group in first_groups:
                await group.until_whole()
            await cluster.retry("a topic", partial(cluster.client.admin.create_topic, PROBE_TOPIC))
            yield cluster


@asynccontextmanager
async def open_group(folder, size, **options):
    async with open_cluster(folder, size, **options) as cluster:
        yield cluster.groups[0]
