"""A rolling upgrade to a later release, which is today's code with a higher feature level."""

from contextlib import contextmanager
from contextvars import ContextVar

import pytest
from support import embedded_group, find_leader, read_bodies, until, until_all_follow

import mqcluster
from mqcluster.protocol import feature_levels
from mqcluster.protocol.net.address import free_addresses
from mqcluster.protocol.requests.base import Done, Request
from mqcluster.replication.raft.membership import feature_level_in_use

TODAY = feature_levels.FEATURE_LEVEL
LATER = TODAY + 1
LEVEL = ContextVar("level", default=TODAY)


class LaterRequest(Request[Done], tag=9999):
    feature_level = LATER


@pytest.fixture
async def group(tmp_path, monkeypatch):
    monkeypatch.delattr(feature_levels, "FEATURE_LEVEL")
    monkeypatch.setattr(feature_levels, "__getattr__", lambda name: LEVEL.get(), raising=False)
    async with embedded_group(tmp_path / "group") as group:
        yield group


@pytest.fixture
async def client(group):
    async with mqcluster.connect(group.addresses, compress=True) as client:
        await client.admin.create_topic("t", 1)
        await until_all_follow(client)
        yield client


@contextmanager
def running_level(level):
    """The tasks that start in the block are those of a program with this level."""
    token = LEVEL.set(level)
    try:
        yield
    finally:
        LEVEL.reset(token)


async def restart_at(group, client, address, level):
    await group.stop(address)
    with running_level(level):
        await group.start(address)
    await until_all_follow(client)


async def leaders_service(group, client):
    return group.brokers[await find_leader(client)]._broker.service


async def upgrade_all(group, client):
    for address in group.addresses:
        await restart_at(group, client, address, LATER)
    service = await leaders_service(group, client)
    await until(lambda: feature_level_in_use(service.node.store) == LATER)
    return service


async def test_a_new_feature_waits_for_the_last_broker_and_todays_go_on(group, client):
    first, second, last = group.addresses
    for address in (first, second):
        await restart_at(group, client, address, LATER)
    await client.admin.transfer(first)
    await client.send_batch("t", bodies := [b"an order " * 20] * 10)
    assert await read_bodies(client, "t") == bodies
    service = await leaders_service(group, client)
    with running_level(LATER), pytest.raises(mqcluster.Conflict, match=f"but {last} runs an older one"):
        service.feature_level.check_request(LaterRequest())
    await restart_at(group, client, last, LATER)
    await until(lambda: feature_level_in_use(service.node.store) == LATER)
    service.feature_level.check_request(LaterRequest())


async def test_an_upgrade_can_be_undone_until_the_last_broker_has_it(group, client):
    for level in (LATER, TODAY):
        for address in group.addresses[:2]:
            await restart_at(group, client, address, level)
        await client.send("t", b"x")
    assert await read_bodies(client, "t") == [b"x", b"x"]


async def test_a_broker_that_is_down_holds_back_no_level_that_is_in_use(group, client):
    await upgrade_all(group, client)
    await group.until_level()
    await group.stop(*group.addresses, abruptly=True)
    with running_level(LATER):
        await group.start(*group.addresses[1:])
    await client.send("t", b"x")
    (await leaders_service(group, client)).feature_level.check_request(LaterRequest())


async def test_after_the_upgrade_older_brokers_are_kept_out(group, client, tmp_path, caplog, monkeypatch):
    await upgrade_all(group, client)
    await group.until_level()
    address = min(set(group.addresses) - {await find_leader(client)})
    await group.stop(address)
    with pytest.raises(mqcluster.BrokerFailed, match=f"uses feature level {LATER}, and this version .* {TODAY}"):
        async with mqcluster.embed(group.data_dir(address), listen=address, peers=group.addresses):
            await until(lambda: False)
    # One that was stopped before it stored the level can open its data, but gets no link.
    monkeypatch.setattr("mqcluster.cluster.broker.check_can_open", lambda level, data_dir: None)
    await group.start(address)
    await until(lambda: f"cannot reach {address}: it runs a version" in caplog.text)
    await client.send("t", b"x")
    (status,) = await client.admin.status()
    assert [member.address for member in status.members if member.role == "unreachable"] == [address]

    (listen,) = free_addresses(1)
    with pytest.raises(mqcluster.BrokerFailed, match="version of mqcluster lacks"):
        async with mqcluster.embed(tmp_path / "joiner", listen=listen, peers=group.addresses):
            await until(lambda: False)
