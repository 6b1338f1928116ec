"""Batches: messages for one queue, stored and moved as one payload.

A payload is two CBOR arrays, back to back: the attribute columns (absent if there are none), then the
bodies. So a reader that needs only tags never decodes a body, and the reverse. The bodies may be
compressed.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from mqcluster.protocol.codec import Buffer, decode, encode
from mqcluster.protocol.compression import compress, expand
from mqcluster.protocol.errors import InvalidRequest, LimitExceeded
from mqcluster.protocol.limits import (
    KIB,
    MAX_ATTRIBUTE_BYTES,
    MAX_KEY_BYTES,
    check_key,
    text_size,
)

Column = Sequence[Any] | None
MAPPINGS = (dict, Mapping)  # the first is found in a tenth of the time

# One message's (tag, keys, shard key, properties).
Attributes = tuple[str | None, tuple[str, ...] | None, str | None, Mapping[str, str] | None]
NO_ATTRIBUTES: Attributes = (None, None, None, None)

# Where a retry came from: its offset in its queue, which attempt this is, and whether the last one killed a worker.
# A RocketMQ group's copy adds the id of the topic that it came from.
Origin = tuple[int, int, bool] | tuple[int, int, bool, int]

# The most that CBOR adds around one string. Counted for each key and property, so empty ones are not free.
ITEM_BYTES = 3
ATTRIBUTE_FIELDS = len(NO_ATTRIBUTES)


class Columns(NamedTuple):
    """Each column has a value for every message, or is None when no message has one."""

    tags: Column = None
    keys: Column = None
    shard_keys: Column = None
    properties: Column = None
    dues: Column = None  # from a producer, each message's delay or time; from a release, its due time
    ids: Column = None  # only from a release: the position at which each message was first stored
    origins: Column = None  # only in a retry or a dead letter: each message's `Origin`


NO_COLUMNS = Columns()


class Outcome(NamedTuple):
    """What became of a batch that was sent."""

    first_id: int
    messages: int
    queue: int
    offset: int | None  # None while it is delayed
    received_ms: int | None  # of a delayed batch
    first_due_ms: int | None
    duplicate: bool  # its deduplication key was known, and this is the outcome of the first send


class Payload(NamedTuple):
    """A packed batch, and how many of its bytes are the columns."""

    columns_bytes: int
    data: bytes


def to_keys(keys: Any) -> tuple[Any, ...]:
    """Copy a message's keys into a tuple. They are read only once, since they may come from an iterator."""
    if isinstance(keys, bytes) or not isinstance(keys, Iterable):
        raise InvalidRequest(f"keys must be a list of str, not {type(keys).__name__}.")
    return (keys,) if isinstance(keys, str) else tuple(keys)


def make_attributes(tag: Any, keys: Any, shard_key: Any, properties: Any) -> tuple[Attributes, int]:
    """Check and copy one message's attributes. Return them with a bound on their encoded size.

    It runs for each message, so ASCII text is measured in line, and only other text costs a call.
    """
    size_bytes = items = 0
    if tag is not None:
        size_bytes = len(tag) if type(tag) is str and tag.isascii() else text_size("a tag", tag)
    if keys is not None:
        keys = (tuple(keys) if type(keys) is list or type(keys) is tuple else to_keys(keys)) or None
        for key in keys or ():
            size_bytes += (len(key) if type(key) is str and key.isascii() else text_size("a key", key)) or 1
            items += 1
    if properties is not None:
        if not isinstance(properties, MAPPINGS):
            raise InvalidRequest(f"properties must be a dict of str to str, not {type(properties).__name__}.")
        properties = dict(properties) or None
        for name, value in (properties or {}).items():
            if type(name) is type(value) is str and name.isascii() and value.isascii():
                size_bytes += len(name) + len(value)
            else:
                size_bytes += text_size("a property's name", name) + text_size("a property's value", value)
            items += 2
    if size_bytes > MAX_ATTRIBUTE_BYTES:
        raise LimitExceeded(
            f"the tag, keys and properties have {size_bytes:,} bytes together, over the limit of "
            f"{MAX_ATTRIBUTE_BYTES // KIB} KiB. Move large values into the body."
        )
    if shard_key is not None:
        plain = type(shard_key) is str and shard_key.isascii() and len(shard_key) <= MAX_KEY_BYTES
        size_bytes += len(shard_key) if plain else check_key("a shard key", shard_key)
    return (tag, keys, shard_key, properties), size_bytes + (items + 4) * ITEM_BYTES


def to_columns(attributes: Sequence[Attributes], dues: Column = None, ids: Column = None) -> Columns:
    """Turn each message's attributes into a column for each attribute."""
    return columns_of_values(list(chain.from_iterable(attributes)), dues, ids)


def columns_of_values(values: list[Any], dues: Column = None, ids: Column = None) -> Columns:
    """Do the same for attributes that follow each other in one list."""
    columns = [_unless_blank(values[field::ATTRIBUTE_FIELDS]) for field in range(ATTRIBUTE_FIELDS)]
    tags, keys, shard_keys, properties = columns
    return Columns(tags, keys, shard_keys, properties, dues, ids)


def _unless_blank(column: list[Any]) -> Column:
    """Return None for a column in which no message has a value."""
    return column if column and (column[0] is not None or column.count(None) < len(column)) else None


def to_attributes(columns: Columns, count: int) -> list[Attributes]:
    blank = (None,) * count
    wanted = (columns.tags, columns.keys, columns.shard_keys, columns.properties)
    return list(zip(*[column or blank for column in wanted], strict=True))


def pack_payload(bodies: Sequence[bytes], columns: Columns, *, compressed: bool = False) -> Payload:
    packed = b"" if columns is NO_COLUMNS or columns == NO_COLUMNS else encode(tuple(columns))
    data = encode(bodies)
    if compressed:  # a message's id is an address inside its batch, which must have a byte or more for each
        data = compress(data).ljust(len(bodies), b"\0")
    return tuple.__new__(Payload, (len(packed), packed + data))  # which skips a call in Python for each batch


def unpack_bodies(payload: Buffer, columns_bytes: int) -> tuple[bytes, ...]:
    bodies: tuple[bytes, ...] = decode(expand(payload[columns_bytes:]))
    return bodies


def unpack_columns(payload: Buffer, columns_bytes: int) -> Columns:
    return Columns(*decode(payload[:columns_bytes])) if columns_bytes else NO_COLUMNS
