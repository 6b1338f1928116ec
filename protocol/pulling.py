"""Pulling groups, whose members share the queues among themselves and keep one offset for each, as RocketMQ's do.

Their retries go through a topic of the group's own, and their dead letters are also put in one.
"""

from collections.abc import Mapping
from typing import NamedTuple

# A member asks again as soon as it is answered, and is answered at least this often.
ATTEND_S = 20.0
# A queue's lock lasts this long unless it is renewed. RocketMQ's clients trust one for half of that.
LOCK_S = 60.0
MAX_SUBSCRIPTIONS = 1024
# Together they keep a list of members within a frame's head.
MAX_MEMBERS = 2048
MAX_MEMBER_NAME_BYTES = 255

RETRY_PREFIX = "%RETRY%"
DEAD_LETTER_PREFIX = "%DLQ%"
COPY_PREFIXES = (RETRY_PREFIX, DEAD_LETTER_PREFIX)
# Holds what only RocketMQ's clients set and see, starting with their id for the message.
ROCKETMQ_PROPERTY = "mqcluster.rocketmq"

Subscription = tuple[str, str, str]  # topic, kind of filter, filter


class GatewayInfo(NamedTuple):
    """Where a broker takes RocketMQ's protocol."""

    address: str
    cluster: str
    creates_topics: bool


def retry_topic(group: str) -> str:
    return RETRY_PREFIX + group


def dead_letter_topic(group: str) -> str:
    return DEAD_LETTER_PREFIX + group


def rocketmq_id(properties: Mapping[str, str] | None) -> str | None:
    """Return the id that a RocketMQ producer gave a message."""
    return (properties and properties.get(ROCKETMQ_PROPERTY, "").partition("\x02")[0]) or None
