"""A cluster in this process: name servers, and broker groups of one that can be stopped and started."""

from contextlib import asynccontextmanager

import trio
from support import PATIENCE_S, until

import mqcluster
from mqcluster.protocol.net.address import free_addresses
from mqcluster.protocol.util.tasks import background


class Cluster:
    def __init__(self, root, nursery):
        self.root, self._nursery, self._running = root, nursery, {}
        self.brokers = {}
        self.addresses = dict(zip(("ns1", "ns2", "a", "b", "c"), free_addresses(5), strict=True))

    def servers(self, *names):
        return [self.addresses[name] for name in names]

    def connect(self, *names, timeout=PATIENCE_S):
        return mqcluster.connect(self.servers(*names or ("ns1", "ns2")), timeout=timeout)

    async def start(self, *names, namesrv=("ns1", "ns2"), **options):
        for name in names:
            if name.startswith("ns"):
                opening = mqcluster.embed_name_server(listen=self.addresses[name])
            else:
                settings = {"broker_group": name, "namesrv": self.servers(*namesrv), **options}
                opening = mqcluster.embed(self.root / name, listen=self.addresses[name], **settings)
            await self._nursery.start(self._run, name, opening)

    async def stop(self, *names):
        for scope, stopped in map(self._running.pop, names):
            scope.cancel()
            await stopped.wait()

    async def _run(self, name, opening, task_status):
        scope, stopped = self._running[name] = trio.CancelScope(), trio.Event()
        with scope:
            async with opening as self.brokers[name]:
                task_status.started()
                await trio.sleep_forever()
        stopped.set()


async def until_led(client, *names):
    """Wait until the client follows a leader in exactly these groups."""
    await until(lambda: {name for name, group in client._cluster.groups.items() if group.leader} == set(names))


@asynccontextmanager
async def empty_cluster(root):
    async with background() as nursery:
        yield Cluster(root, nursery)
