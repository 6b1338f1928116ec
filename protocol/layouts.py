"""Where a topic's queues are. Every broker group stores the whole layout, so none has to be up for it to be known."""

from typing import NamedTuple

from mqcluster.protocol.errors import InvalidRequest, LimitExceeded, NotFound
from mqcluster.protocol.limits import MAX_BROKER_GROUPS, MAX_QUEUES, check_name
from mqcluster.protocol.schema import UInt63

# The version of a layout that was made while a group could not be asked. Any that the group has prevails.
PROVISIONAL = 0
FOREVER_MS = 2**62


class Layout(NamedTuple):
    """How many queues of a topic each broker group has written. Of two layouts, the greater is in force.

    It also carries the topic's retention, which so reaches every broker group that the topic does.
    """

    version: UInt63
    shares: tuple[tuple[str, UInt63], ...]  # (broker group, how many of its queues are written), by name
    retention_ms: UInt63 = 0  # 0 for the broker's setting, or `FOREVER_MS`
    retention_bytes: UInt63 = 0  # in each broker group. 0 for no limit

    def renamed(self, old: str, new: str) -> "Layout":
        shares = [(new if name == old else name, count) for name, count in self.shares]
        return self._replace(shares=tuple(sorted(shares)))

    @property
    def has_own_retention(self) -> bool:
        return bool(self.retention_ms or self.retention_bytes)

    def with_retention_of(self, other: "Layout") -> "Layout":
        return self._replace(retention_ms=other.retention_ms, retention_bytes=other.retention_bytes)

    def written_groups(self) -> list[str]:
        """Name the broker groups that have a queue that is written."""
        return [name for name, count in self.shares if count]

    def slots(self) -> list[tuple[str, int]]:
        """Return each queue that is written, in the order that shard keys are hashed over."""
        return [(name, queue) for name, count in self.shares for queue in range(count)]


class Whereabouts(NamedTuple):
    """What one broker group knows of a topic."""

    topic_id: int  # 0 if it has no queues of that topic
    queues: int  # how many are read
    layout: Layout | None


def check_layout(layout: Layout) -> Layout:
    """Refuse a layout that is past a limit, and return it with its shares in order."""
    if len(layout.shares) > MAX_BROKER_GROUPS:
        raise LimitExceeded(f"a topic can be on at most {MAX_BROKER_GROUPS:,} broker groups. Create it on fewer.")
    for name, count in layout.shares:
        check_name("broker group", name)
        if count > MAX_QUEUES:
            raise LimitExceeded(f"a topic cannot have {count:,} queues in a group. Give at most {MAX_QUEUES:,}.")
    if not any(count for _, count in layout.shares):
        raise InvalidRequest("a topic needs a queue that is written, in at least one broker group. Give one or more.")
    return layout._replace(shares=tuple(sorted(dict(layout.shares).items())))


def no_such_topic(name: str) -> NotFound:
    return NotFound(f"there is no topic {name!r}. Create it with: mqcluster topic create '{name}'")
