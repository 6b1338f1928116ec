"""Helpers that the tests share: brokers in the test's own process, a relay that loses bytes, and waiting."""

import inspect
import math
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

import pytest
import trio

import mqcluster
from mqcluster.protocol.net.address import free_addresses, join_address, split_address
from mqcluster.protocol.util.tasks import background

# Generous, since it is reached only when a test fails.
PATIENCE_S = 30
_FAST_FORWARD_STEP_S = 0.1


async def until(condition):
    """Wait until `condition()`, which may be async, gives something true. Return that."""
    with trio.fail_after(PATIENCE_S):
        while True:
            result = condition()
            if result := (await result if inspect.isawaitable(result) else result):
                return result
            await trio.sleep(0.01)


async def fast_forward(clock, seconds):
    """Skip this much time in small steps, between which the event loop and the sockets get on with their work."""
    for _ in range(round(seconds / _FAST_FORWARD_STEP_S)):
        await trio.sleep(0.01)
        clock.jump(_FAST_FORWARD_STEP_S)


async def take(subscription, count):
    with trio.fail_after(PATIENCE_S):
        return [await anext(subscription) for _ in range(count)]


async def read_all(client, topic, **options):
    """Return the messages that are in a topic now."""
    async with client.subscribe(topic, idle=0, **options) as subscription:
        return [message async for message in subscription]


async def read_bodies(client, topic, **options):
    return [message.body for message in await read_all(client, topic, **options)]


async def ask_with_blob(connection, request, blob=b""):
    """Make one request on a bare connection. Return its reply and the reply's blob."""
    connection.send_request(1, request, blob)
    result, reply_blob = await connection.reply()
    return request.read_reply(result), reply_blob


@contextmanager
def failing(owner, name, *, times=math.inf, error=None):
    """Plant a bug in a function or a method, for its first `times` calls in the block. Give the list of its calls."""
    calls, sound = [], getattr(owner, name)

    def faulty(*arguments, **options):
        calls.append(arguments)
        if len(calls) <= times:
            raise error or ZeroDivisionError("a planted bug")
        return sound(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, faulty)
        yield calls


@contextmanager
def running(*arguments):
    """Run a command in a child process for the length of the block."""
    command = [sys.executable, "-m", "mqcluster", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


class EmbeddedGroup:
    """A broker group in this process, whose members can be stopped and started."""

    def __init__(self, root, size, nursery, options):
        self.root, self.addresses = root, free_addresses(size)
        self.brokers = {}  # those that are running, by address
        self._nursery, self._options = nursery, options
        self._controls = {}

    def data_dir(self, address):
        return self.root / address.rpartition(":")[2]

    async def start(self, *addresses):
        for address in addresses:
            await self._nursery.start(self._run, address)

    async def stop(self, *addresses, abruptly=False):
        """Stop brokers. An abrupt stop hands nothing over, and drops its connections."""
        controls = [self._controls.pop(address) for address in addresses]
        for scope, stopping, _ in controls:
            scope.cancel() if abruptly else stopping.set()
        for _, _, stopped in controls:
            await stopped.wait()

    async def until_level(self):
        """Wait until every broker has applied what any has now. One that the majority does not need is sent it late."""
        logs = [broker._broker.service.node.log for broker in self.brokers.values()]
        index = max(log.applied.index for log in logs)
        await until(lambda: all(log.applied.index >= index for log in logs))

    async def restart(self):
        await self.stop(*self.brokers, abruptly=True)
        await self.start(*self.addresses)

    async def _run(self, address, task_status):
        scope, stopping, stopped = self._controls[address] = trio.CancelScope(), trio.Event(), trio.Event()
        embedding = mqcluster.embed(self.data_dir(address), listen=address, peers=self.addresses, **self._options)
        with scope:
            async with embedding as self.brokers[address]:
                task_status.started()
                await stopping.wait()
        del self.brokers[address]
        stopped.set()


@asynccontextmanager
async def embedded_group(root, size=3, **options):
    """Run a founded group with its data in the new folder `root`, which is removed afterwards."""
    root.mkdir()
    try:
        async with background() as nursery:
            group = EmbeddedGroup(root, size, nursery, options)
            await group.start(*group.addresses)
            with trio.fail_after(PATIENCE_S):
                for broker in group.brokers.values():
                    await broker.wait_until_voting()
            yield group
    finally:
        shutil.rmtree(root)


@asynccontextmanager
async def lone_broker(data_dir, **options):
    """Run a group of one on a free port. Its data is removed afterwards."""
    try:
        async with mqcluster.embed(data_dir, listen="127.0.0.1:0", **options) as broker:
            yield broker
    finally:
        shutil.rmtree(data_dir, ignore_errors=True)


async def find_leader(client):
    async def leader():
        return (await client.admin.status())[0].leader

    return await until(leader)


async def until_all_follow(client):
    """Wait until the leader has heard from every broker."""

    async def all_follow():
        (status,) = await client.admin.status()
        return status.leader and all(member.role in ("leader", "follower") for member in status.members)

    await until(all_follow)


class Relay:
    """Passes connections on to `target`, and can lose what goes either way."""

    def __init__(self, address, target):
        self.address, self.target = address, target
        self.lose_requests = self.lose_replies = False
        self.lost_bytes = 0
        self._scopes = set()

    def mend(self):
        """Cut the present connections, which may have lost bytes, and pass everything from now on."""
        self.lose_requests = self.lose_replies = False
        for scope in self._scopes:
            scope.cancel()

    async def serve(self, near):
        with suppress(OSError):
            async with await trio.open_tcp_stream(*split_address(self.target)) as far, trio.open_nursery() as nursery:
                self._scopes.add(nursery.cancel_scope)
                nursery.start_soon(self._pump, near, far, lambda: self.lose_requests, nursery.cancel_scope)
                nursery.start_soon(self._pump, far, near, lambda: self.lose_replies, nursery.cancel_scope)

    async def _pump(self, source, sink, losing, scope):
        with suppress(trio.BrokenResourceError):
            async for data in source:
                if losing():
                    self.lost_bytes += len(data)
                else:
                    await sink.send_all(data)
        scope.cancel()


@asynccontextmanager
async def serving(handler):
    """Run `handler(stream)` for each connection to a free loopback port, and give its address."""
    async with background() as nursery:
        (listener,) = await nursery.start(partial(trio.serve_tcp, handler, 0, host="127.0.0.1"))
        yield join_address(*listener.socket.getsockname())


@asynccontextmanager
async def relay_to(target):
    relay = Relay(None, target)
    async with serving(relay.serve) as relay.address:
        yield relay
