"""The topics and consumer groups that stand for a virtual host's queues and exchanges."""

import hashlib
import math
from typing import NamedTuple
from urllib.parse import quote

# Priorities 7 and above, 4 to 6, 1 to 3, and 0. Every worker reads all four, so no setting can strand a task.
_LANES = ("|high", "|medium", "|low", "")
_PRIORITIES_IN_A_LANE = 3
_LONGEST_PART = 55  # two of them and a suffix fit in a topic's name


class Names(NamedTuple):
    """Every name starts with the virtual host's and a dot, so that one right covers them all."""

    virtual_host: str

    def group(self, queue: str) -> str:
        return self._prefixed(_escape(queue))

    def lanes(self, queue: str) -> list[str]:
        """Return a work queue's topics, from the most urgent."""
        return [self.group(queue) + suffix for suffix in _LANES]

    def lane(self, queue: str, priority: int) -> str:
        steps_up = min(math.ceil(max(priority, 0) / _PRIORITIES_IN_A_LANE), len(_LANES) - 1)
        return self.group(queue) + _LANES[-1 - steps_up]

    def exchange(self, exchange: str) -> str:
        """Return the topic from which temporary queues read an exchange's messages."""
        return self._prefixed(f"{_escape(exchange)}|exchange")

    @property
    def bindings(self) -> str:
        return self._prefixed("|bindings")

    def _prefixed(self, name: str) -> str:
        return f"{_escape(self.virtual_host)}.{name}"


def _escape(name: str) -> str:
    """Return a form of any text that is allowed in a topic's name, and that no other text has."""
    escaped = quote(name, safe="").replace("~", "%7E")
    if len(escaped) <= _LONGEST_PART:
        return escaped
    digest = hashlib.sha256(name.encode()).hexdigest()[:16]
    return f"{escaped[: _LONGEST_PART - len(digest) - 2]}%%{digest}"
