"""Renews the leases of members whose event loop a handler is blocking.

One thread for each loop checks that the loop runs. While it does not, the thread makes its own connections and sends
heartbeats for the loop's members. A process that is dead or paused takes the thread with it.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import trio

from mqcluster.client.consumer.member import Member
from mqcluster.client.routing.calls import Call
from mqcluster.client.routing.cluster import Cluster
from mqcluster.protocol.requests.base import Done
from mqcluster.protocol.requests.members import RenewLease
from mqcluster.protocol.util.clock import current_clock
from mqcluster.protocol.util.tasks import background

_CHECK_S = 0.5
# The longest that it goes on after the loop has resumed, waiting for the members to renew their own leases.
_HANDOVER_S = 30.0


class _Watched(NamedTuple):
    """One subscription's members, by topic and broker group, and the connections that they use."""

    cluster: Cluster
    members: dict[tuple[str, str], Member]


class _Watchdog:
    """The thread that watches one event loop."""

    def __init__(self) -> None:
        self.watched: dict[object, _Watched] = {}
        self.done = threading.Event()
        self._clock = current_clock()
        self._token = trio.lowlevel.current_trio_token()
        self._loop_ran = threading.Event()
        threading.Thread(target=self._watch, name="mqcluster lease watchdog", daemon=True).start()

    def _watch(self) -> None:
        with suppress(trio.RunFinishedError):
            while not self.done.wait(_CHECK_S):
                self._probe_loop()
                if not self._loop_ran.wait(_CHECK_S):
                    self._clock.run(self._stand_in)

    def _probe_loop(self) -> None:
        self._loop_ran.clear()
        self._token.run_sync_soon(self._loop_ran.set)

    def _members(self) -> dict[Member, Cluster]:
        # Copying a dict is one step for the interpreter, so the loop's thread cannot change it meanwhile.
        return {
            member: watched.cluster
            for watched in self.watched.copy().values()
            for member in watched.members.copy().values()
        }

    async def _stand_in(self) -> None:
        """Send the members' heartbeats until the loop runs again, and they have renewed their own leases."""
        own_clusters: dict[Cluster, Cluster] = {}  # for each of the loop's, one with this thread's connections
        calls: dict[Member, Call[Done]] = {}
        resumed_at = math.inf
        async with background() as nursery:
            while not self.done.is_set() and self._clock.monotonic() < resumed_at + _HANDOVER_S:
                members = self._members()
                if self._loop_ran.is_set():
                    # A member's own connection may have been dropped, and closing this one too would end its lease.
                    resumed_at = min(resumed_at, self._clock.monotonic())
                    if all(member.lease_renewed_at > resumed_at or not member.prefetched.batches for member in members):
                        return
                    self._probe_loop()
                else:
                    resumed_at = math.inf
                for member, cluster in members.items():
                    if cluster not in own_clusters:
                        own_clusters[cluster] = Cluster(list(cluster.links.copy()), cluster.credentials, nursery)
                    group = own_clusters[cluster].group(member.group.name)
                    if member in calls:
                        group.withdraw(calls[member])
                    info = member.join_info
                    request = RenewLease(info.group, info.topic, info.broadcast, info.member_id)
                    calls[member] = Call(request, b"", math.inf, lambda *_: None)
                    group.submit(calls[member])
                await trio.sleep(_CHECK_S)


_watchdog = trio.lowlevel.RunVar[_Watchdog | None]("lease watchdog", None)


@contextmanager
def watching_leases(cluster: Cluster, members: dict[tuple[str, str], Member]) -> Iterator[None]:
    """Have this loop's watchdog look after the members, also those that are added later, during the block."""
    watchdog = _watchdog.get() or _Watchdog()
    _watchdog.set(watchdog)
    key = object()
    watchdog.watched[key] = _Watched(cluster, members)
    cluster.member_count += 1
    try:
        yield
    finally:
        cluster.member_count -= 1
        del watchdog.watched[key]
        if not watchdog.watched:
            watchdog.done.set()
            _watchdog.set(None)
