"""The limits that clients and brokers both enforce."""

import re

from mqcluster.protocol.errors import InvalidRequest, LimitExceeded

KIB = 1024
MIB = 1024 * KIB

MAX_BODY_BYTES = 4 * MIB
MAX_ATTRIBUTE_BYTES = 32 * KIB
MAX_KEY_BYTES = KIB
MAX_FILTER_BYTES = 4 * KIB
MAX_BATCH_BYTES = 16 * MIB
MAX_BATCH_MESSAGES = 100_000
MAX_REQUEST_BYTES = MAX_BATCH_BYTES + 2 * MIB
MAX_REQUEST_BATCHES = 4096
MAX_REQUEST_DEDUP_KEYS = 4096
MAX_ERROR_CHARS = 1000
MAX_QUEUES = 1024
MAX_BROKERS = 7
MAX_BROKER_GROUPS = 1000
MAX_LINK_LIFETIME_S = 30 * 86_400
DEFAULT_QUEUES = 4
DEFAULT_GROUP_NAME = "default"

# Unanswered send requests of one producer. The group remembers this many results for each.
MAX_SENDS_IN_FLIGHT = 64
PRODUCER_MEMORY_MS = 3_600_000

_NAME = re.compile(r"[A-Za-z0-9._%|-]{1,127}")


def check_name(kind: str, name: object) -> None:
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise InvalidRequest(
            f"{name!r:.140} is not a valid {kind} name. Use 1 to 127 of the characters A-Z a-z 0-9 . _ - % |"
        )


def check_body_size(size_bytes: int, limit_bytes: int = MAX_BODY_BYTES) -> None:
    if size_bytes > limit_bytes:
        limit = f"{limit_bytes // MIB} MiB" if limit_bytes == MAX_BODY_BYTES else f"{limit_bytes:,} (--max-body-size)"
        raise LimitExceeded(
            f"a body of {size_bytes:,} bytes is over the limit of {limit}. "
            "Split it, or store it elsewhere and send a reference."
        )


def check_link_lifetime(lifetime_s: float) -> None:
    if not 0 < lifetime_s <= MAX_LINK_LIFETIME_S:
        raise LimitExceeded(f"a link cannot be valid for {lifetime_s:,.0f} s. Give a time above zero, up to 30d.")


def check_queue_count(queues: object, least: int = 1) -> None:
    if type(queues) is not int or not least <= queues <= MAX_QUEUES:
        raise LimitExceeded(f"a topic cannot have {queues!r:.40} queues. Give {least} to {MAX_QUEUES:,}.")


def check_queue(topic: str, queue: object, queues: int) -> None:
    if type(queue) is not int or not 0 <= queue < queues:
        raise InvalidRequest(f"topic {topic!r} has no queue {queue!r:.40}. Its queues are 0 to {queues - 1}.")


def text_size(what: str, text: object) -> int:
    """Return the size of `text` in UTF-8, refusing anything that is not text."""
    if not isinstance(text, str):
        raise InvalidRequest(f"{what} must be str, not {type(text).__name__}.")
    return len(text) if text.isascii() else len(encode_text(what, text))


def encode_text(what: str, text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{what} is not valid Unicode ({error.reason}). Re-encode it.") from None


def check_key(what: str, key: object) -> int:
    """Check a shard key or a deduplication key, and return its size."""
    size_bytes = text_size(what, key)
    if size_bytes > MAX_KEY_BYTES:
        raise LimitExceeded(f"{what} has {size_bytes:,} bytes, over the limit of {MAX_KEY_BYTES:,}. Use a hash of it.")
    return size_bytes


def check_token(token: str) -> None:
    """Requests without a token would all be taken for repeats of the first."""
    if not check_key("a request's token", token):
        raise InvalidRequest("a request's token is empty. Give each request its own random text.")
