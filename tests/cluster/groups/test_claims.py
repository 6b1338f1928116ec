"""A member and its leader agree on what it holds, whatever its program does meanwhile."""

from unittest.mock import Mock

import pytest
import trio
from support import find_leader, take, until

import mqcluster
from mqcluster.client.consumer.member import Member
from mqcluster.cluster.handlers.acks import AckHandlers
from mqcluster.cluster.leader.sharing.liveness import Liveness
from mqcluster.cluster.state.roster import RosterEntry
from mqcluster.protocol.groups import MEMBER_LEASE_S
from mqcluster.protocol.util.clock import current_clock
from tests.cluster.groups.members import bare_member, fill, numbers, owed, shorten_leases
from tests.cluster.groups.test_new_leaders import move_the_lead


@pytest.fixture
async def client(group, monkeypatch):
    shorten_leases(monkeypatch, 3600)
    async with mqcluster.connect(group.addresses) as client:
        yield client


async def test_a_message_that_is_released_just_after_it_was_claimed_comes_free(group, client, monkeypatch):
    await fill(client, 1)
    claim = Member._claim

    def claim_and_release(member):
        claimed = claim(member)
        held.release()
        return claimed

    async with client.subscribe("t", group="g") as holder:
        (held,) = await take(holder, 1)
        monkeypatch.setattr(Member, "_claim", claim_and_release)
        await move_the_lead(group, client)
        async with client.subscribe("t", group="g") as other:
            assert numbers(await other.receive(wait=10)) == [0]


async def test_what_was_filtered_out_of_a_held_batch_is_not_acknowledged_late(group, client):
    await client.admin.create_topic("t", 1)
    async with client.producer() as producer:
        for number, tag in enumerate("aba"):
            await producer.put("t", str(number), tag=tag)
    async with client.subscribe("t", group="g", tags="a") as holder:
        held = await holder.receive()
        assert numbers(held) == [0, 2] and held[0].batch is held[1].batch
        await move_the_lead(group, client)
        assert await owed(client, tags="a") == []
        for message in held:
            message.ack()
        await holder.commit()


async def test_an_acknowledgement_whose_reply_was_lost_with_the_leader_is_still_in_time(group, client):
    await fill(client, 1)
    async with bare_member(group.brokers[await find_leader(client)]) as before:
        held = (await before.poll(1)).leased
        await before.settle(acks=held)
        successor = await move_the_lead(group, client)
    async with bare_member(successor, "other") as other:
        await other.poll(1)
        async with bare_member(successor, session=before.session, claimed=held) as returned:
            assert await returned.settle(acks=held) == ((), False)


async def test_a_failure_that_is_settled_but_unanswered_does_not_cost_the_rest_of_its_batch(client, monkeypatch):
    await fill(client, 2)
    commit = AckHandlers._commit
    synced = trio.Event()

    async def sync_first(handlers, request):
        if request.failures:
            share, member = handlers._shares.find(request.subscription_id, request.member_id)
            share.put_out_of_sync(member)
            await until(lambda: member.is_in_sync)
            synced.set()
        return await commit(handlers, request)

    monkeypatch.setattr(AckHandlers, "_commit", sync_first)
    async with client.subscribe("t", group="g") as holder:
        failing, _running = await holder.receive()
        failing.retry(delay=3600)
        await holder.commit()
        await holder.commit()  # and whatever that led to
        assert synced.is_set()
        assert await owed(client) == []


def test_an_absent_member_is_awaited_for_as_long_as_a_deposed_leader_may_renew_its_lease():
    quorum_timeout_s = 10
    time = Mock(seconds_until=lambda time_ms: 0)  # the last leader has only just missed it
    liveness = Liveness(time, Mock(), Mock(), Mock(), Mock(), Mock(), quorum_timeout_s)
    member = liveness.expected_member("m", RosterEntry(1, "client", 0, absent_since_ms=1))
    assert member.heard_until > current_clock().monotonic() + quorum_timeout_s + MEMBER_LEASE_S
