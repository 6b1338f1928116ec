"""The limits of the port for RocketMQ's own clients."""

import json
import struct
from contextlib import AsyncExitStack

from benchmarks.bench import expect
from benchmarks.stress.case import case
from benchmarks.stress.rocketmq_caller import header_of, rocketmq_caller
from benchmarks.stress.tools import TOPIC, allow_many_files, for_each, leader_of
from mqcluster.cli.runtime.local_group import LocalGroup
from mqcluster.gateway.rocketmq.channel import MAX_OPEN_REQUESTS
from mqcluster.gateway.rocketmq.codes import RequestCode, ResponseCode
from mqcluster.gateway.rocketmq.frames import MAX_DOCUMENT_BYTES, MAX_FRAME_BYTES, MAX_HEADER_BYTES
from mqcluster.protocol.limits import MAX_BATCH_MESSAGES, MAX_BODY_BYTES
from mqcluster.protocol.net.address import free_addresses
from mqcluster.protocol.rocketmq_groups import MAX_MEMBERS, MAX_SUBSCRIPTIONS

_GROUP = "g" * 120
_SEND_FIELDS = {"a": "producers", "b": TOPIC, "e": 0, "f": 0, "g": 1, "h": 0, "i": ""}
_PULL_FIELDS = {"consumerGroup": _GROUP, "topic": TOPIC, "queueId": 0, "queueOffset": 0, "maxMsgNums": 32}
_MAY_WAIT = {"sysFlag": 6, "subscription": "*", "suspendTimeoutMillis": 20_000}
_MESSAGE = struct.Struct(">I12xI")  # in a batch: its size, and its body's
_FOUND_FOR_A_KEY = 64
_EVERYTHING = {TOPIC: "*"}


def with_gateways(bench, root, option="--rocketmq"):
    addresses = free_addresses(6)
    gateways = dict(zip(addresses[:3], addresses[3:], strict=True))
    own_options = {address: [option, gateway] for address, gateway in gateways.items()}
    group = LocalGroup(root, addresses[:3], ["--rocketmq-anonymous"], own_options)
    group.gateways = gateways
    return group


async def leaders_gateway(scene):
    await scene.client.admin.create_topic(TOPIC)
    return scene.group.gateways[await leader_of(scene)]


def expect_success(what, answer):
    expect(what, (answer.code, answer.remark if answer.code else ""), (ResponseCode.SUCCESS, ""))


async def next_answer(caller):
    """A gateway ends its waiting pulls when it notices that its broker leads. A client then pulls again."""
    while (answer := await caller.answer()).code == ResponseCode.PULL_NOT_FOUND:
        await caller.send(RequestCode.PULL_MESSAGE, _PULL_FIELDS | _MAY_WAIT)
    return answer


def heartbeat(client_id, filters):
    subscriptions = [{"topic": topic, "subString": tags} for topic, tags in filters.items()]
    consumer = {"groupName": _GROUP, "consumeType": "CONSUME_PASSIVELY", "subscriptionDataSet": subscriptions}
    return json.dumps({"clientID": client_id, "consumerDataSet": [consumer]}).encode()


def batched(body, properties):
    size_bytes = _MESSAGE.size + len(body) + 2 + len(properties)
    return _MESSAGE.pack(size_bytes, len(body)) + body + len(properties).to_bytes(2) + properties


@case("RocketMQ: a frame of 16 MiB with a 256 KiB header, and a 4 MiB batch under one key", brokers=with_gateways)
async def rocketmq_frames(scene):
    async with rocketmq_caller(await leaders_gateway(scene)) as caller:
        fields = _SEND_FIELDS | {f"x{number:05}": "" for number in range(MAX_HEADER_BYTES // 14 - 20)}
        expect_success("a send", await caller.call(RequestCode.SEND_MESSAGE_V2, fields, bytes(MAX_BODY_BYTES)))
        body = bytes(MAX_FRAME_BYTES - 4 - len(header_of(RequestCode.SEND_MESSAGE_V2, fields)))
        answer = await caller.call(RequestCode.SEND_MESSAGE_V2, fields, body)
        expect("the answer to a body over the limit", answer.code, ResponseCode.MESSAGE_ILLEGAL)
        count = scene.bench.count(MAX_BATCH_MESSAGES)
        batch = batched(b"ten bytes.", b"KEYS\x01000\x02") * count
        expect_success(
            "a batch", await caller.call(RequestCode.SEND_BATCH_MESSAGE, _SEND_FIELDS | {"m": "true"}, batch)
        )
        expect_success(
            "a pull", await caller.call(RequestCode.PULL_MESSAGE, _PULL_FIELDS | _MAY_WAIT | {"queueOffset": 1})
        )
        query = {"topic": TOPIC, "key": "000", "maxNum": 1000, "beginTimestamp": 0, "endTimestamp": 2**62}
        answer = await caller.call(RequestCode.QUERY_MESSAGE, query)
        expect("messages found for the key", answer.body.count(b"ten bytes."), _FOUND_FOR_A_KEY)
    expect("stored messages", (await scene.client.admin.topic(TOPIC)).messages, 1 + count)


@case("RocketMQ: one connection opens 4,096 pulls, of which 3,072 may wait at once", brokers=with_gateways)
async def rocketmq_pulls(scene):
    count = scene.bench.count(MAX_OPEN_REQUESTS - 1)
    async with rocketmq_caller(await leaders_gateway(scene)) as caller:
        for _ in range(count):
            await caller.send(RequestCode.PULL_MESSAGE, _PULL_FIELDS | _MAY_WAIT)
        await caller.send(RequestCode.GET_ROUTEINFO_BY_TOPIC, {"topic": TOPIC})
        expect_success("the route", await next_answer(caller))
        await scene.client.send(TOPIC, b"wake up", queue=0)
        for _ in range(count):
            expect_success("a pull", await next_answer(caller))


@case("RocketMQ: 2,048 members join a group, one with a heartbeat of 512 KiB, and all leave", brokers=with_gateways)
async def rocketmq_members(scene):
    allow_many_files()
    gateway = await leaders_gateway(scene)
    count = scene.bench.count(MAX_MEMBERS)
    async with AsyncExitStack() as stack:

        async def join(name, filters=_EVERYTHING):
            caller = await stack.enter_async_context(rocketmq_caller(gateway))
            expect_success("a heartbeat", await caller.call(RequestCode.HEART_BEAT, {}, heartbeat(name, filters)))
            return caller

        await for_each([f"member-{number}" for number in range(count - 1)], join)
        tags = "t" * (MAX_DOCUMENT_BYTES // MAX_SUBSCRIPTIONS - 160)  # the topic's name and the JSON take the rest
        last = await join("last", _EVERYTHING | {f"{number:0127}": tags for number in range(MAX_SUBSCRIPTIONS - 1)})
        answer = await last.call(RequestCode.GET_CONSUMER_LIST_BY_GROUP, {"consumerGroup": _GROUP})
        expect("members", len(json.loads(answer.body)["consumerIdList"]), count)
