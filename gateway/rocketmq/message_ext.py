"""Messages as RocketMQ's consumers read them (`MessageExt` records), and the ids that they know them by."""

import struct
from collections.abc import Iterable, Mapping
from itertools import count, repeat
from typing import Any
from zlib import crc32

from mqcluster.client.message import HIDDEN, REQUEST_PROPERTY, Message, ReceivedBatch, position_of
from mqcluster.gateway.rocketmq.left_out import LEFT_OUT
from mqcluster.gateway.rocketmq.properties import POSITION, Stamp, join_properties
from mqcluster.protocol.ids import prefixes_of
from mqcluster.protocol.limits import MAX_FILTER_BYTES
from mqcluster.protocol.rocketmq_groups import (
    DEAD_LETTER_PREFIX,
    NATIVE_MARK,
    RETRY_PREFIX,
    SHARD_KEY,
    StampFields,
    native_unique_key,
    read_stamp,
)

# A client names a message that it sends back only by its position (RocketMQ's commit log offset). A retry or a dead
# letter has the same position as its original, so it is given one of these bits and its queue offset instead.
IN_RETRIES = 1 << 62
IN_DEAD_LETTERS = 1 << 61

_MAGIC = 0xDAA320A7
# Size, magic, the body's checksum, queue, flag, offset, position, system flags, when and where it was born, when and
# where it was stored, earlier attempts, its half message's position, the body's size.
_HEAD = struct.Struct(">IIIiiqq4xq8sq8sI8xI")
_MAX_PROPERTIES_BYTES = 2**15 - 1
# Clients act on these. For one, they drop a message that lacks the tag that they asked for.
_ESSENTIAL = (b"TAGS\x01", b"UNIQ_KEY\x01", b"RETRY_TOPIC\x01", b"PGROUP\x01", f"{POSITION}\x01".encode())


def stamp_of(message: Message, host: str) -> Stamp:
    """Return its stamp, or make one up for a message from a native producer."""
    return Stamp(*read_stamp(message.all_properties) or _native_stamp(message.batch, position_of(message), host))


def _native_stamp(batch: ReceivedBatch, position: int, host: str) -> StampFields:
    return native_unique_key(batch.group_id, position), batch.stored_ms, 0, bytes.fromhex(host * 2), ""


def native_id(group_id: str, unique_id: str) -> str | None:
    """Return the id of a native producer's message, from the unique id that `stamp_of` made up for it."""
    starts = tuple(prefix.upper() + NATIVE_MARK for prefix in prefixes_of(group_id))
    return unique_id[:8] + unique_id[16:] if len(unique_id) == 32 and unique_id.startswith(starts) else None


def position_label(broker_group: str, position: int | str) -> str:
    """Return the value of the property `POSITION`. Another broker group may have a message at the same position."""
    return f"{broker_group} {position}"


def pack_record(message: Message, offset: int, host: str, extra_properties: str = "") -> bytes:
    attributes = (message.tag, message.keys, message.shard_key, message.all_properties)
    row = (message.body, *attributes, position_of(message), (0, message.attempt), offset)
    return _pack(message.batch, [row], host, "", extra_properties)[0]


def pack_records(batch: ReceivedBatch, host: str, cluster: str) -> list[bytes]:
    tags, keys, shard_keys, properties, _, _, origins = (column or repeat(None) for column in batch.columns)
    positions = batch.columns.ids or count(batch.first_id)
    rows = zip(batch.bodies(), tags, keys, shard_keys, properties, positions, origins, batch.positions, strict=False)
    return _pack(batch, rows, host, cluster, "")


def _pack(
    batch: ReceivedBatch, rows: Iterable[tuple[Any, ...]], host: str, cluster: str, extra_properties: str
) -> list[bytes]:
    """All that consumers get passes through this loop, so it makes few calls."""
    records = []
    topic = batch.topic
    queue = batch.queue
    stored_ms = batch.stored_ms
    mark = 0
    if topic.startswith(RETRY_PREFIX):
        mark = IN_RETRIES
    elif topic.startswith(DEAD_LETTER_PREFIX):
        mark = IN_DEAD_LETTERS
    packed_topic = b"%c%b" % (len(topic), topic.encode())
    fixed_bytes = _HEAD.size + len(packed_topic) + 2
    before_position = f"{POSITION}\x01{position_label(batch.group_name, '')}"
    for body, tag, keys, shard_key, stored, position, origin, offset in rows:
        known_by = mark | max(offset, 0) if mark else position
        stamp = read_stamp(stored) if stored else None
        unique_id, born_ms, flag, hosts, system = stamp or _native_stamp(batch, position, host)
        # Of two properties with one name, a client keeps the later.
        if stored and len(stored) > (0 if stamp is None else 1):  # it has properties besides the stamp
            system = _with_own(stored, system, batch.group_name, cluster)
            if "" in stored.values():
                LEFT_OUT.note(batch, position, [name for name, value in stored.items() if not value], "an empty value")
        text = f"{system}{extra_properties}UNIQ_KEY\x01{unique_id}\x02{before_position}{known_by}\x02"
        if tag or keys or shard_key:
            labels = {"TAGS": tag, "KEYS": keys and " ".join(keys), SHARD_KEY: shard_key}
            text += join_properties({name: value for name, value in labels.items() if value})
        if len(properties := text.encode()) > _MAX_PROPERTIES_BYTES:
            properties, left_out = _fitted(properties)
            LEFT_OUT.note(batch, position, left_out, f"over {_MAX_PROPERTIES_BYTES:,} bytes of attributes")
        head = _HEAD.pack(
            fixed_bytes + len(body) + len(properties),
            _MAGIC,
            crc32(body) & 0x7FFFFFFF,
            queue,
            flag,
            offset,
            known_by,
            born_ms,
            hosts,
            stored_ms,
            hosts[8:],
            (origin[1] - 1) % 2**31 if origin else 0,  # an origin's second field is the attempt
            len(body),
        )
        records.append(b"".join((head, body, packed_topic, len(properties).to_bytes(2), properties)))
    return records


def _with_own(stored: Mapping[str, str], system: str, broker_group: str, cluster: str) -> str:
    own = join_properties({name: value for name, value in stored.items() if name not in HIDDEN})
    if REQUEST_PROPERTY not in stored:
        return own + system
    # A responder copies this to its reply, which any gateway can then pass on.
    reply_to = f"{'rocketmq' if system else 'native'} {broker_group} {stored[REQUEST_PROPERTY]}"
    defaults = join_properties({"CORRELATION_ID": "0", "TTL": "0"})
    return own + defaults + system + join_properties({"REPLY_TO_CLIENT": reply_to, "CLUSTER": cluster})


def _is_essential(item: bytes) -> bool:
    """Tell whether clients act on a property. They cannot on a tag that is too long for any filter."""
    return item.startswith(_ESSENTIAL) and len(item.partition(b"\x01")[2]) <= MAX_FILTER_BYTES


def _fitted(packed: bytes) -> tuple[bytes, list[str]]:
    """Leave out the longest properties, since the length of all has 15 bits. The essential ones go last.

    Return the rest, and the names of those that were left out.
    """
    items = packed.split(b"\x02")
    excess_bytes = len(packed) - _MAX_PROPERTIES_BYTES
    dropped = set()
    for place in sorted(range(len(items)), key=lambda place: (_is_essential(items[place]), -len(items[place]))):
        if excess_bytes <= 0:
            break
        excess_bytes -= len(items[place]) + 1
        dropped.add(place)
    rest = b"\x02".join(item for place, item in enumerate(items) if place not in dropped)
    return rest, [items[place].partition(b"\x01")[0].decode() for place in sorted(dropped)]
