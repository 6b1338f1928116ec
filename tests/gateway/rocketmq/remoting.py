"""A small client of RocketMQ's protocol. It shares no code with the gateway."""

import base64
import hmac
import json
import struct
from contextlib import asynccontextmanager
from itertools import count
from typing import NamedTuple
from unittest.mock import patch

import trio
from support import PATIENCE_S

from mqcluster.gateway.rocketmq.codes import RequestCode
from mqcluster.protocol.net.address import split_address
from mqcluster.protocol.util.tasks import background

POSITION = "mqcluster.position"


class Answer(NamedTuple):
    code: int
    remark: str
    fields: dict
    body: bytes

    def json(self):
        assert self.code == 0, self.remark
        return json.loads(self.body)


class Record(NamedTuple):
    queue: int
    offset: int
    position: int
    retries: int
    body: bytes
    properties: dict  # the message's own, without the one that names its position
    label: str = ""  # the value of that one

    @property
    def all_properties(self):
        """What a client puts on a copy."""
        return {**self.properties, POSITION: self.label}


def frame(header, body=b"", form=0):
    return struct.pack(">II", 4 + len(header) + len(body), form << 24 | len(header)) + header + body


def json_frame(code, opaque, fields, body=b"", flag=0, language="OTHER"):
    header = {"code": code, "opaque": opaque, "flag": flag, "extFields": fields, "language": language}
    return frame(json.dumps(header).encode(), body)


def binary_frame(code, opaque, fields, body=b"", language=0):
    pairs = [(name.encode(), value.encode()) for name, value in fields.items()]
    packed = b"".join(len(name).to_bytes(2) + name + len(value).to_bytes(4) + value for name, value in pairs)
    return frame(struct.pack(">HBHiiII", code, language, 1, opaque, 0, 0, len(packed)) + packed, body, 1)


def signed(fields, body, user, secret):
    fields = {**fields, "AccessKey": user}
    digest = hmac.digest(secret.encode(), "".join(v for _, v in sorted(fields.items())).encode() + body, "sha1")
    return {**fields, "Signature": base64.b64encode(digest).decode()}


def packed(properties):
    return "".join(f"{name}\x01{value}\x02" for name, value in properties.items())


def batch_of(*bodies, properties=()):
    text = packed(dict(properties)).encode()
    tail = len(text).to_bytes(2) + text
    return b"".join(struct.pack(">I12xI", 20 + len(body) + len(tail), len(body)) + body + tail for body in bodies)


def records(data):
    found = []
    while data:
        size, queue, offset, position, retries, body_bytes = struct.unpack_from(">I8xi4xqq36xi8xI", data)
        body, rest = data[88 : 88 + body_bytes], data[88 + body_bytes : size]
        text = rest[rest[0] + 3 :]
        assert int.from_bytes(rest[rest[0] + 1 : rest[0] + 3], signed=True) == len(text)
        properties = dict(item.split("\x01") for item in text.decode().split("\x02") if item)
        label = properties.pop(POSITION)
        found.append(Record(queue, offset, position, retries, body, properties, label))
        data = data[size:]
    return found


def send_fields(topic, properties=(), **more):
    return {"a": "shop", "b": topic, "e": 0, "f": 0, "g": 1, "h": 0, "i": packed(dict(properties)), **more}


def pull_fields(group, topic, offset=0, **more):
    fields = {"consumerGroup": group, "topic": topic, "queueId": 0, "queueOffset": offset, "maxMsgNums": 32}
    return {**fields, "sysFlag": 4, "subscription": "*", **more}


def send_back_fields(group, record, level, limit=16, topic="t"):
    fields = {"group": group, "offset": record.position, "delayLevel": level, "maxReconsumeTimes": limit}
    return {**fields, "originTopic": topic}


def heartbeat_body(name, group, topic, tags="*", **more):
    subscriptions = [{"topic": topic, "subString": tags}, {"topic": f"%RETRY%{group}", "subString": "*"}]
    consumer = {"groupName": group, "consumeType": "CONSUME_PASSIVELY", "subscriptionDataSet": subscriptions}
    return {"clientID": name, "consumerDataSet": [consumer | more]}


class Remote:
    def __init__(self, stream, keys):
        self.stream, self.keys = stream, keys
        self.language = "OTHER"
        self.told = []  # the server's own requests
        self.closed = trio.Event()
        self._opaques, self._waiting, self._sending = count(1), {}, trio.Lock()

    async def read(self):
        data = b""
        try:
            async for more in self.stream:
                data += more
                while len(data) >= 8 and len(data) >= (end := 4 + int.from_bytes(data[:4])):
                    body_start = 8 + int.from_bytes(data[5:8])
                    head = json.loads(data[8:body_start])
                    answer = Answer(head["code"], head.get("remark", ""), head["extFields"], data[body_start:end])
                    (self._waiting.pop(head["opaque"]) if head["flag"] & 1 else self.told.append)(answer)
                    data = data[end:]
        except trio.BrokenResourceError:
            pass
        self.closed.set()

    async def start(self, code, fields=(), body=b"", flag=0):
        """Send a request, and return a function that waits for its answer."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        fields, opaque = {name: str(value) for name, value in dict(fields).items()}, next(self._opaques)
        give, take = trio.open_memory_channel(1)
        self._waiting[opaque] = give.send_nowait
        async with self._sending:
            fields = signed(fields, body, *self.keys) if self.keys else fields
            await self.stream.send_all(json_frame(code, opaque, fields, body, flag, self.language))

        async def answer():
            with trio.fail_after(PATIENCE_S):
                return await take.receive()

        return answer

    @property
    def unanswered(self):
        return len(self._waiting)

    async def call(self, code, fields=(), body=b""):
        return await (await self.start(code, fields, body))()

    async def call_together(self, requests):
        """Write several requests at once, so that the gateway reads them at once."""
        frames = []

        async def hold_back(data):
            frames.append(data)

        with patch.object(self.stream, "send_all", hold_back):
            answers = [await self.start(*request) for request in requests]
        await self.stream.send_all(b"".join(frames))
        return [await answer() for answer in answers]

    async def send(self, topic, body, properties=(), **more):
        return await self.call(RequestCode.SEND_MESSAGE_V2, send_fields(topic, properties, **more), body)

    async def pull(self, group, topic, offset=0, **more):
        return await self.call(RequestCode.PULL_MESSAGE, pull_fields(group, topic, offset, **more))

    async def take(self, group, topic, offset=0):
        """Wait for messages."""
        answer = await self.pull(group, topic, offset, sysFlag=6, suspendTimeoutMillis=20_000)
        assert answer.code == 0, answer
        return records(answer.body)

    async def join(self, name, group, topic, tags="*", **more):
        return await self.call(RequestCode.HEART_BEAT, body=heartbeat_body(name, group, topic, tags, **more))

    async def members(self, group):
        answer = await self.call(RequestCode.GET_CONSUMER_LIST_BY_GROUP, {"consumerGroup": group})
        return answer.json()["consumerIdList"] if answer.body else []

    async def lock(self, name, group, topic, code=RequestCode.LOCK_BATCH_MQ):
        queues = [{"topic": topic, "brokerName": "default", "queueId": 0}]
        answer = await self.call(code, body={"clientId": name, "consumerGroup": group, "mqSet": queues})
        return bool(answer.json()["lockOKMQSet"])

    async def send_back(self, group, record, level, limit=16, topic="t"):
        return await self.call(RequestCode.CONSUMER_SEND_MSG_BACK, send_back_fields(group, record, level, limit, topic))


def address_of(broker):
    return broker._broker.gateway.address


@asynccontextmanager
async def remote_at(address, keys=None, tls=None):
    host, port = split_address(address)
    stream = await trio.open_tcp_stream(host, port)
    try:
        async with background() as nursery:
            remote = Remote(trio.SSLStream(stream, tls, server_hostname=host) if tls else stream, keys)
            nursery.start_soon(remote.read)
            yield remote
    finally:
        stream.socket.close()
