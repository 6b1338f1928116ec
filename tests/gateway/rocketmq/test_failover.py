"""Routes, and what outlasts a change of leader."""

import pytest
import trio
from support import find_leader, lone_broker, read_all, read_bodies, until

import mqcluster
from mqcluster.cluster.handlers import rocketmq_members
from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from mqcluster.protocol.net.address import free_addresses
from mqcluster.protocol.requests.rocketmq import SendBack
from tests.gateway.rocketmq.remoting import address_of, pull_fields, records, remote_at

WAITING = pull_fields("g", "t", sysFlag=6, suspendTimeoutMillis=20_000)


async def roles(group):
    """Return the leader, and then the followers."""
    leader = await find_leader(next(iter(group.brokers.values())).client)
    return sorted(group.brokers.values(), key=lambda broker: broker.address != leader)


async def ids_at(remote):
    main, standby = (await remote.call(RequestCode.GET_ROUTEINFO_BY_TOPIC, {"topic": "t"})).json()["brokerDatas"]
    return main["brokerAddrs"], standby["brokerAddrs"]["0"]


async def test_a_follower_serves_through_the_leaders_death(group, monkeypatch):
    monkeypatch.setattr(rocketmq_members, "_REJOIN_S", 0.3)
    leader, follower, other = await roles(group)
    async with remote_at(address_of(follower)) as remote, remote_at(address_of(other)) as second:
        ids, standby = await ids_at(remote)
        assert ids.pop("0") == address_of(leader)
        assert standby in set(ids.values()) == {address_of(follower), address_of(other)}
        await remote.join("a", "g", "t")
        await second.join("b", "g", "t")
        assert await remote.lock("a", "g", "t")
        pulled = await remote.start(RequestCode.PULL_MESSAGE, WAITING)
        await group.stop(leader.address, abruptly=True)
        assert (await remote.send("t", b"after")).code == ResponseCode.SUCCESS
        answer = await pulled()  # it is cut short if this broker now leads
        assert [r.body for r in records(answer.body) or await remote.take("g", "t")] == [b"after"]
        assert await second.members("g") == ["a", "b"]
        assert not await second.lock("b", "g", "t")
        ids, standby = await ids_at(remote)
        assert [ids["0"], standby] == list(map(address_of, await roles(group)))


async def test_the_standbys_queues_can_be_written_and_not_read(group):
    """Go's producers look only at `queueDatas`. A consumer that read the standby's queues would get all twice."""
    leader, *_ = await roles(group)
    async with remote_at(address_of(leader)) as remote:
        route = (await remote.call(RequestCode.GET_ROUTEINFO_BY_TOPIC, {"topic": "t"})).json()
    assert route["queueDatas"] == [
        {"brokerName": "default", "perm": 6, "readQueueNums": 1, "writeQueueNums": 1},
        {"brokerName": "default~standby", "perm": 2, "readQueueNums": 0, "writeQueueNums": 1},
    ]
    assert route["orderTopicConf"] == "default:1;default~standby:1"


async def test_a_send_that_is_retried_at_the_standby_after_the_leaders_death_is_stored_once(group):
    leader, follower, _ = await roles(group)
    async with remote_at(address_of(leader)) as first, remote_at(address_of(follower)) as second:
        await first.send("t", b"payment", {"UNIQ_KEY": "AB"})
        await group.stop(leader.address, abruptly=True)
        assert (await second.send("t", b"payment", {"UNIQ_KEY": "AB"})).code == ResponseCode.SUCCESS
    assert await read_bodies(follower.client, "t") == [b"payment"]


async def test_consumers_are_sent_away_from_the_leader_and_from_a_broker_that_stops(group):
    leader, follower, other = await roles(group)
    async with remote_at(address_of(leader)) as first, remote_at(address_of(follower)) as second:
        ids, _ = await ids_at(first)
        await first.join("a", "g", "t")
        with trio.fail_after(10):
            assert ids[
                (await first.call(RequestCode.PULL_MESSAGE, WAITING)).fields["suggestWhichBrokerId"]
            ] != address_of(leader)
        pulled = await second.start(RequestCode.PULL_MESSAGE, WAITING)
        assert ids[(await second.pull("g", "t")).fields["suggestWhichBrokerId"]] == address_of(follower)
        await group.stop(follower.address)
        assert ids[(await pulled()).fields["suggestWhichBrokerId"]] == address_of(other)


async def test_a_name_server_routes_to_each_broker_group_and_takes_no_sends(tmp_path):
    (address,) = free_addresses(1)
    anonymous = {"rocketmq_anonymous": True}
    options = {"rocketmq": "127.0.0.1:0", **anonymous}
    async with (
        mqcluster.embed_name_server(listen="127.0.0.1:0", rocketmq=address, **anonymous) as namesrv,
        lone_broker(tmp_path / "east", broker_group="east", namesrv=namesrv, **options) as east,
        lone_broker(tmp_path / "west", broker_group="west", namesrv=namesrv, **options) as west,
        remote_at(address) as remote,
    ):

        async def has_both():
            return len((await remote.call(RequestCode.GET_BROKER_CLUSTER_INFO)).json()["brokerAddrTable"]) == 2

        await until(has_both)
        for broker, queues in ((east, 2), (west, 3)):
            async with remote_at(address_of(broker)) as direct:
                counts = {"topic": "t", "writeQueueNums": queues, "readQueueNums": queues}
                assert (await direct.call(RequestCode.UPDATE_AND_CREATE_TOPIC, counts)).code == ResponseCode.SUCCESS
        route = (await remote.call(RequestCode.GET_ROUTEINFO_BY_TOPIC, {"topic": "t"})).json()
        assert [(q["brokerName"], q["writeQueueNums"]) for q in route["queueDatas"]] == [("east", 2), ("west", 3)]
        assert [b["brokerAddrs"] for b in route["brokerDatas"]] == [{"0": address_of(east)}, {"0": address_of(west)}]
        assert (await remote.call(RequestCode.GET_ALL_TOPIC_LIST_FROM_NAMESERVER)).json() == {"topicList": ["t"]}
        assert (await remote.send("t", b"")).code == ResponseCode.REQUEST_CODE_NOT_SUPPORTED
        async with remote_at(address_of(west)) as direct:
            await direct.send("t", b"", e=2)
        assert [(m.broker_group, m.queue) for m in await read_all(west.client, "t")] == [("west", 2)]


@pytest.mark.parametrize(("level", "topic", "state"), [(1, "%RETRY%g", "retrying"), (-1, "%DLQ%g", "dead")])
async def test_a_send_back_whose_answer_dies_with_the_leader_is_stored_once(group, level, topic, state):
    leader, follower, _ = await roles(group)
    handlers, stored = leader._broker.leader_term().handlers, trio.Event()
    send_back = handlers[SendBack]

    async def unanswered(*arguments):
        await send_back.run(*arguments)
        stored.set()
        await trio.sleep_forever()

    async def kill_the_leader():
        await stored.wait()
        await group.stop(leader.address, abruptly=True)

    async def is_released():
        return not any(lane.waiting for lane in await follower.client.admin.schedule_status())

    handlers[SendBack] = send_back._replace(run=unanswered)
    receipt = await follower.client.send("t", b"payment")
    async with remote_at(address_of(follower)) as remote, trio.open_nursery() as nursery:
        await remote.join("a", "g", "t")
        (record,) = await remote.take("g", "t")
        nursery.start_soon(kill_the_leader)
        assert (await remote.send_back("g", record, level)).code == ResponseCode.SUCCESS
        await until(is_released)
        assert await read_bodies(follower.client, topic) == [b"payment"]
        assert [progress.state for progress in (await follower.client.admin.show_message(receipt.id)).groups] == [state]
        await remote.send_back("g", record, level)  # nor does the new leader store the consumer's own repeat
        await until(is_released)
        assert await read_bodies(follower.client, topic) == [b"payment"]
