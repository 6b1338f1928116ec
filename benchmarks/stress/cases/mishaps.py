"""A client with a bug, a log that nobody reads, and a follower that was away."""

import os
from contextlib import ExitStack, contextmanager, suppress

import trio

import mqcluster
from benchmarks.bench import MB, body_pool, expect
from benchmarks.ours.group import settled
from benchmarks.stress.case import case
from benchmarks.stress.tools import TOPIC, bare_connection, expect_refusal, leader_of
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.protocol.groups import EVERYTHING
from mqcluster.protocol.net.address import free_addresses, split_address
from mqcluster.protocol.requests.fetch import Fetch

_FILLER = b"."


@case("1,000 fetches of `%RETRY%x` with the topic id 2³²")
async def bad_fetch(scene):
    request = Fetch("%RETRY%x", 2**32, 1, (), *EVERYTHING, 0.0)
    async with bare_connection(await leader_of(scene)) as connection:
        for _ in range(scene.bench.count(1000)):
            await expect_refusal("the fetch", mqcluster.Error, connection.ask(request))
        expect("a sound fetch's batches", (await connection.ask(Fetch(TOPIC, 0, 0, (), *EVERYTHING, 0.0))).batches, ())


class PipedGroup(LocalGroup):
    """A group whose brokers write their stderr to named pipes."""

    def log_file(self, address):
        return self.data_dir(address).with_suffix(".pipe")

    def describe_end(self, address):
        return f"The broker at {address} ended."


@contextmanager
def logging_to_pipes(bench, root):
    group = PipedGroup(root, free_addresses(3))
    with ExitStack() as stack:
        group.pipes = []
        for address in group.addresses:
            os.mkfifo(group.log_file(address))
            group.pipes.append(os.open(group.log_file(address), os.O_RDWR | os.O_NONBLOCK))
            stack.callback(os.close, group.pipes[-1])
        yield stack.enter_context(group)


def drain(pipe):
    data = b""
    with suppress(BlockingIOError):
        while True:
            data += os.read(pipe, MB)
    return data


@case("Every broker logs warnings for 2 s, while its stderr is a full pipe", brokers=logging_to_pipes)
async def full_stderr(scene):
    for pipe in scene.group.pipes:
        drain(pipe)
        with suppress(BlockingIOError):
            while True:
                os.write(pipe, _FILLER)
    for _ in range(scene.bench.count(40)):
        for address in scene.group.addresses:
            async with await trio.open_tcp_stream(*split_address(address)) as stream:
                await stream.send_all(b"This is not the protocol.\n")
        await trio.sleep(0.05)
    for pipe in scene.group.pipes:
        while b"connection" not in drain(pipe):  # noqa: ASYNC110 - the warnings were only held back
            await trio.sleep(0.05)


@case("A follower comes back 500 MB behind, and the leader has none of it in its page cache")
async def lagging_follower(scene):
    leader = await leader_of(scene)
    follower = next(address for address in scene.group.addresses if address != leader)
    await trio.to_thread.run_sync(scene.group.kill, follower)
    chunk = body_pool(1024)[0]
    async with scene.client.producer() as producer:
        for _ in range(scene.bench.count(500 * MB / (1024 * len(chunk)))):
            await producer.put_many(TOPIC, chunk)
    for path in scene.group.data_dir(leader).glob("*.log"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    scene.group.start(follower)
    await settled(scene.client)
    expect("stored messages", (await scene.client.admin.topic(TOPIC)).messages, producer.stored)
