"""Messages in the form that RocketMQ's clients read, and the ids that they know them by."""

import struct
from zlib import crc32

from mqcluster.client.message import REQUEST_PROPERTY, Message
from mqcluster.gateway.rocketmq.properties import HIDDEN, SHARD_KEY, Stamp, join_properties, read_stamp
from mqcluster.protocol.ids import format_id
from mqcluster.protocol.pulling import DEAD_LETTER_PREFIX, RETRY_PREFIX

# A client sends a message back by its position alone. A copy shares that with its original, so it gets one of
# these marks and its offset instead.
IN_RETRIES, IN_DEAD_LETTERS = 1 << 62, 1 << 61

_MAGIC = 0xDAA320A7
# Size, magic, the body's checksum, queue, flag, offset, position, system flags, when and where it was born, when and
# where it was stored, earlier attempts, its half message's position, the body's size.
_HEAD = struct.Struct(">IIIiiqq4xq8sq8sI8xI")
_MAX_PROPERTIES_BYTES = 2**15 - 1
# In place of a port, so that a client does not take the id for an address to dial.
_NATIVE_MARK = "FFFFFFFF"


def position_of(message: Message) -> int:
    batch = message.batch
    return int(batch.value(batch.columns.ids, message.slot) or batch.first_id + message.slot)


def stamp_of(message: Message, host: str) -> Stamp:
    """Return its stamp, or make one up for a message from a native producer."""
    if (stamp := read_stamp(message.all_properties)) is not None:
        return stamp
    unique_id = f"{message.id[:8]}{_NATIVE_MARK}{message.id[8:]}".upper()
    return Stamp(unique_id, message.batch.stored_ms, 0, host * 2, "")


def native_id(group_id: str, unique_id: str) -> str | None:
    """Undo `stamp_of`."""
    start = format_id(group_id, 0)[:8].upper() + _NATIVE_MARK
    return unique_id[:8] + unique_id[16:] if len(unique_id) == 32 and unique_id.startswith(start) else None


def pack_record(message: Message, offset: int, host: str, cluster: str, more: str = "") -> bytes:
    batch, body, stamp, position = message.batch, message.body, stamp_of(message, host), position_of(message)
    topic = batch.topic
    if topic[0] == "%" and topic.startswith((RETRY_PREFIX, DEAD_LETTER_PREFIX)):
        position = (IN_RETRIES if topic.startswith(RETRY_PREFIX) else IN_DEAD_LETTERS) | max(offset, 0)
    properties, hosts = _pack_properties(message, stamp, cluster, more), bytes.fromhex(stamp.hosts)
    tail = b"%c%b%b%b" % (len(topic), topic.encode(), len(properties).to_bytes(2), properties)
    head = _HEAD.pack(
        *(_HEAD.size + len(body) + len(tail), _MAGIC, crc32(body) & 0x7FFFFFFF, batch.queue, stamp.flag, offset),
        *(position, stamp.born_ms, hosts[:8], batch.stored_ms, hosts[8:], (message.attempt - 1) % 2**31, len(body)),
    )
    return head + body + tail


def _pack_properties(message: Message, stamp: Stamp, cluster: str, more: str) -> bytes:
    stored, columns, slot = message.all_properties, message.batch.columns, message.slot
    own = {name: value for name, value in stored.items() if name not in HIDDEN}
    system = {"UNIQ_KEY": stamp.unique_id}
    if columns.tags and (tag := message.tag):
        system["TAGS"] = tag
    if columns.keys and (keys := message.batch.value(columns.keys, slot)):
        system["KEYS"] = " ".join(keys)
    if columns.shard_keys and (shard_key := message.shard_key):
        system[SHARD_KEY] = shard_key
    defaults = ""
    if REQUEST_PROPERTY in stored:
        # A responder copies this to its reply, which any gateway can then pass on.
        origin = "rocketmq" if stamp.system else "native"
        system["REPLY_TO_CLIENT"] = f"{origin} {message.broker_group} {stored[REQUEST_PROPERTY]}"
        system["CLUSTER"], defaults = cluster, "CORRELATION_ID\x010\x02TTL\x010\x02"
    # Of two properties with one name, a client keeps the later.
    packed = (join_properties(own) + defaults + stamp.system + more + join_properties(system)).encode()
    if len(packed) <= _MAX_PROPERTIES_BYTES:
        return packed
    return _fitted(packed)


def _fitted(packed: bytes) -> bytes:
    """Leave out the longest properties, since the length of all has 15 bits."""
    items = packed.split(b"\x02")
    excess_bytes, dropped = len(packed) - _MAX_PROPERTIES_BYTES, set()
    for place in sorted(range(len(items)), key=lambda place: -len(items[place])):
        if excess_bytes <= 0:
            break
        excess_bytes -= len(items[place]) + 1
        dropped.add(place)
    return b"\x02".join(item for place, item in enumerate(items) if place not in dropped)
