"""Request-reply. A request is made into one of mqcluster's, so either kind of client can answer the other."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from time import time

import trio

from mqcluster.client.message import REQUEST_PROPERTY
from mqcluster.client.producer.request_reply import ReplyMailbox
from mqcluster.gateway.rocketmq.channel import ClientChannel
from mqcluster.gateway.rocketmq.codes import RequestCode
from mqcluster.gateway.rocketmq.frames import Request, to_number
from mqcluster.gateway.rocketmq.native_client import NativeClient, deadline
from mqcluster.gateway.rocketmq.properties import join_properties
from mqcluster.gateway.rocketmq.send_request import SendRequest, read_send
from mqcluster.protocol.batch import Attributes
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.requests import Op
from mqcluster.protocol.rocketmq_groups import split_properties

_LONGEST_WAIT_S = 3600.0
_ORIGINS = ("rocketmq ", "native ")


def is_request(system: Mapping[str, str]) -> bool:
    """One that a consumer has received and sends on already says where its reply goes."""
    return "CORRELATION_ID" in system and not system.get("REPLY_TO_CLIENT", _ORIGINS[0]).startswith(_ORIGINS)


async def ask(
    store: Callable[[Attributes], Awaitable[None]],
    attributes: Attributes,
    system: Mapping[str, str],
    channel: ClientChannel,
    native: NativeClient,
    request: Request,
) -> None:
    until = trio.current_time() + min(to_number("TTL", system.get("TTL", "3000")) / 1000, _LONGEST_WAIT_S)
    inbox = native.inbox = native.inbox or ReplyMailbox(native.group, native.user.name)
    if not inbox.started:
        await inbox.start(deadline())
    with inbox.expect(until) as expected:
        await store((*attributes[:3], {**(attributes[3] or {}), REQUEST_PROPERTY: expected.label}))
        with trio.move_on_at(until):
            await expected.arrived.wait()
    if expected.error is not None:
        channel.warn(f"its request will time out, since the responder failed: {expected.error!r}")
    elif expected.arrived.is_set():
        properties, body = _unwrap(expected.label.split(" ")[1], expected.body)
        properties |= {name: system[name] for name in ("CORRELATION_ID", "REPLY_TO_CLIENT", "TTL") if name in system}
        now_ms = int(time() * 1000)
        fields = {"producerGroup": "mqcluster", "topic": "REPLY_TOPIC", "defaultTopic": "TBW102"}
        fields |= dict.fromkeys(("defaultTopicQueueNums", "queueId", "sysFlag", "flag", "reconsumeTimes"), "0")
        fields |= dict.fromkeys(("bornTimestamp", "storeTimestamp"), str(now_ms))
        fields |= dict.fromkeys(("bornHost", "storeHost"), channel.reached_at)
        channel.send_oneway(
            RequestCode.PUSH_REPLY_MESSAGE_TO_CLIENT,
            fields | {"properties": join_properties(properties | {"MSG_TYPE": "reply"})},
            body,
        )


async def reply(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    message = read_send(request, native.group.max_body_bytes)
    channel.spawn(partial(_pass_on, message), native, request, len(message.body))


async def _pass_on(message: SendRequest, channel: ClientChannel, native: NativeClient, request: Request) -> None:
    try:
        origin, group, mailbox, correlation, _ = split_properties(message.properties)["REPLY_TO_CLIENT"].split(" ")
        brokers, correlation_id = native.cluster.groups[group], int(correlation) % 2**63
    except (KeyError, ValueError):
        raise InvalidRequest("the reply names no request of this cluster. Make it with createReplyMessage.") from None
    body = _wrap(correlation, message.properties, message.body) if origin == "rocketmq" else message.body
    await brokers.call_in_full(Op.REPLY, mailbox, correlation_id, None, deadline=deadline(), blob=body)
    channel.respond(request, {"msgId": "0", "queueId": message.queue, "queueOffset": 0})


def _wrap(correlation: str, properties: str, body: bytes) -> bytes:
    """mqcluster's replies have only a body. The request's random number tells one with properties from a native one."""
    packed = properties.encode()
    return b"%b %b%b%b" % (correlation.encode(), len(packed).to_bytes(4), packed, body)


def _unwrap(correlation: str, data: bytes) -> tuple[dict[str, str], bytes]:
    if not data.startswith(mark := f"{correlation} ".encode()):
        return {}, data
    start = len(mark) + 4
    end = start + int.from_bytes(data[len(mark) : start])
    return split_properties(data[start:end].decode(errors="replace")), data[end:]
