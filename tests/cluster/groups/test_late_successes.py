"""A message that succeeds late does not stay a dead letter, and every other dead letter does."""

from contextlib import suppress

import pytest
import trio
from support import PATIENCE_S, find_leader, take, until

import mqcluster
from tests.cluster.groups.members import feed, fill, numbers, owed, shorten_leases, until_feed
from tests.cluster.groups.test_new_leaders import move_the_lead


@pytest.fixture(autouse=True)
def endless_leases(monkeypatch):
    shorten_leases(monkeypatch, 3600)


def reset_connection(broker):
    """Break the connection of the group's only member, and return that member as the leader knew it."""
    (share,) = broker._broker.service.leader.coordinator.shares_of("g")
    (member,) = share.members.values()
    for connection in filter(None, (member.connection, member.watchdog)):
        connection.transport.close("the test resets it")
    return member


async def lose_to_a_member_that_rejects(subscription, leader, client):
    member = subscription._membership.current
    member.fetch = lambda ask: None  # so that it does not lease its messages again when it is back
    member.fetcher.cancel()
    lost = reset_connection(leader)
    await until(lambda: lost.is_gone)
    await client.consume("t", lambda message: message.reject(), group="g", idle=0)


async def dead(client):
    return numbers(letter.message for letter in await client.admin.dead_letters("g"))


async def die_holding_a_message(client, **options):
    with suppress(RuntimeError):
        async with client.subscribe("t", group="g", **options) as dying:
            await take(dying, 1)
            raise RuntimeError("its worker dies")


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("max_retries", [0, 1])
async def test_a_message_that_succeeds_after_it_was_blamed_is_no_dead_letter(broker, client, max_retries, ordered):
    await fill(client, 2)
    await client.admin.update_group("g", max_retries=max_retries, retry_delays=[0.001])
    async with client.subscribe("t", group="g") as subscription:
        rejected, last = await take(subscription, 2)
        rejected.reject()
        last.retry() if max_retries else last.release()
    await die_holding_a_message(client, ordered=ordered)
    attempts = []

    async def succeed_once_blamed(message):
        attempts.append(message.attempt)
        reset_connection(broker)
        await until_feed(client, lambda info: info.dead_letters == 2)

    with trio.fail_after(PATIENCE_S):
        async with mqcluster.connect(broker.address) as cut_off:
            await cut_off.consume("t", succeed_once_blamed, group="g", ordered=ordered, idle=0)
    assert attempts == [max_retries + 1]
    assert await dead(client) == [0]
    assert await owed(client) == []


async def test_only_what_succeeded_is_withdrawn_when_another_member_has_rejected_it_all(broker, client, monkeypatch):
    monkeypatch.setattr("mqcluster.client.consumer.committer.MAX_SUCCESSES_PER_REQUEST", 1)
    await fill(client, 4)
    async with mqcluster.connect(broker.address) as cut_off, cut_off.subscribe("t", group="g") as slow:
        first, failing, third, _running = await take(slow, 4)
        await lose_to_a_member_that_rejects(slow, broker, client)
        assert await dead(client) == [0, 1, 2, 3]
        first.ack()
        failing.retry()
        third.ack()
        with pytest.raises(mqcluster.Conflict):
            await slow.commit()
        assert await dead(client) == [1, 3]


async def test_a_dead_letter_that_a_lease_passed_over_stays(group):
    async with mqcluster.connect(group.addresses) as client:
        await fill(client, 3)
        async with client.subscribe("t", group="g") as subscription:
            _first, rejected, _last = await take(subscription, 3)
            rejected.reject()
        await move_the_lead(group, client)  # the new leader leases the gap with its neighbours
        leader = group.brokers[await find_leader(client)]
        async with mqcluster.connect(group.addresses) as cut_off, cut_off.subscribe("t", group="g") as slow:
            held = await slow.receive()
            assert numbers(held) == [0, 2] and held[0].batch is held[1].batch
            await lose_to_a_member_that_rejects(slow, leader, client)
            assert (await feed(client)).dead_letters == 3
            for message in held:
                message.ack()
            with pytest.raises(mqcluster.Conflict):
                await slow.commit()
        assert await dead(client) == [1]
