"""When a group changes from one kind of member to the other, the retries that it leaves behind stay in sight."""

import sys

import pytest
import trio
from support import read_bodies, take, until

from mqcluster.gateway.rocketmq.codes import RequestCode
from tests.gateway.rocketmq.remoting import address_of, remote_at

PLACE = {"consumerGroup": "g", "topic": "t", "queueId": 0}


@pytest.fixture(autouse=True)
def frequent_checks(monkeypatch):
    monkeypatch.setattr("mqcluster.cluster.leader.stranded_retries._PERIOD_S", 0.02)


async def shown(broker):
    """Return what `group show` says on stderr."""
    command = [sys.executable, "-m", "mqcluster", "group", "show", "g", "--servers", broker.address]
    return (await trio.run_process(command, capture_stdout=True, capture_stderr=True)).stderr.decode()


async def until_no_members(client):
    async def are_gone():
        return not any(subscription.members for subscription in (await client.admin.group("g")).feeds)

    await until(are_gone)


async def test_native_retries_stay_in_the_lag_under_rocketmq_consumers(broker, client, remote, caplog):
    await client.admin.update_group("g", retry_delays=[3600])
    await client.send("t", b"")
    async with client.subscribe("t", group="g") as member:
        (await take(member, 1))[0].retry()
        await member.commit()
        assert "Warning" not in await shown(broker)
    await until_no_members(client)
    await remote.join("a", "g", "t")
    await remote.call(RequestCode.UPDATE_CONSUMER_OFFSET, {**PLACE, "commitOffset": 1})
    assert (await client.admin.group("g")).lag == 1
    assert "only mqcluster's own consumers can get the retries of 't' (1)" in await shown(broker)
    await until(lambda: caplog.text.count("only mqcluster's own consumers can get the retries of 't' (1)") == 1)


async def test_rocketmq_retries_stay_in_the_lag_under_native_members(broker, client, caplog):
    await client.send("t", b"")
    async with remote_at(address_of(broker)) as remote:
        await remote.join("a", "g", "t")
        await remote.send_back("g", (await remote.take("g", "t"))[0], 1)
        await remote.call(RequestCode.UPDATE_CONSUMER_OFFSET, {**PLACE, "commitOffset": 1})
        await remote.take("g", "%RETRY%g")
        assert "Warning" not in await shown(broker)
    await until_no_members(client)
    async with client.subscribe("t", group="g"):
        assert (await client.admin.group("g")).lag == 1
        assert "no member reads the retries in '%RETRY%g' (1)" in await shown(broker)
        await until(lambda: caplog.text.count("no member reads the retries in '%RETRY%g' (1)") == 1)
        assert await read_bodies(client, "%RETRY%g", group="g") == [b""]
