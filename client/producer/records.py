"""Checking what a program gives to a send."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from time import time
from typing import Any, NamedTuple, TypedDict

from mqcluster.client.message import REQUEST_PROPERTY
from mqcluster.client.producer.batches import MESSAGE_COST_BYTES, Rule
from mqcluster.client.producer.delay_rules import make_rule
from mqcluster.client.routing.routes import Place
from mqcluster.protocol import delays
from mqcluster.protocol.batch import MAPPINGS, NO_ATTRIBUTES, Attributes, make_attributes
from mqcluster.protocol.errors import InvalidRequest, LimitExceeded
from mqcluster.protocol.groups import SQL, TAGS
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
    if dedup_key is not None and not check_key("a deduplication key", dedup_key):
        raise InvalidRequest("dedup_key is empty, which would make all such sends one. Give a key, or None.")
    if properties is not None and isinstance(properties, MAPPINGS) and REQUEST_PROPERTY in properties:
        raise InvalidRequest(f"the property {REQUEST_PROPERTY!r} is mqcluster's own. Choose another name.")
    rule = make_rule(delay, delay_level, deliver_at)
    if deliver_at is not None and rule is not None:
        delays.check_delay("deliver_at", rule[1] - int(time() * 1000))
    return properties, None if queue is None and broker_group is None else (broker_group, queue), dedup_key, rule


# Body, attributes, size, the caller's choice of queue, deduplication key, rule.
Draft = tuple[bytes, Attributes, int, Place, str | None, Rule]


def draft_message(body: Any, tag: Any, keys: Any, shard_key: Any, options: SendOptions) -> Draft:
    if type(body) is not bytes or len(body) > MAX_BODY_BYTES:
        body = to_body(body)
    properties, place, dedup_key, rule = read_options(**options) if options else (None, None, None, None)
    attributes, size_bytes = NO_ATTRIBUTES, 0
    if tag is not None or keys is not None or shard_key is not None or properties is not None:
        attributes, size_bytes = make_attributes(tag, keys, shard_key, properties)
    return body, attributes, len(body) + size_bytes + MESSAGE_COST_BYTES, place, dedup_key, rule


def draft_batch(
    messages: Iterable[Body | Outgoing], tag: Any, keys: Any, shard_key: Any, properties: Any
) -> tuple[list[bytes], list[Attributes], int]:
    """Return a batch's bodies, attributes and size."""
    if isinstance(messages, Body | Outgoing) or not isinstance(messages, Iterable):
        raise InvalidRequest("send_batch takes a list of bodies. To send one, use send.")
    shared, shared_bytes = make_attributes(tag, keys, shard_key, properties)
    shared_bytes = 0 if shared == NO_ATTRIBUTES else shared_bytes
    bodies, attributes, size_bytes = [], [], 0
    for message in messages:
        own, own_bytes = shared, shared_bytes
        if isinstance(message, Outgoing):
            given = zip(message[1:], (shared[0], shared[1], shared[3]), strict=True)
            own_tag, own_keys, own_properties = (ours if theirs is None else theirs for theirs, ours in given)
            own, own_bytes = make_attributes(own_tag, own_keys, shard_key, own_properties)
            message = message.body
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
    return bodies, [] if plain else attributes, size_bytes + len(bodies) * MESSAGE_COST_BYTES


def as_half(draft: Draft, producer_group: str) -> Draft:
    check_name("producer group", producer_group)
    if draft[4] is not None:
        raise InvalidRequest("a transaction takes no dedup_key: its own id tells it from any other. Leave it out.")
    return (*draft[:5], (delays.HALF, (producer_group, draft[5])))


def as_request(draft: Draft, label: str, place: Place) -> Draft:
    tag, keys, shard_key, properties = draft[1]
    attributes = (tag, keys, shard_key, {**(properties or {}), REQUEST_PROPERTY: label})
    return draft[0], attributes, draft[2] + len(REQUEST_PROPERTY) + len(label), place, *draft[4:]


def read_filter(tags: Any, where: Any) -> tuple[str, str]:
    if tags is not None and where is not None:
        raise InvalidRequest("tags and where were given together. Give one; a condition can test TAGS too.")
    kind, text = (TAGS, "*" if tags is None else tags) if where is None else (SQL, where)
    if kind == TAGS and isinstance(text, list | tuple | set | frozenset):
        text = " || ".join(text)
    if text_size("a filter", text) > MAX_FILTER_BYTES:
        raise LimitExceeded(f"the filter is over the limit of {MAX_FILTER_BYTES:,} bytes. Shorten it.")
    return kind, text
