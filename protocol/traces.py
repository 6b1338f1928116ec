"""What a look-up says of a message."""

from typing import Final, NamedTuple

# A message's state, besides those of a transaction that has not committed.
SCHEDULED: Final = "scheduled"
CANCELLED: Final = "cancelled"
STORED: Final = "stored"

# How far a group has got with a stored one.
UNREAD: Final = "unread"
FILTERED_OUT: Final = "filtered out"
IN_FLIGHT: Final = "in flight"
ACKNOWLEDGED: Final = "acknowledged"
RETRYING: Final = "retrying"
DEAD: Final = "dead"
PURGED: Final = "purged"


class GroupTrace(NamedTuple):
    """How far one consumer group, or one broadcast member, has got with a message."""

    group: str
    broadcast: str
    state: str
    failures: int = 0
    error: str | None = None
    failed_ms: int | None = None
    retry_ms: int | None = None
    member: str | None = None
    rejected: bool = False


class Trace(NamedTuple):
    """Where a message is, and what became of it."""

    id: int
    state: str
    topic: str
    queue: int
    stored_ms: int
    due_ms: int | None = None
    offset: int = -1
    sent_ms: int = 0
    producer_group: str | None = None
    groups: tuple[GroupTrace, ...] = ()


class Page(NamedTuple):
    """The result of a look-up request."""

    unindexed_bytes: int = 0  # if there are any, nothing was searched, and the caller asks again
    cursor: tuple[int, int] | None = None  # where to go on
