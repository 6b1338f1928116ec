"""The words of quotas that requests declare themselves in."""

from enum import IntEnum, StrEnum
from typing import NamedTuple


class Traffic(StrEnum):
    """The two directions in which a user's bytes are counted."""

    SEND = "send"
    READ = "read"


class Counted(IntEnum):
    """What a user may create only so many of. The numbers are stored."""

    TOPIC = 0
    GROUP = 1

    @property
    def plural(self) -> str:
        """The name of the quota's field."""
        return f"{self.name.lower()}s"


class Creation(NamedTuple):
    """A topic or a consumer group that a request creates, unless it exists."""

    kind: Counted
    name: str
