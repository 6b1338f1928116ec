"""Request-reply. A request is made into one of mqcluster's, so either kind of client can answer the other."""

from collections.abc import Awaitable, Callable, Mapping
from functools import partial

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
from mqcluster.protocol.requests.request_reply import SendReply
from mqcluster.protocol.rocketmq_groups import split_properties
from mqcluster.protocol.util.clock import current_clock

_LONGEST_WAIT_S = 3600.0
_ORIGINS = ("rocketmq ", "native ")


def is_request(system: Mapping[str, str]) -> bool:
    """Tell whether a send is a new request. One that a consumer only sends on already says where its reply goes."""
    return "CORRELATION_ID" in system and not system.get("REPLY_TO_CLIENT", _ORIGINS[0]).startswith(_ORIGINS)


async def send_and_await_reply(
    store: Callable[[Attributes], Awaitable[None]],
    attributes: Attributes,
    system: Mapping[str, str],
    channel: ClientChannel,
    native: NativeClient,
    request: Request,
) -> None:
    until = trio.current_time() + min(to_number("TTL", system.get("TTL", "3000")) / 1000, _LONGEST_WAIT_S)
    if native.mailbox is None:
        native.mailbox = ReplyMailbox(native.group, native.user.name)
    mailbox = native.mailbox
    if not mailbox.started:
        await mailbox.start(deadline())
    with mailbox.expect(until) as expected:
        tag, keys, shard_key, own = attributes
        await store((tag, keys, shard_key, {**(own or {}), REQUEST_PROPERTY: expected.label}))
        with trio.move_on_at(until):
            await expected.arrived.wait()
    if expected.error is not None:
        channel.warn(f"its request will time out, since the responder failed: {expected.error!r}")
    elif expected.arrived.is_set():
        _, correlation, *_ = expected.label.split(" ")
        properties, body = _unwrap(correlation, expected.body)
        properties |= {name: system[name] for name in ("CORRELATION_ID", "REPLY_TO_CLIENT", "TTL") if name in system}
        now_ms = current_clock().wall_ms()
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
    channel.spawn(partial(_forward_reply, message), native, request, len(message.body))


async def _forward_reply(message: SendRequest, channel: ClientChannel, native: NativeClient, request: Request) -> None:
    try:
        origin, group, mailbox_name, correlation, _ = split_properties(message.properties)["REPLY_TO_CLIENT"].split(" ")
        brokers = native.cluster.groups[group]
        correlation_id = int(correlation) % 2**63
    except (KeyError, ValueError):
        raise InvalidRequest("the reply names no request of this cluster. Make it with createReplyMessage.") from None
    body = _wrap(correlation, message.properties, message.body) if origin == "rocketmq" else message.body
    await brokers.call(SendReply(mailbox_name, correlation_id, None), deadline=deadline(), blob=body)
    channel.respond(request, {"msgId": "0", "queueId": message.queue, "queueOffset": 0})


def _wrap(correlation: str, properties: str, body: bytes) -> bytes:
    """Put a reply's properties in its body, which is all that mqcluster's replies have.

    It starts with the request's random correlation id, by which `_unwrap` tells it from a native responder's body.
    """
    packed = properties.encode()
    return b"%b %b%b%b" % (correlation.encode(), len(packed).to_bytes(4), packed, body)


def _unwrap(correlation: str, data: bytes) -> tuple[dict[str, str], bytes]:
    if not data.startswith(mark := f"{correlation} ".encode()):
        return {}, data
    start = len(mark) + 4
    end = start + int.from_bytes(data[len(mark) : start])
    return split_properties(data[start:end].decode(errors="replace")), data[end:]
