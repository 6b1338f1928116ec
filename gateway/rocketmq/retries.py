"""Messages that a consumer sends back, to be retried or to become dead letters."""

from collections.abc import Mapping
from contextlib import suppress

from mqcluster.client.message import Message, position_of
from mqcluster.gateway.rocketmq.channel import ClientChannel
from mqcluster.gateway.rocketmq.frames import Request, to_number
from mqcluster.gateway.rocketmq.message_ext import IN_DEAD_LETTERS, IN_RETRIES, position_label, stamp_of
from mqcluster.gateway.rocketmq.native_client import NativeClient
from mqcluster.gateway.rocketmq.properties import POSITION, join_properties, to_attributes
from mqcluster.gateway.rocketmq.pulls import GroupQueue, read_page
from mqcluster.gateway.rocketmq.queries import message_at
from mqcluster.gateway.rocketmq.repeats import send_back_token
from mqcluster.gateway.rocketmq.send_request import SendRequest
from mqcluster.protocol.batch import Attributes, pack_payload, to_columns
from mqcluster.protocol.delays import MAX_LEVELS
from mqcluster.protocol.errors import NotFound, Refused
from mqcluster.protocol.groups import EVERYTHING, FilterSpec
from mqcluster.protocol.limits import MAX_QUEUES
from mqcluster.protocol.requests.rocketmq import FailedMessage, FindOffset, SendBack
from mqcluster.protocol.rocketmq_groups import RETRY_PREFIX, ROCKETMQ_PROPERTY, retry_topic, split_properties
from mqcluster.scheduler.state.format_constants import DEFAULT_MAX_RETRIES

# Unless the consumer chooses, the first retry waits for this delay level, and each later one for the next.
_FIRST_LEVEL = 3
_DEAD = 0  # the level that makes a dead letter


async def send_back(channel: ClientChannel, native: NativeClient, request: Request) -> None:
    group = request.text("group")
    level = request.number("delayLevel")
    if (message := await _find(native, request, group)) is None:
        return channel.respond(request)  # after an error, the client would send it to the retry topic by itself
    stamp = stamp_of(message, channel.host)
    system = split_properties(stamp.system)
    if message.topic != retry_topic(group):
        system |= {"RETRY_TOPIC": message.topic, "ORIGIN_QUEUE": str(message.queue)}
    system.setdefault("ORIGIN_MESSAGE_ID", stamp.unique_id)
    properties = {**message.all_properties, ROCKETMQ_PROPERTY: str(stamp._replace(system=join_properties(system)))}
    attributes = (message.tag, tuple(message.keys) or None, message.shard_key, properties)
    if level < 0:
        level = _DEAD
    elif level == 0:
        level = _FIRST_LEVEL + message.attempt - 1
    failed = FailedMessage(position_of(message), _origin_queue(system), message.offset, message.attempt)
    limit = request.number("maxReconsumeTimes", -1)
    token = send_back_token(position_label(native.group.name, request.natural("offset")), message.body)
    await _store(native, group, _origin_topic(system, group), failed, message.body, attributes, level, limit, token)
    return channel.respond(request)


async def send_as_message(message: SendRequest, channel: ClientChannel, native: NativeClient, request: Request) -> None:
    """Take a send to a retry topic. Orderly consumers give up a message so, and others if a send-back fails."""
    attributes, system = to_attributes(message.properties, message.born_ms, message.flag, channel.hosts)
    attempt = min(max(to_number("reconsumeTimes", message.field("reconsumeTimes", "0")), 0), 2**31)
    limit = to_number("maxReconsumeTimes", message.field("maxReconsumeTimes", str(DEFAULT_MAX_RETRIES)))
    level = _DEAD if attempt >= limit >= 0 else max(to_number("DELAY", system.get("DELAY", "1")), 1)
    group = message.topic.removeprefix(RETRY_PREFIX)
    failed = FailedMessage(id=0, queue=_origin_queue(system), offset=0, attempt=attempt)  # the original is not known
    # The send-back that it stands in for may have been stored after all. Both then have the same token.
    position = split_properties(message.properties).get(POSITION)
    token = native.new_token() if position is None else send_back_token(position, message.body)
    await _store(native, group, _origin_topic(system, group), failed, message.body, attributes, level, limit, token)
    channel.respond(request, {"msgId": channel.host + "0" * 16, "queueId": 0, "queueOffset": 0})


async def _find(native: NativeClient, request: Request, group: str) -> Message | None:
    """Return None if the message has gone with its topic."""
    position = request.natural("offset")
    topic = request.fields.get("originTopic", "")
    if position & (IN_RETRIES | IN_DEAD_LETTERS):
        place = GroupQueue(group, retry_topic(group) if position & IN_RETRIES else topic, 0)
        return await _read(native, place, position & ~(IN_RETRIES | IN_DEAD_LETTERS))
    topic_was_deleted = False
    with suppress(Refused):  # a client may not name the topic, or not in full
        found = await native.call(FindOffset(topic, position))
        topic_was_deleted = found.topic_was_deleted
        if found.place is not None:
            queue, offset = found.place
            return await _read(native, GroupQueue(group, topic, queue), offset)
    try:
        return await message_at(native, position)
    except NotFound:
        if topic_was_deleted:
            return None
        raise


async def _read(native: NativeClient, place: GroupQueue, offset: int) -> Message | None:
    page = await read_page(native, place, offset, FilterSpec(*EVERYTHING), 1)
    if not page.start <= offset < page.end:
        raise NotFound(f"topic {place.topic!r} has no message at offset {offset}.")
    message = next(page.batches[0].messages()) if page.batches else None
    return message if message is not None and message.position == offset else None


def _origin_topic(system: Mapping[str, str], group: str) -> str:
    return system.get("RETRY_TOPIC", retry_topic(group))


def _origin_queue(system: Mapping[str, str]) -> int:
    return to_number("queue", system.get("ORIGIN_QUEUE", "0")) % MAX_QUEUES


async def _store(
    native: NativeClient,
    group: str,
    topic: str,
    failed: FailedMessage,
    body: bytes,
    attributes: Attributes,
    level: int,
    limit: int,
    token: str,
) -> None:
    columns_bytes, payload = pack_payload([body], to_columns([attributes]))
    max_retries = DEFAULT_MAX_RETRIES if limit < 0 else limit
    request = SendBack(group, topic, failed, columns_bytes, min(level, MAX_LEVELS), max_retries, token)
    await native.call(request, payload)
