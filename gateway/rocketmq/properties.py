"""RocketMQ's properties, and a message's attributes.

The tag, the keys and the sharding key become mqcluster's own, and a program's properties stay as they are. The
rest goes in one hidden property, the stamp.
"""

from collections.abc import Mapping
from typing import NamedTuple

from mqcluster.client.message import HIDDEN
from mqcluster.client.producer.delay_rules import make_rule
from mqcluster.gateway.rocketmq.frames import to_number
from mqcluster.protocol import delays
from mqcluster.protocol.batch import Attributes, make_attributes
from mqcluster.protocol.errors import InvalidRequest
from mqcluster.protocol.limits import MAX_KEY_BYTES
from mqcluster.protocol.rocketmq_groups import (
    KEYS,
    ROCKETMQ_PROPERTY,
    SHARD_KEY,
    STAMPED_PROPERTIES,
    TIMERS,
    UNIQUE_KEY,
)
from mqcluster.protocol.util.clock import current_clock

# The gateway puts this on each message that it delivers. A client keeps it on a copy that it sends, which tells that
# copy from the original, and from a copy that was made of another delivery.
POSITION = "mqcluster.position"
# These are about one send or one delivery, and go no further.
DROPPED = (
    *("WAIT", "MIN_OFFSET", "MAX_OFFSET", "CONSUME_START_TIME", "RECONSUME_TIME", "MAX_RECONSUME_TIMES"),
    POSITION,
)
# With this a message is not for consumers: it asks RocketMQ to cancel a timer.
_RECALL = "TIMER_DEL_UNIQKEY"
_IMMUNITY = "CHECK_IMMUNITY_TIME_IN_SECONDS"
_SYSTEM_PROPERTIES = frozenset(("TAGS", KEYS, UNIQUE_KEY, SHARD_KEY, _RECALL, *STAMPED_PROPERTIES, *DROPPED, *HIDDEN))
_STAMP = "%s\x02%d\x02%d\x02%s\x02%s"
_SEPARATORS = {1: "\ufffd", 2: "\ufffd"}


class Stamp(NamedTuple):
    """What RocketMQ keeps with a message and mqcluster has no field for. It is stored as one hidden property."""

    unique_id: str
    born_ms: int
    flag: int
    hosts: bytes  # the producer's and the gateway's addresses, of 8 bytes each
    system: str  # RocketMQ's other properties

    def __str__(self) -> str:
        return _STAMP % (self.unique_id, self.born_ms, self.flag, self.hosts.hex(), self.system)


def join_properties(properties: Mapping[str, str]) -> str:
    """A separator in a name or a value is replaced, or it would start a property of its own."""
    text = "".join([f"{name}\x01{value}\x02" for name, value in properties.items()])
    if text.count("\x01") == text.count("\x02") == len(properties):
        return text
    return "".join(
        f"{name.translate(_SEPARATORS)}\x01{value.translate(_SEPARATORS)}\x02" for name, value in properties.items()
    )


def to_attributes(text: str, born_ms: int, flag: int, hosts: str) -> tuple[Attributes, dict[str, str]]:
    """Return a message's attributes, and those of RocketMQ's properties that ask for more than a plain send."""
    own: dict[str, str] = {}
    system: dict[str, str] = {}
    for item in text.split("\x02"):
        name, _, value = item.partition("\x01")
        if not value:
            continue
        if name in _SYSTEM_PROPERTIES:
            system[name] = value
        else:
            own[name] = value
    tag = system.pop("TAGS", None)
    keys = system.pop(KEYS, None)
    shard_key = system.pop(SHARD_KEY, None)
    key_list = (tuple(filter(None, keys.split(" "))) or None) if keys else None
    if len(text) * 4 > MAX_KEY_BYTES:  # anything shorter is within every limit
        make_attributes(tag, key_list, shard_key, own | system)
    unique_id = system.pop(UNIQUE_KEY, "")
    rest = ""
    system.pop("WAIT", None)
    if system:
        if hidden := HIDDEN.intersection(system):
            raise InvalidRequest(f"the property {min(hidden)!r} is mqcluster's own. Choose another name.")
        if _RECALL in system:
            raise InvalidRequest(f"{_RECALL} is not supported. Cancel the timer with: mqcluster message cancel ID")
        system = {name: value for name, value in system.items() if name not in DROPPED}
        rest = join_properties(system)
    own[ROCKETMQ_PROPERTY] = _STAMP % (unique_id, born_ms, flag, hosts, rest)
    return (tag, key_list, shard_key, own), system


def immunity_ms(own: Mapping[str, str]) -> int:
    """Return for how long a half message's producer has asked not to be checked. To RocketMQ, -1 asks for nothing."""
    seconds = to_number(_IMMUNITY, own.get(_IMMUNITY, "0"))
    return min(max(seconds, 0) * 1000, delays.MAX_DELAY_MS)


def delay_rule(system: Mapping[str, str]) -> tuple[int, int] | None:
    if "DELAY" in system and (level := to_number("DELAY", system["DELAY"])) > 0:
        return make_rule(None, level, None)
    name = next((name for name in TIMERS if name in system), None)
    if name is None:
        return None
    value_ms = to_number(name, system[name]) * (1000 if name == "TIMER_DELAY_SEC" else 1)
    if name == "TIMER_DELIVER_MS":
        delays.check_delay(name, value_ms - current_clock().wall_ms())
        return (delays.AT, value_ms) if value_ms > 0 else None
    delays.check_delay(name, value_ms)
    return (delays.AFTER, value_ms) if value_ms > 0 else None
