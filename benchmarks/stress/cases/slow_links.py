"""Large sends, and brokers that catch up, over links with a limited rate and a delay."""

import random
import shutil

import trio

from benchmarks.bench import expect
from benchmarks.slow_links import UNLIMITED, Link, SlowGroup
from benchmarks.stress.case import case
from benchmarks.stress.tools import caught_up, until
from mqcluster.protocol.limits import KIB, MAX_BODY_BYTES

DISTANT = Link(mbit_per_s=20, round_trip_ms=80)
_TOPIC = "large"


def linked_by(broker_link, client_link=UNLIMITED, **options):
    return lambda bench, root: SlowGroup(root, broker_link, client_link, **options)


def largest_batch(bench):
    """Return bodies that do not compress, three of them as large as a body may be."""
    sizes_bytes = [MAX_BODY_BYTES] * 3 + [MAX_BODY_BYTES - KIB]
    return [random.Random(seed).randbytes(bench.count(size)) for seed, size in enumerate(sizes_bytes)]


async def send_and_check(client, bodies):
    await client.send_batch(_TOPIC, bodies)
    expect("stored messages", (await client.admin.topic(_TOPIC)).messages, len(bodies))


async def a_follower(client):
    status = await caught_up(client)
    return next(member.address for member in status.members if member.address != status.leader)


async def wipe_a_follower_after_sending(scene, body):
    follower = await a_follower(scene.client)
    await trio.to_thread.run_sync(scene.group.kill, follower)
    await scene.client.send(_TOPIC, body)
    await trio.to_thread.run_sync(shutil.rmtree, scene.group.data_dir(follower))
    scene.group.start(follower)


@case("An 8 MB batch, with 100 Mbit/s between brokers", brokers=linked_by(Link(mbit_per_s=100)))
async def slow_lan(scene):
    await send_and_check(scene.client, [bytes(scene.bench.count(1_000_000))] * 8)


@case("A 16 MiB batch, with 20 Mbit/s and 80 ms between brokers", brokers=linked_by(DISTANT))
async def slow_wan(scene):
    await send_and_check(scene.client, largest_batch(scene.bench))


@case("An 8 MiB batch, when the followers share those 20 Mbit/s", brokers=linked_by(DISTANT, shared_uplink=True))
async def slow_uplink(scene):
    await send_and_check(scene.client, largest_batch(scene.bench)[:2])


@case("A 16 MiB batch from a client at 20 Mbit/s and 80 ms", brokers=linked_by(UNLIMITED, DISTANT))
async def slow_client(scene):
    await send_and_check(scene.client, largest_batch(scene.bench))


@case("A 4 MiB send while a wiped follower copies 4 MiB, at 20 Mbit/s and 80 ms", brokers=linked_by(DISTANT))
async def slow_snapshot(scene):
    body = largest_batch(scene.bench)[0]
    await wipe_a_follower_after_sending(scene, body)
    await scene.client.send(_TOPIC, body)
    await caught_up(scene.client)
    expect("stored messages", (await scene.client.admin.topic(_TOPIC)).messages, 2)


@case("A delayed 4 MiB message is released, at 20 Mbit/s and 80 ms", brokers=linked_by(DISTANT))
async def slow_release(scene):
    await scene.client.send(_TOPIC, largest_batch(scene.bench)[0], delay=0.1)

    async def is_released():
        return (await scene.client.admin.topic(_TOPIC)).messages == 1

    await until(is_released)


@case("A wiped follower copies 4 MiB over the leader's one uplink", brokers=linked_by(DISTANT, shared_uplink=True))
async def slow_uplink_snapshot(scene):
    await wipe_a_follower_after_sending(scene, largest_batch(scene.bench)[0])
    await caught_up(scene.client)
