"""What a new leader does about the leases that the last one gave."""

import itertools

import pytest
import trio
from support import find_leader, take, until

import mqcluster
from mqcluster.client.consumer.member import Member
from mqcluster.protocol.util.tasks import background
from tests.cluster.groups.members import bare_member, feed, fill, numbers, owed, shorten_leases


@pytest.fixture
async def client(group):
    async with mqcluster.connect(group.addresses) as client:
        yield client


async def move_the_lead(group, client):
    """Return the new leader."""
    leader = await find_leader(client)
    successor = next(address for address in group.addresses if address != leader)
    await client.admin.transfer(successor)
    return group.brokers[successor]


def roster_entry(broker, member_id):
    groups = broker._broker.service.machine.consumer_groups
    return groups.roster.find(groups.subscriptions.find("g", "t", "").id, member_id)


@pytest.mark.parametrize("ordered", [False, True])
async def test_a_member_keeps_its_messages_through_a_failover(group, client, monkeypatch, ordered):
    shorten_leases(monkeypatch, 3600)
    await client.admin.create_topic("t", 1)
    for number, key in enumerate("aba"):
        await client.send("t", str(number), shard_key=key)
    async with client.subscribe("t", group="g", ordered=ordered) as holder:
        (held,) = await take(holder, 1)
        await move_the_lead(group, client)
        assert await owed(client, ordered=ordered) == ([1] if ordered else [1, 2])
        held.ack()
        await holder.commit()
    assert await owed(client) == [1, 2]


async def test_until_a_member_is_heard_only_new_messages_are_handed_out(group, client, monkeypatch):
    shorten_leases(monkeypatch, 3600)
    await fill(client, 2)
    async with bare_member(group.brokers[await find_leader(client)]) as before:
        held = (await before.poll(1)).leased
        successor = await move_the_lead(group, client)
    async with client.subscribe("t", group="g") as other:
        await client.send("t", "2")
        assert numbers(await take(other, 1)) == [2]
        await until(lambda: roster_entry(successor, "bare").absent_since_ms)
        async with bare_member(successor, session=before.session, claimed=held) as returned:
            assert returned.held == held
            assert roster_entry(successor, "bare").absent_since_ms is None
            assert numbers(await take(other, 1)) == [1]
            assert await other.receive(wait=0.05) == []


async def test_what_a_member_held_in_an_earlier_session_cannot_be_claimed(group, client):
    await fill(client, 1)
    leader = group.brokers[await find_leader(client)]
    async with bare_member(leader) as dropped:
        held = (await dropped.poll(1)).leased
    await until(lambda: roster_entry(leader, "bare") is None)
    async with bare_member(leader):
        successor = await move_the_lead(group, client)
    async with bare_member(successor, session=dropped.session, claimed=held) as returned:
        assert returned.held == ()


async def test_a_run_of_failovers_does_not_renew_a_dead_members_lease(group, client, monkeypatch):
    async def keep_moving_the_lead():
        for address in itertools.cycle(group.addresses):
            await client.admin.transfer(address)
            await trio.sleep(0.4)

    shorten_leases(monkeypatch, 2.0)
    monkeypatch.setattr("mqcluster.cluster.leader.sharing.liveness._RECONNECT_S", 0.1)
    await fill(client, 2)
    async with bare_member(group.brokers[await find_leader(client)]) as dead:
        await dead.poll(2)
        await move_the_lead(group, client)
    async with client.subscribe("t", group="g") as heir, background() as nursery:
        nursery.start_soon(keep_moving_the_lead)
        assert sorted(numbers(await take(heir, 2))) == [0, 1]


async def test_a_member_that_is_silent_through_a_failover_keeps_its_long_job(group, client, monkeypatch):
    shorten_leases(monkeypatch, 0.9)
    await fill(client, 2)
    leader = group.brokers[await find_leader(client)]
    async with mqcluster.connect(group.addresses) as paused, paused.subscribe("t", group="g") as subscription:
        (held,) = await take(subscription, 1)
        await until(lambda: roster_entry(leader, subscription.member_id).held)
        with monkeypatch.context() as patch:
            silent = subscription._membership.current
            heartbeat = Member.heartbeat
            patch.setattr(Member, "heartbeat", lambda member, state: member is silent or heartbeat(member, state))
            await until(lambda: silent._heartbeat_call is None)
            await move_the_lead(group, client)
            assert await owed(client) == [1]
        silent.heartbeat(silent.join_info.state)
        held.ack()
        await subscription.commit()
    assert (await feed(client)).lag == 1
