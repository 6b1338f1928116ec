"""Whatever a client sends, it is answered or cut off, and the broker goes on."""

import json
import random
import time

import trio
from support import read_bodies, until

from mqcluster.cluster.server import session
from mqcluster.gateway.rocketmq import native_client, send_request, server
from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from mqcluster.gateway.rocketmq.handlers import broker_handlers
from mqcluster.gateway.rocketmq.pulls import Pulls
from mqcluster.protocol.errors import InvalidRequest
from tests.gateway.rocketmq.remoting import (
    address_of,
    heartbeat_body,
    json_frame,
    packed,
    pull_fields,
    remote_at,
    send_fields,
)

HANDLED = sorted(broker_handlers(Pulls("")))
ODD = [
    "",
    "-1",
    "0",
    "1",
    "1024",
    "70000",
    str(2**62),
    str(2**63 - 1),
    str(-(2**63)),
    str(2**64),
    "é\ud800",
    "%RETRY%g",
]
USUAL = {
    **send_fields("t", j=0, l=16),
    **pull_fields("g", "t", commitOffset=1, suspendTimeoutMillis=1, maxMsgBytes=1, expressionType="TAG"),
    **dict.fromkeys(("timestamp", "offset", "delayLevel", "maxNum", "commitLogOffset", "beginTimestamp"), 1),
    **dict.fromkeys(("writeQueueNums", "readQueueNums", "maxReconsumeTimes", "tranStateTableOffset"), 1),
    "group": "g",
    "key": "k",
    "commitOrRollback": 8,
    "originTopic": "t",
}
DOCUMENT = {
    **heartbeat_body("a", "g", "t"),
    "consumerGroup": "g",
    "clientId": "a",
    "producerDataSet": [{"groupName": "shop"}],
    "mqSet": [{"topic": "t", "brokerName": "default", "queueId": 0}],
    "subscriptionData": {"expressionType": "SQL92", "subString": "a > 1"},
}
SYSTEM = ["DELAY", "TIMER_DELAY_SEC", "TIMER_DELIVER_MS", "PGROUP", "RETRY_TOPIC", "ORIGIN_QUEUE", "TTL", "KEYS"]


def variants(value):
    """Yield copies of a JSON value with one part replaced."""
    yield from (None, -1, 2**63, 70_000, "", "\ud800", "x" * 300, [], [0], {})
    if isinstance(value, dict):
        yield from ({**value, name: odd} for name, part in value.items() for odd in variants(part))
    elif isinstance(value, list):
        yield from ([odd, *value[1:]] for odd in variants(value[0]))


async def check_unharmed(client, remote):
    assert (await remote.send("after", b"after")).code == ResponseCode.SUCCESS
    assert await read_bodies(client, "after") == [b"after"]


async def test_any_other_request_is_told_that_it_is_not_supported(client, remote):
    others = [code for code in (*range(-1, 520), 200_050, 2**70) if code not in HANDLED]
    answers = [await remote.start(code) for code in others]
    assert {(await answer()).code for answer in answers} == {ResponseCode.REQUEST_CODE_NOT_SUPPORTED}
    await check_unharmed(client, remote)


async def test_odd_fields_get_an_answer(client, remote):
    rng = random.Random(1)
    await client.send("t", b"", keys=["k"])
    usual = {**USUAL, "offset": (await remote.take("g", "t"))[0].position}
    for code in HANDLED:
        answers = [await remote.start(code)]
        for _ in range(80):
            odd = {name: rng.choice(ODD) for name in rng.sample(sorted(usual), 4)}
            answers.append(await remote.start(code, usual | odd))
        for answer in answers:
            assert "deadline" not in (await answer()).remark, code
    await check_unharmed(client, remote)


async def test_odd_properties_get_an_answer_and_can_be_sent_back(client, remote):
    for topic, more in (("t", {}), ("%RETRY%g", {}), ("t", {"CORRELATION_ID": "c", "REPLY_TO_CLIENT": "me"})):
        cases = [send_fields(topic, j=odd, i=packed({**more, name: odd})) for name in SYSTEM for odd in ODD]
        for answer in [await remote.start(RequestCode.SEND_MESSAGE_V2, fields) for fields in cases]:
            assert "deadline" not in (await answer()).remark
    for topic in ("t", "%RETRY%g", "%DLQ%g"):
        for record in await remote.take("g", topic):
            assert "deadline" not in (await remote.send_back("g", record, 0, 2**63 - 1)).remark
    await client.admin.redrive("g")
    await check_unharmed(client, remote)


async def test_odd_documents_get_an_answer(client, remote):
    bodies = [b"", b"\xff", b"[" * 100_000, bytes(600_000), *(json.dumps(odd).encode() for odd in variants(DOCUMENT))]
    for code in (RequestCode.HEART_BEAT, RequestCode.LOCK_BATCH_MQ, RequestCode.CHECK_CLIENT_CONFIG):
        for answer in [await remote.start(code, body=body) for body in bodies]:
            assert "deadline" not in (await answer()).remark
    await check_unharmed(client, remote)


async def test_garbage_and_silence_end_only_their_own_connections(broker, client, remote, monkeypatch):
    async with remote_at(address_of(broker)) as other:
        await other.stream.send_all(b"GET / HTTP/1.1\r\n\r\n")
        await until(other.closed.is_set)
    await check_unharmed(client, remote)
    monkeypatch.setattr(server, "SILENCE_S", 0.0)
    await until(remote.closed.is_set)


async def test_a_one_way_heartbeat_ends_with_its_connection(broker, client, remote):
    async with remote_at(address_of(broker)) as other:
        await other.start(RequestCode.HEART_BEAT, body=heartbeat_body("gone", "g", "t"), flag=2)
    await check_unharmed(client, remote)
    await remote.join("a", "g", "t")

    async def is_alone():
        return await remote.members("g") == ["a"]

    await until(is_alone)


async def test_a_one_way_send_waits_for_no_reply(client, remote):
    asking = {"CORRELATION_ID": "c", "REPLY_TO_CLIENT": "me", "TTL": 3_600_000}
    await remote.start(RequestCode.SEND_MESSAGE_V2, send_fields("t", asking), flag=2)
    (record,) = await remote.take("g", "t")
    assert record.properties["REPLY_TO_CLIENT"] == "me"  # a request's would name the gateway's inbox


async def test_long_polls_leave_room_for_the_same_users_other_requests(client, remote, monkeypatch):
    monkeypatch.setattr(session, "MAX_OPEN_REQUESTS", 16)
    monkeypatch.setattr(native_client, "MAX_OPEN_PULLS", 8)
    fields = pull_fields("g", "t", sysFlag=6, suspendTimeoutMillis=20_000)
    pulls = [await remote.start(RequestCode.PULL_MESSAGE, fields) for _ in range(32)]
    for _ in range(5):
        assert (await remote.call(RequestCode.GET_MAX_OFFSET, fields)).code == ResponseCode.SUCCESS
    await client.send("t", b"")
    assert {(await pull()).code for pull in pulls} <= {ResponseCode.SUCCESS, ResponseCode.PULL_NOT_FOUND}


async def test_raft_gets_to_run_between_bodies_that_are_slow_to_expand(remote, monkeypatch):
    turns, seen = 0, []

    def expand_slowly(*arguments):
        seen.append(turns)
        time.sleep(0.1)
        raise InvalidRequest("too large")

    monkeypatch.setattr(send_request, "expand", expand_slowly)
    fields = {name: str(value) for name, value in send_fields("t", f=1).items()}
    await remote.stream.send_all(json_frame(RequestCode.SEND_MESSAGE_V2, 1, fields, flag=2) * 10)
    while len(seen) < 10:
        turns += 1
        await trio.lowlevel.checkpoint()
    assert len(set(seen)) > 2
