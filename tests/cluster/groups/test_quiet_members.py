"""Members that have nothing to do, and so say little."""

import pytest
import trio
from support import PATIENCE_S, fast_forward, until

import mqcluster
from tests.cluster.groups.members import shorten_leases


@pytest.fixture
def hurried(monkeypatch):
    monkeypatch.setattr("mqcluster.client.consumer.member._IDLE_HEARTBEAT_AFTER_S", 0)
    monkeypatch.setattr("mqcluster.client.routing.cluster.IDLE_PING_PERIOD_S", 0.1)
    shorten_leases(monkeypatch, 1.5)


async def test_an_idle_member_lives_by_pings_and_wakes_for_a_message(hurried, broker, client, clock):
    await client.admin.create_topic("t", 1)

    async def members():
        return (await client.admin.group("g")).feeds[0].members

    async with mqcluster.connect(broker.address) as other, other.subscribe("t", group="g") as messages:
        member = messages._membership.current
        await until(lambda: member._heartbeat_is_idle)
        asked = member._heartbeat_call
        await fast_forward(clock, 2.5)
        assert member._heartbeat_call is asked
        assert await members() == (messages.member_id,)
        await client.send("t", b"wake")
        with trio.fail_after(PATIENCE_S):
            (await anext(messages)).ack()
        await messages.commit()

        member.heartbeat(member.join_info.state)
        await until(lambda: member._heartbeat_is_idle)
        session = member._session
        other._cluster.member_count = 0  # its pings stop, as if it were paused
        await until(lambda: member._session > session)
