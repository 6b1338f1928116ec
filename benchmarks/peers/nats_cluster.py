"""Three NATS servers on loopback, and a fresh JetStream stream for each measurement."""

import asyncio
import json
import os
import subprocess
from contextlib import asynccontextmanager, contextmanager

import nats
from nats.js.api import StorageType

from benchmarks.bench import CACHE_DIR, TOPIC, expect
from benchmarks.peers.cluster import NODES, Cluster
from benchmarks.peers.install import run_tool
from mqcluster.protocol.net.address import free_addresses

VERSION = "v2.15.3"
POLL_S = 0.05
_START_S = 60
_GIVE_UP_S = 120
_ASK_S = 1


def install():
    binary = CACHE_DIR / "bin" / "nats-server"
    if not binary.exists() or subprocess.check_output([binary, "--version"], text=True).split()[-1] != VERSION:
        package = f"github.com/nats-io/nats-server/v2@{VERSION}"
        run_tool("go", "install", package, env={**os.environ, "GOBIN": str(binary.parent)})
    return binary


class Nats(Cluster):
    """Both listeners default to every interface, so each is given its address."""

    def __init__(self, root):
        super().__init__(root)
        self._binary = install()
        addresses = free_addresses(6)
        self._clients = addresses[:3]
        self._routes = addresses[3:]

    def start(self, node):
        routes = [f"nats://{route}" for route in self._routes]
        settings = {
            "server_name": f"n{node}",
            "listen": self._clients[node],
            "jetstream": {"store_dir": str(self.root / f"n{node}"), "sync_interval": "always"},
            "cluster": {"name": "bench", "listen": self._routes[node], "routes": routes},
        }
        config = self.root / f"n{node}.conf"
        config.write_text(json.dumps(settings, indent=2, ensure_ascii=False))
        self.spawn(node, [self._binary, "-c", config])

    def port(self, node):
        return int(self._clients[node].rpartition(":")[2])


@contextmanager
def _cluster(bench):
    """Yield {server name: URL}."""
    with bench.scratch() as root, Nats(root) as cluster:
        yield {f"n{node}": f"nats://{cluster.address(node, 'Python')}" for node in NODES}


async def _ignore(error):
    """nats-py would log each refused connection while the servers start."""


async def _create_stream(url):
    """Return the name of the stream's leader, once every replica is current."""
    async with asyncio.timeout(_START_S), await nats.connect(url, error_cb=_ignore, reconnect_time_wait=0.5) as nc:
        js = nc.jetstream(timeout=_ASK_S)
        while True:
            try:
                await js.add_stream(
                    name=TOPIC, subjects=[TOPIC, f"{TOPIC}.>"], num_replicas=3, storage=StorageType.FILE
                )
                cluster = (await js.stream_info(TOPIC)).cluster
                if cluster.leader and sum(bool(replica.current) for replica in cluster.replicas) == 2:
                    return cluster.leader
            except nats.errors.Error:
                pass  # the servers are still electing a leader
            await asyncio.sleep(POLL_S)


@asynccontextmanager
async def _stream(urls):
    async with await nats.connect(urls[await _create_stream(urls["n0"])], allow_reconnect=False) as nc:
        try:
            async with asyncio.timeout(_GIVE_UP_S):
                yield nc
        finally:
            await nc.jetstream(timeout=_START_S).delete_stream(TOPIC)


def on_stream(bench, measure, *arguments):
    """Return `await measure(nc, *arguments)`, where `nc` is connected to the leader of a new stream."""

    async def run(urls):
        async with _stream(urls) as nc:
            return await measure(nc, *arguments)

    try:
        return asyncio.run(run(bench.shared(_cluster)))
    finally:
        os.sync()


async def expect_stored(nc, count):
    expect("messages in the stream", (await nc.jetstream().stream_info(TOPIC)).state.messages, count)
