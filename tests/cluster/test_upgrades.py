"""Groups and clients of mixed versions. An old one is today's code, which states no edition, as 0.1.0 does."""

from contextlib import contextmanager
from contextvars import ContextVar

import pytest
from support import embedded_group, find_leader, lone_broker, read_bodies, take, until, until_all_follow

import mqcluster
from mqcluster.cluster.upgrades import Upgrades
from mqcluster.protocol import batch, handshake
from mqcluster.protocol.address import free_addresses
from mqcluster.protocol.compression import is_compressed
from mqcluster.protocol.editions import EDITION
from mqcluster.protocol.requests import Op
from mqcluster.replication.commands import Command

IS_OLD = ContextVar("is_old", default=False)
BODIES = [b"an order " * 20] * 10


@pytest.fixture(autouse=True)
def editions(monkeypatch):
    send_last = handshake._send_last
    monkeypatch.setattr(handshake, "_send_last", lambda c, head: c.send(head) if IS_OLD.get() else send_last(c, head))


@pytest.fixture
async def group(tmp_path, monkeypatch):
    """One that has been upgraded, and has used nothing new."""
    monkeypatch.setattr(Upgrades, "note_founders", lambda *_: None)
    async with embedded_group(tmp_path / "group") as group:
        yield group


@contextmanager
def old():
    """The tasks that start in the block are those of an old program."""
    token = IS_OLD.set(True)
    try:
        yield
    finally:
        IS_OLD.reset(token)


@pytest.fixture
async def client(group):
    async with mqcluster.connect(group.addresses, compress=True) as client:
        await client.admin.create_topic("t", 1)
        await until_all_follow(client)
        yield client


async def downgrade_a_follower(group, client, is_missed=lambda address: True):
    address = min(set(group.addresses) - {await find_leader(client)})
    await group.stop(address)
    await until(lambda: is_missed(address))
    with old():
        await group.start(address)
    return address


async def until_reached(group, address, edition):
    member = group.brokers[address]._broker._introduce().member_id
    others = [broker._broker.service.node.links for at, broker in group.brokers.items() if at != address]
    await until(lambda: all(links.editions.get(member) == edition for links in others))


async def commit_as_puller(client):
    (group,) = client._cluster.groups.values()
    await group.call(Op.SET_OFFSETS, "g", "t", [(0, 0)], False, deadline=group.now() + 30, writes=True)


async def read_the_retry_topic(client):
    await client.admin.create_topic("%RETRY%own", 1)
    await client.admin.update_group("own", topic="%RETRY%own", tags="*")


async def test_new_features_wait_for_the_last_broker(group, client):
    await read_the_retry_topic(client)
    address = await downgrade_a_follower(group, client)
    await until_reached(group, address, edition=0)
    await client.send("t", b"too short to compress")
    features = [
        lambda: client.send_batch("t", BODIES),
        lambda: commit_as_puller(client),
        lambda: client.admin.redrive("own"),
    ]
    for use in features:
        with pytest.raises(mqcluster.Conflict, match=f"{address} runs an older one"):
            await use()
    await group.stop(address)
    await group.start(address)
    await until_reached(group, address, EDITION)
    for use in features:
        await use()
    assert (await read_bodies(client, "t"))[1:] == BODIES


async def test_an_old_leaders_deletion_of_a_group_leaves_a_topic_that_is_named_like_its_retries(group, client):
    await read_the_retry_topic(client)
    await client.send("%RETRY%own", b"kept")
    await group.brokers[await find_leader(client)]._broker.service.node.execute((Command.DELETE_GROUP, "own"))
    assert (await client.admin.topic("%RETRY%own")).messages == 1


async def test_an_old_leader_is_sent_nothing_that_it_would_hang_up_on(tmp_path):
    with old():
        async with lone_broker(tmp_path / "broker") as broker:
            IS_OLD.set(False)
            async with mqcluster.connect(broker.address, compress=True) as client:
                await client.send("t", b"plain", keys=["k"])
                for use in (client.send_batch("t", BODIES), client.admin.find_messages("t", "k")):
                    with pytest.raises(mqcluster.Conflict, match=f"than the leader, {broker.address}, runs. Upgrade"):
                        await use
                await client.send("t", b"plain")
                assert await read_bodies(client, "t") == [b"plain"] * 2


@pytest.mark.parametrize("used", [False, True])
async def test_a_broker_that_is_down_holds_back_only_the_first_use(group, client, used):
    if used:
        await client.send_batch("t", BODIES)
    await group.stop(*group.addresses, abruptly=True)
    await group.start(*group.addresses[1:])
    if used:
        await client.send_batch("t", BODIES)
    else:
        with pytest.raises(mqcluster.Conflict, match=f"{group.addresses[0]} has not been reached"):
            await client.send_batch("t", BODIES)
    assert await read_bodies(client, "t") == BODIES * 2 * used


async def test_a_new_group_has_every_feature_though_a_broker_is_down_and_the_others_have_restarted(tmp_path):
    async with embedded_group(tmp_path / "new") as group, mqcluster.connect(group.addresses, compress=True) as client:
        await client.admin.create_topic("t", 1)
        await group.stop(*group.addresses)
        await group.start(*group.addresses[:2])
        await client.send_batch("t", BODIES)
        assert await read_bodies(client, "t") == BODIES


async def test_after_the_first_use_old_brokers_are_kept_out(group, client, tmp_path, caplog):
    await client.send_batch("t", BODIES)
    await group.until_level()
    address = await downgrade_a_follower(group, client, lambda at: caplog.text.count(f"cannot reach {at}") >= 2)
    await until(lambda: f"cannot reach {address}: it runs a version" in caplog.text)
    await client.send_batch("t", BODIES)
    (status,) = await client.admin.status()
    assert [member.address for member in status.members if member.role == "unreachable"] == [address]

    (listen,) = free_addresses(1)
    with old(), pytest.raises(mqcluster.BrokerFailed, match="version of mqcluster lacks"):
        async with mqcluster.embed(tmp_path / "joiner", listen=listen, peers=group.addresses):
            await until(lambda: False)


@pytest.mark.parametrize("options", [{}, {"group": "g"}])
async def test_an_old_consumer_gets_compressed_batches_expanded(tmp_path, monkeypatch, options):
    expand = batch.expand
    monkeypatch.setattr(batch, "expand", lambda data: data if IS_OLD.get() else expand(data))
    async with lone_broker(tmp_path / "broker") as broker, mqcluster.connect(broker.address, compress=True) as client:
        assert is_compressed(batch.pack_payload(BODIES, batch.NO_COLUMNS, compressed=True).data)
        receipts = await client.send_batch("t", BODIES)
        with old():
            async with mqcluster.connect(broker.address) as reader, reader.subscribe("t", **options) as subscription:
                got = [(message.id, message.body) for message in await take(subscription, len(BODIES))]
    assert got == [(receipt.id, body) for receipt, body in zip(receipts, BODIES, strict=True)]
