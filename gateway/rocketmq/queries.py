"""Looking messages up by key and by id."""

from collections import deque
from contextlib import aclosing, suppress

from mqcluster.client.message import Message
from mqcluster.gateway.rocketmq.channel import ClientChannel
from mqcluster.gateway.rocketmq.codes import ResponseCode
from mqcluster.gateway.rocketmq.frames import Request
from mqcluster.gateway.rocketmq.message_ext import native_id, pack_record
from mqcluster.gateway.rocketmq.native_client import NativeClient
from mqcluster.protocol.errors import NotFound
from mqcluster.protocol.limits import MIB
from mqcluster.protocol.traces import STORED

_MOST_MESSAGES = 64
_ANSWER_BYTES = 8 * MIB
_LATEST_MS = 2**45


async def message_at(native: NativeClient, position: int) -> Message:
    return (await native.admin.show_message(await native.message_id(position))).message


async def view_message_by_id(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    try:
        message = await message_at(native, request.natural("offset"))
    except NotFound as error:
        channel.refuse(request, ResponseCode.QUERY_NOT_FOUND, str(error))
    else:
        channel.respond(request, body=_record(channel, message))


async def query_message(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    """A client asks under every broker name of a route, and joins the answers. So the standby finds nothing."""
    gateways = await native.directory.gateways(native.group)
    is_standby = len(gateways) > 1 and gateways[1].broker == native.server
    records = () if is_standby else await _newest(channel, native, request)
    if records:
        channel.respond(request, {"indexLastUpdateTimestamp": 0, "indexLastUpdatePhyoffset": 0}, b"".join(records))
    else:
        channel.refuse(request, ResponseCode.QUERY_NOT_FOUND, "no message has that key here.")


async def _newest(channel: ClientChannel, native: NativeClient, request: Request) -> deque[bytes]:
    topic = request.text("topic")
    key = request.text("key")
    group = native.group
    since_ms = request.number("beginTimestamp", 0)
    until_ms = request.number("endTimestamp", _LATEST_MS)
    most = min(max(request.number("maxNum"), 1), _MOST_MESSAGES)
    if request.fields.get("_UNIQUE_KEY_QUERY") == "true":
        since_ms = 0  # the client guesses this from the id
        if (message_id := native_id(group.id, key)) is not None:
            return deque([_record(channel, (await native.admin.show_message(message_id)).message)])
    records: deque[bytes] = deque()
    size_bytes = 0
    async with aclosing(
        native.admin._newest_first(group, topic, key, min(max(since_ms, 0), _LATEST_MS), most)
    ) as found:
        with suppress(NotFound):  # the topic has no queues here
            async for trace in found:
                if trace.state == STORED and trace.message.batch.stored_ms <= until_ms:
                    record = _record(channel, trace.message)
                    if (size_bytes := size_bytes + len(record)) > _ANSWER_BYTES:
                        break
                    records.appendleft(record)
                    if len(records) == most:
                        break
    return records


def _record(channel: ClientChannel, message: Message) -> bytes:
    return pack_record(message, message.offset, channel.host)
