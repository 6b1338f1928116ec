"""Brokers and clients in their own processes, with default settings, over links of 20 Mbit/s and 80 ms."""

import shutil
from contextlib import asynccontextmanager
from random import Random

import pytest
import trio

import mqcluster
from benchmarks.ours.group import settled
from benchmarks.slow_links import UNLIMITED, Link, SlowGroup
from mqcluster.protocol.groups import LEASE_S
from mqcluster.protocol.limits import KIB, MAX_BODY_BYTES

DISTANT = Link(mbit_per_s=20, round_trip_ms=80)
LARGEST_BODY = Random(0).randbytes(MAX_BODY_BYTES)
LARGEST_BATCH = [LARGEST_BODY] * 3 + [LARGEST_BODY[:-KIB]]
_PATIENCE_S = 90


@asynccontextmanager
async def connected(group):
    with group, trio.fail_after(_PATIENCE_S):
        async with mqcluster.connect(group.servers) as client:
            await client.admin.create_topic("t", queues=1)
            yield client
    shutil.rmtree(group.root)


@asynccontextmanager
async def no_election(client):
    before = await settled(client)
    yield before
    assert (await settled(client)).term == before.term


async def test_the_largest_batch_is_sent_and_consumed_once_when_every_link_is_slow(tmp_path):
    async with (
        connected(SlowGroup(tmp_path / "group", DISTANT, DISTANT)) as client,
        no_election(client),
        client.subscribe("t", group="g", start="earliest") as subscription,
    ):
        await client.send_batch("t", LARGEST_BATCH)
        for body in LARGEST_BATCH:
            message = await anext(subscription)
            assert (message.body == body, message.attempt) == (True, 1)
            message.ack()


async def test_a_large_entry_of_the_leaders_own_costs_no_election(tmp_path):
    """A release is not shipped ahead, so heartbeats wait behind it."""
    async with connected(SlowGroup(tmp_path / "group", DISTANT)) as client, no_election(client):
        await client.send("t", LARGEST_BODY, delay=0.1)
        async with client.subscribe("t", start="earliest") as subscription:
            assert (await anext(subscription)).body == LARGEST_BODY


@pytest.mark.parametrize("wiped", [False, True], ids=["catches up", "takes a snapshot"])
async def test_the_largest_body_is_sent_while_a_follower(wiped, tmp_path):
    group = SlowGroup(tmp_path / "group", DISTANT, shared_uplink=True)
    async with connected(group) as client, no_election(client) as status:
        follower = min(set(group.addresses) - {status.leader})
        await trio.to_thread.run_sync(group.kill, follower)
        await client.send("t", LARGEST_BODY)
        if wiped:
            shutil.rmtree(group.data_dir(follower))
        group.start(follower)
        await client.send("t", LARGEST_BODY)
        assert (await client.admin.topic("t")).messages == 2


async def test_a_longer_election_timeout_lets_very_distant_brokers_form_a_group(tmp_path):
    group = SlowGroup(tmp_path / "group", Link(round_trip_ms=600), UNLIMITED, options=["--election-timeout=2s"])
    async with connected(group) as client, no_election(client):
        await client.send("t", b"far")


async def test_a_member_keeps_its_queue_while_a_batch_takes_longer_than_its_lease_to_arrive(tmp_path):
    group = SlowGroup(tmp_path / "group", UNLIMITED, size=1)
    async with connected(group) as client, mqcluster.connect(group.servers) as observer:
        await client.send_batch("t", LARGEST_BATCH)
        group.client_link = Link(mbit_per_s=12)
        async with client.subscribe("t", group="g", start="earliest") as subscription:
            await trio.sleep(LEASE_S + 2)
            assert (await observer.admin.group("g")).feeds[0].members
            assert (await anext(subscription)).body == LARGEST_BODY
