"""RocketMQ's properties, and a message's attributes.

The tag, the keys and the sharding key become mqcluster's own, and a program's properties stay as they are. The
rest goes in one hidden property, the stamp.
"""

from collections.abc import Mapping
from time import time
from typing import NamedTuple

from mqcluster.client.message import HIDDEN
from mqcluster.gateway.rocketmq.frames import to_number
from mqcluster.protocol import delays
from mqcluster.protocol.batch import Attributes, make_attributes
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.limits import MAX_KEY_BYTES
from mqcluster.protocol.pulling import ROCKETMQ_PROPERTY

SHARD_KEY = "__SHARDINGKEY"

_TIMERS = ("TIMER_DELAY_SEC", "TIMER_DELAY_MS", "TIMER_DELIVER_MS")
_STAMPED = (
    *("DELAY", *_TIMERS, "TRAN_MSG", "PGROUP", "RETRY_TOPIC", "ORIGIN_MESSAGE_ID", "ORIGIN_QUEUE"),
    *("CORRELATION_ID", "REPLY_TO_CLIENT", "TTL", "MSG_TYPE", "CLUSTER"),
)
# A client sets these for its own use, and they go no further.
_DROPPED = ("WAIT", "MIN_OFFSET", "MAX_OFFSET", "CONSUME_START_TIME", "RECONSUME_TIME", "MAX_RECONSUME_TIMES")
_NOT_THE_PROGRAMS = frozenset(("TAGS", "KEYS", "UNIQ_KEY", SHARD_KEY, *_STAMPED, *_DROPPED, *HIDDEN))
_STAMP = "%s\x02%d\x02%d\x02%s\x02%s"
_SEPARATORS = {1: "\ufffd", 2: "\ufffd"}


class Stamp(NamedTuple):
    unique_id: str
    born_ms: int
    flag: int
    hosts: bytes  # the producer's and the gateway's addresses, of 8 bytes each
    system: str  # RocketMQ's other properties

    def __str__(self) -> str:
        return _STAMP % (*self[:3], self.hosts.hex(), self.system)


StampFields = tuple[str, int, int, bytes, str]


def read_stamp(properties: Mapping[str, str]) -> StampFields | None:
    """Any producer can store a property of this name, so a malformed one counts as none."""
    if (text := properties.get(ROCKETMQ_PROPERTY)) is None:
        return None
    try:
        unique_id, born, flags, digits, system = text.split("\x02", 4)
        born_ms, flag, hosts = int(born), int(flags), bytes.fromhex(digits)
    except ValueError:
        return None
    sound = len(hosts) == 16 and 0 <= born_ms < 2**63 and -(2**31) <= flag < 2**31
    return (unique_id, born_ms, flag, hosts, system) if sound else None


def split_properties(text: str) -> dict[str, str]:
    return {name: value for name, _, value in [item.partition("\x01") for item in text.split("\x02")] if value}


def join_properties(properties: Mapping[str, str]) -> str:
    """A separator in a name or a value is replaced, or it would start a property of its own."""
    text = "".join([f"{name}\x01{value}\x02" for name, value in properties.items()])
    if text.count("\x01") == text.count("\x02") == len(properties):
        return text
    return "".join([f"{n.translate(_SEPARATORS)}\x01{v.translate(_SEPARATORS)}\x02" for n, v in properties.items()])


def to_attributes(text: str, born_ms: int, flag: int, hosts: str) -> tuple[Attributes, dict[str, str]]:
    """Return a message's attributes, and those of RocketMQ's properties that ask for more than a plain send."""
    own: dict[str, str] = {}
    system: dict[str, str] = {}
    for item in text.split("\x02"):
        name, _, value = item.partition("\x01")
        if value:
            (system if name in _NOT_THE_PROGRAMS else own)[name] = value
    tag, keys, shard_key = system.pop("TAGS", None), system.pop("KEYS", None), system.pop(SHARD_KEY, None)
    key_list = (tuple(filter(None, keys.split(" "))) or None) if keys else None
    if len(text) * 4 > MAX_KEY_BYTES:  # anything shorter is within every limit
        make_attributes(tag, key_list, shard_key, own | system)
    unique_id, rest = system.pop("UNIQ_KEY", ""), ""
    system.pop("WAIT", None)
    if system:
        if hidden := HIDDEN.intersection(system):
            raise InvalidRequest(f"the property {min(hidden)!r} is mqcluster's own. Choose another name.")
        system = {name: value for name, value in system.items() if name not in _DROPPED}
        rest = join_properties(system)
    own[ROCKETMQ_PROPERTY] = _STAMP % (unique_id, born_ms, flag, hosts, rest)
    return (tag, key_list, shard_key, own), system


def delay_rule(system: Mapping[str, str]) -> tuple[int, int] | None:
    if "DELAY" in system and (level := to_number("DELAY", system["DELAY"])) > 0:
        return delays.make_rule(None, level, None)
    name = next((name for name in _TIMERS if name in system), None)
    if name is None:
        return None
    value_ms = to_number(name, system[name]) * (1000 if name == "TIMER_DELAY_SEC" else 1)
    kind, now_ms = (delays.AT, int(time() * 1000)) if name == "TIMER_DELIVER_MS" else (delays.AFTER, 0)
    delays.check_delay(name, value_ms - now_ms)
    return (kind, value_ms) if value_ms > 0 else None
