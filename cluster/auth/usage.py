"""What each user is using of one server, on all its ports together. None of it is replicated."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from mqcluster.cluster.auth.quota import over_quota
from mqcluster.cluster.auth.users import User
from mqcluster.protocol.auth.quotas import Counted, Traffic
from mqcluster.protocol.reports import Allowance, SlowedUser
from mqcluster.protocol.util.clock import current_clock

# A user who has been quiet may be this far ahead of its rate.
_BURST_S = 1.0
# A request that waits looks this often whether the quota has changed.
_RECHECK_S = 0.25
_REPORTED_FOR_S = 10.0


class Meter:
    """One user's bytes in one direction, as a leaky bucket.

    A request may go while the bucket is not overfull, and is counted whole afterwards. So none is too large to pass.
    """

    def __init__(self) -> None:
        self.total_bytes = 0
        self.slowed_s = 0.0  # for how long, in all, some request was waiting
        self.slowed_at = -math.inf
        self.bytes_per_s = 0  # the rate when it was last used
        self._clock = current_clock()
        self._level_bytes = 0.0
        self._drained_at = self._clock.monotonic()
        self._turns = trio.StrictFIFOLock()
        self._reminders: dict[object, Callable[[], None]] = {}  # one for each request that waits

    @property
    def waiting(self) -> int:
        return len(self._reminders)

    def is_free(self, bytes_per_s: int) -> bool:
        """Tell whether a request may go at once."""
        return not self._reminders and self._wait_s(bytes_per_s) <= 0

    def count(self, size_bytes: int, bytes_per_s: int) -> None:
        self._drain(bytes_per_s)
        self._level_bytes += size_bytes
        self.total_bytes += size_bytes

    async def wait_turn(self, rate: Callable[[], int | None], remind: Callable[[], None]) -> None:
        """Wait behind the earlier requests until the rate allows one more. `remind` is called all the while."""
        ticket = object()
        self._reminders[ticket] = remind
        try:
            remind()
            async with self._turns:
                while (bytes_per_s := rate()) is not None and (wait_s := self._wait_s(bytes_per_s)) > 0:
                    await self._pause(min(wait_s, _RECHECK_S))
        finally:
            del self._reminders[ticket]

    async def _pause(self, seconds: float) -> None:
        now = self._clock.monotonic()
        if now // _RECHECK_S != self.slowed_at // _RECHECK_S:  # a crowd is not visited for each short pause
            for remind in self._reminders.values():
                remind()
        self.slowed_at = now
        await trio.sleep(seconds)
        self.slowed_s += self._clock.monotonic() - now

    def _wait_s(self, bytes_per_s: int) -> float:
        self._drain(bytes_per_s)
        return self._level_bytes / bytes_per_s - _BURST_S

    def _drain(self, bytes_per_s: int) -> None:
        now = self._clock.monotonic()
        self._level_bytes = max(self._level_bytes - (now - self._drained_at) * bytes_per_s, 0)
        self._drained_at = now
        self.bytes_per_s = bytes_per_s


class UserUsage:
    """One user's meters and counts."""

    def __init__(self) -> None:
        self.meters: defaultdict[Traffic, Meter] = defaultdict(Meter)  # only for the rates that it has had
        self.connections = 0
        self.held_bytes = 0  # of its sends that wait for their turn
        self.refusals: Counter[str] = Counter()  # by the quota's field


class Usage:
    """The usage of every user who has come to this server."""

    def __init__(self) -> None:
        self.by_user: defaultdict[str, UserUsage] = defaultdict(UserUsage)

    @contextmanager
    def connected(self, user: User) -> Iterator[None]:
        """Count a connection for the length of the block, or refuse it."""
        usage = self.by_user[user.name]
        limit = None if user.quota is None else user.quota.connections
        if limit is not None and usage.connections >= limit:
            usage.refusals["connections"] += 1
            raise over_quota(user.name, "connections", limit, "Share one client in each program")
        usage.connections += 1
        try:
            yield
        finally:
            usage.connections -= 1

    def allowances(self, user: User, owned: Callable[[Counted, str], int]) -> tuple[Allowance, ...]:
        """Set a user's quota beside its use. `owned` counts the topics or groups that a user has created."""
        usage = self.by_user.get(user.name) or UserUsage()
        used = {f"{traffic}_rate": meter.total_bytes for traffic, meter in usage.meters.items()}
        used |= {kind.plural: owned(kind, user.name) for kind in Counted}
        used["connections"] = usage.connections
        limits = {} if user.quota is None else user.quota.limits()
        return tuple(Allowance(name, limit, used.get(name, 0), usage.refusals[name]) for name, limit in limits.items())

    def slowed_users(self) -> tuple[SlowedUser, ...]:
        """Return those who have had to wait in the last few seconds."""
        since = current_clock().monotonic() - _REPORTED_FOR_S
        return tuple(
            SlowedUser(name, traffic.value, meter.bytes_per_s, meter.waiting)
            for name, usage in sorted(self.by_user.items())
            for traffic, meter in sorted(usage.meters.items())
            if meter.slowed_at > since
        )
