"""RocketMQ's consumer groups, whose members share the queues among themselves and keep one offset for each.

Their retries go through a topic of the group's own, and their dead letters are also put in one.
"""

from collections.abc import Mapping
from typing import NamedTuple

from mqcluster.protocol.ids import format_id

# A member asks again as soon as it is answered, and is answered at least this often.
HEARTBEAT_HOLD_S = 20.0
# A queue's lock lasts this long unless it is renewed. RocketMQ's clients trust one for half of that.
LOCK_S = 60.0
MAX_SUBSCRIPTIONS = 1024
# Together they keep a list of members within a frame's head.
MAX_MEMBERS = 2048
MAX_MEMBER_NAME_BYTES = 255

RETRY_PREFIX = "%RETRY%"
DEAD_LETTER_PREFIX = "%DLQ%"
# Holds what only RocketMQ's clients set and see, starting with their id for the message.
ROCKETMQ_PROPERTY = "mqcluster.rocketmq"

# RocketMQ's names for a message's keys, its shard key, and its producer's id for it.
KEYS = "KEYS"
SHARD_KEY = "__SHARDINGKEY"
UNIQUE_KEY = "UNIQ_KEY"
TIMERS = ("TIMER_DELAY_SEC", "TIMER_DELAY_MS", "TIMER_DELIVER_MS")
# Those of RocketMQ's properties that are kept in the stamp, which is the value of `ROCKETMQ_PROPERTY`.
STAMPED_PROPERTIES = (
    *("DELAY", *TIMERS, "TRAN_MSG", "PGROUP", "RETRY_TOPIC", "ORIGIN_MESSAGE_ID", "ORIGIN_QUEUE"),
    *("CORRELATION_ID", "REPLY_TO_CLIENT", "TTL", "MSG_TYPE", "CLUSTER"),
)
# In place of a port, so that a client does not take the id for an address to dial.
NATIVE_MARK = "FFFFFFFF"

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


# The producer's id for the message, when it was made in ms, its flag, its two hosts, and its system properties.
StampFields = tuple[str, int, int, bytes, str]


def read_stamp(properties: Mapping[str, str]) -> StampFields | None:
    """Any producer can store a property of this name, so a malformed one counts as none."""
    if (text := properties.get(ROCKETMQ_PROPERTY)) is None:
        return None
    try:
        unique_id, born, flags, digits, system = text.split("\x02", 4)
        born_ms = int(born)
        flag = int(flags)
        hosts = bytes.fromhex(digits)
    except ValueError:
        return None
    sound = len(hosts) == 16 and 0 <= born_ms < 2**63 and -(2**31) <= flag < 2**31
    return (unique_id, born_ms, flag, hosts, system) if sound else None


def split_properties(text: str) -> dict[str, str]:
    """Read RocketMQ's form of properties, leaving out those that are empty."""
    items = [item.partition("\x01") for item in text.split("\x02")]
    return {name: value for name, _, value in items if value}


def native_unique_key(group_id: str, position: int) -> str:
    """Return the id by which RocketMQ's clients know a native producer's message."""
    message_id = format_id(group_id, position).upper()
    return message_id[:8] + NATIVE_MARK + message_id[8:]


def rocketmq_id(properties: Mapping[str, str] | None) -> str | None:
    """Return the id that a RocketMQ producer gave a message."""
    if not properties:
        return None
    unique_id, _, _ = properties.get(ROCKETMQ_PROPERTY, "").partition("\x02")
    return unique_id or None
