"""The ids of broker groups and of messages.

A message's id is an 8-digit prefix, then the position in the log at which the message was first stored. The prefix is
the start of the group's id.

`restore` and `recover` truncate the log, so later messages get positions that lost ones had. They must not get their
ids too. So the group gets a new id, and with it a new prefix. Its id also lists the *eras* of its ancestors, whose
prefixes stay with the messages that were kept and are known to have committed:
`<32 digits>-<prefix>.<end position>-...`, oldest first.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from mqcluster.protocol.errors import InvalidRequest, NotFound

PREFIX_CHARS = 8
_ID = re.compile(r"[0-9a-f]{8}[0-7][0-9a-f]{15}")


class Era(NamedTuple):
    """A part of the log that an ancestor of the group wrote."""

    prefix: str
    end: int  # the position after its last message


@lru_cache(maxsize=1024)
def eras_of(group_id: str) -> tuple[Era, ...]:
    parts = (era.partition(".") for era in group_id.split("-")[1:])
    return tuple(Era(prefix, int(end, 16)) for prefix, _, end in parts)


def prefixes_of(group_id: str) -> set[str]:
    """Return each prefix that the ids of a group's messages can have."""
    return {group_id[:PREFIX_CHARS], *(era.prefix for era in eras_of(group_id))}


def format_id(group_id: str, position: int) -> str:
    for era in eras_of(group_id):
        if position < era.end:
            return f"{era.prefix}{position:016x}"
    return f"{group_id[:PREFIX_CHARS]}{position:016x}"


def _checked(message_id: str) -> str:
    text = message_id.strip().lower()
    if not _ID.fullmatch(text):
        raise InvalidRequest(
            f"{message_id!r:.60} is not a message id. Give the 24 hexadecimal digits of a receipt's id."
        )
    return text


def is_in_group(group_id: str, message_id: str) -> bool:
    """Tell whether an id is one that this group has given out, or will."""
    text = _checked(message_id)
    return format_id(group_id, int(text[PREFIX_CHARS:], 16)) == text


def foreign_message(message_id: str) -> NotFound:
    return NotFound(
        f"message {message_id.strip().lower()} belongs to another broker group, or was lost when this one was restored "
        "or recovered. Check the servers."
    )


def parse_id(group_id: str, message_id: str) -> int:
    """Return the position that an id of this group names."""
    if not is_in_group(group_id, message_id):
        raise foreign_message(message_id)
    return int(message_id.strip()[PREFIX_CHARS:], 16)
