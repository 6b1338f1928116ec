"""What the outbox's and the inbox's rows hold, whichever library reads and writes them."""

import json
import uuid
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from hashlib import sha256
from typing import Any, NamedTuple, Unpack

from mqcluster.client.message import OUTBOX_PROPERTY, Message
from mqcluster.client.producer.records import Body, SendOptions, make_record
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.limits import check_name
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.times import Duration, from_epoch_ms, to_epoch_ms, to_seconds


class NewRow(NamedTuple):
    """The columns of an outbox row that is about to be inserted."""

    topic: str
    body: bytes
    options: dict[str, Any]


class Row(NamedTuple):
    """An outbox row as it was read. Its options are still text, so that a malformed row fails alone."""

    id: int
    topic: str
    body: bytes
    options_json: str


def around_new_row(topic: str, arguments: dict[str, Any]) -> AbstractContextManager[object]:
    """Tracing replaces this, to put its context in the message's properties."""
    return nullcontext()


def make_row(
    topic: str, body: Body, tag: str | None, keys: Sequence[str] | None, shard_key: str | None, options: SendOptions
) -> NewRow:
    """Turn a send's arguments into a row, and refuse those that no broker would take."""
    arguments: dict[str, Any] = {"tag": tag, "keys": keys, "shard_key": shard_key, **options}
    with around_new_row(topic, arguments):
        return _checked_row(topic, body, **arguments)


def _checked_row(
    topic: str,
    body: Body,
    tag: str | None,
    keys: Sequence[str] | None,
    shard_key: str | None,
    **options: Unpack[SendOptions],
) -> NewRow:
    check_name("topic", topic)
    make_record(body, tag, keys, shard_key, options)
    if (queue := options.get("queue")) is not None and (type(queue) is not int or queue < 0):
        raise InvalidRequest(f"queue must be a whole number, 0 or more, not {queue!r:.40}.")
    if (broker_group := options.get("broker_group")) is not None:
        check_name("broker group", broker_group)

    key = options.get("dedup_key") or uuid.uuid4().hex
    properties = {**(options.get("properties") or {}), OUTBOX_PROPERTY: key}
    options = {**options, "dedup_key": key, "properties": properties}
    data, attributes, *_ = make_record(body, tag, keys, shard_key, options)  # the key counts toward the limits
    _, checked_keys, *_ = attributes
    stored: dict[str, Any] = {**options, "tag": tag, "keys": checked_keys, "shard_key": shard_key}
    if (delay := options.get("delay")) is not None:
        stored["delay"] = to_seconds("delay", delay)
    if (moment := options.get("deliver_at")) is not None:
        stored["deliver_at"] = to_epoch_ms("deliver_at", moment)
    return NewRow(topic, data, {name: value for name, value in stored.items() if value is not None})


def send_arguments(row: Row) -> dict[str, Any]:
    """Return the keyword arguments with which to send a row."""
    try:
        arguments = {**json.loads(row.options_json)}
        if "deliver_at" in arguments:
            arguments["deliver_at"] = from_epoch_ms(arguments["deliver_at"])
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidRequest(f"its options are malformed: {error}.") from None
    if unknown := arguments.keys() - {"tag", "keys", "shard_key", *SendOptions.__annotations__}:
        raise InvalidRequest(f"it has an option that no send takes, {min(unknown)!r:.40}.")
    return arguments


def ordering_key(row: Row) -> str | None:
    """Rows with the same ordering key must be sent in order. A row without a shard key has none."""
    try:
        arguments = send_arguments(row)
    except InvalidRequest:
        return None
    if arguments.get("shard_key") is None:
        return None
    return json.dumps([row.topic, arguments.get("broker_group"), arguments.get("queue"), arguments["shard_key"]])


class InboxKeys(NamedTuple):
    """The values of `message_key` under which a group may have recorded a message."""

    # It covers the group and the topic too, since a database may compare those columns without regard to case.
    current: str
    # Older rows have a hash of the message's key alone. Such a row counts if its names match exactly.
    unqualified: str


def inbox_keys(message: Message, group: str) -> InboxKeys:
    check_name("group", group)
    key = (message.all_properties.get(OUTBOX_PROPERTY) or message.id).encode()
    qualified = b"\xff".join([group.encode(), message.topic.encode(), key])  # UTF-8 never has that byte
    return InboxKeys(current=sha256(qualified).hexdigest(), unqualified=sha256(key).hexdigest())


def handled_before_ms(older_than: Duration) -> int:
    """Return the `handled_ms` below which the inbox's records are that old."""
    return int((current_clock().wall() - to_seconds("older_than", older_than)) * 1000)
