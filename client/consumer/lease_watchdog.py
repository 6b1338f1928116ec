"""Keeps the leases of members whose event loop a handler is blocking.

One thread for each loop checks that it runs. While it does not, the thread connects on its own and speaks
for the loop's members. A process that is dead or paused takes the thread with it, and loses its queues.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic

import trio

from mqcluster.client.consumer.member import Member
from mqcluster.client.routing.broker_group import Call
from mqcluster.client.routing.cluster import Cluster
from mqcluster.protocol.groups import BLOCKED
from mqcluster.protocol.requests import Op
from mqcluster.protocol.util.tasks import background

_CHECK_S = 0.5
_HANDOVER_S = 30.0
Members = dict[str, Member]


class _Watchdog:
    def __init__(self) -> None:
        self.wards: dict[object, tuple[Cluster, Members]] = {}
        self.done = threading.Event()
        self._token = trio.lowlevel.current_trio_token()
        self._running = threading.Event()
        threading.Thread(target=self._watch, name="mqcluster lease keeper", daemon=True).start()

    def _watch(self) -> None:
        with suppress(trio.RunFinishedError):
            while not self.done.wait(_CHECK_S):
                self._running.clear()
                self._token.run_sync_soon(self._running.set)
                if not self._running.wait(_CHECK_S):
                    trio.run(self._stand_in)

    async def _stand_in(self) -> None:
        stand_ins: dict[Cluster, Cluster] = {}
        calls: dict[Member, Call] = {}
        resumed_at = math.inf
        async with background() as nursery:
            while not self.done.is_set() and monotonic() < resumed_at + _HANDOVER_S:
                # Copying a dict is one step for the interpreter, so the other thread cannot change it meanwhile.
                wards = [(c, m) for c, members in self.wards.copy().values() for m in members.copy().values()]
                if not self._running.is_set():
                    resumed_at = math.inf
                else:
                    # Its own connection may have been cut off, and closing this one too would end its lease.
                    resumed_at = min(resumed_at, monotonic())
                    if all(m.heartbeat_sent_at > resumed_at or not m.prefetched.queues for _, m in wards):
                        return
                    self._running.clear()
                    self._token.run_sync_soon(self._running.set)
                for cluster, member in wards:
                    if cluster not in stand_ins:
                        stand_ins[cluster] = Cluster(list(cluster.links.copy()), cluster.credentials, nursery)
                    group = stand_ins[cluster].group(member.group.name)
                    if member in calls:
                        group.withdraw(calls[member])
                    head = (Op.SYNC, tuple(member.join_info._replace(state=BLOCKED)), (), 0.0)
                    calls[member] = Call(head, b"", math.inf, lambda *_: None, writes=False)
                    group.submit(calls[member])
                await trio.sleep(_CHECK_S)


_watchdog = trio.lowlevel.RunVar[_Watchdog | None]("keeper", None)


@contextmanager
def watching_leases(cluster: Cluster, members: Members) -> Iterator[None]:
    watchdog, key = _watchdog.get() or _Watchdog(), object()
    _watchdog.set(watchdog)
    watchdog.wards[key] = cluster, members
    cluster.member_count += 1
    try:
        yield
    finally:
        cluster.member_count -= 1
        del watchdog.wards[key]
        if not watchdog.wards:
            watchdog.done.set()
            _watchdog.set(None)
