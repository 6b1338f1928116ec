"""A message in the protocol's form, and in mqcluster's."""

import hashlib
import ipaddress
from typing import Any

from mqcluster.client.message import HIDDEN, Message
from mqcluster.gateway.rocketmq.message_ext import stamp_of
from mqcluster.gateway.rocketmq.properties import Stamp
from mqcluster.gateway.rocketmq_grpc.codes import MessageType, NotImplementedHere
from mqcluster.gateway.rocketmq_grpc.shapes import Shape, from_ms, name_of, shapes, to_ms
from mqcluster.protocol.errors import InvalidRequest, LimitExceeded
from mqcluster.protocol.limits import MAX_ATTRIBUTE_BYTES
from mqcluster.protocol.rocketmq_groups import ROCKETMQ_PROPERTY
from mqcluster.protocol.util.times import from_epoch_ms

_IDENTITY = 1  # the encoding of a body that is not compressed
# Clients disagree on whether a CRC32 is written with leading zeros, and take a mismatch for corruption.
_MD5 = 2
_NO_HOST = "0" * 16
_LAST_TIME_MS = 2**47  # in the year 6429, which `datetime` can hold
_MAX_ID_CHARS = 128


def send_arguments(message: Shape, hosts: bytes) -> dict[str, Any]:
    """Return the arguments with which the client's `send` or `transaction` stores this message."""
    system = message.system_properties
    if system.message_type > max(MessageType) or system.body_encoding > _IDENTITY:
        raise NotImplementedHere("lite topics, priorities and compressed bodies are not supported.")
    if not (system.message_id.isprintable() and 0 < len(system.message_id) <= _MAX_ID_CHARS):
        raise InvalidRequest(f"a message needs an id of 1 to {_MAX_ID_CHARS} printable characters.")
    if len(message.user_properties) + len(system.keys) > MAX_ATTRIBUTE_BYTES:
        raise LimitExceeded(f"a message's tag, keys and properties are limited to {MAX_ATTRIBUTE_BYTES:,} bytes.")
    properties = {pair.key: pair.value for pair in message.user_properties}
    if hidden := HIDDEN.intersection(properties):
        raise InvalidRequest(f"the property {min(hidden)!r} is mqcluster's own. Choose another name.")
    properties[ROCKETMQ_PROPERTY] = str(Stamp(system.message_id, _time_ms(system.born_timestamp), 0, hosts, ""))
    is_delayed = system.HasField("delivery_timestamp")
    return {
        "topic": name_of(message.topic),
        "body": message.body,
        "tag": system.tag or None,
        "keys": list(system.keys) or None,
        "shard_key": system.message_group or None,
        "properties": properties,
        "deliver_at": from_epoch_ms(_time_ms(system.delivery_timestamp)) if is_delayed else None,
    }


def _time_ms(timestamp: Shape) -> int:
    return min(max(to_ms(timestamp), 0), _LAST_TIME_MS)


def to_shape(message: Message, topic: Shape, receipt_handle: str = "") -> Shape:
    """`topic` is the message's topic as the client names it."""
    stamp = stamp_of(message, _NO_HOST)
    due_at = message.due_at if message.attempt == 1 else None
    message_type = MessageType.FIFO if message.shard_key else MessageType.DELAY if due_at else MessageType.NORMAL
    checksum = hashlib.md5(message.body, usedforsecurity=False).hexdigest().upper()
    system = shapes.SystemProperties(
        tag=message.tag,
        keys=message.keys,
        message_id=stamp.unique_id,
        body_digest=shapes.Digest(type=_MD5, checksum=checksum),
        body_encoding=_IDENTITY,
        message_type=message_type,
        born_timestamp=from_ms(min(stamp.born_ms, _LAST_TIME_MS)),
        born_host=str(ipaddress.IPv4Address(stamp.hosts[:4])),
        store_timestamp=from_ms(message.batch.stored_ms),
        delivery_timestamp=due_at and from_ms(round(due_at.timestamp() * 1000)),
        receipt_handle=receipt_handle,
        queue_id=message.queue,
        queue_offset=message.offset,
        delivery_attempt=min(message.attempt, 2**31 - 1),
        message_group=message.shard_key,
    )
    properties = [shapes.Pair(key=key, value=value) for key, value in message.properties.items()]
    return shapes.Message(topic=topic, user_properties=properties, system_properties=system, body=message.body)
