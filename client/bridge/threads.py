"""How a bridge starts its thread, and how the program's threads wait for it. Under gevent both differ."""

import math
import sys
import threading
from collections.abc import Callable
from typing import Any, Protocol

import trio

from mqcluster.protocol.errors import Refused

# Has a function called once, on any thread, when something has happened.
Watch = Callable[[Callable[[], object]], None]

_limiter = trio.lowlevel.RunVar[trio.CapacityLimiter | None]("limiter", None)


class Thread(Protocol):
    """A thread of the operating system."""

    def join(self) -> None: ...


_SIGNAL_CHECK_S = 0.5


class Threads:
    """The threads of a program that has not replaced them with anything."""

    def start(self, target: Callable[[], object], name: str) -> Thread:
        thread = threading.Thread(target=target, name=name, daemon=True)
        thread.start()
        return thread

    def new_lock(self) -> threading.Lock:
        """Return a lock to share with trio's thread. Its holder must not wait for anything."""
        return threading.Lock()

    def wait(self, watch: Watch) -> None:
        lock = threading.Lock()
        lock.acquire()
        watch(lock.release)
        # A signal that comes just before the main thread blocks is acted on only when that thread next runs.
        timeout_s = _SIGNAL_CHECK_S if threading.current_thread() is threading.main_thread() else -1
        while not lock.acquire(timeout=timeout_s):
            pass

    async def run_in_program(self, function: Callable[[], Any]) -> Any:
        """On trio's thread: call the program's code where it may block. A cancellation abandons the call."""
        if _limiter.get() is None:
            _limiter.set(trio.CapacityLimiter(math.inf))  # each caller has a limit of its own
        return await trio.to_thread.run_sync(function, abandon_on_cancel=True, limiter=_limiter.get())


def threads_in_use() -> Threads:
    if (eventlet := sys.modules.get("eventlet.patcher")) is not None and eventlet.already_patched:
        raise Refused(
            "mqcluster cannot run after eventlet.monkey_patch(), since its client needs a real thread, which "
            "eventlet's locks do not work across. Use gevent or threads, as with: gunicorn --worker-class gevent"
        )
    if (gevent := sys.modules.get("gevent.monkey")) is not None and gevent.is_anything_patched():
        from mqcluster.client.bridge.greenlets import Greenlets

        return Greenlets()
    return Threads()
