"""The library's reports and messages as plain JSON values."""

import codecs
from datetime import datetime
from typing import Any

from mqcluster.client.admin.lookup import MessageStory
from mqcluster.client.message import Message

_PREVIEW_BYTES = 300
_FIELDS = (
    "id",
    "topic",
    "broker_group",
    "queue",
    "offset",
    "tag",
    "keys",
    "shard_key",
    "attempt",
    "stored_at",
    "due_at",
)


def as_plain(value: Any, body_bytes: int = _PREVIEW_BYTES) -> Any:
    """Times become milliseconds since 1970, and a body is cut to `body_bytes`."""
    if isinstance(value, tuple | list):
        items = [item if type(item) in (int, str) else as_plain(item, body_bytes) for item in value]
        return dict(zip(value._fields, items, strict=True)) if hasattr(value, "_fields") else items
    if isinstance(value, datetime):
        return round(value.timestamp() * 1000)
    if isinstance(value, Message):
        fields = {name: as_plain(getattr(value, name)) for name in _FIELDS}

        return fields | {"properties": value.properties} | _body(value.body, body_bytes)
    return value


def story_as_plain(story: MessageStory, most_groups: int, body_bytes: int = _PREVIEW_BYTES) -> Any:
    """The groups in which it has failed come first."""
    groups = tuple(sorted(story.groups, key=lambda progress: -progress.failures)[:most_groups])
    return as_plain(story._replace(groups=groups), body_bytes) | {"more": len(groups) < len(story.groups)}


def _body(body: bytes, limit_bytes: int) -> dict[str, Any]:
    start, is_cut = body[:limit_bytes], len(body) > limit_bytes
    try:
        text, is_binary = codecs.getincrementaldecoder("utf-8")().decode(start, final=not is_cut), False
    except UnicodeDecodeError:
        text, is_binary = start.hex(" "), True
    return {"body": text, "binary": is_binary, "cut": is_cut, "size_bytes": len(body)}
