"""Holding a request until there is something new for it."""

from collections import deque
from collections.abc import Hashable

import trio

LONGEST_WAIT_S = 60.0
ANY_NEW_TOPIC = 0  # in place of a topic's id, for a read of one that does not exist yet

# Trio runs every task that is ready before it looks at a socket, so one send must not make thousands ready.
WOKEN_AT_ONCE = 16


class LongPolls:
    """The requests that wait, by what they wait for. They are woken a few at a time.

    A read's subject is a topic's id. A consumer group's retries count as a topic, with its subscription's id.
    """

    def __init__(self) -> None:
        self._waiters: dict[Hashable, set[trio.Event]] = {}
        self._to_wake: deque[trio.Event] = deque()  # those that have been notified, oldest first
        self._waking = 0  # how many have been woken, and have not run yet

    def notify(self, subject: Hashable) -> None:
        if waiters := self._waiters.pop(subject, None):
            self._to_wake += waiters
            self._wake_some()

    def _wake_some(self) -> None:
        while self._to_wake and self._waking < WOKEN_AT_ONCE:
            waiter = self._to_wake.popleft()
            if not waiter.is_set():
                self._waking += 1
                waiter.set()

    async def wait(self, *subjects: Hashable) -> None:
        """Wait until one of these subjects is notified."""
        waiter = trio.Event()
        for subject in subjects:
            self._waiters.setdefault(subject, set()).add(waiter)
        try:
            await waiter.wait()
        finally:
            for subject in subjects:
                if (waiters := self._waiters.get(subject)) is not None:
                    waiters.discard(waiter)
                    if not waiters:
                        del self._waiters[subject]
            if waiter.is_set():
                self._waking -= 1
                self._wake_some()
            else:
                waiter.set()  # it was cancelled, and must not take a turn
