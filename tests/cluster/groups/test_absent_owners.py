"""Owners that a new leader has not heard from."""

import itertools

import pytest
import trio
from support import find_leader, take, until

import mqcluster
from mqcluster.cluster.leader import coordinator
from mqcluster.protocol.util.tasks import background
from tests.cluster.groups.members import bare_member, fill, numbers


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    monkeypatch.setattr(coordinator, "LEASE_S", 2.0)
    monkeypatch.setattr(coordinator, "_LEASE_CHECK_S", 0.05)
    monkeypatch.setattr(coordinator, "_RECONNECT_S", 0.1)


async def other_than_leader(group, client):
    leader = await find_leader(client)
    return next(address for address in group.addresses if address != leader)


async def test_a_run_of_failovers_does_not_renew_a_dead_owners_lease(group):
    async def keep_moving_the_lead():
        for address in itertools.cycle(group.addresses):
            await client.admin.transfer(address)
            await trio.sleep(0.4)

    async with mqcluster.connect(group.addresses) as client:
        await fill(client, 2)
        async with bare_member(group.brokers[await find_leader(client)]):
            await client.admin.transfer(await other_than_leader(group, client))
        async with client.subscribe("t", group="g") as heir, background() as nursery:
            nursery.start_soon(keep_moving_the_lead)
            assert sorted(numbers(await take(heir, 2))) == [0, 1]


async def test_an_owner_that_turns_up_late_is_not_answered_while_the_log_calls_it_absent(group, monkeypatch):
    monkeypatch.setattr(coordinator, "LEASE_S", 3600)

    def absent_since_ms():
        consuming = group.brokers[successor]._broker.service.machine.consumer_groups
        return consuming.offsets.ownership(consuming.subscriptions.find("g", "t", ""), 0).absent_since_ms

    async with mqcluster.connect(group.addresses) as client:
        await fill(client, 1)
        async with bare_member(group.brokers[await find_leader(client)]) as owner:
            await client.admin.transfer(successor := await other_than_leader(group, client))
        async with client.subscribe("t", group="g"):
            await until(absent_since_ms)
            async with bare_member(group.brokers[successor]) as returned:
                assert (returned.name, returned.grants[0].epoch) == (owner.name, owner.grants[0].epoch)
                assert absent_since_ms() is None
