"""An SQL filter sees the properties that RocketMQ's consumers find on a message."""

import pytest
from support import read_bodies, until

from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from tests.gateway.rocketmq.remoting import heartbeat_body, records


async def passing(remote, condition):
    answer = await remote.pull("g", "t", expressionType="SQL92", subscription=condition)
    assert answer.code in (ResponseCode.SUCCESS, ResponseCode.PULL_RETRY_IMMEDIATELY), answer.remark
    return [record.body for record in records(answer.body)]


async def test_every_property_that_a_consumer_sees_can_be_filtered_on(client, remote):
    labels = {"TAGS": "paid", "KEYS": "o-1 c-7", "__SHARDINGKEY": "o-1", "UNIQ_KEY": "AB", "own": "x"}
    await remote.send("t", b"theirs", {**labels, "MSG_TYPE": "order", "TTL": 5})
    await remote.send("t", b"bare", {"UNIQ_KEY": "CD"})
    await client.send_batch("t", [b"first", b"second"])
    await client.send("t", b"ours", keys=["o-2", "c-7"], shard_key="o-2")
    await client.send("t", b"ours, delayed", delay_level=1)
    await remote.send("t", b"theirs, delayed", {"UNIQ_KEY": "EF", "DELAY": 1})

    async def all_have_come():
        found = await remote.take("g", "t")
        return len(found) == 7 and found

    found = await until(all_have_come)
    for name, value in {pair for record in found for pair in record.properties.items()}:
        equal = [record.body for record in found if record.properties.get(name) == value]
        assert await passing(remote, f"{name} = '{value}'") == equal, name
        assert await read_bodies(client, "t", where=f"{name} = '{value}'") == equal, name
        without = [record.body for record in found if name not in record.properties]
        assert await passing(remote, f"{name} IS NULL") == without, name


async def test_a_native_property_with_such_a_name_comes_first(client):
    await client.send("t", b"own", keys=["key"], properties={"KEYS": "own", "UNIQ_KEY": "own", "DELAY": "own"})
    assert await read_bodies(client, "t", where="KEYS = 'own' AND UNIQ_KEY = 'own' AND DELAY = 'own'") == [b"own"]


async def test_a_whole_number_may_end_in_l_as_in_java(client, remote):
    for number in (9, 10, 11):
        await remote.send("t", b"%d" % number, {"n": number})
    assert await passing(remote, "n > 10L") == [b"11"]
    assert await passing(remote, "n BETWEEN -1l AND 10L AND n <> 9L") == [b"10"]
    for wrong in ("n > 1.5L", "n > 10LL"):
        assert "filter" in (await remote.pull("g", "t", expressionType="SQL92", subscription=wrong)).remark


async def test_only_capitals_mean_the_tag(client, remote):
    await remote.send("t", b"tag", {"TAGS": "x"})
    await remote.send("t", b"property", {"tags": "x", "Tags": "tags"})
    assert await passing(remote, "TAGS = 'x'") == [b"tag"]
    assert await passing(remote, "tags = 'x' AND Tags = 'tags'") == [b"property"]


@pytest.mark.parametrize("name", ["CLUSTER", "REAL_TOPIC", "WAIT"])
async def test_a_filter_on_what_only_rocketmq_keeps_is_refused(client, remote, name):
    subscription = {"topic": "t", "expressionType": "SQL92", "subString": f"{name} IS NOT NULL"}
    refusal = await remote.call(RequestCode.CHECK_CLIENT_CONFIG, body={"subscriptionData": subscription})
    assert refusal.code == ResponseCode.SUBSCRIPTION_PARSE_FAILED
    assert name in refusal.remark
    heartbeat = heartbeat_body("a", "sound", "t")
    heartbeat["consumerDataSet"].insert(0, {"groupName": "g", "subscriptionDataSet": [subscription]})
    assert name in (await remote.call(RequestCode.HEART_BEAT, body=heartbeat)).remark
    assert (await remote.members("g"), await remote.members("sound")) == ([], ["a"])
