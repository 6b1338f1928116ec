"""Messages that a consumer sends back, to be retried or to become dead letters."""

from collections.abc import Mapping
from contextlib import suppress

from mqcluster.client.message import Message, position_of
from mqcluster.cluster.state.subscriptions import DEFAULT_MAX_RETRIES
from mqcluster.gateway.rocketmq.channel import ClientChannel
from mqcluster.gateway.rocketmq.frames import Request, to_number
from mqcluster.gateway.rocketmq.message_ext import IN_DEAD_LETTERS, IN_RETRIES, stamp_of
from mqcluster.gateway.rocketmq.native_client import NativeClient
from mqcluster.gateway.rocketmq.properties import join_properties, to_attributes
from mqcluster.gateway.rocketmq.pulls import GroupQueue, read_page
from mqcluster.gateway.rocketmq.queries import message_at
from mqcluster.gateway.rocketmq.send_request import SendRequest
from mqcluster.protocol.batch import Attributes, pack_payload, to_columns
from mqcluster.protocol.delays import MAX_LEVELS
from mqcluster.protocol.errors import NotFound, Refused
from mqcluster.protocol.groups import EVERYTHING
from mqcluster.protocol.limits import MAX_QUEUES
from mqcluster.protocol.requests import Op
from mqcluster.protocol.rocketmq_groups import RETRY_PREFIX, ROCKETMQ_PROPERTY, retry_topic, split_properties

# Unless the consumer chooses, the first retry waits for this delay level, and each later one for the next.
_FIRST_LEVEL = 3
_DEAD = 0


async def send_back(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    group, level = request.text("group"), request.number("delayLevel")
    if (message := await _find(native, request, group)) is None:
        return channel.respond(request)  # after an error, the client would send it to the retry topic by itself
    stamp = stamp_of(message, channel.host)
    system = split_properties(stamp.system)
    if message.topic != retry_topic(group):
        system |= {"RETRY_TOPIC": message.topic, "ORIGIN_QUEUE": str(message.queue)}
    system.setdefault("ORIGIN_MESSAGE_ID", stamp.unique_id)
    properties = {**message.all_properties, ROCKETMQ_PROPERTY: str(stamp._replace(system=join_properties(system)))}
    attributes = (message.tag, tuple(message.keys) or None, message.shard_key, properties)
    level = _DEAD if level < 0 else level or _FIRST_LEVEL + message.attempt - 1
    origin = (position_of(message), message.offset, message.attempt)
    limit = request.number("maxReconsumeTimes", -1)
    await _store(native, group, (message.body, attributes), system, origin, level, limit)
    return channel.respond(request)


async def send_as_message(message: SendRequest, channel: ClientChannel, native: NativeClient, request: Request) -> None:
    """A send to a retry topic. An orderly consumer gives a message up so, and others do when a send-back fails."""
    attributes, system = to_attributes(message.properties, message.born_ms, message.flag, channel.hosts)
    attempt = min(max(to_number("reconsumeTimes", message.fields.get("j", "0")), 0), 2**31)
    limit = to_number("maxReconsumeTimes", message.fields.get("l", str(DEFAULT_MAX_RETRIES)))
    level = _DEAD if attempt >= limit >= 0 else max(to_number("DELAY", system.get("DELAY", "1")), 1)
    group = message.topic.removeprefix(RETRY_PREFIX)
    await _store(native, group, (message.body, attributes), system, (0, 0, attempt), level, limit)
    channel.respond(request, {"msgId": channel.host + "0" * 16, "queueId": 0, "queueOffset": 0})


async def _find(native: NativeClient, request: Request, group: str) -> Message | None:
    """Return None if the message has gone with its topic."""
    position, topic = request.natural("offset"), request.fields.get("originTopic", "")
    if position & (IN_RETRIES | IN_DEAD_LETTERS):
        place = GroupQueue(group, retry_topic(group) if position & IN_RETRIES else topic, 0)
        return await _read(native, place, position & ~(IN_RETRIES | IN_DEAD_LETTERS))
    found = None
    with suppress(Refused):  # a client may not name the topic, or not in full
        if found := await native.read(Op.FIND_PLACE, topic, position):
            return await _read(native, GroupQueue(group, topic, found[0]), found[1])
    try:
        return await message_at(native, position)
    except NotFound:
        if found == ():  # a topic of that name has been deleted since
            return None
        raise


async def _read(native: NativeClient, place: GroupQueue, offset: int) -> Message | None:
    page = await read_page(native, place, offset, EVERYTHING, 1)
    if not page.start <= offset < page.end:
        raise NotFound(f"topic {place.topic!r} has no message at offset {offset}.")
    message = next(page.batches[0].messages()) if page.batches else None
    return message if message is not None and message.position == offset else None


async def _store(
    native: NativeClient,
    group: str,
    contents: tuple[bytes, Attributes],
    system: Mapping[str, str],
    origin: tuple[int, int, int],
    level: int,
    limit: int,
) -> None:
    """`origin` is the position and offset of the original, or zeros, and which attempt has failed."""
    topic, queue = system.get("RETRY_TOPIC", retry_topic(group)), to_number("queue", system.get("ORIGIN_QUEUE", "0"))
    columns_bytes, payload = pack_payload([contents[0]], to_columns([contents[1]]))
    limit = DEFAULT_MAX_RETRIES if limit < 0 else limit
    head = (group, topic, (origin[0], queue % MAX_QUEUES, *origin[1:]), columns_bytes, min(level, MAX_LEVELS), limit)
    await native.write(Op.SEND_BACK, *head, next(native.tokens), blob=payload)
