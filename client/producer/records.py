"""Checking what a program gives to a send."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, TypedDict

from mqcluster.client.message import REQUEST_PROPERTY
from mqcluster.client.producer.batches import MESSAGE_COST_BYTES, REQUEST_BYTES, Rule
from mqcluster.client.producer.delay_rules import make_rule
from mqcluster.client.routing.queue_choice import Place
from mqcluster.protocol import delays
from mqcluster.protocol.batch import MAPPINGS, NO_ATTRIBUTES, Attributes, make_attributes
from mqcluster.protocol.errors import InvalidRequest, LimitExceeded
from mqcluster.protocol.groups import SQL, TAGS, FilterSpec
from mqcluster.protocol.limits import (
    MAX_BATCH_BYTES,
    MAX_BATCH_MESSAGES,
    MAX_BODY_BYTES,
    MAX_FILTER_BYTES,
    MIB,
    check_body_size,
    check_key,
    check_name,
    encode_text,
    text_size,
)
from mqcluster.protocol.transactions import MAX_HALF_BATCH_MESSAGES
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.times import Duration

Body = bytes | bytearray | memoryview | str


class SendOptions(TypedDict, total=False):
    """What every way of sending takes, besides `tag`, `keys` and `shard_key`."""

    properties: Mapping[str, str] | None
    queue: int | None  # counted over the topic's broker groups in order of name, unless one is given
    broker_group: str | None
    dedup_key: str | None
    delay: Duration | None
    delay_level: int | None
    deliver_at: datetime | None


class Outgoing(NamedTuple):
    """A message of a batch, with attributes of its own. Each one that is given replaces the batch's."""

    body: Body
    tag: str | None = None
    keys: Sequence[str] | None = None
    properties: Mapping[str, str] | None = None


class QueueChoice(NamedTuple):
    """What decides a message's queue. The first that is given counts."""

    place: Place
    shard_key: str | None
    dedup_key: str | None


class WholeBatch(NamedTuple):
    """Messages that are stored together or not at all."""

    bodies: list[bytes]
    attributes: list[Attributes]  # empty if no message has any
    size_bytes: int


def to_body(body: Any) -> bytes:
    if isinstance(body, str):
        data = encode_text("the body", body)
    elif isinstance(body, bytes | bytearray | memoryview):
        data = bytes(body)
    else:
        raise InvalidRequest(f"a body must be bytes or str, not {type(body).__name__}. Encode it first, as JSON say.")
    check_body_size(len(data))
    return data


def read_options(
    *,
    properties: Any = None,
    queue: Any = None,
    broker_group: Any = None,
    dedup_key: Any = None,
    delay: Any = None,
    delay_level: Any = None,
    deliver_at: Any = None,
) -> tuple[Any, Place, str | None, Rule]:
    """Check a send's options. Return its properties, its choice of queue, its deduplication key and its delay rule."""
    if dedup_key is not None and not check_key("a deduplication key", dedup_key):
        raise InvalidRequest("dedup_key is empty, which would make all such sends one. Give a key, or None.")
    if properties is not None and isinstance(properties, MAPPINGS) and REQUEST_PROPERTY in properties:
        raise InvalidRequest(f"the property {REQUEST_PROPERTY!r} is mqcluster's own. Choose another name.")
    rule = make_rule(delay, delay_level, deliver_at)
    if deliver_at is not None and rule is not None:
        delays.check_delay("deliver_at", rule[1] - current_clock().wall_ms())
    place = None if queue is None and broker_group is None else (broker_group, queue)
    return properties, place, dedup_key, rule


# A checked message: its body, attributes, size, the caller's choice of queue, deduplication key and delay rule.
# One is made for each send, so it is a plain tuple: a named one takes several times as long to make.
Record = tuple[bytes, Attributes, int, Place, str | None, Rule]


def make_record(body: Any, tag: Any, keys: Any, shard_key: Any, options: SendOptions) -> Record:
    if type(body) is not bytes or len(body) > MAX_BODY_BYTES:
        body = to_body(body)
    properties, place, dedup_key, rule = read_options(**options) if options else (None, None, None, None)
    if tag is not None or keys is not None or shard_key is not None or properties is not None:
        attributes, size_bytes = make_attributes(tag, keys, shard_key, properties)
    else:
        attributes = NO_ATTRIBUTES
        size_bytes = 0
    if dedup_key is not None:
        size_bytes += len(dedup_key)
    return body, attributes, len(body) + size_bytes + MESSAGE_COST_BYTES, place, dedup_key, rule


def make_whole_batch(
    messages: Iterable[Body | Outgoing], tag: Any, keys: Any, shard_key: Any, properties: Any
) -> WholeBatch:
    """Check and copy the arguments of `send_batch`."""
    if isinstance(messages, Body | Outgoing) or not isinstance(messages, Iterable):
        raise InvalidRequest("send_batch takes a list of bodies. To send one, use send.")
    shared, shared_bytes = make_attributes(tag, keys, shard_key, properties)
    if shared == NO_ATTRIBUTES:
        shared_bytes = 0
    shared_tag, shared_keys, _, shared_properties = shared
    bodies = []
    attributes = []
    size_bytes = 0
    for message in messages:
        if isinstance(message, Outgoing):
            own, own_bytes = make_attributes(
                shared_tag if message.tag is None else message.tag,
                shared_keys if message.keys is None else message.keys,
                shard_key,
                shared_properties if message.properties is None else message.properties,
            )
            message = message.body
        else:
            own = shared
            own_bytes = shared_bytes
        body = message if type(message) is bytes and len(message) <= MAX_BODY_BYTES else to_body(message)
        bodies.append(body)
        attributes.append(own)
        size_bytes += len(body) + own_bytes
        if size_bytes > MAX_BATCH_BYTES or len(bodies) > MAX_BATCH_MESSAGES:
            raise LimitExceeded(
                f"a batch is stored whole, so it is limited to {MAX_BATCH_BYTES // MIB} MiB and "
                f"{MAX_BATCH_MESSAGES:,} messages. Split it, or use client.producer()."
            )
    plain = attributes.count(NO_ATTRIBUTES) == len(attributes)
    return WholeBatch(bodies, [] if plain else attributes, size_bytes + len(bodies) * MESSAGE_COST_BYTES)


def as_half(record: Record, producer_group: str) -> Record:
    """Make a message the half message of a transaction."""
    check_name("producer group", producer_group)
    body, attributes, size_bytes, place, dedup_key, rule = record
    if dedup_key is not None:
        raise InvalidRequest("a transaction takes no dedup_key: its own id tells it from any other. Leave it out.")
    size_bytes += REQUEST_BYTES // MAX_HALF_BATCH_MESSAGES  # so no request has room for a longer batch
    return body, attributes, size_bytes, place, None, (delays.HALF, (producer_group, rule))


def as_request(record: Record, label: str, place: Place) -> Record:
    """Give a message the label that tells a responder where to send its reply, and pin it to a queue."""
    body, (tag, keys, shard_key, properties), size_bytes, _, dedup_key, rule = record
    attributes = (tag, keys, shard_key, {**(properties or {}), REQUEST_PROPERTY: label})
    return body, attributes, size_bytes + len(REQUEST_PROPERTY) + len(label), place, dedup_key, rule


def queue_choice(record: Record) -> QueueChoice:
    _, (_, _, shard_key, _), _, place, dedup_key, _ = record
    return QueueChoice(place, shard_key, dedup_key)


def read_filter(tags: Any, where: Any) -> FilterSpec:
    if tags is not None and where is not None:
        raise InvalidRequest("tags and where were given together. Give one; a condition can test TAGS too.")
    if where is not None:
        kind = SQL
        text = where
    else:
        kind = TAGS
        text = "*" if tags is None else tags
    if kind == TAGS and isinstance(text, list | tuple | set | frozenset):
        text = " || ".join(text)
    if text_size("a filter", text) > MAX_FILTER_BYTES:
        raise LimitExceeded(f"the filter is over the limit of {MAX_FILTER_BYTES:,} bytes. Shorten it.")
    return FilterSpec(kind, text)
