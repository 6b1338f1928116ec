"""A bug in the gateway ends as little as it can, and never the broker."""

import pytest
from support import failing, read_bodies, until

from mqcluster.cluster.handlers.send_checks import SendCheck
from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from mqcluster.gateway.rocketmq.native_client import NativeClient
from mqcluster.gateway.rocketmq.server import Gateway
from mqcluster.protocol.util.supervisor import Part
from tests.gateway.rocketmq.remoting import address_of, remote_at

pytestmark = pytest.mark.plants_bugs


async def test_a_bug_ends_one_request_and_a_producer_does_not_repeat_it(broker, client, remote):
    with failing(NativeClient, "call"):
        answer = await remote.call(RequestCode.GET_CONSUMER_LIST_BY_GROUP, {"consumerGroup": "g"})
    assert answer.code == ResponseCode.SYSTEM_ERROR and "failed inside the server" in answer.remark
    for place in ((Gateway, "_dispatch"), (SendCheck, "step")):
        with failing(*place):
            answer = await remote.send("t", b"unlucky")
        assert answer.code == ResponseCode.MESSAGE_ILLEGAL and "failed inside the server" in answer.remark
    assert (await remote.send("t", b"after")).code == ResponseCode.SUCCESS
    assert await read_bodies(client, "t") == [b"after"]
    assert broker._broker.supervisor.failures[Part.ROCKETMQ] == 2


async def test_a_bug_outside_any_request_starts_the_gateway_again(broker, monkeypatch):
    monkeypatch.setattr("mqcluster.gateway.rocketmq.server.REVIEW_INTERVAL_S", 0.01)
    with failing(Gateway, "_review", times=1):
        await until(lambda: broker._broker.supervisor.failures[Part.ROCKETMQ])
    async with remote_at(address_of(broker)) as remote:
        assert (await remote.send("t", b"")).code == ResponseCode.SUCCESS
