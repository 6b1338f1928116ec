"""A user's quota, as the users file and the `user` commands write it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass

from mqcluster.protocol.auth.quotas import Counted, Traffic
from mqcluster.protocol.errors import InvalidRequest, LimitExceeded
from mqcluster.protocol.limits import KIB
from mqcluster.protocol.util.sizes import parse_size_bytes

UNLIMITED = "unlimited"
RATES = ("send_rate", "read_rate")
COUNTS = ("connections", "topics", "groups")
_LOWEST_RATE = KIB
_HIGHEST = 2**63 - 1


@dataclass(frozen=True)
class Quota:
    """The most that all of a user's clients together may use of one broker group. None is no limit."""

    send_rate: int | None = None  # bytes a second
    read_rate: int | None = None
    connections: int | None = None  # at each server
    topics: int | None = None
    groups: int | None = None

    def rate(self, traffic: Traffic) -> int | None:
        return self.send_rate if traffic is Traffic.SEND else self.read_rate

    def most(self, kind: Counted) -> int | None:
        return self.topics if kind is Counted.TOPIC else self.groups

    def limits(self) -> dict[str, int]:
        return {name: limit for name, limit in asdict(self).items() if limit is not None}


def parse_limit(name: str, value: object) -> int | None:
    """Read one field of a quota, which is a number or text such as `10MiB`, `10MiB/s`, `50` or `unlimited`."""
    if isinstance(value, str):
        text = value.strip().lower()
        if text == UNLIMITED:
            return None
        if name in RATES:
            value = parse_size_bytes(text.removesuffix("/s"))
        elif text.isdecimal() and len(text) <= len(str(_HIGHEST)):
            value = int(text)
    if type(value) is not int or not 0 <= value <= _HIGHEST:
        example = "a size such as 10MiB" if name in RATES else "a whole number"
        raise InvalidRequest(f"{value!r:.60} is not a limit. Give {example}, or {UNLIMITED}.")
    if name in RATES and value < _LOWEST_RATE:
        raise InvalidRequest(f"a rate of {value} bytes a second is too low. Give 1KiB or more, or {UNLIMITED}.")
    return value


def parse_quota(table: object) -> Quota | None:
    """Read a user's table `quota`. Return None if it limits nothing."""
    if not isinstance(table, Mapping):
        raise InvalidRequest('it is not a table. Write it like quota = { send_rate = "10MiB", topics = 20 }.')
    limits = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name not in RATES + COUNTS:
            raise InvalidRequest(f"it has the unknown key {key!r:.20}. Use {', '.join(RATES + COUNTS)}.")
        limits[name] = parse_limit(name, value)
    quota = Quota(**limits)
    return quota if quota.limits() else None


def over_quota(user: str, name: str, limit: int, remedy: str) -> LimitExceeded:
    """Return the refusal of one more of the things that the field `name` counts."""
    return LimitExceeded(
        f"user {user!r} is at its quota of {name}, which is {limit:,}. {remedy}, or have an operator run: "
        f"mqcluster user quota {user} --{name} NUMBER"
    )
