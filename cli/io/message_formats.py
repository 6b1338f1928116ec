"""How messages are printed."""

import json
import re
import sys
from base64 import b64encode
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from json.encoder import encode_basestring as quote
from operator import attrgetter
from typing import Any

from mqcluster.cli.io.terminal import format_time, printable
from mqcluster.client.message import Message

# JSON allows these in a string, but a terminal acts on them, or a reader takes them for line ends.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")

_encode_json = json.JSONEncoder(ensure_ascii=False).encode
_format_due_time = lru_cache(maxsize=64)(format_time)


def join_lines(lines: Sequence[bytes]) -> bytes:
    return b"\n".join([*lines, b""])


def for_stdout(bodies: Sequence[bytes]) -> Sequence[bytes]:
    """Files and pipes get the exact bytes, and a terminal gets nothing that it would act on."""
    if not sys.stdout.isatty():
        return bodies
    return [printable(body.decode(errors="surrogateescape")).encode() for body in bodies]


def as_record(message: Message) -> dict[str, Any]:
    record: dict[str, Any] = json.loads(as_jsonl([message]))
    return record


def as_jsonl(messages: Sequence[Message]) -> bytes:
    """Spell each object out by hand, since `json.dumps` would redo for each message what its batch shares."""
    lines = []
    for _, run in groupby(messages, attrgetter("batch")):
        batch = list(run)
        first = batch[0]
        place = f'"topic": {quote(first.topic)}, "broker_group": {quote(first.broker_group)}, "queue": {first.queue}'
        stored_at = format_time(first.stored_at)
        for message in batch:
            tag, shard_key, properties, due_at = message.tag, message.shard_key, message.properties, message.due_at
            try:
                body = f'"body": {quote(message.body.decode())}'
            except UnicodeDecodeError:
                body = f'"body_base64": "{b64encode(message.body).decode()}"'
            lines.append(
                f'{{"id": "{message.id}", {place}, "offset": {message.offset}, '
                f'"tag": {"null" if tag is None else quote(tag)}, "keys": [{", ".join(map(quote, message.keys))}], '
                f'"shard_key": {"null" if shard_key is None else quote(shard_key)}, '
                f'"properties": {_encode_json(properties) if properties else "{}"}, "attempt": {message.attempt}, '
                f'"stored_at": "{stored_at}", '
                f'"due_at": {"null" if due_at is None else quote(_format_due_time(due_at))}, {body}}}\n'
            )
    text = "".join(lines)
    if not text.isascii():
        text = _UNSAFE_IN_JSON.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    return text.encode()
