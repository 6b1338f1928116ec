"""What a server pushes to the clients that watch it."""

from typing import NamedTuple

from mqcluster.protocol.limits import MAX_BODY_BYTES
from mqcluster.protocol.registry import Listing


class View(NamedTuple):
    """What a broker or a name server tells its watchers whenever any of it changes."""

    group_name: str  # empty from a name server
    group_id: str
    term: int
    leading: bool  # this broker leads and takes requests
    members: tuple[str, ...]
    unreachable: tuple[str, ...]  # members that this broker has no link to
    max_body_bytes: int = MAX_BODY_BYTES
    layouts: int = 0  # counts the changes that make a client's routes stale
    directory: tuple[Listing, ...] = ()  # the other broker groups that it knows
    clock_lead_s: float = 0.0  # how far a test has moved its time on. Members wait out retries in place by it
    full_disks: tuple[str, ...] = ()  # members whose disks are nearly full, if sends are refused for that
