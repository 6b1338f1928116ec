"""As many clients, open requests and broker groups as a broker takes, and callers that do not keep their side up."""

import gc
from contextlib import AsyncExitStack, suppress

import trio

import mqcluster
from benchmarks.bench import expect
from benchmarks.stress.case import case
from benchmarks.stress.tools import TOPIC, allow_many_files, bare_connection, expect_refusal, for_each, leader_of
from mqcluster.cluster.server.accept import MAX_UNAUTHENTICATED
from mqcluster.cluster.server.listener import MAX_CLIENTS
from mqcluster.cluster.server.session import MAX_OPEN_REQUESTS
from mqcluster.protocol.errors import ConnectionLost
from mqcluster.protocol.groups import EVERYTHING
from mqcluster.protocol.layouts import Layout
from mqcluster.protocol.limits import DEFAULT_GROUP_NAME, MAX_BROKER_GROUPS, MAX_QUEUES, MIB
from mqcluster.protocol.net.address import split_address
from mqcluster.protocol.net.connection import STALL_TIMEOUT_S
from mqcluster.protocol.requests.fetch import Fetch, QueueOffset, Seek
from mqcluster.protocol.requests.topics import LocateTopic, PlaceTopic

_OTHER_CLIENTS = 10  # at most: the bystander, the benchmark's own clients, and the followers' requests


async def first_fetch(scene):
    """Create the topic, and return a long poll for its first message."""
    await scene.client.admin.create_topic(TOPIC, 1)
    async with bare_connection(await leader_of(scene)) as connection:
        topic_id = (await connection.ask(Seek(TOPIC, None))).topic_id
    return Fetch(TOPIC, topic_id, 1, (QueueOffset(0, 0),), *EVERYTHING, 60.0)


async def expect_a_batch(connection, fetch):
    result, _ = await connection.reply()
    expect("batches in the reply", len(fetch.read_reply(result).batches), 1)


@case("10,000 clients connect and wait for a message. One send wakes them all, and they all leave at once")
async def most_clients(scene):
    allow_many_files()
    fetch = await first_fetch(scene)
    leader = await leader_of(scene)
    count = scene.bench.count(MAX_CLIENTS - _OTHER_CLIENTS)

    connections = []

    async def connect(task_status):
        async with bare_connection(leader) as connection:
            connection.send_request(1, fetch)
            connections.append(connection)
            task_status.started()
            await trio.sleep_forever()

    async def take_the_last_places():
        async with AsyncExitStack() as stack:
            for _ in range(_OTHER_CLIENTS + 1):
                connection = await stack.enter_async_context(bare_connection(leader))
                await connection.ask(LocateTopic(TOPIC))

    gc.disable()  # one process stands in for them all, and a collection would stall their logins
    try:
        async with trio.open_nursery() as nursery:
            await for_each(range(count), lambda _: nursery.start(connect))
            if count + _OTHER_CLIENTS == MAX_CLIENTS:
                await expect_refusal("a client too many", mqcluster.LimitExceeded, take_the_last_places())
            await scene.client.send(TOPIC, b"wake up")
            for connection in connections:
                await expect_a_batch(connection, fetch)
            for connection in connections:
                connection.close("it leaves")
            nursery.cancel_scope.cancel()
    finally:
        gc.enable()


@case("One connection opens 4,096 long polls at once, and one send wakes them all")
async def most_requests(scene):
    fetch = await first_fetch(scene)
    async with bare_connection(await leader_of(scene)) as connection:
        for request_id in range(1, MAX_OPEN_REQUESTS + 2):
            connection.send_request(request_id, fetch)
        await expect_refusal("a request more", mqcluster.LimitExceeded, connection.reply())
        await scene.client.send(TOPIC, b"wake up")
        for _ in range(MAX_OPEN_REQUESTS):
            await expect_a_batch(connection, fetch)


@case("A client asks for 4,096 replies of 1 MiB and reads none, until it is cut off")
async def unread_replies(scene):
    fetch = await first_fetch(scene)
    await scene.client.send(TOPIC, bytes(MIB))
    leader = await leader_of(scene)
    async with bare_connection(leader) as connection:
        for request_id in range(1, MAX_OPEN_REQUESTS + 1):
            connection.send_request(request_id, fetch)
        await trio.sleep(STALL_TIMEOUT_S)
        while "read nothing" not in scene.group.log_file(leader).read_text():  # noqa: ASYNC110
            await trio.sleep(0.1)

        async def read_all():
            for _ in range(MAX_OPEN_REQUESTS):
                await connection.reply()

        await expect_refusal("reading on", ConnectionLost, read_all())


@case("2,048 callers, twice as many as may be logging in, say nothing until they are cut off")
async def silent_callers(scene):
    allow_many_files()
    leader = await leader_of(scene)

    async def stay_silent(stream):
        with suppress(trio.BrokenResourceError):
            async with stream:
                while await stream.receive_some():
                    pass

    async with trio.open_nursery() as nursery:
        for _ in range(scene.bench.count(2 * MAX_UNAUTHENTICATED)):
            nursery.start_soon(stay_silent, await trio.open_tcp_stream(*split_address(leader)))
        async with mqcluster.connect(scene.group.servers) as newcomer:
            await newcomer.send(TOPIC, b"There is room for one that logs in.")


@case("100 topics are each laid out over 1,000 broker groups with the longest names, and are listed")
async def most_broker_groups(scene):
    """The other groups are only names. That is all that one group stores of them."""
    names = [DEFAULT_GROUP_NAME, *(f"{number:0127}" for number in range(MAX_BROKER_GROUPS - 1))]
    layout = Layout(1, tuple(sorted((name, MAX_QUEUES) for name in names)))
    topics = [f"topic-{number}" for number in range(scene.bench.count(100))]
    async with bare_connection(await leader_of(scene)) as connection:
        for topic in topics:
            await connection.ask(PlaceTopic(topic, layout, None, token=topic))
        expect("that the layout is whole", (await connection.ask(LocateTopic(topics[0]))).layout == layout, True)
    expect("topics", len(await scene.client.admin.topics()), len(topics) + 1)
